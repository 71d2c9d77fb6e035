//! Noticing that the wall clock has been set.

use runyard_planner::Timestamp;
use rustix::time::{ClockId, clock_gettime};

/// Smaller differences are left to add up, since a clock that NTP slews drifts all the time.
const MIN_JUMP_MILLIS: i64 = 1000;

pub(crate) struct ClockWatch {
    booted_at: i64,
}

impl ClockWatch {
    pub fn start() -> Self {
        Self {
            booted_at: booted_at(),
        }
    }

    /// How far the wall clock has jumped since the last jump, in milliseconds.
    pub fn jump(&mut self) -> Option<i64> {
        let has_jumped = |now: i64| (now - self.booted_at).abs() >= MIN_JUMP_MILLIS;
        if !has_jumped(booted_at()) {
            return None;
        }
        // Measure again: the process may have been paused between reading the two clocks.
        let now = booted_at();
        if !has_jumped(now) {
            return None;
        }
        let jump = now - self.booted_at;
        self.booted_at = now;
        Some(jump)
    }
}

/// Nothing sets this clock, and it goes on while the machine sleeps.
pub(crate) fn steady_millis() -> i64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec * 1000 + time.tv_nsec / 1_000_000
}

fn booted_at() -> i64 {
    runyard_proto::unix_millis() - steady_millis()
}

pub(crate) fn now() -> Timestamp {
    Timestamp(runyard_proto::unix_millis())
}
