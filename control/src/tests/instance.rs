use std::time::Duration;

use runyard_proto::{Activity, Instance, PowerSchedule, Trigger, trigger::Kind};
use serde_json::{Value, json};

use super::at;
use crate::instance::{
    End, Failure, IdleLimit, MAX_PAUSE, Runs, Sample, Sampler, Step, Switch, scheduled,
};

const HOUR: i64 = 3_600_000;

const OFF: Runs = Runs {
    wanted: "",
    live: "",
    stops_after_jobs: false,
};
const STARTING: Runs = Runs { wanted: "a", ..OFF };
const RUNNING: Runs = Runs {
    live: "a",
    ..STARTING
};
const STOPPING: Runs = Runs {
    wanted: "",
    ..RUNNING
};
const RESTARTING: Runs = Runs {
    wanted: "b",
    ..RUNNING
};

fn daily(switch: Switch, hour: u32) -> PowerSchedule {
    let trigger = Trigger {
        kind: Some(Kind::Cron(format!("0 {hour} * * *"))),
        ..Trigger::default()
    };
    PowerSchedule {
        stops: switch == Switch::Stop,
        trigger: Some(trigger),
        disabled: false,
    }
}

fn with_schedules(schedules: [PowerSchedule; 2]) -> Instance {
    Instance {
        schedules: schedules.into(),
        ..Instance::default()
    }
}

#[test]
fn only_the_latest_schedule_time_that_has_passed_counts() {
    let instance = with_schedules([daily(Switch::Start, 8), daily(Switch::Stop, 18)]);
    let due = |until, now| scheduled(&instance, until, now).due;
    assert_eq!(due(0, 8 * HOUR - 1), None);
    assert_eq!(due(0, 8 * HOUR), Some(Switch::Start));
    assert_eq!(due(8 * HOUR, 9 * HOUR), None);
    assert_eq!(due(0, 19 * HOUR), Some(Switch::Stop));
    assert_eq!(due(0, (24 + 9) * HOUR), Some(Switch::Start));
}

#[test]
fn a_stop_wins_over_a_start_at_the_same_time() {
    let mut instance = with_schedules([daily(Switch::Start, 8), daily(Switch::Stop, 8)]);
    assert_eq!(scheduled(&instance, 0, 9 * HOUR).due, Some(Switch::Stop));
    instance.schedules.reverse();
    assert_eq!(scheduled(&instance, 0, 9 * HOUR).due, Some(Switch::Stop));
}

#[test]
fn disabled_and_invalid_schedules_are_passed_over() {
    let disabled = PowerSchedule {
        disabled: true,
        ..daily(Switch::Stop, 9)
    };
    for ignored in [disabled, daily(Switch::Stop, 99)] {
        let instance = with_schedules([ignored, daily(Switch::Start, 8)]);
        assert_eq!(scheduled(&instance, 0, 10 * HOUR).due, Some(Switch::Start));
    }
}

#[test]
fn a_pause_ends_at_the_next_schedule_time() {
    let instance = with_schedules([daily(Switch::Start, 8), daily(Switch::Stop, 18)]);
    let max_pause = |now| scheduled(&instance, now, now).max_pause;
    assert_eq!(max_pause(8 * HOUR - 200), Duration::from_millis(200));
    assert_eq!(max_pause(8 * HOUR), MAX_PAUSE);
    assert_eq!(scheduled(&Instance::default(), 0, 0).max_pause, MAX_PAUSE);
}

#[test]
fn a_new_run_starts_only_once_the_last_has_ended() {
    assert_eq!(OFF.next_step(false), Step::StayOff);
    assert_eq!(STARTING.next_step(false), Step::Start);
    for runs in [RUNNING, STOPPING, RESTARTING] {
        assert_eq!(runs.next_step(false), Step::Follow);
    }
    assert!(RUNNING.is_live_run_wanted());
    assert!(!STOPPING.is_live_run_wanted());
    assert!(!RESTARTING.is_live_run_wanted());
}

#[test]
fn a_scheduled_stop_waits_for_the_jobs() {
    let due_to_stop = |runs| Runs {
        stops_after_jobs: true,
        ..runs
    };
    assert_eq!(due_to_stop(RUNNING).next_step(true), Step::Follow);
    assert_eq!(due_to_stop(RUNNING).next_step(false), Step::SwitchOff);
    assert_eq!(due_to_stop(STARTING).next_step(false), Step::SwitchOff);
    assert_eq!(due_to_stop(OFF).next_step(false), Step::StayOff);
}

