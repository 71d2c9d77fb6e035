use runyard_proto::{Outcome, OutcomeKind, Phase, RunStatus};

use super::world::*;
use crate::{Input, Policy, Refusal, Report, Request, RunId};

/// Also returns the report that the machine's agent would send on its return.
fn with_a_run_on_a_lost_machine() -> (World, RunId, Report) {
    let mut world = World::new(Policy::ATTACHED);
    world.join("box");
    let run = world.submit(Request::WholeNode);
    world.reach(run, Phase::Running);
    world.disconnect(&"box".into());
    world.pass(300);
    assert_eq!(world.status(run), RunStatus::Queued);
    let report = world.report_of(run, Phase::Running);
    (world, run, report)
}

#[test]
fn a_run_waits_for_a_first_machine_and_is_refused_once_it_is_known_to_fit_none() {
    let mut world = World::new(Policy::ATTACHED);
    let run = world.submit(cpus(8));
    world.assert_reason_contains(run, "which no machine has joined");
    world.join("box");
    world.join("box");
    assert!(
        world
            .nodes
            .keys()
            .map(ToString::to_string)
            .eq(["box", "box-2"])
    );
    assert_eq!(world.status(run), RunStatus::Preparing);
    let refusal = world
        .try_submit(cpus(9), None, None)
        .unwrap_err()
        .to_string();
    assert!(
        refusal.contains("9 CPUs") && refusal.contains("8 CPUs"),
        "{refusal}"
    );
}

#[test]
fn machines_and_their_runs_outlast_idleness_and_a_halt() {
    let mut world = World::new(Policy::ATTACHED);
    world.join("box");
    world.pass(1_000_000);
    let run = world.submit(Request::WholeNode);
    world.apply(Input::Halt { force: true }).unwrap();
    assert_eq!(
        (world.status(run), world.nodes.len(), world.effects.len()),
        (RunStatus::Preparing, 1, 0)
    );
}

#[test]
fn an_attempt_that_returns_before_it_is_replaced_is_kept() {
    let (mut world, run, report) = with_a_run_on_a_lost_machine();
    world.restart();
    world.pass(100_000);
    world.connect(&"box".into(), vec![report]).unwrap();
    assert_eq!(
        (world.reason(run), world.runs[&run].attempts.len()),
        ("Running on box.".into(), 1)
    );
}

#[test]
fn an_attempt_that_returns_after_it_is_replaced_keeps_its_share_until_it_is_gone() {
    let (mut world, run, report) = with_a_run_on_a_lost_machine();
    world.join("other");
    let next = world.submit(Request::WholeNode);
    world.connect(&"box".into(), vec![report.clone()]).unwrap();
    assert!(world.desired[&"box".into()][0].discard);
    world.assert_reason_contains(next, "box is ending an attempt that was given up");

    let success = Some(Outcome::new(OutcomeKind::Succeeded, ""));
    world.send(
        "box".into(),
        Report {
            phase: Phase::Done,
            outcome: success,
            ..report
        },
    );
    assert_eq!(
        (world.status(run), world.node_of(next)),
        (RunStatus::Preparing, "box".into())
    );
}

#[test]
fn a_machine_can_be_removed_unless_it_is_seen_to_be_working() {
    let mut world = World::new(Policy::ATTACHED);
    world.join("box");
    let run = world.submit(Request::WholeNode);
    let remove = Input::RemoveNode {
        node: "box".into(),
        compute: "c".into(),
        force: false,
    };
    assert_eq!(
        world.apply(remove.clone()),
        Err(Refusal::LiveRuns("r1".into()))
    );
    world.disconnect(&"box".into());
    world.apply(remove).unwrap();
    assert_eq!(
        (world.status(run), world.nodes.len()),
        (RunStatus::Queued, 0)
    );
}
