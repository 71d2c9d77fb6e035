//! A compute, and its creation and deletion.

use std::collections::BTreeSet;

use runyard_proto::text;
use serde::{Deserialize, Serialize};

use crate::{Capacity, ComputeName, NodeName, Planner, Refusal, RunId, Timestamp, queue::Queue};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Compute {
    pub name: ComputeName,
    pub policy: Policy,
    pub failure: Option<ProviderFailure>,
    /// It goes once its nodes have.
    pub deleting: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub provider: String,
    pub node_capacity: Capacity,
    pub min_nodes: u32,
    pub max_nodes: u32,
    pub idle_seconds: u64,
}

/// Kept until a node of the compute next starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProviderFailure {
    pub error: String,
    pub in_a_row: u32,
    pub retry_at: Timestamp,
}

pub(crate) struct ComputeEntry {
    pub record: Compute,
    pub nodes: BTreeSet<NodeName>,
    pub queue: Queue,
}

impl ComputeEntry {
    pub fn new(record: Compute) -> Self {
        Self { record, nodes: BTreeSet::new(), queue: Queue::default() }
    }
}

impl Planner {
    pub(crate) fn put_compute(&mut self, name: ComputeName, policy: Policy) -> Result<(), Refusal> {
        if let Some(entry) = self.computes.get_mut(&name) {
            let old = &entry.record.policy;
            if entry.record.deleting {
                return Err(Refusal::ComputeBeingDeleted(name));
            }
            let reshaped = old.node_capacity != policy.node_capacity || old.provider != policy.provider;
            if reshaped && !(entry.nodes.is_empty() && entry.queue.is_empty()) {
                return Err(Refusal::ComputeInUse(name));
            }
            entry.record.policy = policy;
        } else {
            let record = Compute { name: name.clone(), policy, failure: None, deleting: false };
            self.computes.insert(name.clone(), ComputeEntry::new(record));
        }
        self.touched.compute(&name);
        Ok(())
    }

    pub(crate) fn delete_compute(&mut self, name: &ComputeName) -> Result<(), Refusal> {
        let entry = self.computes.get(name).ok_or_else(|| Refusal::UnknownCompute(name.clone()))?;
        let placed = entry.nodes.iter().flat_map(|node| &self.nodes[node].runs).copied();
        self.refuse_if_any(placed.chain(entry.queue.runs()))?;
        self.compute_mut(name).record.deleting = true;
        self.touched.compute(name);
        Ok(())
    }

    pub(crate) fn refuse_if_any(&self, runs: impl Iterator<Item = RunId>) -> Result<(), Refusal> {
        let names = text::some_of(runs.map(|run| self.runs[&run].name.as_str()));
        if names.is_empty() { Ok(()) } else { Err(Refusal::LiveRuns(names)) }
    }

    pub(crate) fn compute_mut(&mut self, name: &ComputeName) -> &mut ComputeEntry {
        self.computes.get_mut(name).expect("a compute outlives its nodes and live runs")
    }
}
