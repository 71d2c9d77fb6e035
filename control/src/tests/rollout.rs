use runyard_proto::OnlineSettings;

use super::at;
use crate::{
    probes::Ending,
    rollout::{Change, Decision, Deployment, Exit, Load, Replica, Rollout},
};

const REVISION: u64 = 2;
const READY: Replica = Replica {
    revision: REVISION,
    is_running: true,
    is_ready: true,
    is_stopping: false,
    is_crowded_out: false,
    has_gone_silent: false,
    is_unknown: false,
};
const STARTING: Replica = Replica {
    is_ready: false,
    ..READY
};
const STOPPING: Replica = Replica {
    is_stopping: true,
    ..READY
};
const OLD: Replica = Replica {
    revision: 1,
    ..READY
};

/// One replica is enough for one request at a time.
fn serving(min_instances: u32, max_instances: u32) -> Deployment {
    let settings = OnlineSettings {
        min_instances,
        max_instances,
        max_concurrent_requests: 1,
        target_utilization_percent: 100,
        polling_seconds: 10,
        scale_down_seconds: 60,
        ..OnlineSettings::default()
    };
    Deployment {
        in_force: Some(REVISION),
        settings,
        ..Deployment::default()
    }
}

fn rolling_out(min_instances: u32, max_instances: u32) -> Deployment {
    Deployment {
        is_rolling_out: true,
        ..serving(min_instances, max_instances)
    }
}

fn fresh() -> Rollout {
    Rollout::new(at(0), 0, 0)
}

fn decide(deployment: &Deployment, replicas: &[Replica]) -> Decision {
    let rollout = fresh();
    let wanted = rollout.wanted(deployment, false);
    rollout.decide(at(0), deployment, wanted, replicas)
}

fn start(count: usize) -> Option<Change> {
    Some(Change::Start {
        revision: REVISION,
        count,
    })
}

fn observe(rollout: &mut Rollout, seconds: u64, deployment: &Deployment, request_seconds: f64) {
    let load = Load {
        request_seconds,
        any_replica_is_ready: true,
    };
    rollout.observe_load(at(seconds), seconds as i64 * 1000, deployment, load);
}

/// How many seconds after `from` a missing replica is started.
fn backoff(rollout: &Rollout, from: u64) -> u64 {
    let starts = |wait: &u64| {
        let decision = rollout.decide(at(from + wait), &serving(1, 1), 1, &[]);
        decision.change == start(1)
    };
    (0..1000).find(starts).unwrap()
}

#[test]
fn the_load_is_averaged_over_the_time_since_it_was_last_observed() {
    let deployment = serving(1, 10);
    let mut rollout = fresh();
    assert!(!rollout.is_load_due(at(9), &deployment));
    assert!(rollout.is_load_due(at(10), &deployment));

    observe(&mut rollout, 20, &deployment, 60.0);
    assert_eq!(rollout.wanted(&deployment, false), 3);
    assert!(!rollout.is_load_due(at(29), &deployment));
}

#[test]
fn the_load_is_never_averaged_over_less_than_a_second() {
    let mut deployment = serving(1, 10);
    deployment.settings.polling_seconds = 0;
    assert!(!fresh().is_load_due(at(0), &deployment));
    assert!(fresh().is_load_due(at(1), &deployment));
}

#[test]
fn requests_that_wait_for_the_first_replica_ask_for_only_one() {
    let deployment = serving(0, 10);
    let mut rollout = fresh();
    assert_eq!(rollout.wanted(&deployment, false), 0);
    assert_eq!(rollout.wanted(&deployment, true), 1);

    let load = Load {
        request_seconds: 500.0,
        any_replica_is_ready: false,
    };
    rollout.observe_load(at(10), 10_000, &deployment, load);
    assert_eq!(rollout.wanted(&deployment, false), 1);
}

#[test]
fn the_replica_that_proves_a_revision_stays_for_the_scale_down_time() {
    let mut rollout = fresh();
    assert_eq!(rollout.wanted(&rolling_out(0, 10), false), 1);
    observe(&mut rollout, 10, &rolling_out(0, 10), 0.0);

    let promoted = serving(0, 10);
    observe(&mut rollout, 60, &promoted, 0.0);
    assert_eq!(rollout.wanted(&promoted, false), 1);
    observe(&mut rollout, 70, &promoted, 0.0);
    assert_eq!(rollout.wanted(&promoted, false), 0);
}

#[test]
fn a_restart_does_not_scale_down() {
    let deployment = serving(1, 10);
    let mut rollout = Rollout::new(at(0), 0, 4);
    observe(&mut rollout, 10, &deployment, 0.0);
    assert_eq!(rollout.wanted(&deployment, false), 4);
}

