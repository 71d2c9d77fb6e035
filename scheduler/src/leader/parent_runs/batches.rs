//! Handing out a parallel step's mini-batches, and finding the results that count.

use std::collections::{BTreeSet, HashMap};

use runyard_control::batches::{Finished, Holder, LeaseTable, State, Tally};
use runyard_planner::RunId;
use runyard_proto::{job_spec::Type, *};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ParentHandle, controller::Controller};
use crate::{
    error::{Error, OrUnavailable},
    leader::Leader,
    store::{AttemptMetadata, StoredRun, Tree},
};

/// Workers reach this route as they reach MLflow, so their calls wait out an outage, and come after the files that they have put.
pub(crate) const LEASE_ROUTE: &str = "/api/2.0/mlflow/runyard/next-mini-batch";

/// A folder among a worker's artifacts. It holds `NUMBER.TRY` for each mini-batch, and `end.SLOT` for what came after the last.
const RESULTS: &str = "mini_batches";
const MAX_ERROR_LENGTH: usize = 500;
const NOT_A_WORKER: &str =
    "this run is no worker of a live parallel step; rerun the step as a whole";

pub(super) struct LeaseState {
    table: LeaseTable,
    /// Every worker must split the input alike.
    digest: String,
    max_retries: u32,
}

#[derive(Deserialize)]
struct LeaseRequest {
    slot: u32,
    total: u32,
    digest: String,
    finished: Option<Finished>,
}

impl Leader {
    async fn load_lease_state(&self, parent: RunId) -> Result<Option<LeaseState>, Error> {
        let run = self.store.run(parent).await.or_unavailable()?;
        let Some(Type::Parallel(parallel)) = &run.job.r#type else {
            return Ok(None);
        };
        let split = self
            .store
            .note(run.last_attempt(), AttemptMetadata::Split, "")
            .await
            .or_unavailable()?;
        let (total, digest) = split
            .and_then(|split| serde_json::from_slice(&split).ok())
            .unwrap_or_default();
        let batches = self.store.mini_batches(parent).await.or_unavailable()?;
        let table = LeaseTable::restore(total, batches);
        Ok(Some(LeaseState {
            table,
            digest,
            max_retries: parallel.max_retries,
        }))
    }

    pub(super) async fn tally(&self, handle: &ParentHandle, parent: RunId) -> Result<Tally, Error> {
        let mut state = handle.leases.lock().await;
        if state.is_none() {
            *state = self.load_lease_state(parent).await?;
        }
        Ok(state
            .as_ref()
            .map(|state| state.table.tally.clone())
            .unwrap_or_default())
    }

    pub(crate) async fn lease_mini_batch(
        &self,
        worker: &StoredRun,
        id: AttemptId,
        body: &[u8],
    ) -> Result<MlflowReply, Error> {
        let (status, body) = match self.lease(worker, id, body).await? {
            Ok(answer) => (200, answer),
            Err(why) => (400, runyard_mlflow::Error::invalid(why).json()),
        };
        Ok(MlflowReply {
            status,
            json: body.to_string().into(),
            file: None,
        })
    }

    async fn lease(
        &self,
        worker: &StoredRun,
        id: AttemptId,
        body: &[u8],
    ) -> Result<Result<Value, String>, Error> {
        let request: LeaseRequest = match serde_json::from_slice(body) {
            Ok(request) => request,
            Err(error) => return Ok(Err(format!("the request is not valid: {error}"))),
        };
        let Some(parent) = worker.state.child_of.as_ref().map(|of| of.parent) else {
            return Ok(Err(NOT_A_WORKER.into()));
        };
        let Some(handle) = self.parents.of(parent) else {
            return Ok(Err(NOT_A_WORKER.into()));
        };

        // The state is put back only once the store agrees with it, so a call that fails or is dropped leaves no trace.
        let mut cached = handle.leases.lock().await;
        let state = match cached.take() {
            Some(state) => Some(state),
            None => self.load_lease_state(parent).await?,
        };
        let Some(mut state) = state else {
            return Ok(Err(NOT_A_WORKER.into()));
        };

        let LeaseRequest {
            slot,
            total,
            digest,
            finished,
        } = request;
        if state.table.tally.total == 0 && total > 0 {
            let split = vec![(
                AttemptMetadata::Split,
                String::new(),
                json!([total, digest]).to_string().into(),
            )];
            self.store
                .put_notes(AttemptId::new(parent.0, 1), split)
                .await
                .or_unavailable()?;
            state.table.tally.total = total.into();
            state.digest = digest.clone();
        }
        if (state.table.tally.total, &state.digest) != (total.into(), &digest) {
            return Ok(Err(
                "this worker sees other data than the first did; the input must not change while the step runs".into(),
            ));
        }

        let holder = Holder {
            run: id.run,
            attempt: id.number,
            slot,
        };
        let mut changed = Vec::new();
        if let Some(mut finished) = finished {
            finished.error = text::shorten(&finished.error, MAX_ERROR_LENGTH).into();
            if let Some(batch) = state.table.finish(holder, finished, state.max_retries) {
                changed.push(batch);
            }
        }
        let live = self.live_holders(&state.table).await?;
        let leased = state.table.lease(holder, |holder| {
            live.contains(&(holder.run, holder.attempt))
        });
        if let Some(batch) = &leased {
            changed.push(batch.clone());
        }

        self.store
            .put_mini_batches(parent, &changed)
            .await
            .or_unavailable()?;
        *cached = Some(state);
        handle.wake.notify_one();
        let answer = match leased {
            Some(batch) => json!({"number": batch.number, "try": batch.tries}),
            None => json!({}),
        };
        Ok(Ok(answer))
    }

    /// The run and attempt number of each lease holder whose attempt is still live.
    async fn live_holders(&self, table: &LeaseTable) -> Result<BTreeSet<(u64, u32)>, Error> {
        let mut holders: BTreeSet<_> = table
            .holders()
            .map(|holder| (holder.run, holder.attempt))
            .collect();
        let keep_live = move |planner: &runyard_planner::Planner| {
            holders.retain(|(run, attempt)| {
                planner.run(RunId(*run)).is_some_and(|run| {
                    run.live_attempt().is_some() && run.attempts.len() as u32 == *attempt
                })
            });
            holders
        };
        self.planner.read(keep_live).await
    }
}

