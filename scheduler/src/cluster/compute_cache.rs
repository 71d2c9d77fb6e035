//! The computes' specifications as last committed, since every run's submission and start needs its
//! compute's.

use std::{collections::BTreeMap, sync::Mutex};

use runyard_planner::ComputeName;
use runyard_proto::{ComputeSpec, lock};

#[derive(Default)]
pub(crate) struct ComputeCache(Mutex<BTreeMap<String, ComputeSpec>>);

impl ComputeCache {
    pub fn update(&self, put: impl IntoIterator<Item = ComputeSpec>, removed: &[ComputeName]) {
        let mut specs = lock(&self.0);
        specs.extend(put.into_iter().map(|spec| (spec.name.clone(), spec)));
        for name in removed {
            specs.remove(name.as_str());
        }
    }

    pub fn get(&self, name: &str) -> Option<ComputeSpec> {
        lock(&self.0).get(name).cloned()
    }

    /// Sorted by name.
    pub fn all(&self) -> Vec<ComputeSpec> {
        lock(&self.0).values().cloned().collect()
    }
}
