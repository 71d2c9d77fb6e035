//! When the planner next has something to do. No deadline is stored: each follows from state, or starts afresh.

use std::collections::{BTreeMap, BTreeSet};

use crate::{ComputeName, Node, NodeName, NodeState, Planner, RunId, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Run(RunId),
    /// Postponed by every report from an attempt that is storing its results.
    Stall(RunId),
    Node(NodeName),
    Quarantine(NodeName),
    Compute(ComputeName),
}

#[derive(Default)]
pub(crate) struct Timers {
    by_timer: BTreeMap<Timer, Timestamp>,
    by_time: BTreeSet<(Timestamp, Timer)>,
}

impl Timers {
    pub fn set(&mut self, timer: Timer, deadline: Option<Timestamp>) {
        if let Some(old) = self.by_timer.remove(&timer) {
            self.by_time.remove(&(old, timer.clone()));
        }
        if let Some(deadline) = deadline {
            self.by_timer.insert(timer.clone(), deadline);
            self.by_time.insert((deadline, timer));
        }
    }

    pub fn postpone(&mut self, timer: Timer, millis: i64) {
        let later = self
            .by_timer
            .get(&timer)
            .map(|deadline| Timestamp(deadline.0 + millis));
        self.set(timer, later);
    }

    pub fn next(&self) -> Option<Timestamp> {
        self.by_time.first().map(|(deadline, _)| *deadline)
    }

    pub fn pop_due(&mut self, now: Timestamp) -> Option<Timer> {
        let (deadline, timer) = self.by_time.first()?;
        if *deadline > now {
            return None;
        }
        let timer = timer.clone();
        self.set(timer.clone(), None);
        Some(timer)
    }
}

impl Planner {
    /// A compute's own timer is set when it is resized.
    pub(crate) fn refresh_timers(&mut self) {
        for id in &self.dirty.runs {
            let deadline = self.runs.get(id).and_then(|run| run.next_event());
            self.timers.set(Timer::Run(*id), deadline);
        }
        for name in &self.dirty.nodes {
            let node = self.nodes.get(name);
            let deadline = node.and_then(|node| self.node_deadline(&node.record));
            let quarantine_end = node.and_then(|node| node.quarantined_until);
            self.timers.set(Timer::Node(name.clone()), deadline);
            self.timers
                .set(Timer::Quarantine(name.clone()), quarantine_end);
        }
    }

    pub(crate) fn fire_timers(&mut self, now: Timestamp) {
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                Timer::Run(run) => self.expire_run(now, run),
                Timer::Stall(run) => self.give_up_finalizing(now, run),
                Timer::Node(node) => self.expire_node(now, &node),
                Timer::Quarantine(node) => {
                    if self.nodes.contains_key(&node) {
                        self.set_quarantine(&node, None);
                    }
                }
                Timer::Compute(compute) => {
                    self.dirty.to_schedule.insert(compute);
                }
            }
        }
    }

    /// When a node is given up, if it stays as it is.
    pub(crate) fn node_deadline(&self, node: &Node) -> Option<Timestamp> {
        match node.state {
            NodeState::Starting { .. } if self.nodes[&node.name].pending_reason.is_some() => None,
            NodeState::Starting { since } => Some(since.after(self.start_timeout(&node.name))),
            NodeState::Unreachable { since } => {
                Some(since.after(self.settings.node_lost_after_seconds))
            }
            NodeState::Connected | NodeState::Lost | NodeState::Releasing { .. } => None,
        }
    }
}
