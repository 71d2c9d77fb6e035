use runyard_proto::{Contact, Outcome, OutcomeKind::*, Phase, RunStatus, Standing};

use super::world::*;
use crate::{Request::WholeNode, *};

fn running_pair() -> (World, RunId) {
    let mut world = World::of_machines(3);
    let run = world.submit_on(WholeNode, on_nodes(2));
    world.reach(run, Phase::Running);
    (world, run)
}

fn failure(reason: &str, failed_at: i64) -> Outcome {
    Outcome {
        exit_code: Some(1),
        failed_at,
        ..Outcome::new(UserFailure, reason)
    }
}

fn report_standing(world: &mut World, run: RunId, rank: u32, standing: Standing) {
    let node = world.present(run)[rank as usize].1.clone();
    let report = Report {
        rank,
        standing,
        ..world.report_of(run, Phase::Running)
    };
    world.send(node, report);
}

#[test]
fn a_cluster_grows_only_for_a_gang_that_it_can_hold_whole() {
    let mut world = World::new(policy(0, 3));
    let runs = [(); 2].map(|()| world.submit_on(WholeNode, on_nodes(2)));
    assert_eq!(world.effects.len(), 2, "a third node would only stand idle");
    world.provide();
    assert_eq!(runs.map(|run| world.present(run).len()), [2, 0]);
    let refusal = world
        .offer("c", (WholeNode, Constraints::default()), on_nodes(4), None)
        .unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "the job asks for 4 nodes at once, but c can have only 3 that would do"
    );
}

#[test]
fn no_rank_hears_of_its_peers_until_all_are_ready() {
    let mut world = World::of_machines(2);
    let run = world.submit_on(gpus(1), on_nodes(2));
    for (rank, node) in world.present(run) {
        assert_eq!(world.assignment(run).peers, []);
        let contact = Some(Contact {
            address: node.to_string(),
            ports: vec![rank],
        });
        let report = Report {
            rank,
            contact,
            ..world.report_of(run, Phase::Accepted)
        };
        world.send(node, report);
        assert_eq!(
            world.reason(run),
            ["Preparing on m2.", "Preparing on m1, m2."][rank as usize]
        );
    }
    world.restart();
    assert!(
        world
            .assignment_of(run, 1)
            .peers
            .iter()
            .map(|peer| &peer.address)
            .eq(["m1", "m2"])
    );
}

#[test]
fn the_rank_that_failed_first_is_named_whichever_is_heard_of_first() {
    let (mut world, run) = running_pair();
    world.end_rank(run, 0, failure("Rank 0 lost its peer.", 20));
    assert!(world.assignment_of(run, 1).stop);
    world.end_rank(run, 1, failure("Rank 1 raised.", 10));
    assert_eq!(
        (world.status(run), world.reason(run)),
        (RunStatus::Failed, "Rank 1 raised.".into())
    );
}

#[test]
fn a_survivors_error_is_the_platforms_once_its_peer_turns_out_to_be_lost() {
    let (mut world, run) = running_pair();
    world.end_rank(run, 0, failure("Connection reset by peer.", 1));
    world.disconnect(&"m2".into());
    let other = world.submit(WholeNode);
    assert_eq!(
        (world.status(run), world.node_of(other)),
        (RunStatus::Running, "m1".into())
    );
    world.succeed(other);
    world.pass(SETTINGS.node_lost_after_seconds);
    assert_eq!(world.present(run), [(0, "m3".into()), (1, "m1".into())]);
    assert!(
        world.runs[&run].attempts[0]
            .end
            .as_ref()
            .unwrap()
            .reason
            .starts_with("Node m2 was lost")
    );
}

#[test]
fn retries_cover_the_users_failures_apart_from_the_platforms() {
    let mut world = World::of_machines(1);
    let run = world.submit_on(
        WholeNode,
        SchedulingOptions {
            retries: 1,
            ..SchedulingOptions::default()
        },
    );
    world.finish(run, PlatformFailure, "No engine.");
    world.end_rank(run, 0, failure("Bug.", 0));
    world.finish(run, PlatformFailure, "No engine.");
    world.end_rank(run, 0, failure("Bug.", 0));
    assert_eq!(world.reason(run), "Gave up after 4 attempts. Bug.");

    let run = world.submit_on(
        WholeNode,
        SchedulingOptions {
            retries: 1,
            ..SchedulingOptions::default()
        },
    );
    world.finish(run, UserFailure, "No such image.");
    assert_eq!(world.reason(run), "No such image.");
}

