//! Keeps collection away from a blob between the check that it exists and the commit of what refers
//! to it.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use runyard_proto::blob;
use tokio::sync::Notify;

#[derive(Default)]
pub(super) struct Pins {
    state: Mutex<State>,
    deleted: Notify,
}

#[derive(Default)]
struct State {
    counts: HashMap<u64, u32>,
    /// While a collection runs: every blob pinned since it began, whose references it may have
    /// missed.
    spared: Option<HashSet<u64>>,
    being_deleted: HashSet<u64>,
}

pub struct Pin {
    pins: Arc<Pins>,
    keys: Vec<u64>,
}

/// One collection. There is only one at a time.
pub(super) struct Sweep<'a>(&'a Pins);

impl Pins {
    /// Waits for any of the blobs that is being deleted, which then counts as missing.
    pub async fn pin<'a>(self: &Arc<Self>, hashes: impl Iterator<Item = &'a str>) -> Pin {
        let keys: Vec<_> = hashes.map(blob::short).collect();
        loop {
            let deleted = self.deleted.notified();
            if self.try_pin(&keys) {
                return Pin {
                    pins: self.clone(),
                    keys,
                };
            }
            deleted.await;
        }
    }

    fn try_pin(&self, keys: &[u64]) -> bool {
        let mut state = self.state.lock();
        if keys.iter().any(|key| state.being_deleted.contains(key)) {
            return false;
        }
        if let Some(spared) = &mut state.spared {
            spared.extend(keys);
        }
        for key in keys {
            *state.counts.entry(*key).or_default() += 1;
        }
        true
    }

    pub fn begin_sweep(&self) -> Sweep<'_> {
        let mut state = self.state.lock();
        state.spared = Some(state.counts.keys().copied().collect());
        Sweep(self)
    }
}

impl Sweep<'_> {
    /// Returns the hashes that may be deleted. They cannot be pinned until the next call.
    pub fn mark_for_deletion(&self, mut hashes: Vec<String>) -> Vec<String> {
        let mut state = self.0.state.lock();
        hashes.retain(|hash| {
            state
                .spared
                .as_ref()
                .is_some_and(|spared| !spared.contains(&blob::short(hash)))
        });
        state.being_deleted = hashes.iter().map(|hash| blob::short(hash)).collect();
        self.0.deleted.notify_waiters();
        hashes
    }
}

impl Drop for Sweep<'_> {
    fn drop(&mut self) {
        self.mark_for_deletion(Vec::new());
        self.0.state.lock().spared = None;
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut state = self.pins.state.lock();
        for key in &self.keys {
            if let Some(count) = state.counts.remove(key)
                && count > 1
            {
                state.counts.insert(*key, count - 1);
            }
        }
        if state.counts.is_empty() {
            state.counts.shrink_to(1024);
        }
    }
}
