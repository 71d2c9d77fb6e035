use runyard_proto::{Phase, RunStatus::*};

use super::world::*;
use crate::*;

const WHOLE: Request = Request::WholeNode;
const UNLIMITED: Capacity = Capacity {
    cpu_millis: u64::MAX,
    memory: u64::MAX,
    gpus: u32::MAX,
};

fn size(cpus: u64, gib: u64, gpus: u32) -> Capacity {
    Capacity {
        cpu_millis: cpus * 1000,
        memory: gib * GIB,
        gpus,
    }
}

/// `c` is attached, and each of its machines has 8 CPUs, 64 GiB and 2 GPUs.
fn world(machines: &[&str], clusters: &[(&str, Policy)]) -> World {
    let mut world = World::new(Policy::ATTACHED);
    for name in machines {
        world.join(name);
    }
    for (name, policy) in clusters {
        world.put_compute(name, policy.clone());
    }
    world
}

fn slice_of(world: &World, run: RunId) -> &Node {
    &world.nodes[&world.node_of(run)]
}

#[test]
fn a_slice_has_its_size_and_leaves_the_other_gpu_its_part_of_the_machine() {
    let mut world = world(&["box"], &[("gpu", pooled(size(6, 112, 1), 0, 4))]);
    let runs = [(); 3].map(|()| world.submit_to("gpu", WHOLE).unwrap());
    assert_eq!(
        runs.map(|run| world.status(run)),
        [Preparing, Preparing, Queued]
    );
    assert_eq!(slice_of(&world, runs[0]).capacity, size(4, 32, 1));
    let given: Vec<_> = world.desired[&"box".into()]
        .iter()
        .map(|assignment| (assignment.gpu_uuids[0].as_str(), assignment.cpu_limit))
        .collect();
    assert_eq!(given, [("gpu-a", 4.0), ("gpu-b", 4.0)]);
    assert_eq!(
        world.reason(runs[2]),
        "Place 1 of 1 in the queue of gpu, whose pool has no room for a node: box is held by r1, r2."
    );
    for run in runs {
        world.succeed(run);
    }
    world.pass(120);
    assert_eq!((world.nodes.len(), world.effects.len()), (1, 0));
}

#[test]
fn a_size_with_no_limit_gives_a_run_only_its_share() {
    let mut world = world(&["box"], &[("any", pooled(UNLIMITED, 0, 4))]);
    let with_gpu = world.submit_to("any", gpus(1)).unwrap();
    let large = world.submit_to("any", cpus(4)).unwrap();
    assert_eq!(
        [with_gpu, large].map(|run| slice_of(&world, run).capacity),
        [size(4, 32, 1), size(4, 32, 0)]
    );
}

#[test]
fn a_size_that_no_machine_can_hold_is_refused_with_both_numbers() {
    let mut world = world(
        &["box"],
        &[
            ("huge", pooled(size(96, 900, 8), 0, 1)),
            ("small", pooled(size(64, 1, 0), 0, 1)),
        ],
    );
    let refusal = world.submit_to("huge", WHOLE).unwrap_err().to_string();
    assert_eq!(
        refusal,
        "the size of huge has 8 GPUs, but no machine of its pool has more than 2"
    );
    assert!(
        world
            .submit_to("small", cpus(9))
            .unwrap_err()
            .to_string()
            .ends_with("has 8 CPUs")
    );
}

#[test]
fn idle_slices_give_way_at_once_but_those_of_min_instances_do_not() {
    let mut world = world(
        &["box"],
        &[
            ("small", pooled(size(2, 8, 0), 0, 4)),
            ("kept", pooled(size(2, 8, 0), 0, 4)),
        ],
    );
    let small = world.submit_to("small", WHOLE).unwrap();
    world.succeed(small);
    let whole = world.submit(WHOLE);
    assert_eq!((world.status(whole), world.nodes.len()), (Preparing, 1));
    world.succeed(whole);
    world.put_compute("kept", pooled(size(2, 8, 0), 1, 4));
    let blocked = world.submit(WHOLE);
    let passing = world.submit_to("small", WHOLE).unwrap();
    assert_eq!(
        [world.status(blocked), world.status(passing)],
        [Queued, Preparing]
    );
    world.assert_reason_contains(blocked, "kept-2");
}

#[test]
fn a_stream_of_small_nodes_does_not_starve_a_large_one() {
    let mut world = world(
        &["box"],
        &[
            ("small", pooled(size(4, 8, 0), 0, 2)),
            ("large", pooled(size(8, 8, 2), 0, 1)),
        ],
    );
    let first = [(); 2].map(|()| world.submit_to("small", WHOLE).unwrap());
    let large = world.submit_to("large", WHOLE).unwrap();
    let later = world.submit_to("small", WHOLE).unwrap();
    world.succeed(first[0]);
    assert_eq!(world.status(later), Queued);
    world.succeed(first[1]);
    assert_eq!(
        [world.status(large), world.status(later)],
        [Preparing, Queued]
    );
    world.succeed(large);
    assert_eq!(world.status(later), Preparing);
}

#[test]
fn a_lost_machines_run_moves_to_another_or_is_kept_if_the_machine_returns_first() {
    for machines in [&["a", "b"][..], &["a"]] {
        let mut world = world(machines, &[("one", pooled(size(8, 8, 2), 0, 1))]);
        let run = world.submit_to("one", WHOLE).unwrap();
        world.reach(run, Phase::Running);
        let held = world.report_of(run, Phase::Running);
        world.disconnect(&"a".into());
        world.pass(1000);
        world.connect(&"a".into(), vec![held]).unwrap();
        assert_eq!(world.runs[&run].attempts.len(), machines.len());
        assert_eq!(
            slice_of(&world, run).host,
            Some(machines[machines.len() - 1].into())
        );
        assert_eq!(world.desired[&"a".into()][0].discard, machines.len() == 2);
    }
}

