use runyard_proto::{OutcomeKind, Phase, RunStatus, Standing};

use super::world::*;
use crate::{Input, Report, Request, RunId};

/// Two runs wait on two nodes of one machine, and a third is queued.
fn waiting_for_a_build() -> (World, [RunId; 3], RunId) {
    let mut world = World::new(policy(0, 2));
    world.one_machine = true;
    let runs = [(); 3].map(|()| {
        world
            .try_submit(cpus(4), Some("environment"), None)
            .unwrap()
    });
    world.provide();
    world.reach(runs[0], Phase::NeedsBuild);
    world.reach(runs[1], Phase::NeedsBuild);
    let [build] = world.builds()[..] else {
        panic!("expected one build")
    };
    (world, runs, build)
}

#[test]
fn one_build_serves_all_who_wait_and_takes_no_share_of_the_node() {
    let (mut world, runs, build) = waiting_for_a_build();
    assert_eq!(world.node_of(build), world.node_of(runs[0]));
    assert_eq!(
        world.reason(runs[1]),
        "Waiting on c-2 for build.environm.4 to build its environment."
    );
    world.succeed(build);
    assert!(
        world.assignment(runs[0]).environment_built && world.assignment(runs[1]).environment_built
    );
}

#[test]
fn runs_do_not_wait_while_their_build_serves_other_machines_and_their_end_does_not_stop_it() {
    let (mut world, runs, build) = waiting_for_a_build();
    let report = Report {
        standing: Standing::Serving,
        ..Report::new(build, 1, Phase::Running)
    };
    world.send(world.node_of(build), report);
    assert!(
        world.assignment(runs[0]).environment_built && world.assignment(runs[1]).environment_built
    );
    for run in runs {
        world.succeed(run);
    }
    assert!(!world.assignment(build).stop);
    world.succeed(build);
    assert_eq!(world.status(build), RunStatus::Completed);
}

#[test]
fn a_request_that_crosses_the_builds_end_starts_no_second_build() {
    let mut world = World::new(policy(1, 1));
    world.provide();
    let runs = [(); 2].map(|()| {
        world
            .try_submit(cpus(1), Some("environment"), None)
            .unwrap()
    });
    world.reach(runs[0], Phase::NeedsBuild);
    world.succeed(world.builds()[0]);
    world.reach(runs[1], Phase::NeedsBuild);
    assert_eq!(world.builds().len(), 1);
    assert!(world.assignment(runs[1]).environment_built);
}

#[test]
fn a_failed_build_fails_every_run_that_needs_it_and_no_other() {
    let (mut world, runs, build) = waiting_for_a_build();
    let other = world
        .try_submit(Request::WholeNode, Some("another"), None)
        .unwrap();
    world.finish(build, OutcomeKind::UserFailure, "numpy conflicts.");
    for run in runs {
        assert_eq!(world.status(run), RunStatus::Failed);
        assert!(world.reason(run).ends_with("numpy conflicts."));
    }
    world.confirm_discards();
    assert_eq!(world.status(other), RunStatus::Preparing);
}

#[test]
fn a_build_that_hangs_fails_its_runs_with_the_time_limit() {
    let (mut world, runs, build) = waiting_for_a_build();
    world.pass(3600);
    world.finish(build, OutcomeKind::Stopped, "");
    assert!(
        runs.iter()
            .all(|run| world.reason(*run).contains("time limit of 1 h"))
    );
}

#[test]
fn a_build_is_stopped_when_its_last_run_is_canceled() {
    let (mut world, runs, build) = waiting_for_a_build();
    for run in [runs[0], runs[1]] {
        world.apply(Input::Cancel(run)).unwrap();
        world.finish(run, OutcomeKind::Stopped, "");
        assert!(!world.assignment(build).stop);
    }
    world.apply(Input::Cancel(runs[2])).unwrap();
    world.finish(runs[2], OutcomeKind::Stopped, "");
    assert!(world.assignment(build).stop);
}

#[test]
fn a_build_lost_with_its_node_is_started_again() {
    let (mut world, runs, _) = waiting_for_a_build();
    world.disconnect(&"c-1".into());
    world.pass(300);
    world.provide();
    world.confirm_discards();
    world.reach(runs[1], Phase::NeedsBuild);
    assert_eq!(world.builds().len(), 2);
    assert!(runs.iter().all(|run| !world.status(*run).is_final()));
}

#[test]
fn a_build_is_stopped_when_its_last_run_is_canceled_in_the_queue() {
    let mut world = World::new(policy(0, 1));
    let runs = ["a", "b", "a"].map(|environment| {
        world
            .try_submit(Request::WholeNode, Some(environment), None)
            .unwrap()
    });
    world.provide();
    world.reach(runs[0], Phase::NeedsBuild);
    world.apply(Input::Cancel(runs[0])).unwrap();
    world.finish(runs[0], OutcomeKind::Stopped, "");
    assert!(!world.assignment(world.builds()[0]).stop);
    world.apply(Input::Cancel(runs[2])).unwrap();
    assert!(world.assignment(world.builds()[0]).stop);
}

#[test]
fn a_forced_halt_during_a_build_leaves_queued_runs_queued() {
    let (mut world, runs, build) = waiting_for_a_build();
    world.apply(Input::Halt { force: true }).unwrap();
    world.finish(build, OutcomeKind::Stopped, "");
    assert_eq!(world.status(runs[2]), RunStatus::Queued);
}
