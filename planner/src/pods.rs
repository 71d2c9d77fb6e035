//! Computes whose nodes are pods. Each is made for one rank of one attempt, and Kubernetes finds it a place.
//!
//! A run stays queued until all its pods are there, so waiting for room costs it no attempt.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::{Outcome, OutcomeKind, RunStatus, text};
use serde::{Deserialize, Serialize};

use crate::{
    Capacity, ComputeName, End, Node, NodeName, NodeState, Planner, Run, RunId, Timestamp,
    UserName, node::NodeEntry, order::QueueIter, queue::Group, quotas::Holding, targets::Target,
};

/// Long enough for another job that has half its pods to get the room.
const MAX_STEP_BACK_SECONDS: u64 = 60;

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
    /// It has no place yet, and its start timeout does not run.
    Held(PendingReason),
    Placed,
    /// It is about to be taken away, as in "because …".
    Disrupted(String),
    /// Its agent will say no more.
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
    /// The pod is there, but has no node.
    Room,
    /// The namespace will not take the pod.
    Quota,
    /// No other run's end would help.
    Other,
}

impl Planner {
    pub(crate) fn has_pods(&self, compute: &ComputeName) -> bool {
        self.computes[compute].record.policy.pods.is_some()
    }

    /// Releases the pods that have served, starts the runs that have all theirs, and asks for more.
    /// Returns when to look again.
    pub(crate) fn serve_pods(
        &mut self,
        now: Timestamp,
        compute: &ComputeName,
        pods: Pods,
    ) -> Option<Timestamp> {
        let mut gangs = BTreeMap::<_, Vec<_>>::new();
        for name in self.computes[compute].nodes.clone() {
            let node = &self.nodes[&name];
            match self.awaiting(node) {
                _ if node.is_releasing() || !node.runs.is_empty() => {}
                Some(run) => gangs.entry(run.id).or_default().push(name),
                None => self.release(&name, "its run no longer needs it"),
            }
        }
        let mut deadlines = Vec::new();
        gangs.retain(|run, nodes| {
            let waits_until = self.serve_gang(now, *run, nodes, pods);
            deadlines.extend(waits_until.flatten());
            waits_until.is_some()
        });
        let entry = self.compute_mut(compute);
        entry.queue.refresh_fronts(now);
        entry.stepped_back.retain(|_, until| *until > now);
        deadlines.extend(entry.stepped_back.values());
        match entry
            .record
            .failure
            .as_ref()
            .filter(|failure| failure.retry_at > now)
        {
            Some(failure) => deadlines.push(failure.retry_at),
            None => self.order_pods(now, compute, &gangs.into_keys().collect()),
        }
        deadlines.into_iter().min()
    }

    /// The queued run for whose next attempt the node was made.
    fn awaiting(&self, node: &NodeEntry) -> Option<&Run> {
        let purpose = node.record.purpose.as_ref()?;
        let run = self.run(purpose.run)?;
        (run.live_attempt().is_none() && run.attempts.len() + 1 == purpose.attempt as usize)
            .then_some(run)
    }

    /// `None` if the run waits for these nodes no longer. Otherwise, until when it will.
    fn serve_gang(
        &mut self,
        now: Timestamp,
        id: RunId,
        nodes: &[NodeName],
        pods: Pods,
    ) -> Option<Option<Timestamp>> {
        let group = self.runs[&id].group()?;
        let first_came_at = nodes
            .iter()
            .filter_map(|node| self.nodes[node].record.idle_since)
            .min();
        // Pods that have no node yet count against a quota too, and Kueue gives none to a part of a group.
        let is_over_quota = |node: &&NodeName| {
            self.nodes[*node]
                .hold
                .as_ref()
                .is_some_and(|it| it.cause == PendingCause::Quota)
        };
        let is_split = (1..nodes.len()).contains(&nodes.iter().filter(is_over_quota).count());
        let split_at = self.nodes[&nodes[0]].record.created_at.filter(|_| is_split);
        let deadline = first_came_at
            .or(split_at)
            .map(|at| at.after(pods.gang_timeout_seconds));
        let why = if nodes.len() < group.demand.nodes as usize {
            "another pod of its run has gone"
        } else if nodes.iter().all(|node| self.nodes[node].takes_work()) {
            let targets = nodes.iter().map(|node| Target {
                node: node.clone(),
                slice: None,
                gpus: Vec::new(),
            });
            self.start(now, id, &group, targets.collect(), None);
            return None;
        } else if deadline.is_some_and(|at| at <= now) {
            let until = now.after(pods.gang_timeout_seconds.min(MAX_STEP_BACK_SECONDS));
            self.compute_mut(&self.runs[&id].compute.clone())
                .stepped_back
                .insert(id, until);
            "its run did not get all its pods in time"
        } else {
            return Some(deadline);
        };
        nodes.iter().for_each(|node| self.release(node, why));
        None
    }

