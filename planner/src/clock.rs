//! Keeping time limits true when the wall clock is set, and when the scheduler has been paused.

use crate::{Attempt, NodeState, Planner, Timestamp, timers::Timer};

impl Planner {
    /// Shifts timestamps along with the wall clock, so that elapsed and remaining times stay the same.
    pub(crate) fn follow_clock(&mut self, millis: i64) {
        let runs: Vec<_> = self.runs.keys().copied().collect();
        for id in runs {
            let run = self.run_mut(id);
            run.clock_shift += millis;
            if let Some(attempt) = run.live_attempt_mut() {
                shift_attempt(attempt, millis);
            }
        }

        self.postpone_timeouts(millis);
        let nodes: Vec<_> = self.nodes.keys().cloned().collect();
        for name in nodes {
            let node = self.node_mut(&name);
            shift(&mut node.record.idle_since, millis);
            shift(&mut node.record.created_at, millis);
            shift(&mut node.quarantined_until, millis);
        }

        let computes: Vec<_> = self.computes.keys().cloned().collect();
        for name in computes {
            let compute = self.compute_mut(&name);
            for until in compute.pod_backoffs.values_mut() {
                until.0 += millis;
            }
            if let Some(failure) = &mut compute.record.failure {
                failure.retry_at.0 += millis;
            }
            self.dirty.compute(&name);
            self.dirty.to_schedule.insert(name);
        }
    }

    /// Gives silent nodes and stalled uploads `millis` more before they time out.
    pub(crate) fn postpone_timeouts(&mut self, millis: i64) {
        let nodes: Vec<_> = self.nodes.keys().cloned().collect();
        for name in nodes {
            let state = &mut self.node_mut(&name).record.state;
            if let NodeState::Starting { since } | NodeState::Unreachable { since } = state {
                since.0 += millis;
            }
        }
        for id in self.runs.keys() {
            self.timers.postpone(Timer::Stall(*id), millis);
        }
    }
}

fn shift_attempt(attempt: &mut Attempt, millis: i64) {
    attempt.assigned_at.0 += millis;
    shift(&mut attempt.started_at, millis);
    shift(&mut attempt.exited_at, millis);
    shift(&mut attempt.safe_until, millis);
    if let Some((_, deadline)) = &mut attempt.backfill_deadline {
        deadline.0 += millis;
    }
    for rank in &mut attempt.ranks {
        shift(&mut rank.left_at, millis);
    }
}

fn shift(time: &mut Option<Timestamp>, millis: i64) {
    if let Some(time) = time {
        time.0 += millis;
    }
}
