//! Why things are as they are. Reasons are worked out when read, so that keeping them true costs nothing.

use runyard_proto::{self as proto, Phase, text};

use crate::{
    Compute, ComputeName, Node, NodeState, Planner, Request, Run, RunKind, RunName, Stop, Timestamp, node::NodeEntry,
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
}

impl Planner {
    /// What a live run is doing or waiting for.
    pub fn explain(&self, now: Timestamp, run: &Run) -> String {
        let Some(attempt) = run.live_attempt() else {
            let waiting = run.request().map(|request| self.explain_wait(now, run, request)).unwrap_or_default();
            return match run.attempts.last().and_then(|attempt| attempt.end.as_ref()) {
                Some(end) => format!("{waiting} This is a retry: {}", end.reason),
                None => waiting,
            };
        };
        let node = &attempt.node;
        if let state @ NodeState::Unreachable { .. } = &self.nodes[node].record.state {
            let left = self.time_left(now, state);
            return format!("Node {node} is unreachable. Unless it returns within {left}, this attempt is lost.");
        }
        match (run.stop, attempt.phase, &attempt.build) {
            (_, Phase::Finalizing | Phase::Done, _) => format!("Storing its results from {node}."),
            (Some(Stop::Timeout), ..) => format!("Stopping on {node}, since its time limit has passed."),
            (Some(_), ..) => format!("Stopping on {node}: it gets TERM, and KILL after the grace period."),
            _ if matches!(run.kind, RunKind::Build { .. }) => format!("Building on {node}."),
            (None, Phase::Running, _) => format!("Running on {node}."),
            (None, _, Some((_, build))) if attempt.may_need_build() => {
                format!("Waiting on {node} for {build} to build its environment.")
            }
            (None, ..) => format!("Preparing on {node}."),
        }
    }

    fn explain_wait(&self, now: Timestamp, run: &Run, request: Request) -> String {
        let compute = &run.compute;
        let entry = &self.computes[compute];
        if self.halting {
            return "The scheduler is stopping. The run stays queued until it is started again.".into();
        }
        let place =
            format!("Place {} of {} in the queue of {compute}", entry.queue.place_of(run.id), entry.queue.len());
        let forecast = self.forecast(compute).places.into_iter().find(|(id, _)| *id == run.id);
        match (forecast.map(|(_, node)| node), &entry.record.failure) {
            (Some(Some(node)), _) if self.nodes[&node].is_starting() => format!("Waiting for node {node} to start."),
            (Some(None), Some(failure)) => format!(
                "{place}. A node could not be started: {}. The next try is in {}.",
                failure.error.trim_end_matches('.'),
                text::seconds(now.seconds_until(failure.retry_at)),
            ),
            _ if entry.nodes.is_empty() => {
                format!("{place}, which has max_instances {}.", entry.record.policy.max_nodes)
            }
            _ => format!(
                "{place}, which has {} of at most {}: {}.",
                entry.nodes.len(),
                text::counted(entry.record.policy.max_nodes, "node"),
                text::some_of(self.nodes_of(compute).map(|node| self.explain_obstacle(node, request))),
            ),
        }
    }

    fn explain_obstacle(&self, node: &NodeEntry, request: Request) -> String {
        let name = &node.record.name;
        match (&node.record.state, &node.unready) {
            (NodeState::Starting { .. }, _) => return format!("{name} is starting for runs ahead of it"),
            (NodeState::Unreachable { .. }, _) => return format!("{name} is unreachable"),
            (NodeState::Releasing { .. }, _) => return format!("{name} is being released"),
            (NodeState::Connected, Some(why)) => return format!("{name} takes no work ({why})"),
            (NodeState::Connected, None) => {}
        }
        let holders = node.runs.iter().map(|run| &self.runs[run]).filter(|run| run.request().is_some());
        let holders = text::some_of(holders.map(|run| run.name.as_str()));
        match (node.room.fit(request), self.real_room(node).fit(request)) {
            (_, Ok(())) => format!("{name} is kept for a larger run ahead of it"),
            (Ok(()), Err(_)) => format!("{name} shares its machine's GPUs, which other runs hold"),
            (Err(shortfall), _) if holders.is_empty() => format!("{name} has only {}", shortfall.describe().1),
            (Err(_), _) => format!("{name} is held by {holders}"),
        }
    }

    pub fn compute_names(&self) -> impl Iterator<Item = &ComputeName> {
        self.computes.keys()
    }

    pub fn view_compute(&self, now: Timestamp, name: &ComputeName) -> Option<ComputeView> {
        let entry = self.computes.get(name)?;
        let releases = self.planned_releases(name);
        let view = |node: &NodeEntry| {
            let release = releases.iter().find(|(_, name)| *name == node.record.name).map(|(due, _)| *due);
            let (state, reason) = self.explain_node(now, node, release);
            let runs = node.runs.iter().map(|run| self.runs[run].name.clone()).collect();
            NodeView { node: node.record.clone(), state, reason, runs }
        };
        let nodes = self.nodes_of(name).map(view).collect();
        Some(ComputeView { compute: entry.record.clone(), nodes, queued_runs: entry.queue.len() })
    }

    fn explain_node(&self, now: Timestamp, node: &NodeEntry, release: Option<Timestamp>) -> (proto::NodeState, String) {
        use proto::NodeState as Shown;
        let state = &node.record.state;
        match (state, &node.unready, release) {
            (NodeState::Starting { .. }, ..) => (Shown::Starting, "Its agent has not connected yet.".into()),
            (NodeState::Unreachable { .. }, ..) => {
                (Shown::Unreachable, format!("Its agent is silent. It is given up in {}.", self.time_left(now, state)))
            }
            (NodeState::Releasing { why }, ..) => (Shown::Releasing, format!("Being released, since {why}.")),
            (_, Some(why), _) => (Shown::Draining, format!("It takes no work: {why}.")),
            _ if !node.runs.is_empty() => (Shown::Busy, String::new()),
            (.., Some(due)) => (Shown::Idle, format!("To be released in {}.", text::seconds(now.seconds_until(due)))),
            _ if self.computes[&node.record.compute].queue.is_empty() => {
                (Shown::Idle, "Kept to satisfy min_instances.".into())
            }
            _ => (Shown::Idle, "Kept for a queued run.".into()),
        }
    }

    fn time_left(&self, now: Timestamp, state: &NodeState) -> String {
        text::seconds(self.node_deadline(state).map_or(0, |deadline| now.seconds_until(deadline)))
    }
}