    /// `ordered` are the queued runs whose pods are on their way.
    fn order_pods(&mut self, now: Timestamp, compute: &ComputeName, ordered: &BTreeSet<RunId>) {
        let mut promised = BTreeMap::<UserName, Holding>::new();
        for group in ordered.iter().filter_map(|run| self.runs[run].group()) {
            let promised = promised.entry(group.owner).or_default();
            *promised = *promised + self.least_holding(compute, &group.demand);
        }
        let mut turns = QueueIter::new(self, now, [compute]);
        while let Some((id, group)) = turns.next(self, now) {
            let entry = &self.computes[compute];
            if !ordered.contains(&id) && !entry.stepped_back.contains_key(&id) {
                let (allowance, wanted) = (
                    self.allowance(compute, &group.owner),
                    self.least_holding(compute, &group.demand),
                );
                // A limit may have been lowered since it was accepted.
                if group.demand.nodes > entry.record.policy.max_nodes
                    || !allowance.untouched().allows(wanted)
                {
                    continue;
                }
                let promised = promised.entry(group.owner.clone()).or_default();
                let is_allowed = allowance.less(*promised).allows(wanted);
                *promised = *promised + wanted;
                if !is_allowed {
                    continue;
                }
                // Smaller runs do not pass it, or it would never find the room.
                if self.headroom(compute) < group.demand.nodes as usize {
                    return;
                }
                self.order_gang(now, id, &group);
            }
            turns.go_on(self, now, id, group);
        }
    }

    fn order_gang(&mut self, now: Timestamp, id: RunId, group: &Group) {
        let (compute, attempt) = (
            self.runs[&id].compute.clone(),
            self.runs[&id].attempts.len() as u32 + 1,
        );
        let capacity = group.demand.request.need(Capacity {
            cpu_millis: 1000,
            ..Capacity::default()
        });
        let names: Vec<_> = (0..group.demand.nodes)
            .map(|_| self.next_node_name(&compute))
            .collect();
        for name in &names {
            let node = Node::new(
                now,
                name.clone(),
                &self.computes[&compute].record,
                NodeState::Starting { since: now },
            );
            let purpose = Some(PodBinding {
                run: id,
                attempt,
                gang: names[0].clone(),
            });
            self.restore_node(
                now,
                Node {
                    capacity,
                    purpose,
                    ..node
                },
            );
        }
    }

