//! The computes' specifications as last committed, since every run's submission and start needs its
//! compute's.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use runyard_planner::ComputeName;
use runyard_proto::ComputeSpec;

#[derive(Default)]
pub(crate) struct ComputeCache(Mutex<BTreeMap<String, ComputeSpec>>);

impl ComputeCache {
    pub fn update(&self, put: impl IntoIterator<Item = ComputeSpec>, removed: &[ComputeName]) {
        let mut specs = self.0.lock();
        specs.extend(put.into_iter().map(|spec| (spec.name.clone(), spec)));
        for name in removed {
            specs.remove(name.as_str());
        }
    }

    pub fn get(&self, name: &str) -> Option<ComputeSpec> {
        self.0.lock().get(name).cloned()
    }

    /// Sorted by name.
    pub fn all(&self) -> Vec<ComputeSpec> {
        self.0.lock().values().cloned().collect()
    }
}
