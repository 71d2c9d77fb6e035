//! Schedules, and the runs that they submit.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use runyard_control::trigger::Times;
use runyard_planner::RunId;
use runyard_proto::*;
use runyard_store::Store;
use tokio::sync::{Mutex, Notify};

use super::{references::Origin, runs::properties::SCHEDULED_FOR_PROPERTY, submit::Submissions};
use crate::error::Error;

/// Schedules, and submitting their jobs.
pub(crate) struct Schedules {
    pub store: Store,
    pub submissions: Arc<Submissions>,
    /// Held to read a schedule and write it back.
    pub lock: Mutex<()>,
    /// Wakes the schedule controller.
    pub changed: Notify,
    pub is_empty: AtomicBool,
}

impl Schedules {
    /// Whether it is known that no schedule will ever fire.
    pub fn is_empty(&self) -> bool {
        self.is_empty.load(Ordering::Relaxed)
    }

    pub async fn fire(
        &self,
        schedule: &Schedule,
        request: SubmitRunRequest,
    ) -> Result<RunId, Error> {
        let submitted = self
            .submissions
            .submit(schedule.owner.clone(), request, origin_of(schedule), None)
            .await?;
        Ok(submitted.id)
    }

    pub async fn disable_schedules_of(&self, owner: &str) -> Result<(), Error> {
        let _guard = self.lock.lock().await;
        for (workspace, schedule) in self.store.schedules(None, None).await? {
            if schedule.owner == owner && !schedule.disabled {
                let disabled = Schedule {
                    disabled: true,
                    ..schedule
                };
                self.store.put_schedule(&workspace, &disabled).await?;
                self.changed.notify_one();
            }
        }
        Ok(())
    }
}

pub(crate) fn times(schedule: &Schedule) -> Result<Times, Error> {
    Times::new(
        &schedule.trigger.clone().unwrap_or_default(),
        schedule.created_at,
    )
    .map_err(|(_, why)| Error::invalid(why))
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
            runyard_store::SCHEDULE_PROPERTY.into(),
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
