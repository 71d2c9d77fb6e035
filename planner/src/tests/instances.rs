//! An instance's own run, and the jobs beside it.

use super::world::{World, gpus, policy};
use crate::Request;

#[test]
fn jobs_on_an_instance_wait_for_it_run_one_at_a_time_and_use_its_gpus() {
    let mut world = World::new(policy(0, 1));
    let first = world.submit(Request::OnInstance);
    world.provide();
    assert!(!world.is_placed(first));
    let host = world.submit(Request::hosting(2));
    let second = world.submit(Request::OnInstance);
    assert_eq!(
        [host, first, second].map(|run| world.is_placed(run)),
        [true, true, false]
    );
    assert_eq!(world.assignment(host).gpu_uuids.len(), 2);
    assert_eq!(
        world.assignment(first).gpu_uuids,
        world.assignment(host).gpu_uuids
    );
    let charged = |run| world.planner.run(run).unwrap().attempts[0].ranks[0].part;
    assert_eq!([host, first].map(charged), [1.0, 0.0]);
    world.succeed(first);
    assert!(world.is_placed(second));
}

#[test]
fn a_run_is_crowded_out_only_if_no_node_can_be_added_for_it() {
    let mut world = World::new(policy(0, 2));
    let runs = [(); 3].map(|()| world.submit(gpus(2)));
    let is_crowded_out = |run| {
        world
            .planner
            .is_crowded_out(world.now, world.planner.run(run).unwrap())
    };
    assert_eq!(runs.map(is_crowded_out), [false, false, true]);
}
