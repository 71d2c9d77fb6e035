//! The task that starts and stops one instance. All that it must remember is in the record.

pub(crate) mod idleness;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use runyard_control::trigger::Times;
use runyard_planner::{Input, Planner, RunId};
use runyard_proto::*;
use runyard_store::{InstanceRecord, Store};
use tokio::sync::mpsc;

use self::idleness::Sample;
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

const STARTING_POLL_INTERVAL: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_secs(30);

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
    jupyter: Option<(RankAddress, Option<Sample>)>,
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

/// Returns whether the latest schedule time that has passed is for a stop, and the next schedule time.
fn due(record: &InstanceRecord, now: i64) -> (Option<bool>, Option<i64>) {
    let mut passed = Vec::new();
    let mut upcoming = Vec::new();
    for schedule in &record.instance.schedules {
        if schedule.disabled {
            continue;
        }
        let Ok(times) = Times::new(
            &schedule.trigger.clone().unwrap_or_default(),
            record.instance.created_at,
        ) else {
            continue;
        };
        let all = std::iter::successors(times.next_after(record.scheduled_until), |last| {
            times.next_after(*last)
        });
        if let Some(time) = all.take_while(|time| *time <= now).last() {
            passed.push((time, schedule.stops));
        }
        if let Some(time) = times.next_after(now) {
            upcoming.push(time);
        }
    }
    let stops = passed.into_iter().max().map(|(_, stops)| stops);
    (stops, upcoming.into_iter().min())
}

impl InstanceController {
    /// Returns how long nothing needs doing. Each change of the record wakes the task again, so a call makes at most one change.
    async fn reconcile(&mut self) -> Result<Duration, Error> {
        let record = self.handle.now();
        let time = unix_millis();
        let (stops, next) = due(&record, time);
        if let Some(stops) = stops {
            return self
                .change(|record| {
                    record.scheduled_until = time;
                    if stops {
                        record.stops_after_jobs = !record.wanted_run.is_empty()
                    } else {
                        record.switch_on()
                    }
                })
                .await;
        }

        let until_next = next.map_or(MAX_PAUSE, |next| {
            Duration::from_millis((next - time) as u64)
        });
        let name = record.name().to_owned();
        let jobs = self
            .deps
            .planner
            .read(move |planner| jobs_on(planner, &name))
            .await?;
        let is_wanted = !record.wanted_run.is_empty();
        for (run, _, is_parent) in &jobs {
            if !is_wanted && !is_parent {
                self.cancel(*run, "Canceled, since its instance has stopped.")
                    .await?;
            }
        }

        let pause = if is_wanted && record.stops_after_jobs && jobs.is_empty() {
            self.change(|record| record.switch_off("It was stopped by its schedule.".into()))
                .await?
        } else if !record.live_run.is_empty() {
            self.follow(&record, !jobs.is_empty()).await?
        } else if is_wanted {
            self.change(|record| record.live_run.clone_from(&record.wanted_run))
                .await?
        } else {
            MAX_PAUSE
        };
        Ok(pause.min(until_next).min(MAX_PAUSE))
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
        let is_wanted = record.wanted_run == record.live_run;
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
        match record.instance.idle_seconds {
            0 => Ok(MAX_PAUSE),
            seconds => {
                self.stop_if_idle(Duration::from_secs(seconds), has_jobs)
                    .await
            }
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
                self.jupyter = Some((address.clone(), None));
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
                self.end(Some(failure)).await
            }
        }
    }

    async fn handle_exit(&mut self, record: &InstanceRecord, id: RunId) -> Result<Duration, Error> {
        let run = self.deps.store.run(id).await?;
        self.deps
            .instance_runs
            .revoke_tokens_of(record.name(), &run.owner)
            .await?;

        let has_failed = run.state.status() == RunStatus::Failed;
        let outcome = run
            .state
            .attempts
            .last()
            .and_then(|attempt| attempt.ranks.first()?.outcome.as_ref());
        let unsaved = outcome
            .map(|outcome| outcome.reason.clone())
            .filter(|reason| reason.starts_with(HOME_UNSAVED));
        let failure = if has_failed && unsaved.is_none() {
            Some(self.deps.run_views.failure_summary(&run).await)
        } else {
            unsaved
        };
        self.jupyter = None;
        *self.handle.observed() = ObservedState::default();
        self.end(failure).await
    }

    async fn end(&self, failure: Option<String>) -> Result<Duration, Error> {
        self.change(|record| {
            let ended_run = std::mem::take(&mut record.live_run);
            if ended_run == record.wanted_run {
                record.switch_off("Its run was canceled.".into());
            }
            // A restart would go on from an older home as if nothing were amiss.
            if let Some(failure) = failure
                && (record.wanted_run.is_empty() || failure.starts_with(HOME_UNSAVED))
            {
                record.wanted_run.clear();
                record.has_failed = true;
                record.note = failure;
            }
        })
        .await
    }

    async fn stop_if_idle(&mut self, limit: Duration, has_jobs: bool) -> Result<Duration, Error> {
        let period = (limit / 4).min(MAX_PAUSE);
        let Some((address, last)) = &mut self.jupyter else {
            return Ok(period);
        };
        if has_jobs {
            self.handle.observed().used_at = Some(Instant::now());
        }

        // Over a shorter time, taking the samples would itself look like work.
        if let Some(remaining) = last
            .as_ref()
            .and_then(|last| period.checked_sub(last.at.elapsed()))
        {
            return Ok(remaining);
        }
        let sample = self.deps.sample(address).await;
        let may_be_in_use = match (&sample, &*last) {
            (Some(sample), Some(last)) => sample.shows_use_since(last),
            _ => true,
        };
        if may_be_in_use {
            self.handle.observed().used_at = Some(Instant::now());
        }
        *last = sample;

        let used_at = self.handle.observed().used_at;
        if used_at.is_some_and(|at| at.elapsed() >= limit) {
            let note = format!(
                "It was stopped, having been idle for {}.",
                text::seconds(limit.as_secs())
            );
            return self.change(|record| record.switch_off(note)).await;
        }
        Ok(period)
    }
}
