//! What the planner hands back.

use std::collections::BTreeSet;

use runyard_proto::{Assignment, AttemptId};

use crate::{Compute, ComputeName, Counters, Node, NodeName, Planner, Run, RunId, node::NodeEntry};

#[derive(Debug, Default)]
pub struct Changes {
    /// Records to store, in order of id. A run that has an `end` appears for the last time.
    pub runs: Vec<Run>,
    pub nodes: Vec<Node>,
    pub computes: Vec<Compute>,
    pub removed_nodes: Vec<NodeName>,
    pub removed_computes: Vec<ComputeName>,
    pub counters: Counters,
    /// To carry out once the records are stored.
    pub effects: Vec<Effect>,
    /// The whole desired set of each node for which it may have changed.
    pub desired: Vec<(NodeName, Vec<Assignment>)>,
    /// Computes whose queued runs may have another reason now.
    pub rescheduled: Vec<ComputeName>,
}

impl Changes {
    pub fn has_records(&self) -> bool {
        !(self.runs.is_empty()
            && self.nodes.is_empty()
            && self.computes.is_empty()
            && self.removed_nodes.is_empty()
            && self.removed_computes.is_empty())
    }
}

/// Both are safe to repeat: the node's name is the provider's idempotency key.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    CreateNode { node: NodeName, provider: String },
    DeleteNode { node: NodeName, provider: String },
}

/// What has changed since the last decision.
#[derive(Default)]
pub(crate) struct Touched {
    pub runs: BTreeSet<RunId>,
    pub ended: Vec<Run>,
    pub nodes: BTreeSet<NodeName>,
    pub computes: BTreeSet<ComputeName>,
    pub desired: BTreeSet<NodeName>,
    pub to_schedule: BTreeSet<ComputeName>,
    pub scheduled: BTreeSet<ComputeName>,
    pub effects: Vec<Effect>,
}

impl Touched {
    pub fn compute(&mut self, name: &ComputeName) {
        self.computes.insert(name.clone());
        self.to_schedule.insert(name.clone());
    }

    pub fn node(&mut self, node: &Node) {
        self.nodes.insert(node.name.clone());
        self.desired.insert(node.name.clone());
        self.to_schedule.insert(node.compute.clone());
    }
}

impl Planner {
    pub(crate) fn take_changes(&mut self) -> Changes {
        let touched = std::mem::take(&mut self.touched);
        let mut changes = Changes {
            runs: touched.ended,
            counters: self.counters,
            effects: touched.effects,
            rescheduled: touched.scheduled.into_iter().collect(),
            ..Changes::default()
        };
        changes.runs.extend(touched.runs.iter().filter_map(|run| self.runs.get(run).cloned()));
        changes.runs.sort_by_key(|run| run.id);
        for name in touched.nodes {
            match self.nodes.get(&name) {
                Some(node) => changes.nodes.push(node.record.clone()),
                None => changes.removed_nodes.push(name),
            }
        }
        for name in touched.computes {
            match self.computes.get(&name) {
                Some(compute) => changes.computes.push(compute.record.clone()),
                None => changes.removed_computes.push(name),
            }
        }
        let nodes = touched.desired.iter().filter_map(|name| self.nodes.get(name));
        changes.desired = nodes.map(|node| (node.record.name.clone(), self.assignments(node))).collect();
        changes
    }

    fn assignments(&self, node: &NodeEntry) -> Vec<Assignment> {
        let assignment = |run: &Run| {
            let attempt = run.live_attempt()?;
            let limits = run.request().map(|request| request.limits(node.record.capacity)).unwrap_or_default();
            Some(Assignment {
                id: Some(AttemptId { run: run.id.0, number: run.attempts.len() as u32 }),
                stop: run.stop.is_some(),
                environment_built: attempt.environment_built,
                cpu_limit: limits.cpu_millis as f64 / 1000.0,
                memory_limit: limits.memory,
                gpu_uuids: attempt.gpus.iter().map(ToString::to_string).collect(),
            })
        };
        node.runs.iter().filter_map(|run| assignment(&self.runs[run])).collect()
    }
}
