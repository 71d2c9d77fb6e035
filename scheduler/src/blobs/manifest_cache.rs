//! Large manifests whose files are all known to be stored, so that using one again looks none of them up.

use std::{collections::HashMap, sync::Mutex};

use runyard_proto::lock;

use crate::store::ManifestUsers;

/// Each with the time until which it has been promised to stay.
#[derive(Default)]
pub(super) struct ManifestCache(Mutex<HashMap<String, i64>>);

impl ManifestCache {
    /// The caller has found the manifest and its files, and still pins them.
    pub fn add(&self, hash: &str) {
        lock(&self.0).entry(hash.into()).or_default();
    }

    /// Returns whether it is whole.
    pub fn promise(&self, hash: &str, until: i64) -> bool {
        lock(&self.0)
            .get_mut(hash)
            .map(|promised| *promised = until.max(*promised))
            .is_some()
    }

    /// Before a collection: adds the promised ones to those that it will spare, and forgets the rest.
    pub fn reconcile(&self, spared: &mut ManifestUsers, now: i64) {
        let mut whole = lock(&self.0);
        whole.retain(|hash, promised| *promised > now || spared.contains_key(hash));
        for hash in whole.keys() {
            // Under the name of no workspace, so that it keeps no grant.
            spared
                .entry(hash.clone())
                .or_insert_with(|| [String::new()].into());
        }
    }

    pub fn forget_all(&self) {
        lock(&self.0).clear();
    }
}