#[test]
fn jobs_are_canceled_by_a_stop_but_not_by_a_restart() {
    assert!(STOPPING.cancels_job(false));
    assert!(!STOPPING.cancels_job(true));
    assert!(!RUNNING.cancels_job(false));
    assert!(!RESTARTING.cancels_job(false));
}

fn end(switches_off: bool, failure: Option<&str>) -> End {
    End {
        switches_off,
        failure: failure.map(Into::into),
    }
}

#[test]
fn a_run_that_ends_unasked_switches_its_instance_off() {
    assert_eq!(RUNNING.end_of_live_run(None), end(true, None));
    assert_eq!(STOPPING.end_of_live_run(None), end(false, None));
    assert_eq!(RESTARTING.end_of_live_run(None), end(false, None));
}

#[test]
fn a_restart_goes_on_after_a_failure_unless_the_home_is_unsaved() {
    let crash = || Some(Failure::Other("crash".into()));
    assert_eq!(RUNNING.end_of_live_run(crash()), end(true, Some("crash")));
    assert_eq!(STOPPING.end_of_live_run(crash()), end(false, Some("crash")));
    assert_eq!(RESTARTING.end_of_live_run(crash()), end(false, None));

    let unsaved = Some(Failure::HomeUnsaved("full".into()));
    assert_eq!(
        RESTARTING.end_of_live_run(unsaved),
        end(false, Some("full"))
    );
}

fn activity(cpu_milliseconds: u64, written_bytes: u64, gpu_percent: u32) -> Activity {
    Activity {
        cpu_milliseconds,
        written_bytes,
        gpu_percent,
    }
}

fn kernel(execution_state: &str, last_activity: &str) -> Value {
    json!({"execution_state": execution_state, "last_activity": last_activity})
}

/// Compares with a sample of ten seconds before, which had used one second of CPU.
fn shows_use(later: Activity, sessions: &[Value]) -> bool {
    let mut sampler = Sampler::default();
    let earlier = Sample::new(at(0), activity(1000, 0, 0), &[kernel("idle", "9:00")]);
    sampler.record(Some(earlier));
    sampler.record(Some(Sample::new(at(10), later, sessions)))
}

#[test]
fn use_of_the_cpu_the_disk_or_a_gpu_counts_above_a_threshold() {
    let idle = [kernel("idle", "9:00")];
    assert!(!shows_use(activity(1500, 1000 << 10, 5), &idle));
    assert!(shows_use(activity(1501, 0, 0), &idle));
    assert!(shows_use(activity(1000, (1000 << 10) + 1, 0), &idle));
    assert!(shows_use(activity(1000, 0, 6), &idle));
    // A counter falls when a process ends.
    assert!(!shows_use(activity(0, 0, 0), &idle));
}

#[test]
fn a_busy_kernel_or_any_change_in_jupyter_counts_as_use() {
    let quiet = activity(1000, 0, 0);
    assert!(shows_use(quiet, &[kernel("busy", "9:00")]));
    assert!(shows_use(quiet, &[kernel("idle", "9:01")]));
    assert!(shows_use(quiet, &[]));
}

fn quiet_sample(seconds: u64) -> Option<Sample> {
    Some(Sample::new(at(seconds), Activity::default(), []))
}

#[test]
fn idleness_takes_two_samples_in_a_row() {
    let mut sampler = Sampler::default();
    assert!(sampler.record(quiet_sample(0)));
    assert!(!sampler.record(quiet_sample(10)));
    assert!(sampler.record(None));
    assert!(sampler.record(quiet_sample(30)));
}

#[test]
fn samples_are_a_quarter_of_the_limit_apart() {
    let limit = IdleLimit(Duration::from_secs(40));
    let mut sampler = Sampler::default();
    assert_eq!(sampler.time_to_next_sample(at(0), limit), None);
    sampler.record(quiet_sample(0));
    assert_eq!(
        sampler.time_to_next_sample(at(4), limit),
        Some(Duration::from_secs(6))
    );
    assert_eq!(sampler.time_to_next_sample(at(11), limit), None);
    assert_eq!(
        IdleLimit(Duration::from_secs(3600)).sample_period(),
        MAX_PAUSE
    );
}

#[test]
fn the_idle_limit_counts_from_the_last_use() {
    assert_eq!(IdleLimit::of(&Instance::default()), None);
    let instance = Instance {
        idle_seconds: 60,
        ..Instance::default()
    };
    let limit = IdleLimit::of(&instance).unwrap();
    assert!(!limit.is_reached(at(69), Some(at(10))));
    assert!(limit.is_reached(at(70), Some(at(10))));
    assert!(!limit.is_reached(at(70), None));
}