#[test]
fn a_gang_is_hung_only_while_all_its_ranks_are_and_servers_go_with_the_workers() {
    let (mut world, run) = running_pair();
    report_standing(&mut world, run, 0, Standing::Stalled);
    report_standing(&mut world, run, 0, Standing::Unspecified);
    report_standing(&mut world, run, 1, Standing::Stalled);
    assert!(!world.assignment(run).stop);
    report_standing(&mut world, run, 0, Standing::Stalled);
    assert!(world.assignment(run).stop);
    world.finish(run, Stopped, "");
    assert!(
        world.status(run) == RunStatus::Failed && world.reason(run).contains("no_progress_timeout")
    );

    let (mut world, run) = running_pair();
    report_standing(&mut world, run, 1, Standing::Serving);
    assert!(!world.assignment_of(run, 1).stop);
    world.end_rank(run, 0, Outcome::new(Succeeded, ""));
    assert!(world.assignment_of(run, 1).stop);
}

#[test]
fn a_gang_goes_on_without_an_optional_rank_but_not_without_the_one_that_it_serves() {
    let (mut world, run) = running_pair();
    report_standing(&mut world, run, 1, Standing::Spare);
    world.disconnect(&"m2".into());
    assert!(
        world
            .reason(run)
            .ends_with("this attempt goes on without it."),
        "{}",
        world.reason(run)
    );
    world.pass(SETTINGS.node_lost_after_seconds);
    assert_eq!(
        (world.reason(run), world.assignment(run).stop),
        ("Running on m1.".into(), false)
    );
    world.end_rank(run, 0, Outcome::new(Succeeded, "Done."));
    assert_eq!(
        (world.status(run), world.reason(run)),
        (
            RunStatus::Completed,
            "Done. It went on without its workers on m2.".into()
        )
    );

    // The report of its end no longer says that it is optional.
    let (mut world, run) = running_pair();
    report_standing(&mut world, run, 1, Standing::Spare);
    world
        .apply(Input::Evicted {
            node: "m2".into(),
            session: world.session(&"m2".into()),
        })
        .unwrap();
    world.end_rank(run, 1, Outcome::new(PlatformFailure, "Killed."));
    assert!(!world.assignment(run).stop);
    world.end_rank(run, 0, failure("Bug.", 1));
    assert_eq!(
        (world.status(run), world.runs[&run].attempts.len()),
        (RunStatus::Failed, 1)
    );

    let (mut world, run) = running_pair();
    report_standing(&mut world, run, 1, Standing::Spare);
    world.end_rank(run, 0, Outcome::new(PlatformFailure, "Killed."));
    assert!(world.assignment_of(run, 1).stop);
    world.end_rank(run, 1, Outcome::new(Succeeded, ""));
    assert_eq!(world.runs[&run].attempts.len(), 2);
}

#[test]
fn a_pool_carves_all_of_a_gang_or_nothing_and_may_put_it_on_one_machine() {
    let mut world = World::of_machines(1);
    let size = Capacity {
        cpu_millis: 4000,
        memory: 16 * GIB,
        gpus: 1,
    };
    world.put_compute("p", pooled(size, 0, 4));
    let first = world.submit_to("p", WholeNode).unwrap();
    let gang = world
        .offer("p", (WholeNode, Constraints::default()), on_nodes(2), None)
        .unwrap();
    let later = world.submit_to("p", WholeNode).unwrap();
    assert_eq!(world.nodes.len(), 2);
    world.succeed(first);
    assert_eq!(
        [0, 1].map(|rank| world.assignment_of(gang, rank).gpu_uuids.concat()),
        ["gpu-a", "gpu-b"]
    );
    assert!(!world.is_placed(later));
    assert!(matches!(
        world.offer("p", (WholeNode, Constraints::default()), on_nodes(3), None),
        Err(Refusal::TooFewNodes { offered: 2, .. })
    ));
}

#[test]
fn a_gang_goes_on_when_the_machine_under_an_optional_slice_is_evicted() {
    let mut world = World::of_machines(2);
    let size = Capacity {
        cpu_millis: 8000,
        memory: 16 * GIB,
        gpus: 2,
    };
    world.put_compute("p", pooled(size, 0, 2));
    let run = world
        .offer("p", (WholeNode, Constraints::default()), on_nodes(2), None)
        .unwrap();
    world.reach(run, Phase::Running);
    report_standing(&mut world, run, 1, Standing::Spare);
    let node = world.nodes[&world.present(run)[1].1].host.clone().unwrap();
    world
        .apply(Input::Evicted {
            session: world.session(&node),
            node,
        })
        .unwrap();
    assert!(!world.assignment(run).stop);
}