    pub(crate) fn hear_of_pod(&mut self, now: Timestamp, name: &NodeName, news: PodEvent) {
        let Some(node) = self
            .nodes
            .get(name)
            .filter(|it| it.record.purpose.is_some() && !it.is_releasing())
        else {
            return;
        };
        let (placed, queued) = (
            node.runs.first().copied(),
            self.awaiting(node).map(|run| run.id),
        );
        match (news, placed) {
            (PodEvent::Held(hold), _)
                if node.is_starting() && node.hold.as_ref() != Some(&hold) =>
            {
                self.node_mut(name).hold = Some(hold);
            }
            (PodEvent::Placed, _) if node.is_starting() && node.hold.is_some() => {
                let node = self.node_mut(name);
                (node.hold, node.record.state) = (None, NodeState::Starting { since: now });
            }
            (PodEvent::Held(_) | PodEvent::Placed, _) => {}
            (PodEvent::Disrupted(why), Some(run)) => self.vacate(run, name, why),
            (PodEvent::Disrupted(_), None) => self.release(name, "its pod is being taken away"),
            (PodEvent::Ended(outcome), _) => {
                let compute = node.record.compute.clone();
                match (
                    placed.and_then(|run| {
                        Some((run, self.runs[&run].live_attempt()?.rank_on(name)?))
                    }),
                    queued,
                ) {
                    (Some((run, number)), _) => self.end_rank(now, run, number, outcome),
                    (_, Some(run)) if outcome.kind() == OutcomeKind::UserFailure => {
                        self.end_run(now, run, End::new(now, RunStatus::Failed, outcome.reason));
                    }
                    _ => self.note_failure(now, &compute, outcome.reason),
                }
                self.release(name, "its pod has ended");
            }
        }
    }

    pub(crate) fn pods_of<'a>(&'a self, run: &'a Run) -> impl Iterator<Item = &'a NodeEntry> {
        let is_its = |node: &&NodeEntry| {
            node.record
                .purpose
                .as_ref()
                .is_some_and(|it| it.run == run.id)
        };
        self.nodes_of(&run.compute)
            .filter(move |node| is_its(node) && !node.is_releasing())
    }

    pub(crate) fn lacks_room_for_pods(&self, run: &Run) -> bool {
        self.pods_of(run).next().is_none()
            || self.pods_of(run).any(|node| {
                node.is_starting()
                    && node
                        .hold
                        .as_ref()
                        .is_some_and(|it| it.cause != PendingCause::Other)
            })
    }

    /// `None` if its pods have not been asked for.
    pub(crate) fn explain_pods(&self, now: Timestamp, run: &Run) -> Option<String> {
        let entry = &self.computes[&run.compute];
        let timeout = entry.record.policy.pods?.gang_timeout_seconds;
        if let Some(until) = entry.stepped_back.get(&run.id) {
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
        let node = awaited.iter().min_by_key(|node| node.hold.is_none())?;
        let last = entry
            .record
            .failure
            .as_ref()
            .map(|it| it.error.trim_end_matches('.'));
        let last = last.map(|error| format!(" The last could not be started: {error}."));
        let own = match (&node.hold, &node.unready) {
            (Some(hold), _) if node.is_starting() => hold.why.clone(),
            (_, Some(why)) => format!("The pod of {} takes no work: {why}.", node.record.name),
            _ => format!(
                "Waiting for the pod of {} to start.{}",
                node.record.name,
                last.unwrap_or_default()
            ),
        };
        let first_came_at = self
            .pods_of(run)
            .filter_map(|node| node.record.idle_since)
            .min();
        Some(
            first_came_at
                .filter(|_| run.terms.nodes > 1)
                .map_or(own.clone(), |at| {
                    format!(
                        "It has {} of its {} pods, and gives them back in {}. {own}",
                        run.terms.nodes as usize - awaited.len(),
                        run.terms.nodes,
                        text::seconds(now.seconds_until(at.after(timeout)))
                    )
                }),
        )
    }

    /// For a run whose pods have not been asked for, after its place in the queue.
    pub(crate) fn explain_pod_limit(&self, now: Timestamp, compute: &ComputeName) -> String {
        let entry = &self.computes[compute];
        match entry
            .record
            .failure
            .as_ref()
            .filter(|failure| failure.retry_at > now)
        {
            Some(failure) => format!(
                ". A pod could not be started: {}. The next try is in {}.",
                failure.error.trim_end_matches('.'),
                text::seconds(now.seconds_until(failure.retry_at))
            ),
            None => format!(
                ", which has {} of at most {} (max_instances).",
                entry.nodes.len(),
                text::counted(entry.record.policy.max_nodes, "pod")
            ),
        }
    }
}
