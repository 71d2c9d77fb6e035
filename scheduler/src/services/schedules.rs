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

use super::submit::request::{Job, RunRequest};
use crate::{
    auth::users::Principal,
    error::Error,
    services::{
        assets::require_same_workspace,
        runs::{properties::SCHEDULED_FOR_PROPERTY, view::RunViews},
        submit::Submissions,
        workspaces::Workspaces,
    },
};

/// Schedules, and submitting their jobs.
pub(crate) struct Schedules {
    pub store: Store,
    pub workspaces: Arc<Workspaces>,
    pub run_views: Arc<RunViews>,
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

    pub async fn put(
        &self,
        principal: &Principal,
        request: PutScheduleRequest,
    ) -> Result<Schedule, Error> {
        let PutScheduleRequest {
            workspace,
            schedule,
        } = request;
        let workspace = self.workspaces.resolve(&workspace).await?;
        let now = unix_millis();
        let schedule = schedule.ok_or_else(|| Error::invalid("the request has no schedule"))?;
        let mut schedule = Schedule {
            owner: principal.name.clone(),
            created_at: now,
            fired_until: now,
            last_run: String::new(),
            ..schedule
        };
        runyard_spec::names::asset(&schedule.name).map_err(Error::invalid)?;
        times(&schedule)?;
        if !schedule.job_of_run.is_empty() {
            require_same_workspace(
                &workspace,
                runyard_spec::uri::workspace_named(&schedule.job_of_run),
            )?;
            schedule.job_of_run = schedule
                .job_of_run
                .rsplit('/')
                .next()
                .unwrap_or_default()
                .into();
            schedule.job = Some(
                self.submissions
                    .job_to_schedule(&workspace, &schedule.job_of_run)
                    .await?,
            );
        }

        let trial = firing(&workspace, &schedule, now, String::new());
        self.submissions.validate(trial).await?;

        let _guard = self.lock.lock().await;
        let mut existing = self
            .store
            .schedules(Some(&workspace), Some(&schedule.name))
            .await?;
        if let Some((_, old)) = existing.pop() {
            principal.require_own(
                &workspace,
                &old.owner,
                &format!("the schedule {}", old.name),
            )?;
            // A deployment that writes the same schedule again must not shift its times, or lose
            // one that is due.
            if old.trigger == schedule.trigger && !old.disabled {
                schedule.fired_until = old.fired_until;
            }
            schedule.created_at = old.created_at;
            schedule.last_run = old.last_run;
        }
        self.store_schedule(&workspace, schedule).await
    }

    pub async fn get(&self, request: ScheduleName) -> Result<Schedule, Error> {
        let ScheduleName { workspace, name } = request;
        let (_, schedule) = self.find(&workspace, &name).await?;
        Ok(view(schedule))
    }

    pub async fn list(
        &self,
        request: ListSchedulesRequest,
    ) -> Result<ListSchedulesResponse, Error> {
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let schedules = self.store.schedules(Some(&workspace), None).await?;
        let schedules = schedules
            .into_iter()
            .map(|(_, schedule)| {
                view(Schedule {
                    job: None,
                    ..schedule
                })
            })
            .collect();
        Ok(ListSchedulesResponse { schedules })
    }

    pub async fn enable(
        &self,
        principal: &Principal,
        request: EnableScheduleRequest,
    ) -> Result<Schedule, Error> {
        let EnableScheduleRequest {
            workspace,
            name,
            disable,
        } = request;
        let _guard = self.lock.lock().await;
        let (workspace, old) = self.own_schedule(principal, &workspace, &name).await?;
        let fired_until = if old.disabled {
            unix_millis().max(old.fired_until)
        } else {
            old.fired_until
        };
        let schedule = Schedule {
            disabled: disable,
            fired_until,
            ..old
        };
        self.store_schedule(&workspace, schedule).await
    }

    pub async fn trigger(
        &self,
        principal: &Principal,
        request: TriggerScheduleRequest,
    ) -> Result<Run, Error> {
        let TriggerScheduleRequest {
            workspace,
            name,
            idempotency_key,
        } = request;
        let (workspace, schedule) = self.own_schedule(principal, &workspace, &name).await?;
        let submission = firing(&workspace, &schedule, unix_millis(), idempotency_key);
        let id = self.fire(submission).await?;
        self.run_views.view_by_id(id).await
    }

    pub async fn delete(
        &self,
        principal: &Principal,
        request: ScheduleName,
    ) -> Result<DeleteScheduleResponse, Error> {
        let ScheduleName { workspace, name } = request;
        let _guard = self.lock.lock().await;
        let (workspace, _) = self.own_schedule(principal, &workspace, &name).await?;
        self.store.delete_schedule(&workspace, &name).await?;
        self.changed.notify_one();
        Ok(DeleteScheduleResponse {})
    }

    pub async fn fire(&self, request: RunRequest) -> Result<RunId, Error> {
        let submitted = self.submissions.submit(request, None).await?;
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

    /// Returns the workspace's name and the schedule.
    async fn find(&self, workspace: &str, name: &str) -> Result<(String, Schedule), Error> {
        let workspace = self.workspaces.resolve(workspace).await?;
        let mut found = self
            .store
            .schedules(Some(&workspace), Some(&name.replace('\0', " ")))
            .await?;
        found.pop().ok_or_else(|| {
            Error::not_found(format!("there is no schedule named {name}"))
                .with_hint("see `runyard schedule list`")
        })
    }

    async fn own_schedule(
        &self,
        principal: &Principal,
        workspace: &str,
        name: &str,
    ) -> Result<(String, Schedule), Error> {
        let (workspace, schedule) = self.find(workspace, name).await?;
        principal.require_own(&workspace, &schedule.owner, &format!("the schedule {name}"))?;
        Ok((workspace, schedule))
    }

    async fn store_schedule(&self, workspace: &str, schedule: Schedule) -> Result<Schedule, Error> {
        self.store.put_schedule(workspace, &schedule).await?;
        self.changed.notify_one();
        Ok(view(schedule))
    }
}

pub(crate) fn times(schedule: &Schedule) -> Result<Times, Error> {
    Times::new(
        &schedule.trigger.clone().unwrap_or_default(),
        schedule.created_at,
    )
    .map_err(|(_, why)| Error::invalid(why))
}

/// What the schedule submits for `time`.
pub(crate) fn firing(
    workspace: &str,
    schedule: &Schedule,
    time: i64,
    idempotency_key: String,
) -> RunRequest {
    let stored = schedule.job.clone().unwrap_or_default();
    let mut job = if schedule.job_of_run.is_empty() {
        Job::requested(stored)
    } else {
        Job::resolved(stored)
    };

    let time = jiff::Timestamp::from_millisecond(time).unwrap_or_default();
    let spec = job.spec_mut();
    spec.name.clear();
    if spec.display_name.is_empty() {
        spec.display_name = format!("{} {time:.0}", schedule.name);
    }
    spec.properties.extend([
        (
            runyard_store::SCHEDULE_PROPERTY.into(),
            schedule.name.clone(),
        ),
        (SCHEDULED_FOR_PROPERTY.into(), format!("{time:.0}")),
    ]);
    RunRequest {
        idempotency_key,
        ..RunRequest::new(workspace, &schedule.owner, job)
    }
}

fn view(schedule: Schedule) -> Schedule {
    let next_at = match times(&schedule) {
        Ok(times) if !schedule.disabled => times.next_after(schedule.fired_until),
        _ => None,
    };
    Schedule {
        next_at: next_at.unwrap_or(0),
        ..schedule
    }
}
