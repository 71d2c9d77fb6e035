//! Which times of a schedule are due, and when to look again.

use std::{collections::VecDeque, time::Duration};

use crate::trigger::Times;

/// Limits the runs for times that passed while no scheduler ran. A week of a schedule for every
/// minute must not flood the queue.
const MAX_CATCH_UP_RUNS: usize = 24;

/// Times are by the wall clock, which can jump.
const MAX_SLEEP: Duration = Duration::from_secs(30);

#[derive(Debug, Default, PartialEq)]
pub struct Due {
    /// The times to fire, earliest first.
    pub times: VecDeque<i64>,
    /// How many earlier times were beyond the catch-up limit.
    pub skipped: usize,
}

impl Due {
    /// For the first run that is fired.
    pub fn warning(&self) -> Option<String> {
        let skipped = self.skipped;
        if skipped == 0 {
            return None;
        }
        Some(format!(
            "the scheduler was down, and {skipped} earlier times of this schedule were left out"
        ))
    }
}

pub fn due(times: &Times, fired_until: i64, now: i64) -> Due {
    let mut due = Due::default();
    for time in times.between(fired_until, now) {
        due.times.push_back(time);
        if due.times.len() > MAX_CATCH_UP_RUNS {
            due.times.pop_front();
            due.skipped += 1;
        }
    }
    due
}

/// `next` is the earliest unfired time of any schedule. Without one, the sleep has no end.
pub fn time_to_sleep(next: Option<i64>, now: i64) -> Duration {
    match next {
        Some(next) => Duration::from_millis((next - now).max(0) as u64).min(MAX_SLEEP),
        None => Duration::MAX,
    }
}
