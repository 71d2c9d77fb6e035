//! What the planner hands back.

use std::collections::BTreeSet;

use runyard_proto::{Assignment, AttemptId, Phase};

use crate::{
    Account, Compute, ComputeName, Counters, Node, NodeName, NodeSpan, Planner, Request, Run,
    RunId, Stop, UserName, model::node::NodeEntry,
};

#[derive(Debug, Default)]
pub struct Changes {
    /// Records to store, in order of id. A run that has an `end` appears for the last time.
    pub runs: Vec<Run>,
    pub nodes: Vec<Node>,
    pub computes: Vec<Compute>,
    pub accounts: Vec<Account>,
    /// To remove first, with their credentials: a machine that has joined since may have the same name.
    pub removed_nodes: Vec<NodeName>,
    pub removed_computes: Vec<ComputeName>,
    pub counters: Counters,
    /// The lifetimes of the removed nodes.
    pub spans: Vec<NodeSpan>,
    pub lost_nodes: Vec<LostNode>,
    /// To carry out once the records are stored.
    pub effects: Vec<Effect>,
    /// The whole desired set of each agent for which it may have changed.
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

#[derive(Clone, Debug)]
pub struct LostNode {
    pub node: NodeName,
    pub compute: ComputeName,
    pub why: String,
}

/// Effects are safe to repeat: the node's name is the provider's idempotency key.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    CreateNode { node: NodeName, provider: String },
    DeleteNode { node: NodeName, provider: String },
}

/// What has changed since the last decision.
#[derive(Default)]
pub(crate) struct Dirty {
    pub runs: BTreeSet<RunId>,
    pub ended: Vec<Run>,
    pub nodes: BTreeSet<NodeName>,
    pub forgotten: Vec<NodeName>,
    pub spans: Vec<NodeSpan>,
    pub lost: Vec<LostNode>,
    pub computes: BTreeSet<ComputeName>,
    pub accounts: BTreeSet<UserName>,
    pub desired: BTreeSet<NodeName>,
    pub to_schedule: BTreeSet<ComputeName>,
    pub scheduled: BTreeSet<ComputeName>,
    pub effects: Vec<Effect>,
}

impl Dirty {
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
        let dirty = std::mem::take(&mut self.dirty);

        let mut runs = dirty.ended;
        runs.extend(dirty.runs.iter().filter_map(|run| self.run(*run).cloned()));
        runs.sort_by_key(|run| run.id);

        let mut nodes = Vec::new();
        for name in &dirty.nodes {
            // `get_mut` takes a node out of the index, so it is called only for a node that has changed.
            let has_changed = self
                .nodes
                .get(name)
                .is_some_and(|node| node.stored.as_ref() != Some(&node.record));
            if has_changed && let Some(node) = self.nodes.get_mut(name) {
                node.stored = Some(node.record.clone());
                nodes.push(node.record.clone());
            }
        }

        let mut computes = Vec::new();
        let mut removed_computes = Vec::new();
        for name in dirty.computes {
            match self.computes.get(&name) {
                Some(compute) => computes.push(compute.record.clone()),
                None => removed_computes.push(name),
            }
        }

        let accounts = dirty
            .accounts
            .iter()
            .map(|user| self.accounts[user].record.clone())
            .collect();
        Changes {
            runs,
            nodes,
            computes,
            accounts,
            removed_nodes: dirty.forgotten,
            removed_computes,
            counters: self.counters,
            spans: dirty.spans,
            lost_nodes: dirty.lost,
            effects: dirty.effects,
            desired: self.desired_sets(&dirty.desired),
            rescheduled: dirty.scheduled.into_iter().collect(),
        }
    }

    /// The desired set of each agent that serves one of `nodes`.
    fn desired_sets(&self, nodes: &BTreeSet<NodeName>) -> Vec<(NodeName, Vec<Assignment>)> {
        let agents: BTreeSet<_> = nodes
            .iter()
            .filter_map(|name| Some(self.nodes.get(name)?.agent()))
            .collect();
        let assignments = |agent| {
            self.with_slices(agent)
                .iter()
                .flat_map(|node| self.assignments(&self.nodes[node]))
                .collect()
        };
        agents
            .into_iter()
            .map(|agent| (agent.clone(), assignments(agent)))
            .collect()
    }

    fn assignments(&self, node: &NodeEntry) -> Vec<Assignment> {
        let discarded = node.record.abandoned.iter().map(|abandoned| Assignment {
            id: Some(AttemptId {
                run: abandoned.run.0,
                number: abandoned.attempt,
                rank: abandoned.rank,
            }),
            discard: true,
            ..Assignment::default()
        });
        node.runs
            .iter()
            .filter_map(|run| self.assignment(node, &self.runs[run]))
            .chain(discarded)
            .collect()
    }

    fn assignment(&self, node: &NodeEntry, run: &Run) -> Option<Assignment> {
        let attempt = run.live_attempt()?;
        let number = attempt.rank_on(&node.record.name)?;
        let rank = &attempt.ranks[number];
        let request = run.request();
        let limits = request
            .map(|request| request.limits(node.record.capacity))
            .unwrap_or_default();

        let has_started = attempt.started_at.is_some() && rank.phase >= Phase::Running;
        // Peers are sent only once the address of every rank is known.
        let peers = if has_started {
            None
        } else {
            attempt
                .ranks
                .iter()
                .map(|peer| peer.contact.clone())
                .collect()
        };

        let instance = if request == Some(Request::OnInstance) {
            self.host_on(node).and_then(Run::live_attempt)
        } else {
            None
        };
        let gpu_owner = instance.map_or(rank, |instance| &instance.ranks[0]);
        let (_, gpus) = gpu_owner.share(request);

        Some(Assignment {
            id: Some(AttemptId {
                run: run.id.0,
                number: run.attempts.len() as u32,
                rank: number as u32,
            }),
            stop: run.stop.is_some() || (attempt.is_winding_down() && !rank.has_ended_by_itself()),
            is_preempted: attempt.is_preempted(),
            is_canceled: run.stop == Some(Stop::Cancel),
            environment_built: rank.environment_built,
            cpu_limit: limits.cpu_millis as f64 / 1000.0,
            memory_limit: limits.memory,
            gpu_uuids: gpus.iter().map(ToString::to_string).collect(),
            shares_gpu: instance.is_some()
                || request.is_some_and(|request| request.fraction().is_some()),
            discard: false,
            has_started,
            node: rank.node.to_string(),
            peers: peers.unwrap_or_default(),
        })
    }
}
