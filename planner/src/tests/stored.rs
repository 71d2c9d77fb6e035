//! A store in memory, and what must hold between it and the planner after every decision.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::{Assignment, Phase};

use crate::{fit::FreeCapacity, quotas::Holding, *};

#[derive(Default)]
pub struct Stored {
    pub runs: BTreeMap<RunId, Run>,
    pub nodes: BTreeMap<NodeName, Node>,
    pub computes: BTreeMap<ComputeName, Compute>,
    accounts: BTreeMap<UserName, Account>,
    counters: Counters,
}

impl Stored {
    pub fn commit(&mut self, changes: &Changes) {
        for run in &changes.runs {
            let old = self.runs.insert(run.id, run.clone());
            assert!(
                old.is_none_or(|old| old.end.is_none()),
                "{} changed after it was final",
                run.name
            );
        }
        self.nodes
            .retain(|name, _| !changes.removed_nodes.contains(name));
        self.nodes.extend(
            changes
                .nodes
                .iter()
                .map(|node| (node.name.clone(), node.clone())),
        );
        self.computes.extend(
            changes
                .computes
                .iter()
                .map(|compute| (compute.name.clone(), compute.clone())),
        );
        self.computes
            .retain(|name, _| !changes.removed_computes.contains(name));
        self.accounts.extend(
            changes
                .accounts
                .iter()
                .map(|account| (account.user.clone(), account.clone())),
        );
        self.counters = changes.counters;
    }

    pub fn live_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().filter(|run| run.end.is_none())
    }

    /// By way of the stored text.
    pub fn snapshot(&self) -> Snapshot {
        fn stored<'a, T>(records: impl Iterator<Item = &'a T>) -> Vec<T>
        where
            T: serde::Serialize + serde::de::DeserializeOwned + 'a,
        {
            records
                .map(|record| {
                    serde_json::from_str(&serde_json::to_string(record).unwrap()).unwrap()
                })
                .collect()
        }
        Snapshot {
            counters: self.counters,
            computes: stored(self.computes.values()),
            nodes: stored(self.nodes.values()),
            accounts: stored(self.accounts.values()),
            runs: stored(self.live_runs()),
        }
    }

    pub fn check(
        &self,
        planner: &Planner,
        now: Timestamp,
        desired: &BTreeMap<NodeName, Vec<Assignment>>,
    ) {
        assert!(
            planner.live_runs().eq(self.live_runs()),
            "the store does not hold the planner's runs"
        );
        assert!(
            planner
                .nodes
                .values()
                .map(|node| &node.record)
                .eq(self.nodes.values())
        );
        assert!(
            planner
                .computes
                .values()
                .map(|compute| &compute.record)
                .eq(self.computes.values())
        );
        assert!(
            planner
                .next_deadline()
                .is_none_or(|deadline| deadline > now)
        );
        check_shares(planner, desired);
        check_user_usages(planner);

        let queued: BTreeSet<_> = planner
            .computes
            .values()
            .flat_map(|compute| compute.queue.runs())
            .collect();
        assert!(
            self.live_runs()
                .filter(|run| run.live_attempt().is_none() && !run.is_controlled())
                .map(|run| &run.id)
                .eq(&queued)
        );
        for run in self.live_runs() {
            let reason = planner.explain(now, run);
            assert!(
                reason.ends_with('.') || (reason.is_empty() && run.is_controlled()),
                "{} has no reason",
                run.name
            );
            let ranks = run
                .live_attempt()
                .filter(|_| run.stop.is_none() && run.request().is_some())
                .into_iter()
                .flat_map(Attempt::present);
            for (_, rank) in
                ranks.filter(|(_, rank)| rank.phase == Phase::NeedsBuild && !rank.environment_built)
            {
                let (machine, environment) = (
                    planner.nodes[&rank.node].machine_id().unwrap().clone(),
                    run.environment.as_ref().unwrap(),
                );
                let build = planner.builds.get(&(machine, environment.clone()));
                assert!(
                    build.is_some_and(|build| planner.runs.contains_key(build)),
                    "{} awaits no build",
                    run.name
                );
            }
        }
    }
}

