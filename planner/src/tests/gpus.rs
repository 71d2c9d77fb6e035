use std::collections::BTreeMap;

use runyard_proto::{OutcomeKind, Phase, WithheldGpu};

use super::world::*;
use crate::*;

fn fraction(gpu_thousandths: u32) -> Request {
    Request::Share {
        cpu_millis: None,
        memory: 0,
        gpus: 1,
        gpu_thousandths,
    }
}

fn withhold(world: &mut World, node: &str, why: Option<(&str, bool)>) {
    let mut withheld = BTreeMap::new();
    if let Some((reason, is_broken)) = why {
        let reason = reason.into();
        withheld.insert("gpu-a".into(), WithheldGpu { reason, is_broken });
    }
    let node = NodeName::from(node);
    world
        .apply(Input::Withheld {
            session: world.session(&node),
            node,
            withheld,
        })
        .unwrap();
}

#[test]
fn fractions_fill_one_gpu_and_keep_it_from_whole_ones_until_the_last_has_gone() {
    let mut world = World::of_machines(1);
    let runs = [500, 700, 300, 500].map(|part| world.submit(fraction(part)));
    world.restart();
    assert_eq!(
        runs.map(|run| world.assignment(run).gpu_uuids.concat()),
        ["gpu-a", "gpu-b", "gpu-b", "gpu-a"]
    );
    let held = runs.map(|run| world.report_of(run, Phase::Running));
    world.connect(&"m1".into(), held.into()).unwrap();
    let whole = world.submit(gpus(1));
    world.succeed(runs[0]);
    assert!(!world.is_placed(whole));
    world.succeed(runs[3]);
    assert_eq!(world.assignment(whole).gpu_uuids, ["gpu-a"]);
}

#[test]
fn a_model_is_matched_by_whole_words_and_memory_as_it_is_sold() {
    let mut world = World::of_machines(1);
    let mut given = |gpu_model: &str, gib: u64| {
        let constraints = Constraints {
            gpu_model: gpu_model.into(),
            gpu_memory: gib * GIB,
            ..Constraints::default()
        };
        let run = world
            .offer(
                "c",
                (gpus(1), constraints),
                SchedulingOptions::default(),
                None,
            )
            .map_err(|refusal| refusal.to_string())?;
        let gpu = world.assignment(run).gpu_uuids.concat();
        world.succeed(run);
        Ok::<_, String>(gpu)
    };
    for (model, gib, gpu) in [
        ("a100", 0, "gpu-b"),
        ("A100 80GB", 0, "gpu-b"),
        ("A10", 24, "gpu-a"),
        ("", 40, "gpu-b"),
    ] {
        assert_eq!(given(model, gib), Ok(gpu.into()), "{model} {gib}");
    }
    assert_eq!(
        given("A10", 40).unwrap_err(),
        "the job asks for 1 GPU (A10 with 40 GiB), but the machines of c have 1 × NVIDIA A10 with 22 GiB, \
         1 × NVIDIA A100-SXM4-80GB with 80 GiB"
    );
}

#[test]
fn a_run_fails_once_a_clusters_first_node_shows_another_model() {
    let mut world = World::new(policy(0, 2));
    let constraints = Constraints {
        gpu_model: "H100".into(),
        ..Constraints::default()
    };
    let run = world
        .offer(
            "c",
            (Request::WholeNode, constraints),
            SchedulingOptions::default(),
            None,
        )
        .unwrap();
    world.provide();
    world.assert_reason_contains(run, "c-1 has turned out to have 1 × NVIDIA A10");
}

#[test]
fn a_withheld_gpu_is_not_given_out_until_it_is_free_again() {
    let mut world = World::of_machines(1);
    withhold(&mut world, "m1", Some(("is used by process 7", false)));
    let runs = [(); 2].map(|()| world.submit(gpus(1)));
    assert_eq!(world.assignment(runs[0]).gpu_uuids, ["gpu-b"]);
    assert!(
        world
            .reason(runs[1])
            .ends_with("m1 withholds GPU 0, which is used by process 7.")
    );
    withhold(&mut world, "m1", None);
    assert_eq!(world.assignment(runs[1]).gpu_uuids, ["gpu-a"]);
}

#[test]
fn a_cluster_replaces_a_node_whose_gpu_has_broken() {
    let mut world = World::new(policy(0, 1));
    let run = world.submit(Request::WholeNode);
    world.provide();
    withhold(&mut world, "c-1", Some(("has vanished", true)));
    world.finish(run, OutcomeKind::PlatformFailure, "Its GPU has vanished.");
    world.pass(120);
    world.provide();
    assert_eq!(world.node_of(run), "c-2".into());
}

#[test]
fn a_node_that_fails_every_run_is_quarantined_while_another_succeeds_but_not_for_one_users_bug() {
    let mut world = World::of_machines(2);
    let fail = |world: &mut World| {
        let run = world.submit(Request::WholeNode);
        world.pass(1);
        world.finish(run, OutcomeKind::UserFailure, "CUDA error.");
        world.node_of(run).to_string()
    };
    assert_eq!([(); 8].map(|()| fail(&mut world)), ["m1"; 8]);
    let failing = world.submit(Request::WholeNode);
    let healthy = world.submit(Request::WholeNode);
    world.succeed(healthy);
    world.finish(failing, OutcomeKind::UserFailure, "CUDA error.");
    let next = world.submit(Request::WholeNode);
    let waiting = world.submit(Request::WholeNode);
    assert_eq!(world.node_of(next), "m2".into());
    world.assert_reason_contains(
        waiting,
        "m1 has failed 9 runs in a row, and gets no more for 5 min",
    );
    world.pass(300);
    assert_eq!(world.node_of(waiting), "m1".into());
}

#[test]
fn a_retry_goes_to_another_node_if_one_is_free() {
    let mut world = World::of_machines(2);
    let run = world.submit(gpus(1));
    world.finish(run, OutcomeKind::PlatformFailure, "No toolkit.");
    assert_eq!(world.node_of(run), "m2".into());
}