#[test]
fn a_revision_is_promoted_once_its_minimum_of_replicas_is_ready() {
    let promote = Some(Change::Promote { revision: REVISION });
    let deployment = rolling_out(2, 2);
    assert_eq!(decide(&deployment, &[]).change, start(2));
    assert_eq!(decide(&deployment, &[READY, STARTING, OLD]).change, None);
    assert_eq!(decide(&deployment, &[READY, STOPPING]).change, start(1));
    assert_eq!(decide(&deployment, &[READY, READY]).change, promote);
    assert_eq!(decide(&serving(2, 2), &[READY, READY]).change, None);

    assert_eq!(decide(&rolling_out(0, 2), &[]).change, start(1));
    assert_eq!(decide(&rolling_out(0, 2), &[READY]).change, promote);
}

#[test]
fn replicas_are_retired_by_their_place_in_the_whole_list() {
    assert_eq!(decide(&serving(1, 1), &[STOPPING, READY, OLD]).retire, [2]);
}

#[test]
fn a_stopping_replica_is_about_to_make_room() {
    let crowded_out = Replica {
        is_running: false,
        is_crowded_out: true,
        ..STARTING
    };
    let deployment = rolling_out(2, 2);
    assert_eq!(decide(&deployment, &[OLD, OLD, crowded_out]).retire, [1]);
    assert!(
        decide(&deployment, &[OLD, OLD, crowded_out, STOPPING])
            .retire
            .is_empty()
    );
}

#[test]
fn a_silent_replica_is_replaced_before_it_is_retired() {
    let silent = Replica {
        has_gone_silent: true,
        ..STARTING
    };
    let replacing = decide(&serving(1, 1), &[silent]);
    assert_eq!(replacing.change, start(1));
    assert!(replacing.retire.is_empty());
    assert_eq!(decide(&serving(1, 1), &[silent, READY]).retire, [0]);
}

#[test]
fn nothing_is_decided_while_an_old_replica_is_unknown() {
    let unknown = Replica {
        is_unknown: true,
        ..STARTING
    };
    let old_unknown = Replica {
        revision: 1,
        ..unknown
    };
    assert_eq!(decide(&serving(2, 2), &[old_unknown]), Decision::default());
    assert_eq!(decide(&serving(2, 2), &[unknown]).change, start(1));
    assert_eq!(decide(&serving(0, 2), &[old_unknown]).retire, [0]);
}

#[test]
fn an_error_is_cleared_once_all_wanted_replicas_are_ready() {
    assert!(!decide(&serving(2, 2), &[READY, STARTING]).clears_error);
    assert!(decide(&serving(2, 2), &[READY, READY]).clears_error);
}

#[test]
fn without_a_revision_all_replicas_go_and_only_a_deleted_deployment_follows() {
    let failed = Deployment {
        in_force: None,
        ..serving(2, 2)
    };
    assert_eq!(fresh().wanted(&failed, true), 0);
    assert!(!fresh().is_load_due(at(100), &failed));
    assert_eq!(decide(&failed, &[READY, STARTING]).retire, [0, 1]);
    assert_eq!(decide(&failed, &[]), Decision::default());

    let deleting = Deployment {
        is_deleting: true,
        ..failed
    };
    assert_eq!(decide(&deleting, &[STOPPING]).change, None);
    assert_eq!(decide(&deleting, &[]).change, Some(Change::Remove));
}

#[test]
fn the_backoff_doubles_up_to_five_minutes() {
    let mut rollout = fresh();
    let mut waits = Vec::new();
    for _ in 0..100 {
        rollout.record_crash(at(0), REVISION);
        waits.push(backoff(&rollout, 0));
    }
    assert_eq!(waits[..10], [0, 1, 3, 7, 15, 31, 63, 127, 255, 300]);
    assert_eq!(waits[99], 300);
}

#[test]
fn crashes_are_forgotten_after_ten_minutes_and_with_their_revision() {
    let mut rollout = fresh();
    rollout.record_crash(at(0), 1);
    rollout.record_crash(at(0), 1);
    assert_eq!(backoff(&rollout, 0), 0);
    rollout.record_crash(at(0), REVISION);
    assert_eq!(backoff(&rollout, 0), 0);

    rollout.record_crash(at(599), REVISION);
    assert_eq!(backoff(&rollout, 599), 1);
    rollout.record_crash(at(1199), REVISION);
    assert_eq!(backoff(&rollout, 1199), 0);
}

#[test]
fn a_rollout_fails_only_by_a_replica_of_its_own_that_fails_before_it_has_served() {
    let failure = Ending {
        is_failure: true,
        has_run: true,
        reason: String::new(),
    };
    let exit = Exit {
        revision: REVISION,
        has_been_ready: false,
        ending: &failure,
    };
    assert!(exit.fails_rollout(Some(REVISION)));
    assert!(!exit.fails_rollout(Some(REVISION + 1)));
    assert!(!exit.fails_rollout(None));

    let has_served = Exit {
        has_been_ready: true,
        ..exit
    };
    assert!(!has_served.fails_rollout(Some(REVISION)));

    let cancellation = Ending {
        is_failure: false,
        ..failure.clone()
    };
    let canceled = Exit {
        ending: &cancellation,
        ..exit
    };
    assert!(!canceled.fails_rollout(Some(REVISION)));
}
