//! The task that starts and stops one instance. All that it must remember is in the record.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use runyard_control::trigger::Times;
use runyard_planner::{Input, Planner, RunId};
use runyard_proto::*;
use tonic::Status;

use super::{InstanceHandle, ObservedState, idleness::Sample, jobs_on};
use crate::{
    error::{OrUnavailable, is_retryable, with_hint},
    leader::{Leader, tunnels::ServedPage},
    now,
    store::InstanceRecord,
    tunnel_pool::RankAddress,
};

const WHILE_STARTING: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(30);

struct InstanceController {
    leader: Leader,
    kept: Arc<InstanceHandle>,
    /// Where JupyterLab has answered, and what was going on there.
    last_look: Option<(RankAddress, Option<Sample>)>,
}

pub(super) async fn keep(leader: Leader, kept: Arc<InstanceHandle>) {
    let name = kept.now().name().to_owned();
    let mut changes = leader.compute_changed.subscribe(name.as_str().into());
    if leader.instances.page_port(&name).is_some() {
        let _ = leader.serve_page(ServedPage::Instance(name)).await;
    }
    let mut keeper = InstanceController {
        leader,
        kept,
        last_look: None,
    };
    while keeper.leader.is_kept(&keeper.kept) {
        let pause = keeper.act().await.unwrap_or_else(|status| {
            keeper.kept.seen().reason = status.message().into();
            Duration::from_secs(2)
        });
        tokio::select! {
            () = changes.woken() => {}
            () = keeper.kept.wake.notified() => {}
            () = tokio::time::sleep(pause) => {}
        }
    }
}

/// Whether the last of the times that have passed is a stop's, and the next time.
fn due(record: &InstanceRecord, now: i64) -> (Option<bool>, Option<i64>) {
    let (mut passed, mut upcoming) = (Vec::new(), Vec::new());
    for schedule in record
        .instance
        .schedules
        .iter()
        .filter(|schedule| !schedule.disabled)
    {
        let Ok(times) = Times::new(
            &schedule.trigger.clone().unwrap_or_default(),
            record.instance.created_at,
        ) else {
            continue;
        };
        let all = std::iter::successors(times.next_after(record.scheduled_until), |last| {
            times.next_after(*last)
        });
        passed.extend(
            all.take_while(|time| *time <= now)
                .last()
                .map(|time| (time, schedule.stops)),
        );
        upcoming.extend(times.next_after(now));
    }
    (
        passed.into_iter().max().map(|(_, stops)| stops),
        upcoming.into_iter().min(),
    )
}

impl InstanceController {
    /// Returns how long nothing needs doing. Each change of the record wakes it again, so it makes one at a time.
    async fn act(&mut self) -> Result<Duration, Status> {
        let (record, time) = (self.kept.now(), unix_millis());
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
            .leader
            .planner
            .read(move |planner| jobs_on(planner, &name))
            .await?;
        for (run, ..) in jobs
            .iter()
            .filter(|(.., is_parent)| !is_parent && record.wanted_run.is_empty())
        {
            self.leader
                .planner
                .apply(Input::CancelWithReason {
                    run: *run,
                    reason: "Canceled, since its instance has stopped.".into(),
                })
                .await?;
        }
        let pause = match (record.wanted_run.is_empty(), record.live_run.is_empty()) {
            (true, true) => MAX_PAUSE,
            (false, _) if record.stops_after_jobs && jobs.is_empty() => {
                self.change(|record| record.switch_off("It was stopped by its schedule.".into()))
                    .await?
            }
            (false, true) => {
                self.change(|record| record.live_run.clone_from(&record.wanted_run))
                    .await?
            }
            (_, false) => self.follow(&record, !jobs.is_empty()).await?,
        };
        Ok(pause.min(until_next).min(MAX_PAUSE))
    }

    async fn change(&self, change: impl FnOnce(&mut InstanceRecord)) -> Result<Duration, Status> {
        self.leader
            .change_instance(&self.kept, change)
            .await
            .map(|()| WHILE_STARTING)
    }

