//! The folders that datastores name, for agents to look for.

use std::collections::BTreeSet;

use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct Folders(watch::Sender<Vec<String>>);

impl Folders {
    /// No folder is dropped within a term, since a queued run may still need it.
    pub fn add(&self, folders: impl IntoIterator<Item = String>) {
        self.0.send_if_modified(|known| {
            let all: BTreeSet<_> = known.iter().cloned().chain(folders).collect();
            let is_modified = all.len() != known.len();
            *known = all.into_iter().collect();
            is_modified
        });
    }

    pub fn subscribe(&self) -> watch::Receiver<Vec<String>> {
        self.0.subscribe()
    }
}
