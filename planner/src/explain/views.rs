//! Computes, nodes and queues, as people are shown them.

use runyard_proto as proto;
use runyard_text as text;

use crate::{
    Attempt, Compute, ComputeName, GpuId, Node, NodeName, NodeState, Planner, Run, RunName,
    Timestamp, model::node::NodeEntry, queue::order::QueueIter,
};

pub struct ComputeView {
    pub compute: Compute,
    pub nodes: Vec<NodeView>,
    pub queued_runs: usize,
}

pub struct NodeView {
    pub node: Node,
    pub state: proto::NodeState,
    pub reason: String,
    /// Whether it is draining because it is not fit for work.
    pub is_unready: bool,
    pub runs: Vec<RunName>,
    pub gpus: Vec<proto::GpuState>,
}

/// In place of the name of a run that the reader has no role to see.
const HIDDEN_NAME: &str = "(another workspace)";

/// Says whether the reader may see a workspace's runs.
pub type CanRead<'a> = &'a dyn Fn(&str) -> bool;

impl Run {
    fn name_for(&self, can_read: CanRead) -> &str {
        if can_read(&self.terms.workspace) {
            self.name.as_str()
        } else {
            HIDDEN_NAME
        }
    }

    /// This run's name as it may appear in the reason of `other`, which everyone in the workspace of `other` can read.
    pub(crate) fn name_in_reason_of(&self, other: &Self) -> &str {
        if self.terms.workspace == other.terms.workspace {
            self.name.as_str()
        } else {
            "a run of another workspace"
        }
    }
}

impl Planner {
    pub fn node(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.get(name).map(|node| &node.record)
    }

    /// The nodes that the provider has made, or has been asked for.
    pub fn nodes_from<'a>(&'a self, provider: &'a str) -> impl Iterator<Item = &'a Node> {
        self.nodes
            .values()
            .map(|node| &node.record)
            .filter(move |node| {
                self.provider_of(&node.name)
                    .is_some_and(|name| name == provider)
            })
    }

    pub fn compute_names(&self) -> impl Iterator<Item = &ComputeName> {
        self.computes.keys()
    }

    pub fn view_compute(&self, now: Timestamp, name: &ComputeName) -> Option<ComputeView> {
        self.view_compute_for(now, name, &|_| true)
    }

    pub fn view_compute_for(
        &self,
        now: Timestamp,
        name: &ComputeName,
        can_read: CanRead,
    ) -> Option<ComputeView> {
        let entry = self.computes.get(name)?;
        let releases = self.planned_releases(name);
        let view = |node: &NodeEntry| {
            let release = releases
                .iter()
                .find(|(_, name)| *name == node.record.name)
                .map(|(due, _)| *due);
            let (state, reason) = self.explain_node(now, node, release);
            let runs = self
                .runs_on_machine_of(&node.record.name)
                .map(|run| self.runs[&run].name_for(can_read).into())
                .collect();
            NodeView {
                node: node.record.clone(),
                state,
                reason,
                is_unready: state == proto::NodeState::Draining
                    && !node.record.drained
                    && node.unready.is_some(),
                runs,
                gpus: self.view_gpus(node, can_read),
            }
        };
        let nodes = self.nodes_of(name).map(view).collect();
        Some(ComputeView {
            compute: entry.record.clone(),
            nodes,
            queued_runs: entry.queue.len(),
        })
    }

    fn view_gpus(&self, node: &NodeEntry, can_read: CanRead) -> Vec<proto::GpuState> {
        let users = |gpu: &GpuId| {
            let runs = self
                .holder_of(node, gpu)
                .into_iter()
                .flat_map(|holder| &self.nodes[holder].runs);
            let uses_gpu = |run: &&Run| {
                let mut ranks = run.live_attempt().into_iter().flat_map(Attempt::present);
                ranks.any(|(_, rank)| !rank.has_freed_share && rank.gpus.contains(gpu))
            };
            runs.map(|id| &*self.runs[id])
                .filter(uses_gpu)
                .map(|run| run.name_for(can_read).into())
                .collect()
        };
        let state = |gpu: &GpuId| proto::GpuState {
            uuid: gpu.to_string(),
            runs: users(gpu),
            withheld: self
                .withheld(node, gpu)
                .map(|withheld| withheld.reason.clone())
                .unwrap_or_default(),
        };
        node.record
            .machine
            .iter()
            .flat_map(|machine| &machine.gpus)
            .map(state)
            .collect()
    }

