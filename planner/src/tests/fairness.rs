use runyard_proto::{OutcomeKind, Phase, Priority};

use super::world::*;
use crate::{Request::WholeNode, *};

const HOUR: u64 = 3600;

fn limited(world: &mut World, request: Request, options: SchedulingOptions, seconds: u64) -> RunId {
    world
        .offer(
            "c",
            (request, Constraints::default()),
            options,
            Some(seconds),
        )
        .unwrap()
}

fn with_quota(machines: usize, quota: Quota) -> World {
    let mut world = World::of_machines(machines);
    let policy = Policy {
        quotas: [("*".into(), quota), ("free".into(), Quota::default())].into(),
        ..Policy::ATTACHED
    };
    world.put_compute("c", policy);
    world
}

#[test]
fn a_higher_priority_goes_first() {
    let mut world = World::of_machines(1);
    let mut running = world.submit(WholeNode);
    let with_priority = |priority| SchedulingOptions {
        priority,
        ..SchedulingOptions::default()
    };
    let low = world.submit_on(WholeNode, with_priority(Priority::Low));
    let medium = world.submit_on(WholeNode, with_priority(Priority::Medium));
    let high = world.submit_on(WholeNode, with_priority(Priority::High));
    assert!(world.reason(low).starts_with("Place 3 of 3"));
    for next in [high, medium, low] {
        world.succeed(running);
        assert!(world.is_placed(next));
        running = next;
    }
}

#[test]
fn a_single_job_gets_the_next_free_node_from_a_sweep_whatever_its_owner_has_used_and_however_long_trials_are()
 {
    let mut world = World::of_machines(2);
    let earlier = world.submit_on(
        WholeNode,
        SchedulingOptions {
            nodes: 2,
            ..by("heavy")
        },
    );
    world.pass(1000 * HOUR);
    world.succeed(earlier);
    let trials: Vec<_> = (0..200)
        .map(|_| world.submit_on(WholeNode, by("sweeper")))
        .collect();
    world.pass(2 * SETTINGS.queue_patience_seconds);
    let single = world.submit_on(WholeNode, by("heavy"));
    world.succeed(trials[0]);
    assert!(world.is_placed(single));
}

#[test]
fn users_alternate_and_recent_use_counts_across_a_restart_until_it_fades() {
    let placed_after = |hours| {
        let mut world = World::of_machines(2);
        let earlier = world.submit_on(
            WholeNode,
            SchedulingOptions {
                nodes: 2,
                ..by("heavy")
            },
        );
        world.pass(100 * HOUR);
        world.succeed(earlier);
        world.pass(hours * HOUR);
        world.restart();
        let runs =
            ["heavy", "light"].map(|user| [(); 4].map(|()| world.submit_on(gpus(1), by(user))));
        for node in ["m1", "m2"] {
            world.connect(&node.into(), Vec::new()).unwrap();
        }
        runs.map(|runs| runs.iter().filter(|run| world.is_placed(**run)).count())
    };
    assert_eq!([placed_after(0), placed_after(200)], [[1, 3], [2, 2]]);
}

#[test]
fn a_short_run_passes_the_blocked_head_and_a_long_or_unlimited_one_does_not() {
    let mut world = World::of_machines(2);
    let first = limited(&mut world, WholeNode, SchedulingOptions::default(), HOUR);
    world.reach(first, Phase::Running);
    let head = world.submit_on(WholeNode, on_nodes(2));
    let unlimited = world.submit(WholeNode);
    let long = limited(&mut world, WholeNode, SchedulingOptions::default(), HOUR);
    let explanation = world.planner.explain_fully(world.now, &world.runs[&long]);
    assert_eq!(
        explanation.nodes[1].remedy,
        "a `limits.timeout` of at most 3540 would let it pass r2"
    );
    assert_eq!(
        world
            .planner
            .explain_fully(world.now, &world.runs[&head])
            .starts_by,
        3_630_000
    );
    let short = limited(&mut world, WholeNode, SchedulingOptions::default(), 3540);
    assert_eq!(
        [head, unlimited, long, short].map(|run| world.is_placed(run)),
        [false, false, false, true]
    );

    // Its image takes long to come, and its time limit counts from then.
    world.pass(HOUR / 2);
    world.reach(short, Phase::Running);
    world.pass(HOUR / 2);
    assert!(world.assignment(first).stop && world.assignment(short).is_preempted);
    for run in [first, short] {
        world.finish(run, OutcomeKind::Stopped, "");
    }
    assert!(world.is_placed(head) && world.runs[&short].end.is_none());
}

#[test]
fn a_run_that_takes_nothing_the_head_waits_for_passes_it() {
    let mut world = World::of_machines(1);
    let runs = [gpus(1), gpus(2), gpus(1), cpus(2)].map(|request| world.submit(request));
    assert_eq!(
        runs.map(|run| world.is_placed(run)),
        [true, false, false, true]
    );
}

#[test]
fn a_quota_holds_its_user_alone_and_is_kept_for_their_earlier_run() {
    let mut world = with_quota(
        3,
        Quota {
            gpu_thousandths: Some(2000),
            ..Quota::default()
        },
    );
    let runs =
        [gpus(1), gpus(2), gpus(1), cpus(1)].map(|request| world.submit_on(request, by("one")));
    assert_eq!(
        runs.map(|run| world.is_placed(run)),
        [true, false, false, true]
    );
    assert!(world.reason(runs[1]).ends_with(
        "The quota of one there is 2 GPUs. Their runs hold 1 GPU, and this needs 2 GPUs."
    ));
    assert!(
        world
            .reason(runs[2])
            .ends_with("What is left of the quota of one is kept for r2, which is ahead.")
    );
    let exempt = world.submit_on(
        gpus(2),
        SchedulingOptions {
            nodes: 2,
            ..by("free")
        },
    );
    assert!(world.is_placed(exempt));
    world.succeed(runs[0]);
    assert_eq!(
        [world.is_placed(runs[1]), world.is_placed(runs[2])],
        [true, false]
    );
    let refusal = world
        .offer(
            "c",
            (WholeNode, Constraints::default()),
            SchedulingOptions {
                nodes: 2,
                ..by("one")
            },
            None,
        )
        .unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "the job asks for 4 GPUs, but the quota of one on c is 2 GPUs"
    );
}

#[test]
fn a_cluster_neither_grows_nor_keeps_nodes_for_runs_beyond_a_quota() {
    let quota = Quota {
        runs: Some(1),
        ..Quota::default()
    };
    let mut world = World::new(Policy {
        quotas: [("*".into(), quota)].into(),
        ..policy(0, 4)
    });
    let other = world.submit_on(WholeNode, by("other"));
    for _ in 0..3 {
        world.submit(WholeNode);
    }
    world.provide();
    assert_eq!(world.nodes.len(), 2);
    world.succeed(other);
    world.pass(120);
    world.provide();
    assert_eq!(world.nodes.len(), 1);
}
