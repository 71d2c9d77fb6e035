//! Large manifests whose files are all known to be stored, so that using one again looks none of
//! them up.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::ManifestUsers;

/// By manifest hash: the time until which the manifest has been promised to stay.
#[derive(Default)]
pub(super) struct ManifestCache(Mutex<HashMap<String, i64>>);

impl ManifestCache {
    /// The caller has found the manifest and its files, and still pins them.
    pub fn add(&self, hash: &str) {
        self.0.lock().entry(hash.into()).or_default();
    }

    /// Keeps the manifest until `until`, if it is cached. Returns whether it is.
    pub fn promise(&self, hash: &str, until: i64) -> bool {
        let mut manifests = self.0.lock();
        let Some(promised) = manifests.get_mut(hash) else {
            return false;
        };
        *promised = until.max(*promised);
        true
    }

    /// Before a collection: adds the promised manifests to `spared`, and forgets those that are
    /// neither promised nor spared.
    pub fn reconcile(&self, spared: &mut ManifestUsers, now: i64) {
        let mut manifests = self.0.lock();
        manifests.retain(|hash, promised| *promised > now || spared.contains_key(hash));
        for hash in manifests.keys() {
            // Under the name of no workspace, so that it keeps no grant.
            spared
                .entry(hash.clone())
                .or_insert_with(|| [String::new()].into());
        }
    }

    pub fn forget_all(&self) {
        self.0.lock().clear();
    }
}
