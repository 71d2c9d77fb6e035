//! Keeping time limits true when the wall clock is set, and when the scheduler has been paused.

use crate::{NodeState, Planner, Timestamp, timers::Timer};

impl Planner {
    /// Whatever is under way has then lasted as long as it had, and has as long left.
    pub(crate) fn follow_clock(&mut self, millis: i64) {
        let shift = |time: &mut Timestamp| time.0 += millis;
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            let run = self.run_mut(id);
            run.clock_shift += millis;
            if let Some(attempt) = run.live_attempt_mut() {
                let backfill_deadline = attempt.backfill_deadline.as_mut().map(|(_, at)| at);
                let left = attempt
                    .ranks
                    .iter_mut()
                    .filter_map(|rank| rank.left_at.as_mut());
                let others = [
                    &mut attempt.started_at,
                    &mut attempt.exited_at,
                    &mut attempt.safe_until,
                ]
                .into_iter()
                .flatten();
                others
                    .chain(backfill_deadline)
                    .chain(left)
                    .chain([&mut attempt.assigned_at])
                    .for_each(shift);
            }
        }
        self.shift_silences(millis);
        for name in self
            .nodes
            .values()
            .map(|node| node.record.name.clone())
            .collect::<Vec<_>>()
        {
            let node = self.node_mut(&name);
            let times = [
                &mut node.record.idle_since,
                &mut node.record.created_at,
                &mut node.quarantined_until,
            ];
            times.into_iter().flatten().for_each(shift);
        }
        for name in self.computes.keys().cloned().collect::<Vec<_>>() {
            let compute = self.compute_mut(&name);
            compute.stepped_back.values_mut().for_each(shift);
            compute
                .record
                .failure
                .iter_mut()
                .for_each(|failure| shift(&mut failure.retry_at));
            self.dirty.compute(&name);
            self.dirty.to_schedule.insert(name);
        }
    }

    /// So much of the time for which nodes and attempts have been silent does not count against them.
    pub(crate) fn shift_silences(&mut self, millis: i64) {
        for name in self
            .nodes
            .values()
            .map(|node| node.record.name.clone())
            .collect::<Vec<_>>()
        {
            if let NodeState::Starting { since } | NodeState::Unreachable { since } =
                &mut self.node_mut(&name).record.state
            {
                since.0 += millis;
            }
        }
        for id in self.runs.keys() {
            self.timers.postpone(Timer::Stall(*id), millis);
        }
    }
}
