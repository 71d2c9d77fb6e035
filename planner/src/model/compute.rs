//! A compute, and its creation and deletion.

use std::collections::{BTreeMap, BTreeSet};

use runyard_text as text;
use serde::{Deserialize, Serialize};

use crate::{
    Capacity, ComputeName, NodeName, Planner, Pods, Quota, Refusal, RunId, Timestamp, UserName,
    placement::reservation::Reservation,
    queue::{groups::Queue, quotas::UserUsage},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Compute {
    pub name: ComputeName,
    pub policy: Policy,
    pub failure: Option<ProviderFailure>,
    /// The compute is removed once its nodes are gone.
    pub deleting: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    /// `None` for an attached compute, whose machines join by themselves and are never released.
    pub provider: Option<String>,
    pub node_capacity: Capacity,
    pub min_nodes: u32,
    pub max_nodes: u32,
    pub idle_seconds: u64,
    /// Its nodes are parts of attached machines, which the planner carves out itself.
    pub pool: Option<Pool>,
    /// Its nodes are pods, each the size of its run.
    pub pods: Option<Pods>,
    /// Overrides [`crate::Settings::node_start_timeout_seconds`].
    pub start_timeout_seconds: Option<u64>,
    /// Per node and hour.
    pub price: Option<f64>,
    /// Its nodes are on a machine that other computes' nodes may be on too.
    pub shares_machine: bool,
    /// Its nodes may be taken away.
    pub is_low_priority: bool,
    /// `*` stands for each user who is not named.
    pub quotas: BTreeMap<UserName, Quota>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    /// The attached computes whose machines it uses. Empty means all.
    pub of: Vec<ComputeName>,
}

impl Policy {
    /// It cannot grow, and its nodes offer all that their machines have.
    pub const ATTACHED: Self = Self {
        provider: None,
        node_capacity: Capacity {
            cpu_millis: u64::MAX,
            memory: u64::MAX,
            gpus: u32::MAX,
        },
        min_nodes: 0,
        max_nodes: 0,
        idle_seconds: 0,
        pool: None,
        pods: None,
        start_timeout_seconds: None,
        price: None,
        shares_machine: false,
        is_low_priority: false,
        quotas: BTreeMap::new(),
    };

    /// The computes that compete for machines are scheduled as one queue.
    pub(crate) fn competes_for_machines(&self) -> bool {
        self.is_attached() || self.pool.is_some() || self.shares_machine
    }

    /// Whether its machines are paid for while they exist, as a cloud's are.
    pub(crate) fn is_rented(&self) -> bool {
        !self.is_attached() && self.pool.is_none() && !self.shares_machine
    }

    pub fn is_attached(&self) -> bool {
        self.provider.is_none()
    }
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
    /// Covers every user who has live commands on the compute.
    pub user_usages: BTreeMap<UserName, UserUsage>,
    /// The reservations of the last decision.
    pub reservations: Vec<Reservation>,
    /// The nodes that were reserved in the decision before the last.
    pub previously_reserved: BTreeSet<NodeName>,
    /// When a run last succeeded on it.
    pub last_success: Option<Timestamp>,
    /// Runs that have given their pods back, and when they may ask again.
    pub pod_backoffs: BTreeMap<RunId, Timestamp>,
}

impl ComputeEntry {
    pub fn new(record: Compute) -> Self {
        Self {
            record,
            nodes: BTreeSet::new(),
            queue: Queue::default(),
            user_usages: BTreeMap::new(),
            reservations: Vec::new(),
            previously_reserved: BTreeSet::new(),
            last_success: None,
            pod_backoffs: BTreeMap::new(),
        }
    }
}

impl Planner {
    pub(crate) fn put_compute(&mut self, name: ComputeName, policy: Policy) -> Result<(), Refusal> {
        if let Some(entry) = self.computes.get_mut(&name) {
            let old = &entry.record.policy;
            if entry.record.deleting {
                return Err(Refusal::ComputeBeingDeleted(name));
            }
            let reshaped = old.node_capacity != policy.node_capacity
                || old.provider != policy.provider
                || old.pool.is_some() != policy.pool.is_some();
            if reshaped && !(entry.nodes.is_empty() && entry.queue.is_empty()) {
                return Err(Refusal::ComputeInUse(name));
            }
            entry.record.policy = policy;
        } else {
            let record = Compute {
                name: name.clone(),
                policy,
                failure: None,
                deleting: false,
            };
            self.computes
                .insert(name.clone(), ComputeEntry::new(record));
        }
        self.dirty.compute(&name);
        Ok(())
    }

    pub(crate) fn delete_compute(&mut self, name: &ComputeName) -> Result<(), Refusal> {
        let entry = self
            .computes
            .get(name)
            .ok_or_else(|| Refusal::UnknownCompute(name.clone()))?;
        let placed = entry
            .nodes
            .iter()
            .flat_map(|node| self.runs_on_machine_of(node));
        self.refuse_if_any(placed.chain(entry.queue.runs()))?;
        self.compute_mut(name).record.deleting = true;
        self.dirty.compute(name);
        Ok(())
    }

    pub(crate) fn refuse_if_any(&self, runs: impl Iterator<Item = RunId>) -> Result<(), Refusal> {
        let names = text::some_of(runs.map(|run| self.runs[&run].name.as_str()));
        if names.is_empty() {
            Ok(())
        } else {
            Err(Refusal::LiveRuns(names))
        }
    }

    pub(crate) fn policy_of(&self, node: &NodeName) -> &Policy {
        &self.computes[&self.nodes[node].record.compute]
            .record
            .policy
    }

    pub(crate) fn compute_mut(&mut self, name: &ComputeName) -> &mut ComputeEntry {
        self.computes
            .get_mut(name)
            .expect("a compute outlives its nodes and live runs")
    }
}
