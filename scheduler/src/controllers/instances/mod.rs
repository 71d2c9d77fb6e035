//! The task that starts and stops one instance. All that it must remember is in the record.

mod activity;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use runyard_control::instance::{self, Failure, IdleLimit, MAX_PAUSE, Runs, Sampler, Step, Switch};
use runyard_planner::{Input, Planner, RunId};
use runyard_proto::{RunStatus, unix_millis};
use runyard_store::{InstanceRecord, Store, StoredRun};
use runyard_text as text;
use tokio::sync::mpsc;

use crate::{
    clock::now,
    cluster::{
        notifications::Notifications,
        planner_handle::PlannerHandle,
        tunnels::{RankAddress, TunnelPool},
    },
    error::Error,
    services::{
        app_keys::AppKeys,
        instances::{
            InstanceHandle, Instances, ObservedState, Switches, jobs_on, own_run::InstanceRuns,
        },
        runs::view::RunViews,
    },
    term::Term,
};

/// An agent of 0.1.0, which may still run an instance after an upgrade, says this only in words.
const HOME_UNSAVED_IN_0_1_0: &str = "The last changes to its home folder could not be saved";
const STARTING_POLL_INTERVAL: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

/// What every instance's controller uses.
pub(crate) struct InstanceDeps {
    pub term: Term,
    pub store: Store,
    pub planner: PlannerHandle,
    pub tunnel_pool: Arc<TunnelPool>,
    pub notifications: Arc<Notifications>,
    pub run_views: Arc<RunViews>,
    pub instances: Arc<Instances>,
    pub app_keys: Arc<AppKeys>,
    pub instance_runs: Arc<InstanceRuns>,
}

struct InstanceController {
    deps: Arc<InstanceDeps>,
    handle: Arc<InstanceHandle>,
    /// Where JupyterLab has answered, and what was going on there.
    jupyter: Option<(RankAddress, Sampler)>,
}

/// Gives each instance a task of its own.
pub(crate) async fn run(
    deps: Arc<InstanceDeps>,
    mut added: mpsc::UnboundedReceiver<Arc<InstanceHandle>>,
) {
    while let Some(handle) = added.recv().await {
        deps.term.spawn(control(deps.clone(), handle));
    }
}

async fn control(deps: Arc<InstanceDeps>, handle: Arc<InstanceHandle>) {
    let name = handle.now().name().to_owned();
    let mut changes = deps
        .notifications
        .compute_changed
        .subscribe(name.as_str().into());
    let mut controller = InstanceController {
        deps,
        handle,
        jupyter: None,
    };
    while controller.deps.instances.is_registered(&controller.handle) {
        let pause = match controller.reconcile().await {
            Ok(pause) => pause,
            Err(error) => {
                controller.handle.observed().reason = error.message().into();
                PAUSE_AFTER_FAILURE
            }
        };
        tokio::select! {
            () = changes.woken() => {}
            () = controller.handle.wake.notified() => {}
            () = tokio::time::sleep(pause) => {}
        }
    }
}

impl InstanceController {
    /// Returns how long nothing needs doing. Each change of the record wakes the task again, so a
    /// call makes at most one change.
    async fn reconcile(&mut self) -> Result<Duration, Error> {
        let record = self.handle.now();
        let time = unix_millis();
        let scheduled = instance::scheduled(&record.instance, record.scheduled_until, time);
        if let Some(switch) = scheduled.due {
            return self.switch_by_schedule(switch, time).await;
        }

        let name = record.name().to_owned();
        let jobs = self
            .deps
            .planner
            .read(move |planner| jobs_on(planner, &name))
            .await?;
        let runs = runs_of(&record);
        for (run, _, is_parent) in &jobs {
            if runs.cancels_job(*is_parent) {
                self.cancel(*run, "Canceled, since its instance has stopped.")
                    .await?;
            }
        }

        let has_jobs = !jobs.is_empty();
        let pause = match runs.next_step(has_jobs) {
            Step::Start => {
                self.change(|record| record.live_run.clone_from(&record.wanted_run))
                    .await?
            }
            Step::Follow => self.follow(&record, has_jobs).await?,
            Step::SwitchOff => {
                self.change(|record| record.switch_off("It was stopped by its schedule.".into()))
                    .await?
            }
            Step::StayOff => MAX_PAUSE,
        };
        Ok(pause.min(scheduled.max_pause))
    }

    async fn switch_by_schedule(&self, switch: Switch, time: i64) -> Result<Duration, Error> {
        self.change(|record| {
            record.scheduled_until = time;
            match switch {
                Switch::Start => record.switch_on(),
                Switch::Stop => record.stops_after_jobs = runs_of(record).is_on(),
            }
        })
        .await
    }

    async fn change(&self, change: impl FnOnce(&mut InstanceRecord)) -> Result<Duration, Error> {
        self.deps.instances.change(&self.handle, change).await?;
        Ok(STARTING_POLL_INTERVAL)
    }

    async fn cancel(&self, run: RunId, reason: &str) -> Result<(), Error> {
        let reason = reason.into();
        self.deps
            .planner
            .apply(Input::CancelWithReason { run, reason })
            .await
    }