fn check_shares(planner: &Planner, desired: &BTreeMap<NodeName, Vec<Assignment>>) {
    let mut taken = BTreeMap::new();
    for (name, node) in planner.nodes.iter() {
        let here = || {
            planner.live_runs().filter(|run| {
                run.live_attempt()
                    .is_some_and(|live| live.rank_on(name).is_some())
            })
        };
        assert!(here().map(|run| &run.id).eq(&node.runs));
        assert!(!node.is_releasing() || node.runs.is_empty());
        let live = here().map(|run| {
            let attempt = run.live_attempt().unwrap();
            let (request, gpus) =
                attempt.ranks[attempt.rank_on(name).unwrap()].share(run.request());
            (run.id, request, gpus)
        });
        let abandoned = node
            .record
            .abandoned
            .iter()
            .map(|attempt| (attempt.run, attempt.request, attempt.gpus.clone()));
        let shares: Vec<_> = live.chain(abandoned).collect();
        let parts = planner
            .with_slices(node.agent())
            .into_iter()
            .map(|name| &planner.nodes[&name]);
        let wanted = parts.flat_map(|part| {
            part.runs
                .iter()
                .copied()
                .chain(part.record.abandoned.iter().map(|it| it.run))
        });
        assert!(
            wanted.map(|run| run.0).eq(desired[node.agent()]
                .iter()
                .map(|wanted| wanted.id.unwrap().run))
        );
        let mut room = FreeCapacity::empty(node.record.capacity);
        for slice in planner
            .nodes
            .values()
            .filter(|slice| slice.record.host.as_ref() == Some(name))
        {
            assert_eq!(
                room.fit(slice.record.capacity.as_share()),
                Ok(()),
                "{name} has too many slices"
            );
            room.take(slice.record.capacity.as_share());
        }
        for (_, request, gpus) in shares {
            if let Some(request) = request {
                assert_eq!(room.fit(request), Ok(()), "{name} is overbooked");
                room.book(request, &gpus);
                assert!(
                    room.shared.values().all(|taken| *taken <= 1000),
                    "a GPU of {name} is overbooked"
                );
            }
            for gpu in gpus {
                let other = taken.insert(
                    (node.machine_id().unwrap().clone(), gpu.clone()),
                    name.clone(),
                );
                let is_shared = |other: NodeName| {
                    other == *name && request.and_then(Request::fraction).is_some()
                };
                assert!(other.is_none_or(is_shared), "{gpu} is booked twice");
            }
        }
        assert_eq!(room, node.room);
    }
    assert_eq!(taken, planner.taken_gpus);
}

fn check_user_usages(planner: &Planner) {
    let mut spot_ranks = 0;
    for (compute, entry) in &planner.computes {
        for (user, user_usage) in &entry.user_usages {
            let runs = || {
                planner.live_runs().filter(|run| {
                    run.request().is_some() && (&run.compute, &run.terms.owner) == (compute, user)
                })
            };
            let mut held = Holding::default();
            for (run, attempt) in runs().filter_map(|run| Some((run, run.live_attempt()?))) {
                assert_eq!(
                    attempt.ranks.len(),
                    run.terms.nodes as usize,
                    "{} has some of its nodes",
                    run.name
                );
                let holders = attempt.present().filter(|(_, rank)| !rank.has_freed_share);
                let sizes = holders.map(|(_, rank)| planner.nodes[&rank.node].record.capacity);
                let all = sizes.fold(held, |all, size| {
                    all + Holding::of(run.request().unwrap(), size, 1)
                });
                held = Holding {
                    runs: held.runs + 1,
                    ..all
                };
                spot_ranks += if run.terms.is_spot {
                    attempt.present().count()
                } else {
                    0
                };
            }
            assert_eq!(
                (
                    user_usage.live,
                    Holding {
                        runs: user_usage.placed.len() as u64,
                        ..user_usage.held
                    }
                ),
                (runs().count(), held)
            );
        }
    }
    assert_eq!(planner.spot_ranks, spot_ranks);
}
