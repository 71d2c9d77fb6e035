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
/// A run is overdue after `queue_patience_seconds`. One run of each user may then be ahead of it, and each of those
/// waits for a run to end and then runs itself.
const BOUND: u64 = SETTINGS.queue_patience_seconds + 2 * USERS.len() as u64 * (MAX_RUN + TICK);

struct BusyCluster {
    world: World,
    random: Xoshiro256PlusPlus,
    computes: Vec<&'static str>,
    /// When each placed run's command ends.
    ends: BTreeMap<RunId, Timestamp>,
}

impl BusyCluster {
    fn new(seed: u64) -> Self {
        let quota = Quota {
            gpu_thousandths: Some(6000),
            ..Quota::default()
        };
        let mut world = World::of_machines(3);
        let mut computes = vec!["c"];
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
            let quotas = [("victim".into(), quota)].into();
            world.put_compute(name, Policy { quotas, ..policy });
            if name == "cluster" {
                computes.clear();
            }
            computes.push(name);
        }
        Self {
            world,
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            computes,
            ends: BTreeMap::new(),
        }
    }

    fn submit(&mut self, request: Request, options: SchedulingOptions) -> RunId {
        let compute = self.computes.choose(&mut self.random).unwrap();
        let limit = [None, Some(MAX_RUN + TICK)]
            .choose(&mut self.random)
            .unwrap();
        self.world
            .offer(compute, (request, Constraints::default()), options, *limit)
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
                let options = SchedulingOptions {
                    priority: Priority::High,
                    ..by(user)
                };
                self.submit(gpus(1), options);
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
    let mut max_wait = 0;
    for seed in 0..HISTORIES {
        let mut cluster = BusyCluster::new(seed);
        for _ in 0..6 {
            cluster.tick();
        }
        let options = SchedulingOptions {
            nodes: cluster.random.random_range(1..=3),
            priority: Priority::Low,
            is_spot: cluster.random.random(),
            ..by("victim")
        };
        let victim = cluster.submit(WholeNode, options);
        // The time until it is overdue counts from when it is its owner's oldest.
        let is_ahead = |run: &Run| {
            run.terms.owner.as_str() == "victim" && run.id < victim && run.attempts.is_empty()
        };
        for waited in (0..).map(|ticks| ticks * TICK) {
            assert!(
                waited <= 4 * BOUND,
                "seed {seed}: the runs before it starve"
            );
            if !cluster.world.live_runs().any(is_ahead) {
                break;
            }
            cluster.tick();
        }
        let since = cluster.world.now;
        while cluster.world.runs[&victim].end.is_none() {
            max_wait = max_wait.max(since.seconds_until(cluster.world.now));
            assert!(
                max_wait <= BOUND + MAX_RUN,
                "seed {seed}: {}",
                cluster.world.reason(victim)
            );
            cluster.tick();
        }
    }
    assert!(
        max_wait > SETTINGS.queue_patience_seconds,
        "the stream kept nothing waiting"
    );
}
