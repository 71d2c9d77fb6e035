//! Runs that have everything against them, in a stream that never lets up.
//!
//! The other simulation ends its histories by stopping new work, after which anything would start.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};
use runyard_proto::{OutcomeKind, Phase, Priority};

use super::world::*;
use crate::{Request::WholeNode, *};

const HISTORIES: u64 = 60;
const TICK: u64 = 600;
const MAX_RUN: u64 = 3600;
const USERS: [&str; 3] = ["one", "other", "victim"];
/// A run is overdue after the patience. Each user's may then be ahead of it, and wait for one run to end and run itself.
const BOUND: u64 = SETTINGS.queue_patience_seconds + 2 * USERS.len() as u64 * (MAX_RUN + TICK);

struct Siege {
    world: World,
    random: Xoshiro256PlusPlus,
    computes: Vec<&'static str>,
    /// When each placed run's command ends.
    ends: BTreeMap<RunId, Timestamp>,
}

impl Siege {
    fn new(seed: u64) -> Self {
        let quotas: BTreeMap<_, _> = [(
            "victim".into(),
            Quota {
                gpu_thousandths: Some(6000),
                ..Quota::default()
            },
        )]
        .into();
        let (mut world, mut computes) = (World::of_machines(3), vec!["c"]);
        let size = |gpus| Capacity {
            cpu_millis: 8000,
            memory: 16 * GIB,
            gpus,
        };
        let others = match seed % 3 {
            0 => vec![("c", Policy::ATTACHED)],
            1 => vec![("cluster", policy(0, 3))],
            _ => vec![
                ("halves", pooled(size(1), 0, 6)),
                ("wholes", pooled(size(2), 0, 3)),
            ],
        };
        for (name, policy) in others {
            world
                .apply(Input::PutCompute {
                    name: name.into(),
                    policy: Policy {
                        quotas: quotas.clone(),
                        ..policy
                    },
                })
                .unwrap();
            computes.retain(|_| name != "cluster");
            computes.push(name);
        }
        Self {
            world,
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            computes,
            ends: BTreeMap::new(),
        }
    }

    fn submit(&mut self, request: Request, terms: SchedulingOptions) -> RunId {
        let compute = self.computes.choose(&mut self.random).unwrap();
        let limit = [None, Some(MAX_RUN + TICK)]
            .choose(&mut self.random)
            .unwrap();
        self.world
            .offer(compute, (request, Constraints::default()), terms, *limit)
            .unwrap()
    }

    /// Every user has small, urgent runs waiting, the victim's owner too.
    fn tick(&mut self) {
        for user in USERS {
            let waiting = self
                .world
                .live_runs()
                .filter(|run| run.terms.owner.as_str() == user && run.attempts.is_empty());
            for _ in waiting.count()..4 {
                self.submit(
                    gpus(1),
                    SchedulingOptions {
                        priority: Priority::High,
                        ..by(user)
                    },
                );
            }
        }
        self.world.provide();
        let placed: Vec<_> = self
            .world
            .live_runs()
            .filter(|run| run.live_attempt().is_some())
            .map(|run| run.id)
            .collect();
        for run in placed {
            let end = self
                .world
                .now
                .after(self.random.random_range(TICK..=MAX_RUN));
            if self.world.assignment(run).stop {
                self.world.finish(run, OutcomeKind::Stopped, "");
                self.ends.remove(&run);
            } else if *self.ends.entry(run).or_insert(end) <= self.world.now {
                self.world.succeed(run);
            } else {
                self.world.reach(run, Phase::Running);
            }
        }
        self.world.pass(TICK);
    }
}

#[test]
fn a_large_run_of_the_lowest_priority_completes_in_bounded_time() {
    let mut longest = 0;
    for seed in 0..HISTORIES {
        let mut siege = Siege::new(seed);
        (0..6).for_each(|_| siege.tick());
        let terms = SchedulingOptions {
            nodes: siege.random.random_range(1..=3),
            priority: Priority::Low,
            is_spot: siege.random.random(),
            ..by("victim")
        };
        let victim = siege.submit(WholeNode, terms);
        // Its patience counts from when it is its owner's oldest.
        let is_ahead = |run: &Run| {
            run.terms.owner.as_str() == "victim" && run.id < victim && run.attempts.is_empty()
        };
        for waited in (0..).map(|ticks| ticks * TICK) {
            assert!(
                waited <= 4 * BOUND,
                "seed {seed}: the runs before it starve"
            );
            if !siege.world.live_runs().any(is_ahead) {
                break;
            }
            siege.tick();
        }
        let since = siege.world.now;
        while siege.world.runs[&victim].end.is_none() {
            longest = longest.max(since.seconds_until(siege.world.now));
            assert!(
                longest <= BOUND + MAX_RUN,
                "seed {seed}: {}",
                siege.world.reason(victim)
            );
            siege.tick();
        }
    }
    assert!(
        longest > SETTINGS.queue_patience_seconds,
        "the stream kept nothing waiting"
    );
}
