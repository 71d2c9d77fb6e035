//! Containers that the agent runs for itself, and not for an attempt.

use std::collections::BTreeSet;

use parking_lot::Mutex;

/// The names that are in use, which the sweep for stray containers must spare.
#[derive(Default)]
pub(crate) struct OwnContainers(Mutex<BTreeSet<String>>);

/// Once this guard is dropped, a container of that name is a stray.
pub(crate) struct OwnName<'a> {
    containers: &'a OwnContainers,
    name: String,
}

impl OwnContainers {
    pub fn names(&self) -> BTreeSet<String> {
        self.0.lock().clone()
    }

    pub fn register(&self, name: String) -> OwnName<'_> {
        self.0.lock().insert(name.clone());
        OwnName {
            containers: self,
            name,
        }
    }
}

impl OwnName<'_> {
    pub fn as_str(&self) -> &str {
        &self.name
    }
}

impl Drop for OwnName<'_> {
    fn drop(&mut self) {
        self.containers.0.lock().remove(&self.name);
    }
}