#[test]
fn a_drained_machine_finishes_its_runs_and_takes_none_until_it_is_resumed() {
    let mut world = world(&["box"], &[("small", pooled(size(2, 8, 0), 0, 4))]);
    let drain = |drained| Input::Drain {
        node: "box".into(),
        compute: "c".into(),
        drained,
    };
    let running = world.submit_to("small", cpus(1)).unwrap();
    world.apply(drain(true)).unwrap();
    world.restart();
    world.connect(&"box".into(), Vec::new()).unwrap();
    let waiting = world.submit_to("small", cpus(1)).unwrap();
    assert!(
        world.reason(waiting).ends_with("box is drained."),
        "{}",
        world.reason(waiting)
    );
    let remove = |force| Input::RemoveNode {
        node: "box".into(),
        compute: "c".into(),
        force,
    };
    assert_eq!(
        world.apply(remove(false)),
        Err(Refusal::LiveRuns("r1".into()))
    );
    world.succeed(running);
    world.apply(drain(false)).unwrap();
    assert_eq!(world.status(waiting), Preparing);
    world.apply(remove(true)).unwrap();
    assert_eq!((world.status(waiting), world.nodes.len()), (Queued, 0));
}

#[test]
fn a_slice_that_was_cut_for_a_share_is_no_whole_node() {
    for (min_nodes, max_nodes) in [(0, 1), (0, 4), (1, 4)] {
        let mut world = world(&["box"], &[("any", pooled(UNLIMITED, 0, max_nodes))]);
        let small = world.submit_to("any", cpus(1)).unwrap();
        world.put_compute("any", pooled(UNLIMITED, min_nodes, max_nodes));
        world.succeed(small);
        let whole = world.submit_to("any", WHOLE).unwrap();
        assert_eq!(slice_of(&world, whole).capacity, size(8, 64, 2));
    }
}

#[test]
fn a_large_run_does_not_starve_behind_its_own_clusters_small_ones() {
    for max_nodes in [2, 10] {
        let mut world = world(&["box"], &[("any", pooled(UNLIMITED, 0, max_nodes))]);
        let first = [(); 2].map(|()| world.submit_to("any", cpus(4)).unwrap());
        let large = world.submit_to("any", cpus(8)).unwrap();
        let later = world.submit_to("any", cpus(4)).unwrap();
        world.succeed(first[0]);
        world.assert_reason_contains(later, "is kept for a larger run ahead of it");
        world.succeed(first[1]);
        assert_eq!(
            [world.status(large), world.status(later)],
            [Preparing, Queued]
        );
    }
}

#[test]
fn the_capacity_of_a_slice_that_idles_out_goes_to_a_waiting_run() {
    let mut world = world(
        &["box"],
        &[
            ("kept", pooled(size(4, 8, 0), 1, 2)),
            ("other", pooled(size(4, 8, 0), 0, 1)),
        ],
    );
    let first = [(); 2].map(|()| world.submit_to("kept", WHOLE).unwrap());
    let waiting = world.submit_to("other", WHOLE).unwrap();
    world.succeed(first[0]);
    world.pass(120);
    assert_eq!(world.status(waiting), Preparing);
}

#[test]
fn a_compute_can_go_in_the_moment_in_which_a_slice_idles_out() {
    let policy = pooled(size(4, 16, 0), 0, 1);
    let mut world = world(&["box"], &[("a", policy.clone()), ("z", policy)]);
    let run = world.submit_to("a", WHOLE).unwrap();
    world.succeed(run);
    world.now = world.now.after(120);
    world.apply(Input::DeleteCompute("z".into())).unwrap();
    assert_eq!((world.computes.len(), world.nodes.len()), (2, 1));
}

#[test]
fn the_quota_of_the_machines_counts_what_pools_carve_from_them() {
    let mut world = world(
        &["box"],
        &[
            ("any", pooled(UNLIMITED, 0, 4)),
            ("other", pooled(UNLIMITED, 0, 4)),
        ],
    );
    let quota = Quota {
        runs: Some(2),
        ..Quota::default()
    };
    let policy = Policy {
        quotas: [("*".into(), quota)].into(),
        ..Policy::ATTACHED
    };
    world.put_compute("c", policy);
    let runs = ["any", "c", "other", "c"].map(|compute| world.submit_to(compute, cpus(1)).unwrap());
    assert_eq!(
        runs.map(|run| world.is_placed(run)),
        [true, true, false, false]
    );
    assert!(
        world
            .reason(runs[2])
            .ends_with("is 2 runs. Their runs hold 2 runs, and this needs 1 run.")
    );
    world.succeed(runs[0]);
    assert_eq!(
        [runs[2], runs[3]]
            .iter()
            .filter(|run| world.is_placed(**run))
            .count(),
        1
    );
}

#[test]
fn a_share_is_held_to_its_part_of_the_memory() {
    let mut world = world(&["box"], &[]);
    let own = Request::Share {
        cpu_millis: Some(1000),
        memory: 20 * GIB,
        gpus: 0,
        gpu_thousandths: 0,
    };
    for request in [cpus(2), gpus(1), own] {
        world.submit_to("c", request).unwrap();
    }
    let limits: Vec<_> = world.desired[&"box".into()]
        .iter()
        .map(|assignment| assignment.memory_limit / GIB)
        .collect();
    assert_eq!(limits, [16, 32, 20]);
}
