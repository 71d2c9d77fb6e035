//! Computes whose nodes are pods. Each is made for one rank of one attempt, and Kubernetes finds it a place.
//!
//! A run stays queued until all its pods are there, so waiting for capacity costs it no attempt.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::{Outcome, OutcomeKind, RunStatus};
use runyard_text as text;
use serde::{Deserialize, Serialize};

use crate::{
    Capacity, ComputeName, End, Node, NodeName, NodeState, Planner, Run, RunId, Timestamp,
    UserName,
    model::node::NodeEntry,
    placement::targets::Target,
    queue::{groups::Group, order::QueueIter, quotas::Holding},
};

/// Long enough for another job that has half its pods to get the capacity.
const MAX_POD_BACKOFF_SECONDS: u64 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pods {
    /// How long some of a run's pods wait for the others.
    pub gang_timeout_seconds: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodBinding {
    pub run: RunId,
    pub attempt: u32,
    /// The first of the pods that were asked for together.
    pub gang: NodeName,
}

/// What the provider has seen of a pod.
#[derive(Clone, Debug, PartialEq)]
pub enum PodEvent {
    /// The pod is pending, and its start timeout does not run.
    Held(PendingReason),
    Placed,
    /// It is about to be taken away, as in "because …".
    Disrupted(String),
    /// The pod has ended, and its agent will send no more reports.
    Ended(Outcome),
}

#[derive(Clone, Debug, PartialEq)]
pub struct PendingReason {
    /// A sentence.
    pub why: String,
    pub cause: PendingCause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PendingCause {
    /// The pod exists, but Kubernetes has no node for it.
    Room,
    /// The namespace will not take the pod.
    Quota,
    /// No other run's end would help.
    Other,
}

/// What has become of the pods that were created for one queued run.
enum GangState {
    /// The run waits for some of them, until the deadline if there is one.
    Waiting { deadline: Option<Timestamp> },
    /// The run has started on them, or has given them back.
    Done,
}

impl Planner {
    pub(crate) fn has_pods(&self, compute: &ComputeName) -> bool {
        self.computes[compute].record.policy.pods.is_some()
    }

    /// Releases the pods that are no longer needed, starts the runs that have all their pods, and asks for more.
    /// Returns the next deadline.
    pub(crate) fn schedule_pods(
        &mut self,
        now: Timestamp,
        compute: &ComputeName,
        pods: Pods,
    ) -> Option<Timestamp> {
        let mut gangs = BTreeMap::<_, Vec<_>>::new();
        for name in self.computes[compute].nodes.clone() {
            let node = &self.nodes[&name];
            if node.is_releasing() || !node.runs.is_empty() {
                continue;
            }
            match self.awaiting(node) {
                Some(run) => gangs.entry(run.id).or_default().push(name),
                None => self.release(&name, "its run no longer needs it"),
            }
        }

        let mut waiting = BTreeSet::new();
        let mut deadlines = Vec::new();
        for (run, nodes) in gangs {
            if let GangState::Waiting { deadline } = self.schedule_gang(now, run, &nodes, pods) {
                waiting.insert(run);
                if let Some(deadline) = deadline {
                    deadlines.push(deadline);
                }
            }
        }

        let entry = self.compute_mut(compute);
        entry.queue.refresh_fronts(now);
        entry.pod_backoffs.retain(|_, until| *until > now);
        deadlines.extend(entry.pod_backoffs.values());
        match &entry.record.failure {
            Some(failure) if failure.retry_at > now => deadlines.push(failure.retry_at),
            _ => self.order_pods(now, compute, &waiting),
        }
        deadlines.into_iter().min()
    }

    /// The queued run for whose next attempt the node was made.
    fn awaiting(&self, node: &NodeEntry) -> Option<&Run> {
        let binding = node.record.purpose.as_ref()?;
        let run = self.run(binding.run)?;
        let is_next_attempt = run.attempts.len() + 1 == binding.attempt as usize;
        (run.live_attempt().is_none() && is_next_attempt).then_some(run)
    }

    /// Starts the run if all its pods are ready, and releases them if it cannot get them all.
    fn schedule_gang(
        &mut self,
        now: Timestamp,
        id: RunId,
        nodes: &[NodeName],
        pods: Pods,
    ) -> GangState {
        let Some(group) = self.runs[&id].group() else {
            return GangState::Done;
        };
        let deadline = self
            .partial_since(nodes)
            .map(|since| since.after(pods.gang_timeout_seconds));
        let why = if nodes.len() < group.demand.nodes as usize {
            "another pod of its run has gone"
        } else if nodes.iter().all(|node| self.nodes[node].takes_work()) {
            let targets = nodes.iter().map(|node| Target {
                node: node.clone(),
                slice: None,
                gpus: Vec::new(),
            });
            self.start(now, id, &group, targets.collect(), None);
            return GangState::Done;
        } else if deadline.is_some_and(|at| at <= now) {
            let compute = self.runs[&id].compute.clone();
            let until = now.after(pods.gang_timeout_seconds.min(MAX_POD_BACKOFF_SECONDS));
            self.compute_mut(&compute).pod_backoffs.insert(id, until);
            "its run did not get all its pods in time"
        } else {
            return GangState::Waiting { deadline };
        };
        for node in nodes {
            self.release(node, why);
        }
        GangState::Done
    }

    /// Since when a gang has had a part of what it needs. Its timeout counts from then.
    fn partial_since(&self, nodes: &[NodeName]) -> Option<Timestamp> {
        let first_connected_at = nodes
            .iter()
            .filter_map(|node| self.nodes[node].record.idle_since)
            .min();
        // Pods that have no node yet count against a quota too, and Kueue gives none to a part of a group.
        let over_quota = nodes
            .iter()
            .filter_map(|node| self.nodes[node].pending_reason.as_ref())
            .filter(|pending| pending.cause == PendingCause::Quota)
            .count();
        let is_split = 0 < over_quota && over_quota < nodes.len();
        if first_connected_at.is_none() && is_split {
            self.nodes[&nodes[0]].record.created_at
        } else {
            first_connected_at
        }
    }

    /// `ordered` are the queued runs whose pods are on their way.
    fn order_pods(&mut self, now: Timestamp, compute: &ComputeName, ordered: &BTreeSet<RunId>) {
        let mut promised = BTreeMap::<UserName, Holding>::new();
        for group in ordered.iter().filter_map(|run| self.runs[run].group()) {
            let promised = promised.entry(group.owner).or_default();
            *promised = *promised + self.least_holding(compute, &group.demand);
        }
        let mut queue = QueueIter::new(self, now, [compute]);
        while let Some((id, group)) = queue.next(self, now) {
            let entry = &self.computes[compute];
            if !ordered.contains(&id) && !entry.pod_backoffs.contains_key(&id) {
                let remaining_quota = self.remaining_quota(compute, &group.owner);
                let wanted = self.least_holding(compute, &group.demand);
                // A limit may have been lowered since it was accepted.
                if group.demand.nodes > entry.record.policy.max_nodes
                    || !remaining_quota.unused().allows(wanted)
                {
                    continue;
                }
                let promised = promised.entry(group.owner.clone()).or_default();
                let is_allowed = remaining_quota.less(*promised).allows(wanted);
                *promised = *promised + wanted;
                if !is_allowed {
                    continue;
                }
                // Smaller runs do not pass it, or it would never find the capacity.
                if self.headroom(compute) < group.demand.nodes as usize {
                    return;
                }
                self.order_gang(now, id, &group);
            }
            queue.continue_group(self, now, id, group);
        }
    }

    fn order_gang(&mut self, now: Timestamp, id: RunId, group: &Group) {
        let compute = self.runs[&id].compute.clone();
        let attempt = self.runs[&id].attempts.len() as u32 + 1;
        let capacity = group.demand.request.need(Capacity {
            cpu_millis: 1000,
            ..Capacity::default()
        });
        let names: Vec<_> = (0..group.demand.nodes)
            .map(|_| self.next_node_name(&compute))
            .collect();
        for name in &names {
            let binding = PodBinding {
                run: id,
                attempt,
                gang: names[0].clone(),
            };
            let record = &self.computes[&compute].record;
            let state = NodeState::Starting { since: now };
            let node = Node {
                capacity,
                purpose: Some(binding),
                ..Node::new(now, name.clone(), record, state)
            };
            self.restore_node(now, node);
        }
    }

    pub(crate) fn handle_pod_event(&mut self, now: Timestamp, name: &NodeName, event: PodEvent) {
        let Some(node) = self.nodes.get(name) else {
            return;
        };
        if node.record.purpose.is_none() || node.is_releasing() {
            return;
        }
        match event {
            PodEvent::Held(reason) => {
                if node.is_starting() && node.pending_reason.as_ref() != Some(&reason) {
                    self.node_mut(name).pending_reason = Some(reason);
                }
            }
            PodEvent::Placed => {
                if node.is_starting() && node.pending_reason.is_some() {
                    let node = self.node_mut(name);
                    node.pending_reason = None;
                    node.record.state = NodeState::Starting { since: now };
                }
            }
            PodEvent::Disrupted(why) => match node.runs.first() {
                Some(&run) => self.vacate(run, name, why),
                None => self.release(name, "its pod is being taken away"),
            },
            PodEvent::Ended(outcome) => self.end_pod(now, name, outcome),
        }
    }

    fn end_pod(&mut self, now: Timestamp, name: &NodeName, outcome: Outcome) {
        let node = &self.nodes[name];
        if let Some(&run) = node.runs.first()
            && let Some(attempt) = self.runs[&run].live_attempt()
            && let Some(number) = attempt.rank_on(name)
        {
            self.end_rank(now, run, number, outcome);
        } else if let Some(run) = self.awaiting(node)
            && outcome.kind() == OutcomeKind::UserFailure
        {
            let end = End::new(now, RunStatus::Failed, outcome.reason);
            self.end_run(now, run.id, end);
        } else {
            let compute = node.record.compute.clone();
            self.note_failure(now, &compute, outcome.reason);
        }
        self.release(name, "its pod has ended");
    }

    pub(crate) fn pods_of<'a>(&'a self, run: &'a Run) -> impl Iterator<Item = &'a NodeEntry> {
        self.nodes_of(&run.compute).filter(|node| {
            let binding = node.record.purpose.as_ref();
            binding.is_some_and(|binding| binding.run == run.id) && !node.is_releasing()
        })
    }

    pub(crate) fn lacks_capacity_for_pods(&self, run: &Run) -> bool {
        self.pods_of(run).next().is_none()
            || self.pods_of(run).any(|node| {
                node.is_starting()
                    && node
                        .pending_reason
                        .as_ref()
                        .is_some_and(|pending| pending.cause != PendingCause::Other)
            })
    }

    /// `None` if its pods have not been asked for.
    pub(crate) fn explain_pods(&self, now: Timestamp, run: &Run) -> Option<String> {
        let entry = &self.computes[&run.compute];
        let timeout = entry.record.policy.pods?.gang_timeout_seconds;
        if let Some(until) = entry.pod_backoffs.get(&run.id) {
            return Some(format!(
                "It did not get all its pods within {}, and has given the others back. It asks again in {}.",
                text::seconds(timeout),
                text::seconds(now.seconds_until(*until))
            ));
        }
        let awaited: Vec<_> = self
            .pods_of(run)
            .filter(|node| !node.takes_work())
            .collect();
        let node = awaited
            .iter()
            .min_by_key(|node| node.pending_reason.is_none())?;
        let name = &node.record.name;
        let reason = match (&node.pending_reason, &node.unready) {
            (Some(pending), _) if node.is_starting() => pending.why.clone(),
            (_, Some(why)) => format!("The pod of {name} takes no work: {why}."),
            _ => {
                let last_failure = entry.describe_last_failure();
                format!("Waiting for the pod of {name} to start.{last_failure}")
            }
        };

        let first_connected_at = self
            .pods_of(run)
            .filter_map(|node| node.record.idle_since)
            .min();
        match first_connected_at {
            Some(at) if run.terms.nodes > 1 => Some(format!(
                "It has {} of its {} pods, and gives them back in {}. {reason}",
                run.terms.nodes as usize - awaited.len(),
                run.terms.nodes,
                text::seconds(now.seconds_until(at.after(timeout)))
            )),
            _ => Some(reason),
        }
    }

    /// Continues the sentence about the place in the queue, for a run whose pods have not been asked for.
    pub(crate) fn explain_pod_limit(&self, now: Timestamp, compute: &ComputeName) -> String {
        let entry = &self.computes[compute];
        match &entry.record.failure {
            Some(failure) if failure.retry_at > now => format!(
                ". A pod could not be started: {}. The next try is in {}.",
                failure.error.trim_end_matches('.'),
                text::seconds(now.seconds_until(failure.retry_at))
            ),
            _ => format!(
                ", which has {} of at most {} (max_instances).",
                entry.nodes.len(),
                text::counted(entry.record.policy.max_nodes, "pod")
            ),
        }
    }
}
