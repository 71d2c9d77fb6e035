//! Computes, nodes and queues, as people are shown them.

use runyard_proto::{self as proto, text};

use crate::{
    Compute, ComputeName, GpuId, Node, NodeName, NodeState, Planner, Run, RunName, Timestamp,
    node::NodeEntry, order::QueueIter,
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

    /// For a reason of the other run's, which all of its workspace can read.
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

    /// Those that the provider has made, or has been asked for.
    pub fn nodes_from<'a>(&'a self, provider: &'a str) -> impl Iterator<Item = &'a Node> {
        self.nodes
            .values()
            .map(|node| &node.record)
            .filter(move |node| {
                self.provider_of(&node.name)
                    .is_some_and(|it| it == provider)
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
            let has_it = |run: &&Run| {
                run.live_attempt().is_some_and(|it| {
                    it.present()
                        .any(|(_, it)| !it.has_freed_share && it.gpus.contains(gpu))
                })
            };
            runs.map(|id| &*self.runs[id])
                .filter(has_it)
                .map(|run| run.name_for(can_read).into())
                .collect()
        };
        let state = |gpu: &GpuId| proto::GpuState {
            uuid: gpu.to_string(),
            runs: users(gpu),
            withheld: self
                .withheld(node, gpu)
                .map(|it| it.reason.clone())
                .unwrap_or_default(),
        };
        node.record
            .machine
            .iter()
            .flat_map(|machine| &machine.gpus)
            .map(state)
            .collect()
    }

    /// Its first runs, in the order in which they are offered room.
    pub fn view_queue(
        &self,
        now: Timestamp,
        compute: &ComputeName,
        most: usize,
        can_read: CanRead,
    ) -> Vec<proto::QueuedRun> {
        let (mut turns, mut shown) = (QueueIter::new(self, now, [compute]), Vec::new());
        while let Some((id, group)) = turns.next(self, now).filter(|_| shown.len() < most) {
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
            turns.go_on(self, now, id, group);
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
        let state = &node.record.state;
        let is_attached = self.policy_of(&node.record.name).is_attached();
        let has_runs = self.runs_on_machine_of(&node.record.name).next().is_some();
        match (state, &node.unready, release) {
            (NodeState::Unreachable { .. } | NodeState::Lost, ..)
                if self.provider_of(&node.record.name).is_none() && !has_runs =>
            {
                (
                    Shown::Unreachable,
                    "Its agent is silent. It takes work again once that connects.".into(),
                )
            }
            (NodeState::Starting { .. }, ..) if let Some(hold) = &node.hold => {
                (Shown::Starting, hold.why.clone())
            }
            (NodeState::Starting { .. }, ..) => {
                (Shown::Starting, "Its agent has not connected yet.".into())
            }
            (NodeState::Unreachable { .. } | NodeState::Lost, ..) => (
                Shown::Unreachable,
                format!(
                    "Its agent is silent. It is given up in {}.",
                    self.time_left(now, &node.record)
                ),
            ),
            (NodeState::Releasing { why }, ..) => {
                (Shown::Releasing, format!("Being released, since {why}."))
            }
            _ if node.record.drained => (
                Shown::Draining,
                "It takes no work until `runyard compute resume`.".into(),
            ),
            (_, Some(why), _) => (Shown::Draining, format!("It takes no work: {why}.")),
            _ if let Some(rest) = self.explain_rest(now, node) => (
                Shown::Draining,
                format!("It {rest}. `runyard compute resume` ends that."),
            ),
            _ if has_runs => (Shown::Busy, String::new()),
            _ if !node.record.abandoned.is_empty() => {
                (Shown::Busy, "Ending an attempt that was given up.".into())
            }
            _ if is_attached => (Shown::Idle, String::new()),
            (.., Some(due)) => (
                Shown::Idle,
                format!(
                    "To be released in {}.",
                    text::seconds(now.seconds_until(due))
                ),
            ),
            _ if self.computes[&node.record.compute].queue.is_empty() => {
                (Shown::Idle, "Kept to satisfy min_instances.".into())
            }
            _ => (Shown::Idle, "Kept for a queued run.".into()),
        }
    }

    pub(crate) fn time_left(&self, now: Timestamp, node: &Node) -> String {
        text::seconds(
            self.node_deadline(node)
                .map_or(0, |deadline| now.seconds_until(deadline)),
        )
    }
}
