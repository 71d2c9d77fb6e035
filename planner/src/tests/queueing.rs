use runyard_proto::{OutcomeKind, Phase, RunStatus};

use super::world::*;
use crate::{Input, Request};

#[test]
fn a_run_that_can_never_fit_is_refused_with_both_numbers() {
    let mut world = World::new(policy(0, 2));
    let refusal = world.try_submit(cpus(64), None, None).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "the job asks for 64 CPUs, but the largest node that c can have has 4 CPUs"
    );
    assert!(world.runs.is_empty() && world.effects.is_empty());
}

#[test]
fn a_waiting_run_shows_its_place_and_what_holds_the_nodes() {
    let mut world = World::new(policy(0, 2));
    let runs = [(); 4].map(|()| world.submit(Request::WholeNode));
    assert_eq!(world.reason(runs[1]), "Waiting for node c-2 to start.");
    world.provide();
    assert_eq!(
        world.reason(runs[3]),
        "Place 2 of 2 in the queue of c, which has 2 of at most 2 nodes: c-1 is held by r1, c-2 is held by r2."
    );
    world.succeed(runs[0]);
    assert_eq!(
        [world.status(runs[2]), world.status(runs[3])],
        [RunStatus::Preparing, RunStatus::Queued]
    );
}

#[test]
fn small_runs_are_packed_onto_the_fullest_node() {
    let mut world = World::new(policy(2, 2));
    world.provide();
    let runs = [1, 2, 1, 1].map(|count| world.submit(cpus(count)));
    assert_eq!(
        runs.map(|run| world.node_of(run).to_string()),
        ["c-1", "c-1", "c-1", "c-2"]
    );
    assert_eq!(world.assignment(runs[1]).cpu_limit, 2.0);
    assert_eq!(world.assignment(runs[1]).memory_limit, 8 * GIB);
}

#[test]
fn a_stream_of_small_runs_does_not_starve_a_whole_node_run() {
    let mut world = World::new(policy(1, 1));
    world.provide();
    let first = world.submit(cpus(1));
    let whole = world.submit(Request::WholeNode);
    let later = world.submit(cpus(1));
    world.assert_reason_contains(later, "c-1 is kept for a larger run ahead of it");
    world.succeed(first);
    assert_eq!(
        [world.status(whole), world.status(later)],
        [RunStatus::Preparing, RunStatus::Queued]
    );
}

#[test]
fn nodes_on_one_machine_never_share_a_gpu() {
    let mut world = World::new(policy(0, 2));
    world.one_machine = true;
    let runs = [(); 2].map(|()| world.submit(Request::WholeNode));
    world.provide();
    assert_eq!(world.assignment(runs[0]).gpu_uuids, ["gpu-a", "gpu-b"]);
    assert!(
        world
            .reason(runs[1])
            .contains("c-2 shares its machine's GPUs")
    );
    world.pass(1000);
    assert!(
        world.effects.is_empty(),
        "the awaited node is neither released nor replaced"
    );
    world.succeed(runs[0]);
    assert_eq!(world.assignment(runs[1]).gpu_uuids, ["gpu-a", "gpu-b"]);
}

#[test]
fn a_canceled_run_keeps_its_node_until_the_agent_confirms() {
    let mut world = World::new(policy(1, 1));
    world.provide();
    let running = world.submit(Request::WholeNode);
    let next = world.submit(Request::WholeNode);
    let queued = world.submit(Request::WholeNode);
    world.apply(Input::Cancel(queued)).unwrap();
    world.apply(Input::Cancel(running)).unwrap();
    assert!(world.assignment(running).stop);
    assert_eq!(
        [running, next, queued].map(|run| world.status(run)),
        [
            RunStatus::CancelRequested,
            RunStatus::Queued,
            RunStatus::Canceled
        ]
    );
    world.finish(running, OutcomeKind::Stopped, "");
    assert_eq!(
        [running, next].map(|run| world.status(run)),
        [RunStatus::Canceled, RunStatus::Preparing]
    );
}

#[test]
fn the_time_limit_counts_from_the_commands_start_and_cancels() {
    let mut world = World::new(policy(1, 1));
    world.provide();
    let run = world
        .try_submit(Request::WholeNode, None, Some(60))
        .unwrap();
    world.pass(500);
    world.reach(run, Phase::Running);
    world.pass(59);
    assert!(!world.assignment(run).stop);
    world.pass(1);
    assert!(world.assignment(run).stop);
    world.finish(run, OutcomeKind::Stopped, "");
    assert_eq!(world.status(run), RunStatus::Canceled);
    assert_eq!(
        world.reason(run),
        "Canceled at its time limit of 1 min (limits.timeout)."
    );
}
