//! Every scheduling decision, as a synchronous state machine with no I/O, clock or randomness.
//!
//! The caller [applies](Planner::apply) any number of inputs, asks the planner to [decide](Planner::decide),
//! makes the returned [`Changes`] durable, and only then acts on them. It decides again no later than
//! [`Planner::next_deadline`].

mod clock;
mod explain;
mod model;
mod nodes;
mod placement;
mod queue;
mod runs;
#[cfg(test)]
mod tests;
mod timers;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use crate::{
    explain::views::{ComputeView, NodeView},
    model::{
        attempt::{Attempt, FailureKind, Interruption, Rank},
        changes::{Changes, Effect, LostNode},
        compute::{Compute, Policy, Pool, ProviderFailure},
        ids::{
            ComputeName, ContentKey, EnvironmentKey, GpuId, MachineId, NodeName, RunId, RunName,
            SessionId, Timestamp, UserName,
        },
        input::{Input, Refusal, Report},
        node::{Abandoned, Machine, Node, NodeState},
        run::{ChildOf, End, Run, RunKind, SchedulingOptions, Stop},
    },
    nodes::{
        pods::{PendingCause, PendingReason, PodBinding, PodEvent, Pods},
        usage::NodeSpan,
    },
    placement::{
        constraints::Constraints,
        fit::{Capacity, Request},
        gpus::GpuKind,
    },
    queue::{
        fair_share::{Account, UserView},
        quotas::Quota,
    },
};
use crate::{
    model::{changes::Dirty, compute::ComputeEntry},
    nodes::index::NodeIndex,
    queue::fair_share::AccountEntry,
    timers::Timers,
};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub node_lost_after_seconds: u64,
    pub node_start_timeout_seconds: u64,
    pub build_timeout_seconds: u64,
    /// How long storing an attempt's results may make no progress.
    pub finalize_timeout_seconds: u64,
    /// How many attempts a run gets when the platform fails it.
    pub max_attempts: u32,
    /// From TERM to KILL.
    pub grace_seconds: u64,
    /// How long a user's oldest run may wait, with nothing moving, before it goes ahead of all others.
    pub queue_patience_seconds: u64,
    pub fair_share_half_life_seconds: u64,
}

/// The last ids handed out. Stored, so that none is used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    runs: u64,
    nodes: u64,
}

impl Counters {
    /// For a restored backup: agents may hold attempts of later runs, whose ids must not be used again.
    pub fn skipping_to(self, now: Timestamp) -> Self {
        Self {
            runs: self.runs.max(now.0.unsigned_abs()),
            ..self
        }
    }
}

/// What the store holds for the planner: everything that is live.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub counters: Counters,
    pub computes: Vec<Compute>,
    pub nodes: Vec<Node>,
    pub runs: Vec<Run>,
    pub accounts: Vec<Account>,
}

pub struct Planner {
    settings: Settings,
    counters: Counters,
    /// Boxed, since a tree that is filled in order is half empty.
    runs: BTreeMap<RunId, Box<Run>>,
    nodes: NodeIndex,
    computes: BTreeMap<ComputeName, ComputeEntry>,
    accounts: BTreeMap<UserName, AccountEntry>,
    /// Set by [`Input::Halt`]: nothing more is placed, and nodes go as they fall idle.
    halting: bool,

    // The remaining fields are derived from those above.
    /// The build that is under way for an environment on a machine.
    builds: BTreeMap<(MachineId, EnvironmentKey), RunId>,
    /// The command runs that use each environment that needs building.
    environment_users: BTreeMap<EnvironmentKey, BTreeSet<RunId>>,
    /// A (parent, child) pair for each live child run.
    children: BTreeSet<(RunId, RunId)>,
    /// The node that uses each taken GPU, wholly or in fractions.
    taken_gpus: BTreeMap<(MachineId, GpuId), NodeName>,
    /// How many ranks of spot runs are on nodes.
    spot_ranks: usize,
    timers: Timers,
    dirty: Dirty,
}

