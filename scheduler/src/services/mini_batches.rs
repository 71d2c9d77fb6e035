//! Handing out a parallel step's mini-batches.

use std::{collections::BTreeSet, sync::Arc};

use runyard_control::batches::{Finished, Holder, LeaseTable, Tally};
use runyard_planner::RunId;
use runyard_proto::{job_spec::Type, *};
use runyard_store::{AttemptMetadata, Store, StoredRun};
use runyard_text as text;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    cluster::{
        parents::{LeaseState, ParentHandle, ParentRegistry},
        planner_handle::PlannerHandle,
    },
    error::Error,
};

/// Workers reach this route as they reach MLflow, so their calls wait out an outage, and come after
/// the files that they have put.
pub(crate) const LEASE_ROUTE: &str = "/api/2.0/mlflow/runyard/next-mini-batch";

const MAX_ERROR_LENGTH: usize = 500;

const NOT_A_WORKER: &str =
    "this run is no worker of a live parallel step; rerun the step as a whole";

#[derive(Deserialize)]
struct LeaseRequest {
    slot: u32,
    total: u32,
    digest: String,
    finished: Option<Finished>,
}

/// Leases a parallel step's mini-batches to its workers.
pub(crate) struct MiniBatches {
    pub store: Store,
    pub planner: PlannerHandle,
    pub parents: Arc<ParentRegistry>,
}

impl MiniBatches {
    async fn load_lease_state(&self, parent: RunId) -> Result<Option<LeaseState>, Error> {
        let run = self.store.run(parent).await?;
        let Some(Type::Parallel(parallel)) = &run.job.r#type else {
            return Ok(None);
        };
        let split = self
            .store
            .note(run.last_attempt(), AttemptMetadata::Split, "")
            .await?;
        let (total, digest) = split
            .and_then(|split| serde_json::from_slice(&split).ok())
            .unwrap_or_default();
        let batches = self.store.mini_batches(parent).await?;
        let table = LeaseTable::restore(total, batches);
        Ok(Some(LeaseState {
            table,
            digest,
            max_retries: parallel.max_retries,
        }))
    }

    pub async fn tally(&self, handle: &ParentHandle, parent: RunId) -> Result<Tally, Error> {
        let mut state = handle.leases.lock().await;
        if state.is_none() {
            *state = self.load_lease_state(parent).await?;
        }
        Ok(state
            .as_ref()
            .map(|state| state.table.tally.clone())
            .unwrap_or_default())
    }

    pub async fn answer_lease(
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

        // The state is put back only once the store agrees with it, so a call that fails or is
        // dropped leaves no trace.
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
                .await?;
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

        self.store.put_mini_batches(parent, &changed).await?;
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
