//! Firing schedules. A firing's time is its idempotency key, and is noted afterwards, so a crash in between does no harm.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use runyard_control::trigger::Times;
use runyard_planner::RunId;
use runyard_proto::*;
use tokio::sync::{Mutex, Notify};
use tonic::Status;

use super::{
    Leader,
    submit::{Origin, SCHEDULED_FOR_PROPERTY, UNRESOLVED_PROPERTY, controlled, new_run},
};
use crate::{
    Shared,
    error::{OrUnavailable, invalid, is_retryable},
};

/// Of the times that have passed while no scheduler ran. A week of a schedule for every minute must not flood the queue.
const MAX_CATCH_UP_RUNS: usize = 24;
/// Times are by the wall clock, which can jump.
const MAX_SLEEP: Duration = Duration::from_secs(30);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct ScheduleRegistry {
    /// Held to read a schedule and write it back.
    pub(crate) lock: Mutex<()>,
    pub(crate) changed: Notify,
    is_empty: AtomicBool,
}

impl ScheduleRegistry {
    /// Whether it is known that no schedule will ever fire.
    pub fn is_empty(&self) -> bool {
        self.is_empty.load(Ordering::Relaxed)
    }
}

pub(crate) fn times(schedule: &Schedule) -> Result<Times, Status> {
    Times::new(
        &schedule.trigger.clone().unwrap_or_default(),
        schedule.created_at,
    )
    .map_err(|(_, why)| invalid(why))
}

pub(crate) async fn keep_schedules(shared: Arc<Shared>) {
    let leader = Leader(shared);
    loop {
        let sleep = match leader.fire_all().await {
            Ok(next) => {
                leader
                    .schedules
                    .is_empty
                    .store(next.is_none(), Ordering::Relaxed);
                next.map_or(Duration::MAX, |next| {
                    Duration::from_millis((next - unix_millis()).max(0) as u64).min(MAX_SLEEP)
                })
            }
            Err(_) => PAUSE_AFTER_FAILURE,
        };
        let _ = tokio::time::timeout(sleep, leader.schedules.changed.notified()).await;
    }
}

impl Leader {
    /// Returns when the next is due.
    async fn fire_all(&self) -> Result<Option<i64>, Status> {
        let _turn = self.schedules.lock.lock().await;
        let (mut upcoming, mut failure) = (Vec::new(), None);
        for (workspace, mut schedule) in self.store.schedules(None, None).await.or_unavailable()? {
            let Some(times) = times(&schedule).ok().filter(|_| !schedule.disabled) else {
                continue;
            };
            let (mut due, mut skipped, now) = (VecDeque::new(), 0, unix_millis());
            for time in std::iter::successors(times.next_after(schedule.fired_until), |last| {
                times.next_after(*last)
            })
            .take_while(|time| *time <= now)
            {
                due.push_back(time);
                skipped += usize::from(due.len() > MAX_CATCH_UP_RUNS && due.pop_front().is_some());
            }
            for time in due {
                let skipped = Some(std::mem::take(&mut skipped)).filter(|count| *count > 0);
                let warning = skipped.map(|count| {
                    format!("the scheduler was down, and {count} earlier times of this schedule were left out")
                });
                let key = format!(
                    "schedule {} {}",
                    &blob::hash(schedule.name.as_bytes())[..32],
                    time
                );
                // One that is stuck must not hold up the others.
                let fired = self
                    .fire_or_record(&workspace, &schedule, time, key, warning)
                    .await;
                let Ok(id) = fired.map_err(|status| failure = Some(status)) else {
                    break;
                };
                (schedule.fired_until, schedule.last_run) = (
                    time,
                    self.store
                        .run(id)
                        .await
                        .or_unavailable()?
                        .state
                        .name
                        .to_string(),
                );
                self.store
                    .put_schedule(&workspace, &schedule)
                    .await
                    .or_unavailable()?;
            }
            upcoming.extend(times.next_after(schedule.fired_until));
        }
        failure.map_or(Ok(upcoming.into_iter().min()), Err)
    }

    /// Nobody is there to be told of a refusal, so it is kept as a failed run.
    async fn fire_or_record(
        &self,
        workspace: &str,
        schedule: &Schedule,
        time: i64,
        key: String,
        warning: Option<String>,
    ) -> Result<RunId, Status> {
        let request = SubmitRunRequest {
            warnings: warning.into_iter().collect(),
            ..firing(workspace, schedule, time, key)
        };
        match self.fire(schedule, request.clone()).await {
            Err(status) if !is_retryable(&status) => {
                let mut job = request.job.unwrap_or_default();
                job.properties
                    .insert(UNRESOLVED_PROPERTY.into(), "true".into());
                let run = new_run(
                    workspace.into(),
                    schedule.owner.clone(),
                    job,
                    request.idempotency_key,
                );
                let input = controlled(&run, None, None, Some(&status));
                self.planner.submit(run, Some(input)).await
            }
            fired => fired,
        }
    }

    pub(crate) async fn fire(
        &self,
        schedule: &Schedule,
        request: SubmitRunRequest,
    ) -> Result<RunId, Status> {
        Ok(self
            .submit(schedule.owner.clone(), request, origin_of(schedule), None)
            .await?
            .id)
    }
}

pub(crate) fn origin_of(schedule: &Schedule) -> Origin {
    if schedule.job_of_run.is_empty() {
        Origin::Client
    } else {
        Origin::Scheduler
    }
}

pub(crate) fn firing(
    workspace: &str,
    schedule: &Schedule,
    time: i64,
    idempotency_key: String,
) -> SubmitRunRequest {
    let mut job = JobSpec {
        name: String::new(),
        ..schedule.job.clone().unwrap_or_default()
    };
    let time = jiff::Timestamp::from_millisecond(time).unwrap_or_default();
    if job.display_name.is_empty() {
        job.display_name = format!("{} {time:.0}", schedule.name);
    }
    job.properties.extend([
        (
            crate::store::SCHEDULE_PROPERTY.into(),
            schedule.name.clone(),
        ),
        (SCHEDULED_FOR_PROPERTY.into(), format!("{time:.0}")),
    ]);
    SubmitRunRequest {
        workspace: workspace.into(),
        job: Some(job),
        idempotency_key,
        ..SubmitRunRequest::default()
    }
}
