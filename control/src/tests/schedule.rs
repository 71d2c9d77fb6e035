use std::time::Duration;

use runyard_proto::{Trigger, trigger::Kind};

use crate::{
    schedule::{Due, due, time_to_sleep},
    trigger::Times,
};

const HOUR: i64 = 3_600_000;

fn hourly(end_time: &str) -> Times {
    let trigger = Trigger {
        kind: Some(Kind::Cron("0 * * * *".into())),
        end_time: end_time.into(),
        ..Trigger::default()
    };
    Times::new(&trigger, 0).unwrap()
}

#[test]
fn a_time_is_due_from_its_moment_until_it_has_been_fired() {
    let times = hourly("");
    assert_eq!(due(&times, 0, HOUR - 1), Due::default());
    assert_eq!(due(&times, 0, HOUR).times, [HOUR]);
    assert_eq!(due(&times, HOUR, HOUR), Due::default());
    assert_eq!(due(&times, HOUR, 3 * HOUR + 1).times, [2 * HOUR, 3 * HOUR]);
}

#[test]
fn a_clock_that_is_set_back_repeats_nothing() {
    assert_eq!(due(&hourly(""), 5 * HOUR, 3 * HOUR), Due::default());
}

#[test]
fn times_before_the_end_are_caught_up_after_it() {
    let times = hourly("1970-01-01T02:00:00");
    assert_eq!(due(&times, 0, 100 * HOUR).times, [HOUR, 2 * HOUR]);
}

#[test]
fn only_the_latest_times_are_caught_up() {
    let at_the_limit = due(&hourly(""), 0, 24 * HOUR);
    assert_eq!(at_the_limit.times.len(), 24);
    assert_eq!(at_the_limit.warning(), None);

    let beyond = due(&hourly(""), 0, 30 * HOUR);
    let latest: Vec<_> = (7..=30).map(|hour| hour * HOUR).collect();
    assert_eq!(beyond.times, latest);
    assert!(beyond.warning().unwrap().contains(" 6 earlier times"));
}

#[test]
fn the_sleep_lasts_until_the_next_time_but_allows_for_a_jump_of_the_clock() {
    assert_eq!(time_to_sleep(Some(1500), 1000), Duration::from_millis(500));
    assert_eq!(time_to_sleep(Some(500), 1000), Duration::ZERO);
    assert_eq!(time_to_sleep(Some(HOUR), 0), Duration::from_secs(30));
    assert_eq!(time_to_sleep(None, 0), Duration::MAX);
}
