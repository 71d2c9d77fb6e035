use runyard_proto::{Outcome, OutcomeKind, Phase, RunStatus};

use super::world::*;
use crate::{Input, Report, Request, RunId};

fn with_a_running_run() -> (World, RunId) {
    let mut world = World::new(policy(0, 1));
    let run = world.submit(Request::WholeNode);
    world.provide();
    world.reach(run, Phase::Running);
    (world, run)
}

#[test]
fn a_node_that_returns_in_time_keeps_its_run() {
    let (mut world, run) = with_a_running_run();
    world.disconnect(&"c-1".into());
    world.pass(299);
    assert_eq!(
        world.reason(run),
        "Node c-1 is unreachable. Unless it returns within 1 s, this attempt is lost."
    );
    world
        .connect(&"c-1".into(), vec![world.report_of(run, Phase::Running)])
        .unwrap();
    world.pass(1000);
    assert_eq!(
        (world.status(run), world.runs[&run].attempts.len()),
        (RunStatus::Running, 1)
    );
}

#[test]
fn a_lost_nodes_run_is_retried_a_bounded_number_of_times() {
    let (mut world, run) = with_a_running_run();
    for attempt in 1..=3 {
        assert_eq!(world.runs[&run].attempts.len(), attempt);
        world.disconnect(&world.node_of(run));
        world.pass(300);
        world.provide();
    }
    assert_eq!(world.status(run), RunStatus::Failed);
    assert_eq!(
        world.reason(run),
        "Gave up after 3 attempts. Node c-3 was lost: its agent was silent for 5 min."
    );
}

#[test]
fn the_users_failure_is_not_retried() {
    let (mut world, run) = with_a_running_run();
    world.finish(run, OutcomeKind::UserFailure, "It exited with 3.");
    assert_eq!(
        (world.status(run), world.reason(run)),
        (RunStatus::Failed, "It exited with 3.".into())
    );
}

#[test]
fn an_earlier_attempts_result_is_refused() {
    let (mut world, run) = with_a_running_run();
    let late = Report {
        outcome: Some(Outcome::new(OutcomeKind::Succeeded, "")),
        ..world.report_of(run, Phase::Done)
    };
    world.connect(&"c-1".into(), Vec::new()).unwrap();
    world.send("c-1".into(), late);
    assert_eq!(
        (world.status(run), world.runs[&run].attempts.len()),
        (RunStatus::Preparing, 2)
    );
}

#[test]
fn the_end_of_an_evicted_session_is_ignored() {
    let (mut world, run) = with_a_running_run();
    let old = world.session(&"c-1".into());
    world
        .connect(&"c-1".into(), vec![world.report_of(run, Phase::Running)])
        .unwrap();
    world
        .apply(Input::Disconnected {
            node: "c-1".into(),
            session: old,
        })
        .unwrap();
    assert_eq!(world.reason(run), "Running on c-1.");
}

#[test]
fn a_restart_grants_a_fresh_grace_period_but_no_fresh_idle_time() {
    let (mut world, run) = with_a_running_run();
    world.disconnect(&"c-1".into());
    world.pass(299);
    world.restart();
    world.pass(299);
    world
        .connect(&"c-1".into(), vec![world.report_of(run, Phase::Running)])
        .unwrap();
    world.succeed(run);
    world.pass(100);
    world.restart();
    world.connect(&"c-1".into(), Vec::new()).unwrap();
    world.pass(20);
    world.provide();
    assert!(world.nodes.is_empty());
}

#[test]
fn a_lost_nodes_gpus_are_not_given_out_until_its_machine_is_cleared() {
    let mut world = World::new(policy(0, 2));
    world.one_machine = true;
    let run = world.submit(Request::WholeNode);
    world.provide();
    world.disconnect(&"c-1".into());
    world.pass(300);
    world.connect(&"c-2".into(), Vec::new()).unwrap();
    assert_eq!(world.status(run), RunStatus::Queued);
    world.apply(Input::NodeDeleted("c-1".into())).unwrap();
    assert_eq!(world.node_of(run), "c-2".into());
}

