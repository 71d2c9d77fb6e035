use runyard_proto::{OutcomeKind, RunStatus};

use super::world::*;
use crate::*;

#[test]
fn nodes_that_are_starting_count_towards_what_the_queue_needs() {
    let mut world = World::new(policy(0, 10));
    for _ in 0..5 {
        world.submit(cpus(1));
    }
    assert_eq!(world.nodes.len(), 2);
}

#[test]
fn an_idle_node_goes_after_the_idle_time_and_only_once_the_provider_confirms() {
    let mut world = World::new(policy(0, 1));
    let run = world.submit(Request::WholeNode);
    world.provide();
    world.pass(1000);
    world.succeed(run);
    world.pass(119);
    assert!(world.effects.is_empty());
    world.pass(1);
    assert_eq!(
        world.effects,
        [Effect::DeleteNode {
            node: "c-1".into(),
            provider: "test".into()
        }]
    );
    assert_eq!(
        world.connect(&"c-1".into(), Vec::new()),
        Err(Refusal::NodeReleased("c-1".into()))
    );

    let next = world.submit(Request::WholeNode);
    world.assert_reason_contains(next, "c-1 is being released");
    world.provide();
    assert_eq!(world.node_of(next).as_str(), "c-2");
}

#[test]
fn the_minimum_is_kept() {
    let mut world = World::new(policy(1, 3));
    let runs = [(); 3].map(|()| world.submit(Request::WholeNode));
    world.provide();
    for run in runs {
        world.succeed(run);
    }
    world.pass(10_000);
    world.provide();
    assert_eq!(world.nodes.len(), 1);
    assert_eq!(world.planner.next_deadline(), None);
}

#[test]
fn a_providers_error_is_shown_with_the_next_try() {
    let mut world = World::new(policy(0, 1));
    let run = world.submit(Request::WholeNode);
    world.effects.clear();
    world
        .apply(Input::NodeFailedToStart {
            node: "c-1".into(),
            error: "quota exceeded".into(),
        })
        .unwrap();
    world.provide();
    assert!(
        world
            .reason(run)
            .ends_with("A node could not be started: quota exceeded. The next try is in 2 s.")
    );
    world.pass(2);
    world.provide();
    assert_eq!(world.status(run), RunStatus::Preparing);
}

#[test]
fn a_node_that_never_connects_is_replaced() {
    let mut world = World::new(policy(0, 1));
    let run = world.submit(Request::WholeNode);
    world.effects.clear();
    world.pass(SETTINGS.node_start_timeout_seconds + 2);
    world.provide();
    assert_eq!(world.node_of(run).as_str(), "c-2");
}

#[test]
fn a_lowered_maximum_takes_nodes_as_they_come_free() {
    let mut world = World::new(policy(0, 2));
    let runs = [(); 3].map(|()| world.submit(Request::WholeNode));
    world.provide();
    world.put_compute("c", policy(0, 1));
    world.succeed(runs[0]);
    world.provide();
    assert_eq!(
        (world.nodes.len(), world.status(runs[2])),
        (1, RunStatus::Queued)
    );
}

#[test]
fn a_compute_with_live_runs_is_not_deleted() {
    let mut world = World::new(policy(1, 1));
    let run = world.submit(Request::WholeNode);
    world.provide();
    assert_eq!(
        world.apply(Input::DeleteCompute("c".into())),
        Err(Refusal::LiveRuns("r1".into()))
    );
    world.succeed(run);
    world.apply(Input::DeleteCompute("c".into())).unwrap();
    world.provide();
    assert_eq!(
        world.try_submit(cpus(1), None, None),
        Err(Refusal::UnknownCompute("c".into()))
    );
}

#[test]
fn a_forced_halt_cancels_placed_runs_and_keeps_queued_ones() {
    let mut world = World::new(policy(1, 1));
    let running = world.submit(Request::WholeNode);
    let queued = world.submit(Request::WholeNode);
    world.provide();
    assert_eq!(
        world.apply(Input::Halt { force: false }),
        Err(Refusal::LiveRuns("r1".into()))
    );
    world.apply(Input::Halt { force: true }).unwrap();
    world.finish(running, OutcomeKind::Stopped, "");
    world.provide();
    assert!(world.nodes.is_empty());
    assert_eq!(
        [running, queued].map(|run| world.status(run)),
        [RunStatus::Canceled, RunStatus::Queued]
    );
}

#[test]
fn a_machine_with_less_than_its_size_is_not_started_again_and_again() {
    let node_capacity = Capacity {
        cpu_millis: 4000,
        memory: 66 * GIB,
        gpus: 2,
    };
    let mut world = World::new(Policy {
        node_capacity,
        ..policy(0, 1)
    });
    let all_memory = Request::Share {
        cpu_millis: None,
        memory: 66 * GIB,
        gpus: 0,
        gpu_thousandths: 0,
    };
    let run = world.submit(all_memory);
    world.provide();
    assert!(
        world
            .reason(run)
            .starts_with("It asks for 66 GiB of memory, but c-1 has turned out to have 64 GiB")
    );
    assert!(matches!(
        world.try_submit(all_memory, None, None),
        Err(Refusal::NeverFits { .. })
    ));
}

#[test]
fn a_machine_that_lacks_its_gpus_gets_no_work() {
    let mut world = World::new(Policy {
        node_capacity: Capacity {
            cpu_millis: 4000,
            memory: GIB,
            gpus: 4,
        },
        ..policy(0, 1)
    });
    let run = world.submit(Request::WholeNode);
    world.provide();
    world.assert_reason_contains(run, "c-1 found 2 GPUs, and its size has 4");
}

#[test]
fn nodes_that_fail_together_lengthen_the_wait_once() {
    let mut world = World::new(policy(0, 8));
    let runs = [(); 8].map(|()| world.submit(Request::WholeNode));
    for wait in [2, 4, 8] {
        for effect in std::mem::take(&mut world.effects) {
            let Effect::CreateNode { node, .. } = effect else {
                panic!("{effect:?}")
            };
            world
                .apply(Input::NodeFailedToStart {
                    node,
                    error: "quota exceeded".into(),
                })
                .unwrap();
        }
        world.provide();
        assert!(
            world
                .reason(runs[0])
                .ends_with(&format!("The next try is in {wait} s."))
        );
        world.pass(wait);
    }
}

#[test]
fn a_node_that_never_takes_work_is_a_failure_and_no_reason_to_start_more() {
    let mut world = World::new(policy(0, 8));
    world.unready = Some("its disk is full".into());
    let run = world.submit(Request::WholeNode);
    for (node, wait) in [("c-1", 2), ("c-2", 4)] {
        world.provide();
        assert_eq!(world.nodes.len(), 1);
        world.pass(120);
        world.provide();
        let ending =
            format!("{node} never took work: its disk is full. The next try is in {wait} s.");
        assert!(
            world.reason(run).ends_with(&ending),
            "{}",
            world.reason(run)
        );
        world.pass(wait);
    }
    world.unready = None;
    world.provide();
    assert_eq!(
        (world.status(run), &world.computes[&"c".into()].failure),
        (RunStatus::Preparing, &None)
    );
}
