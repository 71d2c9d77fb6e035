//! Runs that make other runs. Each live one has a task that asks `runyard_control` what to do, and does it.
//!
//! The task keeps nothing that the store does not have, so a new term just starts it again.

mod batches;
mod board;
mod checks;
mod children;
mod controller;
mod parent_log;
mod results;
mod steps;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex},
};

use runyard_mlflow::{PARENT_TAG, ROOT_TAG};
use runyard_planner::{Run, RunId};
use runyard_proto::{Board, lock};
use tokio::sync::Notify;

use super::Leader;
use crate::{
    Shared,
    error::{Error, OrUnavailable},
    store::StoredRun,
};

pub(crate) use self::batches::LEASE_ROUTE;

/// Properties of a child's job, which MLflow shows as tags.
pub(crate) const INHERITED: [&str; 2] = [PARENT_TAG, ROOT_TAG];
/// Why a step was or was not reused.
pub(crate) const REUSE: &str = "runyard.reuse";
/// A later step may reuse the run, or its parent, so its attempts record what lies outside the job.
pub(crate) const OBSERVES: &str = "runyard.observes";
/// Where a trial lies in its search space.
pub(crate) const POINT: &str = "runyard.point";

#[derive(Default)]
pub(crate) struct ParentRegistry {
    by_parent: Mutex<HashMap<RunId, Arc<ParentHandle>>>,
    /// The parent of each live child.
    parents: Mutex<HashMap<RunId, RunId>>,
}

#[derive(Default)]
struct ParentHandle {
    /// The runs to read again, which may include the parent.
    changed: Mutex<BTreeSet<RunId>>,
    wake: Notify,
    board: Mutex<Option<Board>>,
    /// `None` until it is read from the store, and after a write has failed.
    leases: tokio::sync::Mutex<Option<batches::LeaseState>>,
}

/// Called for each run that is live when a term begins, and each that a commit has changed. A parent comes before its children.
pub(crate) fn track(shared: &Arc<Shared>, run: &Run) {
    let parents = &shared.parents;
    if let Some(of) = &run.child_of {
        match run.end {
            None => lock(&parents.parents).insert(run.id, of.parent),
            Some(_) => lock(&parents.parents).remove(&run.id),
        };
        parents.note_change(of.parent, run.id);
    }
    if run.is_controlled() && run.end.is_some() {
        lock(&parents.by_parent).remove(&run.id);
    } else if run.is_controlled() {
        lock(&parents.by_parent).entry(run.id).or_insert_with(|| {
            let handle = Arc::<ParentHandle>::default();
            shared.spawn_unless_inert(controller::control(
                Leader(shared.clone()),
                run.id,
                handle.clone(),
            ));
            handle
        });
        parents.note_change(run.id, run.id);
    }
}

impl ParentRegistry {
    fn of(&self, parent: RunId) -> Option<Arc<ParentHandle>> {
        lock(&self.by_parent).get(&parent).cloned()
    }

    fn note_change(&self, parent: RunId, run: RunId) {
        if let Some(handle) = self.of(parent) {
            lock(&handle.changed).insert(run);
            handle.wake.notify_one();
        }
    }

    pub(crate) fn note_metrics(&self, run: RunId) {
        let parent = lock(&self.parents).get(&run).copied();
        if let Some(parent) = parent {
            self.note_change(parent, run);
        }
    }

    pub(crate) fn board(&self, parent: RunId) -> Option<Board> {
        lock(&self.of(parent)?.board).clone()
    }

    pub(crate) fn summary(&self, parent: RunId) -> Option<String> {
        Some(lock(&self.of(parent)?.board).as_ref()?.summary.clone())
    }
}

impl Leader {
    /// The run, and then all that descends from it.
    pub(crate) async fn family_of(&self, run: StoredRun) -> Result<Vec<RunId>, Error> {
        let mut ids = Vec::new();
        let mut unvisited = vec![run];
        while let Some(run) = unvisited.pop() {
            ids.push(run.state.id);
            if run.state.is_controlled() {
                for child in self.store.children(&run).await.or_unavailable()? {
                    if let Some(child) = self.store.kept_run(child).await.or_unavailable()? {
                        unvisited.push(child);
                    }
                }
            }
        }
        Ok(ids)
    }
}
