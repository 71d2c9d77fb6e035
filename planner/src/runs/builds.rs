//! One build for all the runs on a machine that wait for the same environment.
//!
//! The agent alone knows what its machine has built, so a build starts when an attempt reports that it needs one.
//! Every attempt on that machine which has not got past that point shares the result.

use std::collections::BTreeSet;

use runyard_proto::{Outcome, OutcomeKind, Phase, RunStatus};

use crate::{
    Attempt, End, EnvironmentKey, MachineId, Planner, Rank, Run, RunId, RunKind, Stop, Timestamp,
};

type BuildKey = (MachineId, EnvironmentKey);

impl Planner {
    pub(crate) fn index_environment(&mut self, id: RunId) {
        let run = &self.runs[&id];
        match (run.kind, &run.environment, self.build_key(run, 0)) {
            (RunKind::Command(_), Some(environment), _) => {
                self.environment_users
                    .entry(environment.clone())
                    .or_default()
                    .insert(id);
            }
            (RunKind::Build { .. }, _, Some(key)) if run.stop != Some(Stop::Unneeded) => {
                self.builds.insert(key, id);
            }
            _ => {}
        }
    }

    pub(crate) fn unindex_environment(&mut self, id: RunId) {
        let Some(environment) = &self.runs[&id].environment else {
            return;
        };
        if let Some(users) = self.environment_users.get_mut(environment) {
            users.remove(&id);
            if users.is_empty() {
                self.environment_users.remove(environment);
            }
        }
    }

    /// Joins the build that is under way, or starts one on the rank's node.
    pub(crate) fn request_build(&mut self, now: Timestamp, id: RunId, number: usize) {
        let run = &self.runs[&id];
        let rank = self.rank(id, number);
        if !rank.may_need_build() || run.stop.is_some() {
            return;
        }
        let Some(key) = self.build_key(run, number) else {
            return;
        };

        if !self.builds.contains_key(&key) {
            let build_id = self.next_run_id();
            // No job's name can hold a dot, so this name is free.
            let name = format!("build.{:.8}.{}", key.1.as_str(), build_id.0).into();
            let kind = RunKind::Build { started_for: id };
            let ranks = vec![Rank::new(rank.node.clone(), Vec::new())];
            let build = Run {
                environment: Some(key.1.clone()),
                timeout_seconds: Some(self.settings.build_timeout_seconds),
                attempts: vec![Attempt::new(now, ranks)],
                ..Run::new(build_id, name, run.compute.clone(), kind)
            };
            self.admit(build);
        }
        let build = &self.runs[&self.builds[&key]];
        let build = (build.id, build.name.clone());
        if let Some(attempt) = self.run_mut(id).live_attempt_mut() {
            attempt.ranks[number].build = Some(build);
        }
    }

    /// To be called when a run that needed the environment has ended.
    pub(crate) fn stop_unneeded_builds(&mut self, now: Timestamp, environment: &EnvironmentKey) {
        let is_wanted = |key: &BuildKey, build: &Run| {
            // A queued run may be placed there next, so it counts too.
            self.users(key).any(|run| {
                self.waiting_ranks(run, key).next().is_some()
                    || (run.live_attempt().is_none() && run.compute == build.compute)
            })
        };
        let unneeded: Vec<_> = self
            .builds
            .iter()
            .filter(|(key, build)| key.1 == *environment && self.runs[build].stop.is_none())
            .filter(|(key, build)| !is_wanted(key, &self.runs[build]))
            .map(|(key, build)| (key.clone(), *build))
            .collect();
        for (key, build) in unneeded {
            self.builds.remove(&key);
            self.stop_run(now, build, Stop::Unneeded);
        }
    }

    /// The environment is ready on the build's machine. Whatever else the build does, no run there depends on it.
    pub(crate) fn release_waiters(&mut self, build: RunId) {
        let Some(key) = self
            .build_key(&self.runs[&build], 0)
            .filter(|key| self.builds.get(key) == Some(&build))
        else {
            return;
        };
        self.builds.remove(&key);
        for (waiter, number) in self.waiters(&key) {
            let Some(attempt) = self.run_mut(waiter).live_attempt_mut() else {
                continue;
            };
            attempt.ranks[number].environment_built = true;
            self.notify_ranks(waiter);
        }
    }

    fn waiters(&self, key: &BuildKey) -> Vec<(RunId, usize)> {
        self.users(key)
            .flat_map(|run| self.waiting_ranks(run, key).map(|number| (run.id, number)))
            .collect()
    }

    pub(crate) fn end_build(&mut self, now: Timestamp, id: RunId, end: End, platform_failed: bool) {
        if end.status == RunStatus::Completed {
            self.release_waiters(id);
        }
        let build = &self.runs[&id];
        let name = build.name.clone();
        let mut computes = BTreeSet::from([build.compute.clone()]);
        let key = self
            .build_key(build, 0)
            .filter(|key| self.builds.get(key) == Some(&id));
        if let Some(key) = &key {
            self.builds.remove(key);
        }
        self.end_run(now, id, end.clone());
        let Some(key) = key else { return };

        let mut waiters = self.waiters(&key);
        let reason = format!(
            "Its environment was not built (see `runyard job logs -n {name}`). {}",
            end.reason
        );
        if platform_failed {
            // An attempt that has not asked yet will ask for a build of its own.
            waiters.retain(|(id, number)| self.rank(*id, *number).phase == Phase::NeedsBuild);
            for (waiter, number) in waiters {
                let outcome = Outcome::new(OutcomeKind::PlatformFailure, &reason);
                self.end_rank(now, waiter, number, outcome);
            }
        } else {
            let mut waiters: BTreeSet<_> = waiters.into_iter().map(|(id, _)| id).collect();
            // Queued runs would only repeat a failed build, one after another. A cancelled build might yet succeed.
            if end.status == RunStatus::Failed {
                computes.extend(waiters.iter().map(|id| self.runs[id].compute.clone()));
                let queued = self
                    .users(&key)
                    .filter(|run| run.live_attempt().is_none() && computes.contains(&run.compute));
                waiters.extend(queued.map(|run| run.id));
            }
            for waiter in waiters {
                self.end_run(now, waiter, End::new(now, RunStatus::Failed, &reason));
            }
        }
    }

    fn users(&self, key: &BuildKey) -> impl Iterator<Item = &Run> {
        self.environment_users
            .get(&key.1)
            .into_iter()
            .flatten()
            .map(|id| &*self.runs[id])
    }

    fn waiting_ranks(&self, run: &Run, key: &BuildKey) -> impl Iterator<Item = usize> {
        let attempt = if run.stop.is_none() {
            run.live_attempt()
        } else {
            None
        };
        let ranks = attempt.into_iter().flat_map(Attempt::present);
        let waits = move |(number, rank): &(usize, &Rank)| {
            rank.may_need_build() && self.build_key(run, *number).as_ref() == Some(key)
        };
        ranks.filter(waits).map(|(number, _)| number)
    }

    fn build_key(&self, run: &Run, rank: usize) -> Option<BuildKey> {
        let machine = self
            .nodes
            .get(&run.live_attempt()?.ranks[rank].node)?
            .machine_id()?;
        Some((machine.clone(), run.environment.clone()?))
    }
}
