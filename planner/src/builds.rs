//! One build for all the runs on a machine that wait for the same environment.
//!
//! The agent alone knows what its machine has built, so a build starts when an attempt reports that it needs one.
//! Every attempt on that machine which has not got past that point shares the result.

use std::collections::BTreeSet;

use runyard_proto::{Outcome, OutcomeKind, Phase, RunStatus};

use crate::{Attempt, End, EnvironmentKey, MachineId, Planner, Run, RunId, RunKind, Stop, Timestamp};

type BuildKey = (MachineId, EnvironmentKey);

impl Planner {
    pub(crate) fn index_environment(&mut self, id: RunId) {
        let run = &self.runs[&id];
        match (run.kind, &run.environment, self.build_key(run)) {
            (RunKind::Command(_), Some(environment), _) => {
                self.environment_users.entry(environment.clone()).or_default().insert(id);
            }
            (RunKind::Build { .. }, _, Some(key)) if run.stop != Some(Stop::Unneeded) => {
                self.builds.insert(key, id);
            }
            _ => {}
        }
    }

    pub(crate) fn unindex_environment(&mut self, id: RunId) {
        let Some(environment) = &self.runs[&id].environment else { return };
        if let Some(users) = self.environment_users.get_mut(environment) {
            users.remove(&id);
            if users.is_empty() {
                self.environment_users.remove(environment);
            }
        }
    }

    /// Joins the build that is under way, or starts one on the attempt's node.
    pub(crate) fn request_build(&mut self, now: Timestamp, id: RunId) {
        let run = &self.runs[&id];
        let attempt = run.live_attempt().filter(|attempt| attempt.may_need_build() && run.stop.is_none());
        let (Some(attempt), Some(key)) = (attempt, self.build_key(run)) else { return };
        if !self.builds.contains_key(&key) {
            let build_id = self.next_run_id();
            // No job's name can hold a dot, so this one is free.
            let name = format!("build.{:.8}.{}", key.1.as_str(), build_id.0).into();
            self.admit(Run {
                environment: Some(key.1.clone()),
                timeout_seconds: Some(self.settings.build_timeout_seconds),
                attempts: vec![Attempt::new(now, attempt.node.clone(), Vec::new())],
                ..Run::new(build_id, name, run.compute.clone(), RunKind::Build { started_for: id })
            });
        }
        let build = &self.runs[&self.builds[&key]];
        let build = (build.id, build.name.clone());
        if let Some(attempt) = self.run_mut(id).live_attempt_mut() {
            attempt.build = Some(build);
        }
    }

    /// To be called when a run that needed the environment has ended.
    pub(crate) fn stop_unneeded_builds(&mut self, now: Timestamp, environment: &EnvironmentKey) {
        let is_wanted = |key: &BuildKey, build: &Run| {
            // A queued run may be placed there next, so it counts too.
            self.users(key)
                .any(|run| self.waits_on(run, key) || (run.live_attempt().is_none() && run.compute == build.compute))
        };
        let builds = self.builds.iter().filter(|(key, build)| key.1 == *environment && self.runs[build].stop.is_none());
        let unneeded = builds.filter(|(key, build)| !is_wanted(key, &self.runs[build]));
        for (key, build) in unneeded.map(|(key, build)| (key.clone(), *build)).collect::<Vec<_>>() {
            self.builds.remove(&key);
            self.stop_run(now, build, Stop::Unneeded);
        }
    }

    pub(crate) fn end_build(&mut self, now: Timestamp, id: RunId, end: End, platform_failed: bool) {
        let build = &self.runs[&id];
        let name = build.name.clone();
        let mut computes = BTreeSet::from([build.compute.clone()]);
        let key = self.build_key(build).filter(|key| self.builds.get(key) == Some(&id));
        if let Some(key) = &key {
            self.builds.remove(key);
        }
        self.end_run(now, id, end.clone());
        let Some(key) = key else { return };

        let mut waiters: Vec<_> = self.users(&key).filter(|run| self.waits_on(run, &key)).map(|run| run.id).collect();
        let reason = format!("Its environment was not built (see `runyard job logs -n {name}`). {}", end.reason);
        if end.status == RunStatus::Completed {
            for waiter in waiters {
                let Some(attempt) = self.run_mut(waiter).live_attempt_mut() else { continue };
                attempt.environment_built = true;
                let node = attempt.node.clone();
                self.touched.desired.insert(node);
            }
        } else if platform_failed {
            // An attempt that has not asked yet will ask for a build of its own.
            waiters.retain(|id| self.runs[id].live_attempt().is_some_and(|attempt| attempt.phase == Phase::NeedsBuild));
            for waiter in waiters {
                self.conclude(now, waiter, Outcome::new(OutcomeKind::PlatformFailure, &reason));
            }
        } else {
            // Queued runs would only repeat a failed build, one after another. A cancelled one says nothing of theirs.
            if end.status == RunStatus::Failed {
                computes.extend(waiters.iter().map(|id| self.runs[id].compute.clone()));
                let queued =
                    self.users(&key).filter(|run| run.live_attempt().is_none() && computes.contains(&run.compute));
                waiters.extend(queued.map(|run| run.id));
            }
            for waiter in waiters {
                self.end_run(now, waiter, End::new(now, RunStatus::Failed, &reason));
            }
        }
    }

    fn users(&self, key: &BuildKey) -> impl Iterator<Item = &Run> {
        self.environment_users.get(&key.1).into_iter().flatten().map(|id| &self.runs[id])
    }

    fn waits_on(&self, run: &Run, key: &BuildKey) -> bool {
        run.stop.is_none()
            && run.live_attempt().is_some_and(Attempt::may_need_build)
            && self.build_key(run).as_ref() == Some(key)
    }

    fn build_key(&self, run: &Run) -> Option<BuildKey> {
        let machine = self.nodes.get(&run.live_attempt()?.node)?.machine_id()?;
        Some((machine.clone(), run.environment.clone()?))
    }
}
