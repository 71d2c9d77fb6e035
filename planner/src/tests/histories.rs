//! Generated histories. The world checks the invariants after each step; at the end all must settle.

use proptest::{prelude::*, sample::Index};
use runyard_proto::{OutcomeKind, Phase};

use super::world::*;
use crate::{Input, NodeName, Request, RunId};

#[derive(Clone, Debug)]
enum Step {
    Submit(Request, Option<&'static str>),
    Cancel(Index),
    Reach(Index, Phase),
    Finish(Index, OutcomeKind),
    Provide,
    FailStart(Index),
    Disconnect(Index),
    Reconnect(Index, bool),
    Resize(u32),
    Pass(u64),
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    use proptest::sample::select;
    let share = (1..=4u64, 0..=8u64, 0..=2u32).prop_map(|(cpus, memory, gpus)| Request::Share {
        cpu_millis: Some(cpus * 1000),
        memory: memory * GIB,
        gpus,
    });
    let request = prop_oneof![Just(Request::WholeNode), share];
    let phases = select(&[Phase::NeedsBuild, Phase::NeedsBuild, Phase::Running, Phase::Finalizing][..]);
    let outcomes = select(&[OutcomeKind::Succeeded, OutcomeKind::UserFailure, OutcomeKind::PlatformFailure][..]);
    prop_oneof![
        4 => (request, select(&[None, Some("a"), Some("b")][..])).prop_map(|(request, key)| Step::Submit(request, key)),
        1 => any::<Index>().prop_map(Step::Cancel),
        4 => (any::<Index>(), phases).prop_map(|(run, phase)| Step::Reach(run, phase)),
        2 => (any::<Index>(), outcomes).prop_map(|(run, outcome)| Step::Finish(run, outcome)),
        3 => Just(Step::Provide),
        1 => any::<Index>().prop_map(Step::FailStart),
        1 => any::<Index>().prop_map(Step::Disconnect),
        2 => (any::<Index>(), any::<bool>()).prop_map(|(node, remembers)| Step::Reconnect(node, remembers)),
        1 => (1..=3u32).prop_map(Step::Resize),
        2 => (0..400u64).prop_map(Step::Pass),
        1 => Just(Step::Restart),
    ]
}

fn placed(world: &World) -> Vec<RunId> {
    world.runs.values().filter(|run| run.live_attempt().is_some()).map(|run| run.id).collect()
}

fn reconnect(world: &mut World, node: &NodeName, remembers: bool) {
    let held = placed(world).into_iter().filter(|run| remembers && world.node_of(*run) == *node);
    let reports = held.map(|run| world.report_of(run, Phase::Accepted)).collect();
    // A released node is refused.
    let _ = world.connect(node, reports);
}

fn take(world: &mut World, step: Step) -> Option<()> {
    fn pick<T: Clone>(index: Index, items: &[T]) -> Option<T> {
        (!items.is_empty()).then(|| index.get(items).clone())
    }
    let (runs, placed): (Vec<_>, _) = (world.runs.keys().copied().collect(), placed(world));
    let nodes: Vec<_> = world.nodes.keys().cloned().collect();
    match step {
        Step::Submit(request, environment) => drop(world.try_submit(request, environment, Some(500)).unwrap()),
        Step::Cancel(run) => world.apply(Input::Cancel(pick(run, &runs)?)).unwrap(),
        Step::Reach(run, phase) => world.reach(pick(run, &placed)?, phase),
        Step::Finish(run, outcome) => world.finish(pick(run, &placed)?, outcome, "So it went."),
        Step::Provide => world.provide(),
        Step::FailStart(node) => {
            world.apply(Input::NodeFailedToStart { node: pick(node, &nodes)?, error: "no".into() }).unwrap();
        }
        Step::Disconnect(node) => world.disconnect(&pick(node, &nodes)?),
        Step::Reconnect(node, remembers) => reconnect(world, &pick(node, &nodes)?, remembers),
        Step::Resize(max) => world.apply(Input::PutCompute { name: "c".into(), policy: policy(0, max) }).unwrap(),
        Step::Pass(seconds) => world.pass(seconds),
        Step::Restart => world.restart(),
    }
    Some(())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, ..ProptestConfig::default() })]

    #[test]
    fn every_history_keeps_the_invariants_and_settles(one_machine: bool, steps in prop::collection::vec(step(), 0..80)) {
        let mut world = World::new(policy(0, 3));
        world.one_machine = one_machine;
        for step in steps {
            take(&mut world, step);
        }
        for node in world.nodes.keys().cloned().collect::<Vec<_>>() {
            reconnect(&mut world, &node, true);
        }
        for _ in 0..100 {
            world.provide();
            for run in placed(&world) {
                world.succeed(run);
            }
            world.pass(100);
        }
        prop_assert_eq!((world.planner.live_run_count(), world.planner.node_count()), (0, 0));
        prop_assert_eq!(world.planner.next_deadline(), None);
    }
}
