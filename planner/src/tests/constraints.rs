use runyard_proto::RunStatus;

use super::world::*;
use crate::{Constraints, Input, Machine, NodeName, Policy, Refusal, Request, RunId};

fn submit(
    world: &mut World,
    constraints: Constraints,
    uses: &[(&str, u64)],
) -> Result<RunId, Refusal> {
    world.submit_with(
        "c",
        (Request::WholeNode, constraints),
        Default::default(),
        None,
        None,
        uses,
    )
}

fn needing_mount() -> Constraints {
    Constraints {
        folders: vec!["/nfs".into()],
        ..Constraints::default()
    }
}

fn needing_disk(gib: u64) -> Constraints {
    Constraints {
        disk: gib * GIB,
        ..Constraints::default()
    }
}

fn report_mount(world: &mut World, node: &NodeName, has_it: bool) {
    let folders = [("/nfs".into(), has_it)].into();
    world
        .apply(Input::Folders {
            node: node.clone(),
            session: world.session(node),
            folders,
        })
        .unwrap();
}

#[test]
fn a_run_goes_to_the_idle_node_that_has_most_of_what_it_uses() {
    let mut world = World::new(policy(3, 3));
    world.provide();
    let first = [[("a", 1)], [("image", 2)], [("data", 9)]]
        .map(|uses| submit(&mut world, Constraints::default(), &uses).unwrap());
    for run in first {
        world.succeed(run);
    }
    let later = [(); 2].map(|()| {
        submit(
            &mut world,
            Constraints::default(),
            &[("image", 2), ("data", 9)],
        )
        .unwrap()
    });
    assert_eq!(
        later.map(|run| world.node_of(run)),
        [world.node_of(first[2]), world.node_of(first[1])]
    );
}

#[test]
fn a_cluster_that_lacks_a_mount_keeps_one_node_to_watch_for_it_and_starts_no_more() {
    let mut world = World::new(policy(0, 4));
    let run = submit(&mut world, needing_mount(), &[]).unwrap();
    world.provide();
    let node = world.nodes.keys().next().unwrap().clone();
    report_mount(&mut world, &node, false);
    world.pass(3600);
    world.assert_reason_contains(run, "does not have /nfs mounted");
    assert_eq!((world.nodes.len(), world.effects.len()), (1, 0));
    report_mount(&mut world, &node, true);
    assert_eq!(world.status(run), RunStatus::Preparing);
}

#[test]
fn nodes_that_have_not_looked_yet_are_no_reason_to_start_more() {
    let mut world = World::new(policy(0, 9));
    for _ in 0..2 {
        submit(&mut world, needing_mount(), &[]).unwrap();
    }
    world.provide();
    let node = world.nodes.keys().next().unwrap().clone();
    report_mount(&mut world, &node, false);
    assert_eq!(world.nodes.len(), 2);
}

#[test]
fn data_that_no_known_disk_holds_is_refused() {
    let mut world = World::new(policy(1, 1));
    world.provide();
    let refusal = submit(&mut world, needing_disk(101), &[]).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "the job's code and inputs are 101 GiB, but the largest disk of c holds 100 GiB"
    );
}

#[test]
fn data_that_a_new_nodes_disk_does_not_hold_fails_its_run_and_frees_the_node() {
    let mut world = World::new(policy(0, 1));
    let run = submit(&mut world, needing_disk(101), &[]).unwrap();
    world.provide();
    assert!(
        world
            .reason(run)
            .starts_with("Its code and inputs are 101 GiB, but the disk of c-1 holds 100 GiB.")
    );
    world.pass(120);
    world.provide();
    assert_eq!(
        (world.status(run), world.nodes.len()),
        (RunStatus::Failed, 0)
    );
}

#[test]
fn a_pool_is_judged_by_its_machines_disks_and_not_by_those_of_its_slices() {
    let mut world = World::new(pooled(policy(0, 0).node_capacity, 1, 2));
    world.put_compute("boxes", Policy::ATTACHED);
    let join = |name: &str, disk| Input::Join {
        node: name.into(),
        compute: "boxes".into(),
        machine: Machine {
            disk,
            ..machine(name)
        },
    };
    world.apply(join("small", 100 * GIB)).unwrap();
    world.connect(&"small".into(), Vec::new()).unwrap();
    world.apply(join("large", 500 * GIB)).unwrap();
    let results = [500, 501].map(|gib| submit(&mut world, needing_disk(gib), &[]));
    assert!(
        matches!(results, [Ok(_), Err(Refusal::NoDiskHolds { .. })]),
        "{results:?}"
    );
}
