//! Computes whose nodes are pods.

use runyard_proto::{Outcome, OutcomeKind, RunStatus};

use super::world::*;
use crate::*;

/// Takes the provider's orders, and carries none out.
fn ordered(world: &mut World) -> Vec<NodeName> {
    let created = world
        .effects
        .extract_if(.., |effect| matches!(effect, Effect::CreateNode { .. }));
    created
        .map(|(Effect::CreateNode { node, .. } | Effect::DeleteNode { node, .. })| node)
        .collect()
}

fn send_pod_event(world: &mut World, node: &NodeName, news: PodEvent) {
    let node = node.clone();
    world.apply(Input::Pod { node, news }).unwrap();
}

fn unschedulable() -> PodEvent {
    PodEvent::Held(PendingReason {
        why: "No room.".into(),
        cause: PendingCause::Room,
    })
}

#[test]
fn a_pod_serves_one_attempt_and_is_the_size_of_its_run_whatever_its_agent_sees() {
    let mut world = World::new(of_pods(1));
    let first = world.submit(gpus(8));
    let second = world.submit(cpus(1));
    world.provide();
    let pod = world.node_of(first);
    assert_eq!(world.nodes[&pod].capacity.gpus, 8);
    assert_eq!(
        world.reason(second),
        "Place 1 of 1 in the queue of c, which has 1 of at most 1 pod (max_instances)."
    );
    world.succeed(first);
    world.provide();
    assert_ne!(world.node_of(second), pod);
    world.succeed(second);
    world.provide();
    assert!(world.nodes.is_empty());
}

#[test]
fn a_pod_may_wait_for_capacity_for_ever_but_not_for_its_agent() {
    let mut world = World::new(of_pods(1));
    let run = world.submit(cpus(1));
    let pod = ordered(&mut world).remove(0);
    send_pod_event(&mut world, &pod, unschedulable());
    world.pass(100 * SETTINGS.node_start_timeout_seconds);
    assert_eq!(
        (world.status(run), world.reason(run).as_str()),
        (RunStatus::Queued, "No room.")
    );
    send_pod_event(&mut world, &pod, PodEvent::Placed);
    world.pass(SETTINGS.node_start_timeout_seconds - 1);
    assert_eq!(world.effects, []);
    world.pass(1);
    world.assert_reason_contains(run, "did not connect within 10 min (`kubectl get events`");
}

#[test]
fn two_gangs_that_each_have_half_do_not_block_each_other_for_ever() {
    let mut world = World::new(of_pods(4));
    let runs = [(); 2].map(|()| world.submit_on(gpus(1), on_nodes(2)));
    let pods = ordered(&mut world);
    for half in [0, 2] {
        world.connect(&pods[half], Vec::new()).unwrap();
        send_pod_event(&mut world, &pods[half + 1], unschedulable());
        world.pass(10);
    }
    assert_eq!(
        world.reason(runs[0]),
        "It has 1 of its 2 pods, and gives them back in 3 min. No room."
    );
    world.pass(180);
    world.provide();
    world.connect(&pods[3], Vec::new()).unwrap();
    assert_eq!(runs.map(|run| world.is_placed(run)), [false, true]);
    world.pass(60);
    world.provide();
    assert_eq!(runs.map(|run| world.runs[&run].attempts.len()), [1, 1]);
}

#[test]
fn a_gang_that_a_quota_has_split_gives_back_pods_that_have_no_node_either() {
    let mut world = World::new(of_pods(4));
    let split = world.submit_on(gpus(1), on_nodes(2));
    let whole = world.submit_on(gpus(1), on_nodes(2));
    let over_quota = PodEvent::Held(PendingReason {
        why: "Over quota.".into(),
        cause: PendingCause::Quota,
    });
    let pods = ordered(&mut world);
    send_pod_event(&mut world, &pods[0], unschedulable());
    for pod in &pods[1..] {
        send_pod_event(&mut world, pod, over_quota.clone());
    }
    world.pass(200);
    world.assert_reason_contains(split, "has given the others back");
    assert_eq!(world.reason(whole), "Over quota.");
}

#[test]
fn a_disruption_costs_no_attempt_and_the_kubelets_evictions_are_bounded() {
    let mut world = World::new(of_pods(2));
    let run = world.submit(cpus(1));
    let evicted = PodEvent::Ended(Outcome::new(OutcomeKind::PlatformFailure, "Evicted."));
    for is_disruption in [true, true, true, false, false, false] {
        world.provide();
        let pod = world.node_of(run);
        if is_disruption {
            send_pod_event(
                &mut world,
                &pod,
                PodEvent::Disrupted("because of a drain".into()),
            );
        }
        send_pod_event(&mut world, &pod, evicted.clone());
    }
    assert_eq!(
        (world.status(run), world.reason(run).as_str()),
        (RunStatus::Failed, "Gave up after 6 attempts. Evicted.")
    );
}
