//! A store in memory, and what must hold between it and the planner after every decision.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::{Assignment, Phase};

use crate::{model::node::NodeEntry, placement::fit::FreeCapacity, queue::quotas::Holding, *};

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
        for node in &changes.nodes {
            self.nodes.insert(node.name.clone(), node.clone());
        }
        for compute in &changes.computes {
            self.computes.insert(compute.name.clone(), compute.clone());
        }
        self.computes
            .retain(|name, _| !changes.removed_computes.contains(name));
        for account in &changes.accounts {
            self.accounts.insert(account.user.clone(), account.clone());
        }
        self.counters = changes.counters;
    }

    pub fn live_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().filter(|run| run.end.is_none())
    }

    /// Every record goes through JSON and back.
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
            check_awaited_builds(planner, run);
        }
    }
}

fn check_awaited_builds(planner: &Planner, run: &Run) {
    if run.stop.is_some() || run.request().is_none() {
        return;
    }
    let Some(attempt) = run.live_attempt() else {
        return;
    };
    for (_, rank) in attempt.present() {
        if rank.phase == Phase::NeedsBuild && !rank.environment_built {
            let machine = planner.nodes[&rank.node].machine_id().unwrap().clone();
            let environment = run.environment.clone().unwrap();
            let build = planner.builds.get(&(machine, environment));
            assert!(
                build.is_some_and(|build| planner.runs.contains_key(build)),
                "{} awaits no build",
                run.name
            );
        }
    }
}

/// The requests and GPUs of the node's live and abandoned attempts.
fn shares_on(planner: &Planner, node: &NodeEntry) -> Vec<(Option<Request>, Vec<GpuId>)> {
    let mut runs = Vec::new();
    let mut shares = Vec::new();
    for run in planner.live_runs() {
        if let Some(attempt) = run.live_attempt()
            && let Some(number) = attempt.rank_on(&node.record.name)
        {
            runs.push(run.id);
            shares.push(attempt.ranks[number].share(run.request()));
        }
    }
    assert!(runs.iter().eq(&node.runs));
    for attempt in &node.record.abandoned {
        shares.push((attempt.request, attempt.gpus.clone()));
    }
    shares
}

fn check_desired_set(planner: &Planner, agent: &NodeName, desired: &[Assignment]) {
    let mut expected = Vec::new();
    for name in planner.with_slices(agent) {
        let node = &planner.nodes[&name];
        expected.extend(node.runs.iter().map(|run| run.0));
        expected.extend(node.record.abandoned.iter().map(|attempt| attempt.run.0));
    }
    let assigned = desired.iter().map(|assignment| assignment.id.unwrap().run);
    assert!(assigned.eq(expected));
}

fn check_shares(planner: &Planner, desired: &BTreeMap<NodeName, Vec<Assignment>>) {
    let mut taken = BTreeMap::new();
    for (name, node) in planner.nodes.iter() {
        assert!(!node.is_releasing() || node.runs.is_empty());
        check_desired_set(planner, node.agent(), &desired[node.agent()]);

        let mut free_capacity = FreeCapacity::empty(node.record.capacity);
        let slices = planner
            .nodes
            .values()
            .filter(|slice| slice.record.host.as_ref() == Some(name));
        for slice in slices {
            assert_eq!(
                free_capacity.fit(slice.record.capacity.as_share()),
                Ok(()),
                "{name} has too many slices"
            );
            free_capacity.take(slice.record.capacity.as_share());
        }
        for (request, gpus) in shares_on(planner, node) {
            if let Some(request) = request {
                assert_eq!(free_capacity.fit(request), Ok(()), "{name} is overbooked");
                free_capacity.book(request, &gpus);
                assert!(
                    free_capacity.shared.values().all(|taken| *taken <= 1000),
                    "a GPU of {name} is overbooked"
                );
            }
            for gpu in gpus {
                let machine = node.machine_id().unwrap().clone();
                let other = taken.insert((machine, gpu.clone()), name.clone());
                let is_shared = |other: NodeName| {
                    other == *name && request.and_then(Request::fraction).is_some()
                };
                assert!(other.is_none_or(is_shared), "{gpu} is booked twice");
            }
        }
        assert_eq!(free_capacity, node.free_capacity);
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
                held.runs += 1;
                for (_, rank) in attempt.present() {
                    spot_ranks += usize::from(run.terms.is_spot);
                    if !rank.has_freed_share {
                        let size = planner.nodes[&rank.node].record.capacity;
                        let holding = Holding::of(run.request().unwrap(), size, 1);
                        held = held + Holding { runs: 0, ..holding };
                    }
                }
            }
            let booked = Holding {
                runs: user_usage.placed.len() as u64,
                ..user_usage.held
            };
            assert_eq!(user_usage.live, runs().count());
            assert_eq!(booked, held);
        }
    }
    assert_eq!(planner.spot_ranks, spot_ranks);
}