impl Controller {
    /// For each mini-batch, the files of the try that settled it, in a folder named by the mini-batch's number.
    pub(super) async fn batch_results(&self) -> Result<Vec<File>, Error> {
        let batches = self
            .leader
            .store
            .mini_batches(self.parent.state.id)
            .await
            .or_unavailable()?;
        let settled = batches.iter().filter(|batch| batch.state == State::Settled);
        let counted: HashMap<_, _> = settled
            .map(|batch| (format!("{}.{}", batch.number, batch.tries), batch))
            .collect();

        let mut results = Vec::new();
        for (worker, child_run) in self.children.iter().zip(&self.child_runs) {
            let attempts = child_run.run.state.attempts.len() as u32;
            for id in (1..=attempts).map(|number| AttemptId::new(child_run.run.state.id.0, number))
            {
                let files = self
                    .leader
                    .store
                    .files_at(Tree::Run { id, output: "" }, RESULTS)
                    .await
                    .or_unavailable()?;
                for file in files {
                    let Some((folder, rest)) =
                        blob::below(RESULTS, &file.path).and_then(|path| path.split_once('/'))
                    else {
                        continue;
                    };
                    let folder = match counted.get(folder) {
                        Some(batch)
                            if (batch.holder.run, batch.holder.attempt) == (id.run, id.number) =>
                        {
                            batch.number.to_string()
                        }
                        None if folder.starts_with("end.") => {
                            format!("{folder}.{}.{}", worker.key, id.number)
                        }
                        _ => continue,
                    };
                    results.push(File {
                        path: blob::join(&folder, rest),
                        ..file
                    });
                }
            }
        }
        Ok(results)
    }
}