impl Planner {
    /// Carries on from stored state. Agents get a fresh grace period, and unconfirmed effects are repeated.
    pub fn restore(now: Timestamp, settings: Settings, snapshot: Snapshot) -> Self {
        let accounts = snapshot
            .accounts
            .into_iter()
            .map(|record| (record.user.clone(), AccountEntry { record, held: 0 }));
        let mut planner = Self {
            accounts: accounts.collect(),
            settings,
            counters: snapshot.counters,
            runs: BTreeMap::new(),
            nodes: NodeIndex::default(),
            computes: BTreeMap::new(),
            halting: false,
            builds: BTreeMap::new(),
            environment_users: BTreeMap::new(),
            children: BTreeSet::new(),
            taken_gpus: BTreeMap::new(),
            spot_ranks: 0,
            timers: Timers::default(),
            dirty: Dirty::default(),
        };

        for compute in snapshot.computes {
            planner.dirty.to_schedule.insert(compute.name.clone());
            planner
                .computes
                .insert(compute.name.clone(), ComputeEntry::new(compute));
        }
        let (hosts, slices): (Vec<_>, Vec<_>) = snapshot
            .nodes
            .into_iter()
            .partition(|node| node.host.is_none());
        for node in hosts.into_iter().chain(slices) {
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

    /// Takes an id for a run that the planner does not manage. The caller stores the next decision's counters with it.
    pub fn take_run_id(&mut self) -> RunId {
        self.counters.runs += 1;
        RunId(self.counters.runs)
    }

    /// A refused input changes nothing.
    pub fn apply(&mut self, now: Timestamp, input: Input) -> Result<(), Refusal> {
        if self.is_from_stale_session(&input) {
            return Ok(());
        }

        match input {
            Input::Submit {
                name,
                compute,
                request,
                needs,
                terms,
                uses,
                environment,
                timeout_seconds,
                child_of,
            } => {
                let run = Run {
                    needs,
                    terms,
                    uses,
                    environment,
                    timeout_seconds,
                    child_of,
                    ..Run::new(self.next_run_id(), name, compute, RunKind::Command(request))
                };
                self.submit_command(run, request)?;
            }
            Input::SubmitControlled {
                name,
                compute,
                child_of,
                reuses,
                refused,
            } => {
                let kind = RunKind::Controlled { reuses };
                let run = Run {
                    child_of,
                    ..Run::new(self.next_run_id(), name, compute, kind)
                };
                self.submit_controlled(now, run, refused)?;
            }
            Input::Conclude {
                run,
                status,
                reason,
            } => self.conclude_controlled(now, run, status, reason)?,
            Input::Cancel(run) => self.cancel(now, run, None),
            Input::CancelWithReason { run, reason } => self.cancel(now, run, Some(reason)),
            Input::Preempt(run) => self.preempt_on_request(run)?,
            Input::PutCompute { name, policy } => self.put_compute(name, policy)?,
            Input::DeleteCompute(name) => self.delete_compute(&name)?,
            Input::Join {
                node,
                compute,
                machine,
            } => self.join(now, node, compute, machine)?,
            Input::RemoveNode {
                node,
                compute,
                force,
            } => self.remove_node(now, node, compute, force)?,
            Input::Drain {
                node,
                compute,
                drained,
            } => self.drain(node, compute, drained)?,
            // An agent's messages apply to its node's slices too.
            Input::Connected {
                node,
                session,
                machine,
                unready,
                withheld,
                attempts,
            } => {
                self.connect(now, &node, session, machine)?;
                self.set_withheld(&node, withheld);
                for node in self.with_slices(&node) {
                    self.set_unready(&node, unready.clone());
                    self.reconcile_attempts(now, &node, &attempts);
                }
            }
            Input::Disconnected { node, .. } => {
                for node in self.with_slices(&node) {
                    self.disconnect(now, &node);
                }
            }
            Input::Readiness { node, unready, .. } => {
                for node in self.with_slices(&node) {
                    self.set_unready(&node, unready.clone());
                }
            }
            Input::Reported { node, report, .. } => {
                for node in self.with_slices(&node) {
                    self.report(now, &node, report.clone());
                }
            }
            Input::Folders { node, folders, .. } => {
                for node in self.with_slices(&node) {
                    self.set_folders(&node, folders.clone());
                }
            }
            Input::Withheld { node, withheld, .. } => self.set_withheld(&node, withheld),
            Input::Evicted { node, .. } => self.evict(&node),
            Input::NodeFailedToStart { node, error } => self.fail_start(now, &node, error),
            Input::NodeVanished(node) => self.lose_if_unreachable(now, &node),
            Input::Pod { node, news } => self.handle_pod_event(now, &node, news),
            Input::NodeDeleted(node) => self.forget_node(&node),
            Input::ClockJumped { millis } => self.follow_clock(millis),
            Input::Paused { millis } => self.postpone_timeouts(millis),
            Input::Halt { force } => self.halt(now, force)?,
        }
        Ok(())
    }

    /// Whether the input is an agent's message from a session that has ended or been replaced.
    fn is_from_stale_session(&self, input: &Input) -> bool {
        match input {
            Input::Disconnected { node, session }
            | Input::Readiness { node, session, .. }
            | Input::Reported { node, session, .. }
            | Input::Folders { node, session, .. }
            | Input::Withheld { node, session, .. }
            | Input::Evicted { node, session } => !self.is_current(node, *session),
            _ => false,
        }
    }

    /// Acts on passed deadlines, places runs, resizes computes, and hands over all that has changed.
    pub fn decide(&mut self, now: Timestamp) -> Changes {
        self.refresh_timers();
        self.fire_timers(now);

        // First, since removing a node can free GPUs for any compute.
        for compute in self.dirty.to_schedule.clone() {
            self.release_surplus(&compute);
        }

        // The capacity of a released slice is free at once, so computes that were already scheduled get another pass.
        let mut has_new_capacity = true;
        while has_new_capacity {
            has_new_capacity = false;
            let sharers = self.share_machines(now);
            for compute in std::mem::take(&mut self.dirty.to_schedule) {
                if !sharers.contains(&compute) && !self.has_pods(&compute) {
                    self.place_queued(now, std::slice::from_ref(&compute));
                }
                has_new_capacity |= self.resize(now, &compute);
                self.dirty.scheduled.insert(compute);
            }
        }

        // What scheduling itself touched is already accounted for.
        self.dirty.to_schedule.clear();
        self.refresh_timers();
        self.take_changes()
    }

    /// Hands over what inputs have changed, and decides nothing. The effects are repeated after the next restore.
    pub fn stand_still(&mut self) -> Changes {
        Changes {
            effects: Vec::new(),
            ..self.take_changes()
        }
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.timers.next()
    }

    /// `None` once the run is final.
    pub fn run(&self, id: RunId) -> Option<&Run> {
        self.runs.get(&id).map(Box::as_ref)
    }

    pub fn live_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().map(Box::as_ref)
    }

    pub fn live_run_count(&self) -> usize {
        self.runs.len()
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }
}
