use runyard_proto::{OutcomeKind::*, Phase, RunStatus};

use super::world::*;
use crate::{Request::WholeNode, *};

fn spot() -> SchedulingOptions {
    SchedulingOptions {
        is_spot: true,
        ..by("thrifty")
    }
}

#[test]
fn only_as_many_spot_runs_go_as_are_in_the_way_and_the_youngest_first() {
    let mut world = World::of_machines(1);
    let spots = [gpus(1), gpus(1), cpus(1)].map(|request| world.submit_on(request, spot()));
    let ordinary = world.submit(gpus(1));
    assert_eq!(
        spots.map(|run| world.assignment(run).stop),
        [false, true, false]
    );
    assert!(
        world
            .reason(spots[1])
            .starts_with("Being preempted on m1 for r4")
    );
    world.restart();
    world.connect(&"m1".into(), Vec::new()).unwrap();
    assert_eq!(
        spots.map(|run| world.assignment(run).stop),
        [false, true, false]
    );
    world.finish(spots[1], Stopped, "");
    assert_eq!(
        (world.is_placed(ordinary), world.status(spots[1])),
        (true, RunStatus::Queued)
    );
}

#[test]
fn nothing_is_preempted_for_a_spot_run_nor_where_that_would_not_be_enough_nor_while_the_cluster_can_grow()
 {
    let mut world = World::of_machines(1);
    let cheap = world.submit_on(gpus(1), spot());
    world.submit(gpus(1));
    world.submit_on(gpus(1), spot());
    world.submit(gpus(2));
    assert!(!world.assignment(cheap).stop);

    let mut world = World::new(policy(1, 2));
    world.provide();
    let cheap = world.submit_on(WholeNode, spot());
    world.submit(WholeNode);
    world.submit_on(WholeNode, spot());
    assert!(!world.assignment(cheap).stop);
    world.submit(WholeNode);
    assert!(world.assignment(cheap).stop);
}

#[test]
fn several_waiting_runs_clear_their_nodes_at_once_also_in_a_pool() {
    let mut world = World::of_machines(3);
    let size = Capacity {
        cpu_millis: 8000,
        memory: 16 * GIB,
        gpus: 2,
    };
    world.put_compute("p", pooled(size, 0, 3));
    let spots = [(); 3].map(|()| {
        world
            .offer("p", (WholeNode, Constraints::default()), spot(), None)
            .unwrap()
    });
    let ordinary = [
        world.submit(gpus(1)),
        world.submit_to("p", WholeNode).unwrap(),
    ];
    let victims: Vec<_> = spots
        .into_iter()
        .filter(|run| world.assignment(*run).stop)
        .collect();
    assert_eq!(victims.len(), 2);
    for run in victims {
        world.finish(run, Stopped, "");
    }
    assert_eq!(ordinary.map(|run| world.is_placed(run)), [true; 2]);
}

#[test]
fn preemptions_are_not_counted_and_a_command_that_ends_first_keeps_its_result() {
    let mut world = World::of_machines(1);
    let run = world.submit(WholeNode);
    for _ in 0..2 * SETTINGS.max_attempts {
        world.apply(Input::Preempt(run)).unwrap();
        assert_eq!(
            world.apply(Input::Preempt(run)),
            Err(Refusal::NotPreemptible)
        );
        world.finish(run, Stopped, "");
    }
    world.finish(run, PlatformFailure, "");
    world.apply(Input::Preempt(run)).unwrap();
    world.succeed(run);
    assert_eq!(world.status(run), RunStatus::Completed);
}

#[test]
fn an_evicted_node_goes_once_its_run_has_saved_and_another_takes_its_place() {
    let mut world = World::new(Policy {
        is_low_priority: true,
        ..policy(0, 1)
    });
    let run = world.submit(WholeNode);
    world.provide();
    world.reach(run, Phase::Running);
    world
        .apply(Input::Evicted {
            node: "c-1".into(),
            session: world.session(&"c-1".into()),
        })
        .unwrap();
    assert!(world.assignment(run).is_preempted && world.effects.is_empty());
    world.finish(run, Stopped, "");
    world.provide();
    assert_eq!(world.node_of(run), "c-2".into());

    // With no notice, too, it outlasts more nodes than a dedicated run would.
    for _ in 0..2 * SETTINGS.max_attempts {
        world.disconnect(&world.node_of(run));
        world
            .apply(Input::NodeVanished(world.node_of(run)))
            .unwrap();
        world.provide();
    }
    assert!(world.is_placed(run));
}