#[test]
fn storing_results_may_take_any_time_but_not_stand_still() {
    let (mut world, run) = with_a_running_run();
    let exited = Outcome {
        exit_code: Some(0),
        ..Outcome::new(OutcomeKind::Succeeded, "")
    };
    for _ in 0..5 {
        let report = Report {
            outcome: Some(exited.clone()),
            ..world.report_of(run, Phase::Finalizing)
        };
        world.send("c-1".into(), report);
        world.pass(1799);
    }
    assert_eq!(world.status(run), RunStatus::Finalizing);
    world.pass(1);
    assert_eq!(
        (
            world.status(run),
            world.runs[&run].end.as_ref().unwrap().exit_code
        ),
        (RunStatus::Failed, Some(0))
    );
    world.assert_reason_contains(run, "no headway for 30 min");
}

#[test]
fn cancelling_a_run_whose_results_are_stuck_frees_its_node_within_a_minute() {
    let (mut world, run) = with_a_running_run();
    world.reach(run, Phase::Finalizing);
    world.pass(100);
    world.apply(Input::Cancel(run)).unwrap();
    world.pass(60);
    assert_eq!(world.status(run), RunStatus::Canceled);
}

#[test]
fn a_node_whose_machine_is_known_to_be_gone_is_not_waited_for() {
    let (mut world, run) = with_a_running_run();
    world.apply(Input::NodeVanished("c-1".into())).unwrap();
    assert_eq!(
        world.status(run),
        RunStatus::Running,
        "a node that is connected is there"
    );
    world.restart();
    world.apply(Input::NodeVanished("c-1".into())).unwrap();
    assert!(
        world
            .reason(run)
            .ends_with("Node c-1 was lost: its machine is gone.")
    );
}

#[test]
fn a_cancel_shortens_the_wait_for_the_results_of_a_run_that_has_passed_its_time_limit() {
    let mut world = World::of_machines(1);
    let run = world
        .try_submit(Request::WholeNode, None, Some(10))
        .unwrap();
    world.reach(run, Phase::Running);
    world.pass(10);
    world.reach(run, Phase::Finalizing);
    world.apply(Input::Cancel(run)).unwrap();
    world.pass(60);
    assert_eq!(world.status(run), runyard_proto::RunStatus::Canceled);
}

#[test]
fn a_time_limit_is_the_same_length_however_the_clock_is_set() {
    for millis in [86_400_000, -86_400_000] {
        let mut world = World::of_machines(1);
        world.pass(100_000);
        let run = world
            .try_submit(Request::WholeNode, None, Some(100))
            .unwrap();
        world.reach(run, Phase::Running);
        world.pass(40);
        world.now.0 += millis;
        world.apply(Input::ClockJumped { millis }).unwrap();
        world.pass(59);
        assert_eq!(world.status(run), RunStatus::Running);
        world.pass(1);
        assert_eq!(world.status(run), RunStatus::CancelRequested);
    }
}

#[test]
fn a_silent_node_is_not_lost_for_the_time_in_which_the_scheduler_slept() {
    let (mut world, run) = with_a_running_run();
    world.disconnect(&"c-1".into());
    world.now.0 += 3_600_000;
    world.apply(Input::Paused { millis: 3_600_000 }).unwrap();
    world.pass(SETTINGS.node_lost_after_seconds - 1);
    assert_eq!(world.status(run), RunStatus::Running);
    world.pass(1);
    world.assert_reason_contains(run, "was lost");
}

#[test]
fn an_attached_machine_takes_other_work_while_results_are_stuck_and_keeps_them() {
    let mut world = World::of_machines(1);
    let stuck = world.submit(Request::WholeNode);
    let next = world.submit(Request::WholeNode);
    let node = world.node_of(stuck);
    let exited = Outcome::new(OutcomeKind::Succeeded, "");
    let report = Report {
        outcome: Some(exited),
        ..world.report_of(stuck, Phase::Finalizing)
    };
    world.send(node, report);
    world.pass(100 * SETTINGS.finalize_timeout_seconds);
    assert_eq!(
        (world.status(stuck), world.is_placed(next)),
        (RunStatus::Finalizing, true)
    );
    world.finish(stuck, OutcomeKind::Succeeded, "");
    assert_eq!(world.status(stuck), RunStatus::Completed);
}
