//! Handing out a parallel step's mini-batches, and finding the results that count.

use std::collections::{BTreeSet, HashMap};

use runyard_control::batches::{Finished, Holder, LeaseTable, State, Tally};
use runyard_planner::RunId;
use runyard_proto::{job_spec::Type, *};
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::Status;

use super::{ParentHandle, controller::Controller};
use crate::{
    error::OrUnavailable,
    leader::Leader,
    store::{AttemptMetadata, StoredRun, Tree},
};

/// Workers reach it as they reach MLflow, so their calls wait out an outage, and come after the files that they have put.
pub(crate) const LEASE_ROUTE: &str = "/api/2.0/mlflow/runyard/next-mini-batch";

/// Among a worker's artifacts. It holds `NUMBER.TRY` for each mini-batch, and `end.SLOT` for what came after the last.
const RESULTS: &str = "mini_batches";
const MAX_ERROR_LENGTH: usize = 500;

pub(super) struct LeaseState {
    ledger: LeaseTable,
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
    async fn open_book(&self, parent: RunId) -> Result<Option<LeaseState>, Status> {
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
        let ledger = LeaseTable::restore(
            total,
            self.store.mini_batches(parent).await.or_unavailable()?,
        );
        Ok(Some(LeaseState {
            ledger,
            digest,
            max_retries: parallel.max_retries,
        }))
    }

    pub(super) async fn tally(
        &self,
        family: &ParentHandle,
        parent: RunId,
    ) -> Result<Tally, Status> {
        let mut book = family.ledger.lock().await;
        if book.is_none() {
            *book = self.open_book(parent).await?;
        }
        Ok(book
            .as_ref()
            .map(|book| book.ledger.tally.clone())
            .unwrap_or_default())
    }

    pub(crate) async fn lease_mini_batch(
        &self,
        worker: &StoredRun,
        id: AttemptId,
        body: &[u8],
    ) -> Result<MlflowReply, Status> {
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
    ) -> Result<Result<Value, String>, Status> {
        const STRANGER: &str =
            "this run is no worker of a live parallel step; rerun the step as a whole";
        let LeaseRequest {
            slot,
            total,
            digest,
            finished,
        } = match serde_json::from_slice(body) {
            Ok(request) => request,
            Err(error) => return Ok(Err(format!("the request is not valid: {error}"))),
        };
        let parent = worker.state.child_of.as_ref().map(|of| of.parent);
        let Some((parent, family)) =
            parent.and_then(|parent| Some((parent, self.parents.of(parent)?)))
        else {
            return Ok(Err(STRANGER.into()));
        };
        // It is put back only once the store has the same, so a call that fails or is dropped leaves no trace.
        let mut kept = family.ledger.lock().await;
        let book = if kept.is_some() {
            kept.take()
        } else {
            self.open_book(parent).await?
        };
        let Some(mut book) = book else {
            return Ok(Err(STRANGER.into()));
        };
        if book.ledger.tally.total == 0 && total > 0 {
            let split = vec![(
                AttemptMetadata::Split,
                String::new(),
                json!([total, digest]).to_string().into(),
            )];
            self.store
                .put_notes(AttemptId::new(parent.0, 1), split)
                .await
                .or_unavailable()?;
            (book.ledger.tally.total, book.digest) = (total.into(), digest.clone());
        }
        if (book.ledger.tally.total, &book.digest) != (total.into(), &digest) {
            return Ok(Err(
                "this worker sees other data than the first did; the input must not change while the step runs".into(),
            ));
        }
        let holder = Holder {
            run: id.run,
            attempt: id.number,
            slot,
        };
        let finished = finished.map(|it| Finished {
            error: text::shorten(&it.error, MAX_ERROR_LENGTH).into(),
            ..it
        });
        let settled =
            finished.and_then(|finished| book.ledger.finish(holder, finished, book.max_retries));
        let mut live: BTreeSet<_> = book
            .ledger
            .holders()
            .map(|holder| (holder.run, holder.attempt))
            .collect();
        let keep_live = move |planner: &runyard_planner::Planner| {
            let attempt_of = |run| {
                planner
                    .run(RunId(run))
                    .and_then(|run| run.live_attempt().map(|_| run.attempts.len() as u32))
            };
            live.retain(|(run, attempt)| attempt_of(*run) == Some(*attempt));
            live
        };
        let live = self.planner.read(keep_live).await?;
        let leased = book.ledger.lease(holder, |holder| {
            live.contains(&(holder.run, holder.attempt))
        });
        self.store
            .put_mini_batches(
                parent,
                &settled
                    .into_iter()
                    .chain(leased.clone())
                    .collect::<Vec<_>>(),
            )
            .await
            .or_unavailable()?;
        *kept = Some(book);
        family.wake.notify_one();
        Ok(Ok(leased.map_or(
            json!({}),
            |batch| json!({"number": batch.number, "try": batch.tries}),
        )))
    }
}

impl Controller {
    /// Of each mini-batch, the files of the try that settled it, in a folder that has its number.
    pub(super) async fn batch_results(&self) -> Result<Vec<File>, Status> {
        let batches = self
            .leader
            .store
            .mini_batches(self.parent.state.id)
            .await
            .or_unavailable()?;
        let settled = batches.iter().filter(|batch| batch.state == State::Settled);
        let counted: HashMap<_, _> = settled
            .map(|it| (format!("{}.{}", it.number, it.tries), it))
            .collect();
        let mut results = Vec::new();
        for (worker, member) in self.children.iter().zip(&self.members) {
            let attempts = member.run.state.attempts.len() as u32;
            for id in (1..=attempts).map(|number| AttemptId::new(member.run.state.id.0, number)) {
                for file in self
                    .leader
                    .store
                    .files_at(Tree::Run { id, output: "" }, RESULTS)
                    .await
                    .or_unavailable()?
                {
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