    /// The compute's first `limit` queued runs, in scheduling order.
    pub fn view_queue(
        &self,
        now: Timestamp,
        compute: &ComputeName,
        limit: usize,
        can_read: CanRead,
    ) -> Vec<proto::QueuedRun> {
        let mut queue = QueueIter::new(self, now, [compute]);
        let mut shown = Vec::new();
        while shown.len() < limit
            && let Some((id, group)) = queue.next(self, now)
        {
            let run = &self.runs[&id];
            shown.push(proto::QueuedRun {
                name: run.name_for(can_read).into(),
                owner: group.owner.to_string(),
                queue_settings: Some(proto::QueueSettings {
                    priority: group.priority.into(),
                    spot: group.is_spot,
                }),
                request: group.demand.describe(),
                reason: if can_read(&run.terms.workspace) {
                    self.explain(now, run)
                } else {
                    String::new()
                },
            });
            queue.continue_group(self, now, id, group);
        }
        shown
    }

    fn explain_node(
        &self,
        now: Timestamp,
        node: &NodeEntry,
        release: Option<Timestamp>,
    ) -> (proto::NodeState, String) {
        use proto::NodeState as Shown;
        let name = &node.record.name;
        let has_runs = self.runs_on_machine_of(name).next().is_some();
        match &node.record.state {
            NodeState::Starting { .. } => match &node.pending_reason {
                Some(pending) => (Shown::Starting, pending.why.clone()),
                None => (Shown::Starting, "Its agent has not connected yet.".into()),
            },
            NodeState::Unreachable { .. } | NodeState::Lost => {
                let reason = if self.provider_of(name).is_none() && !has_runs {
                    "Its agent is silent. It takes work again once that connects.".into()
                } else {
                    let left = self.time_left(now, &node.record);
                    format!("Its agent is silent. It is given up in {left}.")
                };
                (Shown::Unreachable, reason)
            }
            NodeState::Releasing { why } => {
                (Shown::Releasing, format!("Being released, since {why}."))
            }
            NodeState::Connected => {
                if let Some(reason) = self.explain_draining(now, node) {
                    (Shown::Draining, reason)
                } else if has_runs {
                    (Shown::Busy, String::new())
                } else if !node.record.abandoned.is_empty() {
                    (Shown::Busy, "Ending an attempt that was given up.".into())
                } else {
                    (Shown::Idle, self.explain_idle(now, node, release))
                }
            }
        }
    }

    fn explain_draining(&self, now: Timestamp, node: &NodeEntry) -> Option<String> {
        if node.record.drained {
            return Some("It takes no work until `runyard compute resume`.".into());
        }
        if let Some(why) = &node.unready {
            return Some(format!("It takes no work: {why}."));
        }
        let quarantine = self.explain_quarantine(now, node)?;
        Some(format!(
            "It {quarantine}. `runyard compute resume` ends that."
        ))
    }

    fn explain_idle(&self, now: Timestamp, node: &NodeEntry, release: Option<Timestamp>) -> String {
        let compute = &self.computes[&node.record.compute];
        if compute.record.policy.is_attached() {
            String::new()
        } else if let Some(due) = release {
            let left = text::seconds(now.seconds_until(due));
            format!("To be released in {left}.")
        } else if compute.queue.is_empty() {
            "Kept to satisfy min_instances.".into()
        } else {
            "Kept for a queued run.".into()
        }
    }

    pub(crate) fn time_left(&self, now: Timestamp, node: &Node) -> String {
        text::seconds(
            self.node_deadline(node)
                .map_or(0, |deadline| now.seconds_until(deadline)),
        )
    }
}
