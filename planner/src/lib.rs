//! Every scheduling decision, as a synchronous state machine with no I/O, clock or randomness.
//!
//! The caller [applies](Planner::apply) any number of inputs, asks the planner to [decide](Planner::decide),
//! makes the returned [`Changes`] durable, and only then acts on them. It decides again no later than
//! [`Planner::next_deadline`].

mod attempts;
mod builds;
mod changes;
mod compute;
mod explain;
mod fit;
mod ids;
mod input;
mod node;
mod nodes;
mod placement;
mod queue;
mod run;
mod runs;
mod scaling;
#[cfg(test)]
mod tests;
mod timers;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    changes::Touched,
    compute::ComputeEntry,
    node::NodeEntry,
    timers::{Timer, Timers},
};
pub use crate::{
    changes::{Changes, Effect},
    compute::{Compute, Policy, ProviderFailure},
    explain::{ComputeView, NodeView},
    fit::{Capacity, Request},
    ids::{ComputeName, EnvironmentKey, GpuId, MachineId, NodeName, RunId, RunName, SessionId, Timestamp},
    input::{Input, Refusal, Report},
    node::{Machine, Node, NodeState},
    run::{Attempt, End, Run, RunKind, Stop},
};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub node_lost_after_seconds: u64,
    pub node_start_timeout_seconds: u64,
    pub build_timeout_seconds: u64,
    /// How many attempts a run gets when the platform fails it.
    pub max_attempts: u32,
}

/// The last ids handed out. Stored, so that none is used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    runs: u64,
    nodes: u64,
}

/// What the store holds for the planner: everything that is live.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub counters: Counters,
    pub computes: Vec<Compute>,
    pub nodes: Vec<Node>,
    pub runs: Vec<Run>,
}

pub struct Planner {
    settings: Settings,
    counters: Counters,
    runs: BTreeMap<RunId, Run>,
    nodes: BTreeMap<NodeName, NodeEntry>,
    computes: BTreeMap<ComputeName, ComputeEntry>,
    /// Set by [`Input::Halt`]: nothing more is placed, and nodes go as they fall idle.
    halting: bool,

    // All that follows is derived from the above.
    /// The build that is under way for an environment on a machine.
    builds: BTreeMap<(MachineId, EnvironmentKey), RunId>,
    /// The command runs that use each environment that needs building.
    environment_users: BTreeMap<EnvironmentKey, BTreeSet<RunId>>,
    taken_gpus: BTreeSet<(MachineId, GpuId)>,
    timers: Timers,
    touched: Touched,
}

impl Planner {
    /// Carries on from stored state. Agents get a fresh grace period, and unconfirmed effects are repeated.
    pub fn restore(now: Timestamp, settings: Settings, snapshot: Snapshot) -> Self {
        let mut planner = Self {
            settings,
            counters: snapshot.counters,
            runs: BTreeMap::new(),
            nodes: BTreeMap::new(),
            computes: BTreeMap::new(),
            halting: false,
            builds: BTreeMap::new(),
            environment_users: BTreeMap::new(),
            taken_gpus: BTreeSet::new(),
            timers: Timers::default(),
            touched: Touched::default(),
        };
        for compute in snapshot.computes {
            planner.touched.to_schedule.insert(compute.name.clone());
            planner.computes.insert(compute.name.clone(), ComputeEntry::new(compute));
        }
        for node in snapshot.nodes {
            planner.restore_node(now, node);
        }
        for run in snapshot.runs {
            planner.restore_run(run);
        }
        planner
    }

    /// The id that the next submitted run will get.
    pub fn next_run_id(&self) -> RunId {
        RunId(self.counters.runs + 1)
    }

    /// A refusal changes nothing.
    pub fn apply(&mut self, now: Timestamp, input: Input) -> Result<(), Refusal> {
        match input {
            Input::Submit { name, compute, request, environment, timeout_seconds } => {
                self.check_submit(compute.clone(), request)?;
                let run = Run::new(self.next_run_id(), name, compute, RunKind::Command(request));
                self.admit(Run { environment, timeout_seconds, ..run });
            }
            Input::Cancel(run) => self.stop_run(now, run, Stop::Cancel),
            Input::PutCompute { name, policy } => self.put_compute(name, policy)?,
            Input::DeleteCompute(name) => self.delete_compute(&name)?,
            Input::Connected { node, session, machine, unready, attempts } => {
                self.connect(now, &node, session, machine)?;
                self.set_unready(&node, unready);
                self.reconcile_attempts(now, &node, attempts);
            }
            Input::Disconnected { node, session } if self.is_current(&node, session) => self.disconnect(now, &node),
            Input::Readiness { node, session, unready } if self.is_current(&node, session) => {
                self.set_unready(&node, unready);
            }
            Input::Reported { node, session, report } if self.is_current(&node, session) => {
                self.report(now, &node, report);
            }
            Input::Disconnected { .. } | Input::Readiness { .. } | Input::Reported { .. } => {}
            Input::NodeFailedToStart { node, error } => self.fail_start(now, &node, error),
            Input::NodeDeleted(node) => self.forget_node(&node),
            Input::Halt { force } => self.halt(now, force)?,
        }
        Ok(())
    }

    /// Acts on passed deadlines, places runs, resizes computes, and hands over all that has changed.
    pub fn decide(&mut self, now: Timestamp) -> Changes {
        self.refresh_timers();
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                Timer::Run(run) => self.expire_run(now, run),
                Timer::Node(node) => self.expire_node(now, &node),
                Timer::Compute(compute) => drop(self.touched.to_schedule.insert(compute)),
            }
        }
        for compute in std::mem::take(&mut self.touched.to_schedule) {
            self.release_surplus(&compute);
            self.place_queued(now, &compute);
            self.resize(now, &compute);
            self.touched.scheduled.insert(compute);
        }
        // What scheduling itself touched is already accounted for.
        self.touched.to_schedule.clear();
        self.refresh_timers();
        self.take_changes()
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.timers.next()
    }

    /// `None` once the run is final.
    pub fn run(&self, id: RunId) -> Option<&Run> {
        self.runs.get(&id)
    }

    pub fn live_run_count(&self) -> usize {
        self.runs.len()
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }
}