    async fn follow(
        &mut self,
        record: &InstanceRecord,
        has_jobs: bool,
    ) -> Result<Duration, Status> {
        let is_wanted = record.wanted_run == record.live_run;
        let known = self.kept.seen().run;
        let Some(id) = known else {
            return self.find_run(record, is_wanted).await;
        };
        let look = move |planner: &Planner| {
            planner.run(id).map(|run| {
                (
                    RankAddress::of(planner, run, 0),
                    planner.explain(now(), run),
                )
            })
        };
        let Some((address, reason)) = self.leader.planner.read(look).await? else {
            return self.handle_exit(record, id).await;
        };
        if !is_wanted {
            self.leader
                .planner
                .apply(Input::CancelWithReason {
                    run: id,
                    reason: "Its instance was stopped.".into(),
                })
                .await?;
            return Ok(WHILE_STARTING);
        }
        self.last_look
            .take_if(|(answered_at, _)| Some(&*answered_at) != address.as_ref());
        if let (Some(address), None) = (&address, &self.last_look)
            && self
                .leader
                .ask_jupyter(address, "/api/kernels")
                .await
                .is_some()
        {
            (self.last_look, self.kept.seen().used_at) =
                (Some((address.clone(), None)), Some(Instant::now()));
        }
        let is_ready = self.last_look.is_some();
        let setting_up = address.is_some() && !is_ready;
        self.kept.seen().reason = if setting_up {
            "Running its set-up scripts, and starting JupyterLab.".into()
        } else {
            reason
        };
        if std::mem::replace(&mut self.kept.seen().is_ready, is_ready) != is_ready {
            self.leader.anything_changed.wake(&());
        }
        match record.instance.idle_seconds {
            _ if !is_ready => Ok(WHILE_STARTING),
            0 => Ok(MAX_PAUSE),
            seconds => {
                self.stop_if_idle(Duration::from_secs(seconds), has_jobs)
                    .await
            }
        }
    }

    async fn find_run(&self, record: &InstanceRecord, is_wanted: bool) -> Result<Duration, Status> {
        let stored = self
            .leader
            .store
            .find_run(&record.instance.workspace, &record.live_run)
            .await
            .or_unavailable()?;
        let found = match stored {
            None if is_wanted => self.leader.submit_own_run(record).await.map(Some),
            stored => Ok(stored.map(|run| run.state.id)),
        };
        match found {
            Ok(Some(id)) => {
                self.kept.seen().run = Some(id);
                self.change(|record| record.instance.run.clone_from(&record.live_run))
                    .await
            }
            Ok(None) => self.end(None).await,
            Err(status) if is_retryable(&status) => Err(status),
            Err(status) => {
                self.end(Some(format!(
                    "It could not be started: {}.",
                    with_hint(&status)
                )))
                .await
            }
        }
    }

    async fn handle_exit(
        &mut self,
        record: &InstanceRecord,
        id: RunId,
    ) -> Result<Duration, Status> {
        let run = self.leader.store.run(id).await.or_unavailable()?;
        self.leader
            .revoke_tokens_of(record.name(), &run.owner)
            .await?;
        let has_failed = run.state.status() == RunStatus::Failed;
        let outcome = run
            .state
            .attempts
            .last()
            .and_then(|attempt| attempt.ranks.first()?.outcome.as_ref());
        let unsaved = outcome
            .map(|it| it.reason.clone())
            .filter(|reason| reason.starts_with(HOME_UNSAVED));
        let failure = if has_failed && unsaved.is_none() {
            Some(self.leader.failure_summary(&run).await)
        } else {
            unsaved
        };
        (self.last_look, *self.kept.seen()) = (None, ObservedState::default());
        self.end(failure).await
    }

    async fn end(&self, failure: Option<String>) -> Result<Duration, Status> {
        self.change(|record| {
            if std::mem::take(&mut record.live_run) == record.wanted_run {
                record.switch_off("Its run was canceled.".into());
            }
            // A restart would go on from an older home as if nothing were amiss.
            if let Some(failure) =
                failure.filter(|it| record.wanted_run.is_empty() || it.starts_with(HOME_UNSAVED))
            {
                record.wanted_run.clear();
                (record.has_failed, record.note) = (true, failure);
            }
        })
        .await
    }

    async fn stop_if_idle(&mut self, limit: Duration, has_jobs: bool) -> Result<Duration, Status> {
        let period = (limit / 4).min(MAX_PAUSE);
        let Some((address, last)) = &mut self.last_look else {
            return Ok(period);
        };
        if has_jobs {
            self.kept.seen().used_at = Some(Instant::now());
        }
        // Over a shorter time, answering these questions would itself look like work.
        if let Some(rest) = last
            .as_ref()
            .and_then(|last| period.checked_sub(last.at.elapsed()))
        {
            return Ok(rest);
        }
        let sample = self.leader.sample(address).await;
        if sample
            .as_ref()
            .zip(last.as_ref())
            .is_none_or(|(sample, last)| sample.shows_use_since(last))
        {
            self.kept.seen().used_at = Some(Instant::now());
        }
        *last = sample;
        if self
            .kept
            .seen()
            .used_at
            .is_some_and(|at| at.elapsed() >= limit)
        {
            let note = format!(
                "It was stopped, having been idle for {}.",
                text::seconds(limit.as_secs())
            );
            return self.change(|record| record.switch_off(note)).await;
        }
        Ok(period)
    }
}
