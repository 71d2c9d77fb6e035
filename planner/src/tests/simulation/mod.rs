//! The planner among simulated agents, providers, clients, a clock and a store, all driven by one seed.
//!
//! The promises are checked against what the simulated machines really run, not against the planner's own books.
//! `RUNYARD_HISTORIES=N` runs that many histories from a random seed, and `RUNYARD_SEED=S` replays one, step by step.

mod agent;
mod parent_runs;
mod promises;
mod scheduler;
mod steps;

use std::{collections::BTreeMap, panic};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use self::{agent::Agent, promises::Oracle, scheduler::Scheduler};
use super::{
    stored::Stored,
    world::{GIB, machine, of_pods, policy, pooled},
};
use crate::{Capacity, Input, NodeName, Policy, Quota, Timestamp};

const HISTORIES: u64 = 3000;
const STEPS: u32 = 400;
/// The one user who has a quota, on every compute.
const LIMITED: &str = "limited";
const QUOTA: Quota = Quota {
    gpu_thousandths: Some(2000),
    cpu_millis: None,
    runs: Some(2),
};

fn put_compute(name: &str, policy: Policy) -> Input {
    Input::PutCompute {
        name: name.into(),
        policy: Policy {
            quotas: [(LIMITED.into(), QUOTA)].into(),
            ..policy
        },
    }
}

struct Simulation {
    random: Xoshiro256PlusPlus,
    is_traced: bool,
    /// Once this is false, nothing fails any more, and no new work comes.
    injects_faults: bool,
    now: Timestamp,
    stored: Stored,
    /// `None` while it is down.
    scheduler: Option<Scheduler>,
    /// The nodes that really exist.
    agents: BTreeMap<NodeName, Agent>,
    /// The cluster's nodes share a machine with an attached one, as with the local provider.
    one_machine: bool,
    oracle: Oracle,
}

impl Simulation {
    fn new(seed: u64, is_traced: bool) -> Self {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut simulation = Self {
            one_machine: random.random(),
            random,
            is_traced,
            injects_faults: false,
            now: Timestamp(0),
            stored: Stored::default(),
            scheduler: None,
            agents: BTreeMap::new(),
            oracle: Oracle::default(),
        };
        simulation.start_scheduler();
        simulation.put_cluster(0, 3);
        simulation.send_input(put_compute("pool", Policy::ATTACHED));
        simulation.send_input(put_compute("pods", of_pods(3)));
        for (name, gpus) in [("halves", 1), ("wholes", 2)] {
            let size = Capacity {
                cpu_millis: 4000,
                memory: 16 * GIB,
                gpus,
            };
            simulation.send_input(put_compute(name, pooled(size, 0, 2)));
        }
        for name in ["box", "other-box"] {
            simulation.send_input(Input::Join {
                node: name.into(),
                compute: "pool".into(),
                machine: machine(name),
            });
            simulation
                .agents
                .insert(name.into(), Agent::new(machine(name)));
        }
        simulation.decide();
        simulation
    }

    fn put_cluster(&mut self, min_nodes: u32, max_nodes: u32) {
        let policy = Policy {
            shares_machine: self.one_machine,
            ..policy(min_nodes, max_nodes)
        };
        self.send_input(put_compute("cluster", policy));
    }

    fn run(mut self) -> Oracle {
        self.injects_faults = true;
        for _ in 0..STEPS {
            self.take_a_step();
            self.check_promises();
        }
        self.injects_faults = false;
        self.settle();
        self.oracle
    }

    /// Always false once faults have stopped.
    fn fails(&mut self, chance: f64) -> bool {
        self.injects_faults && self.random.random_bool(chance)
    }

    fn pick<T>(&mut self, mut items: Vec<T>) -> Option<T> {
        if items.is_empty() {
            return None;
        }
        let index = self.random.random_range(0..items.len());
        Some(items.swap_remove(index))
    }

    fn trace(&self, event: std::fmt::Arguments) {
        if self.is_traced {
            eprintln!("{:>6} s  {event}", self.now.0 / 1000);
        }
    }
}

#[test]
fn every_history_keeps_the_promises_and_settles() {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().expect("a whole number"))
    };
    if let Some(seed) = number("RUNYARD_SEED") {
        Simulation::new(seed, true).run();
        return;
    }
    let (first, count) = match number("RUNYARD_HISTORIES") {
        Some(count) => (rand::random::<u32>(), count),
        None => (0, HISTORIES),
    };

    let mut seen = BTreeMap::<_, u64>::new();
    for seed in (u64::from(first)..).take(count as usize) {
        let oracle = panic::catch_unwind(|| Simulation::new(seed, false).run());
        let oracle =
            oracle.unwrap_or_else(|_| panic!("replay that history with RUNYARD_SEED={seed}"));
        for event in oracle.events {
            *seen.entry(event).or_default() += 1;
        }
    }
    eprintln!("of {count} histories from seed {first}, so many had: {seen:#?}");
    // A simulation that never got into trouble would prove nothing.
    assert!(count < HISTORIES || seen.len() == promises::KINDS_OF_EVENT);
}

#[test]
fn a_seed_gives_the_same_history_every_time() {
    let starts = |seed| Simulation::new(seed, false).run().starts;
    assert_eq!(starts(7), starts(7));
    assert_ne!(starts(7), starts(8));
}
