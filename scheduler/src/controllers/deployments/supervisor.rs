//! One replica's run: submitting it, probing it, and following it to its end.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use runyard_planner::{Input, Planner, RunId};
use runyard_proto::*;
use runyard_store::Revision;

use super::DeploymentDeps;
use crate::{
    cluster::tunnels::RankAddress,
    error::Error,
    services::{
        endpoints::{
            replica::{Ending, LiveRun, Replica, State, seconds},
            replica_set::ReplicaSet,
        },
        references::Origin,
    },
};

/// Between probes while a replica takes no requests, so that it starts to as soon as it can.
const EAGER_PERIOD: Duration = Duration::from_millis(100);

const QUEUED_PERIOD: Duration = Duration::from_secs(1);

/// For an answer that is streamed, beyond the request's timeout.
const DRAIN_MARGIN: Duration = Duration::from_secs(60);

/// Whether a stopping replica's requests have ended or run out of time. The first call that finds any starts the clock.
fn is_drained(
    in_flight: u32,
    draining_since: &mut Option<Instant>,
    settings: &OnlineSettings,
) -> bool {
    if in_flight == 0 {
        return true;
    }
    let request_timeout = Duration::from_millis(settings.request_timeout_milliseconds.into());
    let since = draining_since.get_or_insert_with(Instant::now);
    since.elapsed() > request_timeout + DRAIN_MARGIN
}

/// How long the probe may fail.
fn failure_window(probe: Probe) -> Duration {
    seconds(probe.period_seconds) * probe.failure_threshold
}

/// The state of a replica's probes, since its command or this scheduler started.
struct Probing {
    address: RankAddress,
    alive_until: Instant,
    /// Failures of the liveness probe in a row. One slow probe can use up the whole allowance.
    failures: u32,
    ready_until: Instant,
    /// Successes of the readiness probe in a row.
    successes: u32,
}

impl Probing {
    fn new(address: RankAddress, liveness: Probe, readiness: Probe) -> Self {
        let first_deadline = |probe: Probe| {
            Instant::now() + seconds(probe.initial_delay_seconds) + failure_window(probe)
        };
        Self {
            address,
            alive_until: first_deadline(liveness),
            failures: 0,
            ready_until: first_deadline(readiness),
            successes: 0,
        }
    }

    /// Fails if the replica counts as dead.
    fn record_liveness(
        &mut self,
        result: Result<(), String>,
        liveness: Probe,
    ) -> Result<(), String> {
        let Err(why) = result else {
            self.failures = 0;
            self.alive_until = Instant::now() + failure_window(liveness);
            return Ok(());
        };
        self.failures = self.failures.saturating_add(1);
        if self.failures >= liveness.failure_threshold && Instant::now() > self.alive_until {
            return Err(format!("Its liveness probe failed: {why}."));
        }
        Ok(())
    }

    /// Fails if the replica has not become ready in time.
    fn record_readiness(
        &mut self,
        result: Result<(), String>,
        readiness: Probe,
        state: &mut State,
    ) -> Result<(), String> {
        let is_overdue = Instant::now() > self.ready_until;
        match result {
            Ok(()) => {
                self.successes = self.successes.saturating_add(1);
                if state.is_ready || self.successes >= readiness.success_threshold {
                    self.ready_until = Instant::now() + failure_window(readiness);
                    state.is_ready = true;
                    state.has_been_ready = true;
                    state.unready_since = None;
                    state.reason.clear();
                }
            }
            Err(why) => {
                self.successes = 0;
                if is_overdue && !state.has_been_ready {
                    return Err(format!("It never became ready: {why}."));
                }
                if is_overdue || !state.is_ready {
                    state.set_unready(format!("It is not ready: {why}."));
                }
            }
        }
        Ok(())
    }
}

/// The task that submits a replica's run, probes it, and follows it to its end.
pub(crate) struct ReplicaSupervisor<S> {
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
        let request = SubmitRunRequest {
            workspace: self.workspace.clone(),
            job: Some(JobSpec { name, ..job }),
            ..SubmitRunRequest::default()
        };
        let submitted = self
            .deps
            .submissions
            .submit(deployment.owner, request, Origin::Scheduler, None)
            .await?;
        Ok(submitted.id)
    }

    async fn follow(&self) -> Result<Ending, Error> {
        let id = self.submit().await?;
        let replica = &self.replica;
        replica.state().has_run = true;
        self.deps.notifications.anything_changed.wake(&());

        let mut changes = self.deps.notifications.run_changed.subscribe(id);
        let mut probing = None;
        let mut draining_since = None;
        let mut probe_failure = None;
        let read = move |planner: &Planner| LiveRun::read(planner, id);
        while let Some(mut run) = self.deps.planner.read(read).await? {
            let settings = (self.settings)();
            let before = self.summary();
            let (is_stopping, in_flight) = {
                let mut state = replica.state();
                state.update_from(&mut run);
                (state.is_stopping, state.in_flight)
            };

            let mut pause = QUEUED_PERIOD;
            if is_stopping {
                if !run.is_told_to_stop && is_drained(in_flight, &mut draining_since, &settings) {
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
        probing: &mut Option<Probing>,
        address: RankAddress,
        settings: &OnlineSettings,
    ) -> Result<Duration, String> {
        let liveness = settings.liveness_probe.unwrap_or_default();
        let readiness = settings.readiness_probe.unwrap_or_default();
        probing.take_if(|probing| probing.address != address);
        let probing = probing.get_or_insert_with(|| Probing::new(address, liveness, readiness));

        let replica = &self.replica;
        let address = &probing.address;
        let ready = replica
            .probe(
                &self.deps.tunnel_pool,
                address,
                |routes| &routes.readiness,
                readiness,
            )
            .await;
        let alive = match &replica.routes {
            Some(routes) if routes.liveness != routes.readiness => {
                replica
                    .probe(
                        &self.deps.tunnel_pool,
                        address,
                        |routes| &routes.liveness,
                        liveness,
                    )
                    .await
            }
            _ => ready.clone(),
        };

        probing.record_liveness(alive, liveness)?;
        let mut state = replica.state();
        probing.record_readiness(ready, readiness, &mut state)?;

        let may_be_ready_soon =
            !state.is_ready && probing.successes == 0 && !state.has_gone_silent();
        Ok(if may_be_ready_soon {
            EAGER_PERIOD
        } else {
            seconds(liveness.period_seconds.min(readiness.period_seconds))
        })
    }
}
