//! Noticing that the wall clock has been set.

use rustix::time::{ClockId, clock_gettime};

/// Less is left to add up, since a clock that is being steered drifts all the time.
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

    /// How far it has jumped since the last jump, in milliseconds.
    pub fn jump(&mut self) -> Option<i64> {
        let has_jumped = |now: &i64| (now - self.booted_at).abs() >= MIN_JUMP_MILLIS;
        // The process may have been paused between reading the two clocks.
        let now = Some(booted_at())
            .filter(has_jumped)
            .map(|_| booted_at())
            .filter(has_jumped)?;
        Some(now - std::mem::replace(&mut self.booted_at, now))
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
