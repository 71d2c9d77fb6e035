//! One replica's run: submitting it, probing it, and following it to its end.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use runyard_control::probes::{Drain, Ending, LiveRun, Probes};
use runyard_planner::{Input, Planner, RunId};
use runyard_proto::{JobSpec, OnlineSettings, RunStatus};
use runyard_store::Revision;

use super::DeploymentDeps;
use crate::{
    clock,
    cluster::tunnels::RankAddress,
    error::Error,
    services::{
        endpoints::{replica::Replica, replica_set::ReplicaSet},
        submit::request::{Job, RunRequest},
    },
};

const QUEUED_PERIOD: Duration = Duration::from_secs(1);

/// The task that submits a replica's run, probes it, and follows it to its end.
pub(super) struct ReplicaSupervisor<S> {
    pub deps: Arc<DeploymentDeps>,
    pub workspace: String,
    pub replica_set: Arc<ReplicaSet>,
    pub replica: Arc<Replica>,
    /// To submit the replica's run from, if that has not been done.
    pub revision: Option<Revision>,
    /// Returns the deployment's current settings.
    pub settings: S,
}

impl<S: Fn() -> OnlineSettings> ReplicaSupervisor<S> {
    pub async fn run(self) {
        let ending = loop {
            match self.follow().await {
                Ok(ending) => break ending,
                Err(error) if error.is_transient() => {
                    self.replica.state().reason = error.message().into()
                }
                Err(error) => {
                    let reason =
                        format!("It could not be submitted: {}.", error.message_and_hint());
                    break Ending {
                        is_failure: self.revision.is_some(),
                        has_run: false,
                        reason,
                    };
                }
            }
            tokio::time::sleep(QUEUED_PERIOD).await;
        };
        let mut state = self.replica.state();
        state.is_ready = false;
        state.ending = Some(ending);
        self.replica_set.wake_controller.notify_one();
    }

    async fn submit(&self) -> Result<RunId, Error> {
        let name = self.replica.name.clone();
        let existing = self.deps.store.find_run(&self.workspace, &name).await?;
        if let Some(run) = existing {
            return Ok(run.state.id);
        }
        let Revision {
            deployment, job, ..
        } = self
            .revision
            .clone()
            .ok_or_else(|| Error::invalid("it is outdated"))?;
        let job = Job::resolved(JobSpec { name, ..job });
        let request = RunRequest::new(&self.workspace, deployment.owner, job);
        let submitted = self.deps.submissions.submit(request, None).await?;
        Ok(submitted.id)
    }

    async fn follow(&self) -> Result<Ending, Error> {
        let id = self.submit().await?;
        let replica = &self.replica;
        replica.state().has_run = true;
        self.deps.notifications.anything_changed.wake(&());

        let mut changes = self.deps.notifications.run_changed.subscribe(id);
        let mut probing = None;
        let mut drain = Drain::default();
        let mut probe_failure = None;
        let read = move |planner: &Planner| live_run(planner, id);
        while let Some(mut run) = self.deps.planner.read(read).await? {
            let settings = (self.settings)();
            let before = self.summary();
            let (is_stopping, in_flight) = {
                let mut state = replica.state();
                state.update_from(Instant::now(), &mut run);
                (state.is_stopping, state.in_flight)
            };

            let mut pause = QUEUED_PERIOD;
            if is_stopping {
                if !run.is_told_to_stop && drain.is_over(Instant::now(), in_flight, &settings) {
                    let reason = probe_failure
                        .clone()
                        .unwrap_or("Its deployment no longer needs it.".into());
                    self.deps
                        .planner
                        .apply(Input::CancelWithReason { run: id, reason })
                        .await?;
                }
            } else if let Some(address) = run.address {
                match self.run_probes(&mut probing, address, &settings).await {
                    Ok(period) => pause = period,
                    Err(reason) => {
                        probe_failure = Some(reason);
                        replica.retire();
                    }
                }
            }

            if self.summary() != before {
                self.replica_set.freed.notify_waiters();
                self.replica_set.wake_controller.notify_one();
                self.deps.notifications.anything_changed.wake(&());
            }
            tokio::select! {
                () = changes.woken() => {}
                () = replica.wake.notified() => {}
                () = tokio::time::sleep(pause) => {}
            }
        }

        let run = self.deps.store.run(id).await?;
        let is_failure = probe_failure.is_some() || run.state.status() != RunStatus::Canceled;
        Ok(Ending {
            is_failure,
            has_run: true,
            reason: self.deps.run_views.failure_summary(&run).await,
        })
    }

    /// What requests, the controller and clients are woken for when it changes.
    fn summary(&self) -> [bool; 4] {
        let state = self.replica.state();
        [
            state.is_ready,
            state.is_stopping,
            state.is_crowded_out,
            state.address.is_some(),
        ]
    }

    /// Returns when to probe again, or why the replica counts as dead.
    async fn run_probes(
        &self,
        probing: &mut Option<(RankAddress, Probes)>,
        address: RankAddress,
        settings: &OnlineSettings,
    ) -> Result<Duration, String> {
        let liveness = settings.liveness_probe.unwrap_or_default();
        let readiness = settings.readiness_probe.unwrap_or_default();
        probing.take_if(|(probed, _)| *probed != address);
        let (address, probes) = probing
            .get_or_insert_with(|| (address, Probes::new(Instant::now(), liveness, readiness)));

        let replica = &self.replica;
        let tunnel_pool = &self.deps.tunnel_pool;
        let ready = replica
            .probe(tunnel_pool, address, |routes| &routes.readiness, readiness)
            .await;
        let alive = match &replica.routes {
            Some(routes) if routes.liveness != routes.readiness => {
                replica
                    .probe(tunnel_pool, address, |routes| &routes.liveness, liveness)
                    .await
            }
            _ => ready.clone(),
        };

        let now = Instant::now();
        probes.record_liveness(now, alive, liveness)?;
        let mut state = replica.state();
        probes.record_readiness(now, ready, readiness, &mut state)?;
        Ok(probes.time_to_next_probe(now, liveness, readiness, &state))
    }
}

/// `None` once the run has ended.
fn live_run(planner: &Planner, id: RunId) -> Option<LiveRun<RankAddress>> {
    let run = planner.run(id)?;
    Some(LiveRun {
        address: RankAddress::of(planner, run, 0),
        is_told_to_stop: run.stop.is_some(),
        is_crowded_out: planner.is_crowded_out(clock::now(), run),
        reason: planner.explain(clock::now(), run),
    })
}
