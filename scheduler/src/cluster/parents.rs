//! What is known of live parents but never stored: which children have changed, and their
//! summaries.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    sync::Arc,
};

use parking_lot::Mutex;
use runyard_control::batches::LeaseTable;
use runyard_planner::{Run, RunId};
use runyard_proto::Board;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct ParentRegistry {
    by_parent: Mutex<HashMap<RunId, Arc<ParentHandle>>>,
    /// The parent of each live child.
    parents: Mutex<HashMap<RunId, RunId>>,
}

#[derive(Default)]
pub(crate) struct ParentHandle {
    /// The runs to read again, which may include the parent.
    pub changed: Mutex<BTreeSet<RunId>>,
    pub wake: Notify,
    pub board: Mutex<Option<Board>>,
    /// `None` until it is read from the store, and after a write has failed.
    pub leases: tokio::sync::Mutex<Option<LeaseState>>,
}

pub(crate) struct LeaseState {
    pub table: LeaseTable,
    /// Every worker must split the input alike.
    pub digest: String,
    pub max_retries: u32,
}

impl ParentRegistry {
    pub fn of(&self, parent: RunId) -> Option<Arc<ParentHandle>> {
        self.by_parent.lock().get(&parent).cloned()
    }

    fn note_change(&self, parent: RunId, run: RunId) {
        if let Some(handle) = self.of(parent) {
            handle.changed.lock().insert(run);
            handle.wake.notify_one();
        }
    }

    pub fn note_metrics(&self, run: RunId) {
        if let Some(parent) = self.parent_of(run) {
            self.note_change(parent, run);
        }
    }

    pub fn board(&self, parent: RunId) -> Option<Board> {
        self.of(parent)?.board.lock().clone()
    }

    pub fn summary(&self, parent: RunId) -> Option<String> {
        Some(self.of(parent)?.board.lock().as_ref()?.summary.clone())
    }

    /// Called for each run that is live when a term begins, and each that a commit has changed. A
    /// parent comes before its children. Returns the handle of a parent that has no controller yet.
    pub fn track(&self, run: &Run) -> Option<Arc<ParentHandle>> {
        if let Some(of) = &run.child_of {
            match run.end {
                None => self.parents.lock().insert(run.id, of.parent),
                Some(_) => self.parents.lock().remove(&run.id),
            };
            self.note_change(of.parent, run.id);
        }
        if !run.is_controlled() {
            return None;
        }
        if run.end.is_some() {
            self.by_parent.lock().remove(&run.id);
            return None;
        }

        let added = match self.by_parent.lock().entry(run.id) {
            Entry::Vacant(entry) => Some(entry.insert(Arc::default()).clone()),
            Entry::Occupied(_) => None,
        };
        self.note_change(run.id, run.id);
        added
    }

    pub fn parent_of(&self, child: RunId) -> Option<RunId> {
        self.parents.lock().get(&child).copied()
    }
}