    async fn follow(&mut self, record: &InstanceRecord, has_jobs: bool) -> Result<Duration, Error> {
        let is_wanted = runs_of(record).is_live_run_wanted();
        let known = self.handle.observed().run;
        let Some(id) = known else {
            return self.find_run(record, is_wanted).await;
        };
        let read = move |planner: &Planner| {
            let run = planner.run(id)?;
            let address = RankAddress::of(planner, run, 0);
            Some((address, planner.explain(now(), run)))
        };
        let Some((address, reason)) = self.deps.planner.read(read).await? else {
            return self.handle_exit(record, id).await;
        };
        if !is_wanted {
            self.cancel(id, "Its instance was stopped.").await?;
            return Ok(STARTING_POLL_INTERVAL);
        }

        self.probe_jupyter(address.as_ref()).await;
        let is_ready = self.jupyter.is_some();
        let setting_up = address.is_some() && !is_ready;
        self.handle.observed().reason = if setting_up {
            "Running its set-up scripts, and starting JupyterLab.".into()
        } else {
            reason
        };
        let was_ready = std::mem::replace(&mut self.handle.observed().is_ready, is_ready);
        if was_ready != is_ready {
            self.deps.notifications.anything_changed.wake(&());
        }

        if !is_ready {
            return Ok(STARTING_POLL_INTERVAL);
        }
        match IdleLimit::of(&record.instance) {
            Some(limit) => self.stop_if_idle(limit, has_jobs).await,
            None => Ok(MAX_PAUSE),
        }
    }

    /// Asks JupyterLab at the run's current address, unless it has already answered there.
    async fn probe_jupyter(&mut self, address: Option<&RankAddress>) {
        self.jupyter
            .take_if(|(answered_at, _)| Some(&*answered_at) != address);
        if let Some(address) = address
            && self.jupyter.is_none()
        {
            let answer = self.deps.ask_jupyter(address, "/api/kernels").await;
            if answer.is_some() {
                self.jupyter = Some((address.clone(), Sampler::default()));
                self.handle.observed().used_at = Some(Instant::now());
            }
        }
    }

    async fn find_run(&self, record: &InstanceRecord, is_wanted: bool) -> Result<Duration, Error> {
        let stored = self
            .deps
            .store
            .find_run(&record.instance.workspace, &record.live_run)
            .await?;
        let found = match stored {
            None if is_wanted => self
                .deps
                .instance_runs
                .submit_own_run(record)
                .await
                .map(Some),
            stored => Ok(stored.map(|run| run.state.id)),
        };
        match found {
            Ok(Some(id)) => {
                self.handle.observed().run = Some(id);
                self.change(|record| record.instance.run.clone_from(&record.live_run))
                    .await
            }
            Ok(None) => self.end(None).await,
            Err(error) if error.is_transient() => Err(error),
            Err(error) => {
                let failure = format!("It could not be started: {}.", error.message_and_hint());
                self.end(Some(Failure::Other(failure))).await
            }
        }
    }

    async fn handle_exit(&mut self, record: &InstanceRecord, id: RunId) -> Result<Duration, Error> {
        let run = self.deps.store.run(id).await?;
        self.deps
            .instance_runs
            .revoke_tokens_of(record.name(), &run.owner)
            .await?;

        let failure = self.failure_of(&run).await;
        self.jupyter = None;
        *self.handle.observed() = ObservedState::default();
        self.end(failure).await
    }

    /// A run that was canceled can have lost its home folder too.
    async fn failure_of(&self, run: &StoredRun) -> Option<Failure> {
        let last_attempt = run.state.attempts.last();
        let outcome = last_attempt.and_then(|attempt| attempt.ranks.first()?.outcome.as_ref());
        if let Some(outcome) = outcome
            && (outcome.home_is_unsaved || outcome.reason.starts_with(HOME_UNSAVED_IN_0_1_0))
        {
            return Some(Failure::HomeUnsaved(outcome.reason.clone()));
        }
        if run.state.status() != RunStatus::Failed {
            return None;
        }
        let summary = self.deps.run_views.failure_summary(run).await;
        Some(Failure::Other(summary))
    }

    async fn end(&self, failure: Option<Failure>) -> Result<Duration, Error> {
        self.change(|record| {
            let end = runs_of(record).end_of_live_run(failure);
            record.live_run.clear();
            if end.switches_off {
                record.switch_off("Its run was canceled.".into());
            }
            if let Some(failure) = end.failure {
                record.wanted_run.clear();
                record.has_failed = true;
                record.note = failure;
            }
        })
        .await
    }

    async fn stop_if_idle(&mut self, limit: IdleLimit, has_jobs: bool) -> Result<Duration, Error> {
        let Some((address, sampler)) = &mut self.jupyter else {
            return Ok(limit.sample_period());
        };
        if has_jobs {
            self.handle.observed().used_at = Some(Instant::now());
        }

        if let Some(remaining) = sampler.time_to_next_sample(Instant::now(), limit) {
            return Ok(remaining);
        }
        let sample = self.deps.sample(address).await;
        let may_be_in_use = sampler.record(sample);
        if may_be_in_use {
            self.handle.observed().used_at = Some(Instant::now());
        }

        let used_at = self.handle.observed().used_at;
        if limit.is_reached(Instant::now(), used_at) {
            let idle_for = text::seconds(limit.0.as_secs());
            let note = format!("It was stopped, having been idle for {idle_for}.");
            return self.change(|record| record.switch_off(note)).await;
        }
        Ok(limit.sample_period())
    }
}

fn runs_of(record: &InstanceRecord) -> Runs<'_> {
    Runs {
        wanted: &record.wanted_run,
        live: &record.live_run,
        stops_after_jobs: record.stops_after_jobs,
    }
}
