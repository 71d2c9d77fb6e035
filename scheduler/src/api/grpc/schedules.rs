//! The `Schedules` service.

use std::sync::Arc;

use runyard_proto::*;
use runyard_store::Store;
use tonic::{Request, Response};

use super::Reply;
use crate::{
    api::grpc::caller,
    auth::users::Principal,
    error::{Error, OrUnavailable},
    services::{
        assets::require_same_workspace,
        runs::view::RunViews,
        schedules::{self, Schedules, firing, times},
        submit::Submissions,
        workspaces::Workspaces,
    },
};

#[derive(Clone)]
pub(crate) struct SchedulesApi {
    pub store: Store,
    pub workspaces: Arc<Workspaces>,
    pub run_views: Arc<RunViews>,
    pub submissions: Arc<Submissions>,
    pub schedules: Arc<Schedules>,
}

#[tonic::async_trait]
impl schedules_server::Schedules for SchedulesApi {
    async fn put_schedule(&self, request: Request<PutScheduleRequest>) -> Reply<Schedule> {
        let principal = caller::user(&request)?;
        let PutScheduleRequest {
            workspace,
            schedule,
        } = request.into_inner();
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
        self.submissions
            .validate(
                schedule.owner.clone(),
                trial,
                schedules::origin_of(&schedule),
            )
            .await?;

        let _guard = self.schedules.lock.lock().await;
        let mut existing = self
            .store
            .schedules(Some(&workspace), Some(&schedule.name))
            .await
            .or_unavailable()?;
        if let Some((_, old)) = existing.pop() {
            principal.require_own(
                &workspace,
                &old.owner,
                &format!("the schedule {}", old.name),
            )?;
            // A deployment that writes the same schedule again must not shift its times, or lose one that is due.
            if old.trigger == schedule.trigger && !old.disabled {
                schedule.fired_until = old.fired_until;
            }
            schedule.created_at = old.created_at;
            schedule.last_run = old.last_run;
        }
        self.store_schedule(&workspace, schedule).await
    }

    async fn get_schedule(&self, request: Request<ScheduleName>) -> Reply<Schedule> {
        let ScheduleName { workspace, name } = request.into_inner();
        let (_, schedule) = self.schedule(&workspace, &name).await?;
        Ok(Response::new(view(schedule)))
    }

    async fn list_schedules(
        &self,
        request: Request<ListSchedulesRequest>,
    ) -> Reply<ListSchedulesResponse> {
        let workspace = self
            .workspaces
            .resolve(&request.get_ref().workspace)
            .await?;
        let schedules = self
            .store
            .schedules(Some(&workspace), None)
            .await
            .or_unavailable()?;
        let schedules = schedules
            .into_iter()
            .map(|(_, schedule)| {
                view(Schedule {
                    job: None,
                    ..schedule
                })
            })
            .collect();
        Ok(Response::new(ListSchedulesResponse { schedules }))
    }

    async fn enable_schedule(&self, request: Request<EnableScheduleRequest>) -> Reply<Schedule> {
        let principal = caller::user(&request)?;
        let EnableScheduleRequest {
            workspace,
            name,
            disable,
        } = request.into_inner();
        let _guard = self.schedules.lock.lock().await;
        let (workspace, old) = self.own_schedule(&principal, &workspace, &name).await?;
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

    async fn trigger_schedule(&self, request: Request<TriggerScheduleRequest>) -> Reply<Run> {
        let principal = caller::user(&request)?;
        let TriggerScheduleRequest {
            workspace,
            name,
            idempotency_key,
        } = request.into_inner();
        let (workspace, schedule) = self.own_schedule(&principal, &workspace, &name).await?;
        let submission = firing(&workspace, &schedule, unix_millis(), idempotency_key);
        let id = self.schedules.fire(&schedule, submission).await?;
        let mut run = self.store.run(id).await.or_unavailable()?;
        Ok(Response::new(self.run_views.view_run(&mut run).await?))
    }

    async fn delete_schedule(
        &self,
        request: Request<ScheduleName>,
    ) -> Reply<DeleteScheduleResponse> {
        let principal = caller::user(&request)?;
        let ScheduleName { workspace, name } = request.into_inner();
        let _guard = self.schedules.lock.lock().await;
        let (workspace, _) = self.own_schedule(&principal, &workspace, &name).await?;
        self.store
            .delete_schedule(&workspace, &name)
            .await
            .or_unavailable()?;
        self.schedules.changed.notify_one();
        Ok(Response::new(DeleteScheduleResponse {}))
    }
}

impl SchedulesApi {
    /// Returns the workspace's name and the schedule.
    async fn schedule(&self, workspace: &str, name: &str) -> Result<(String, Schedule), Error> {
        let workspace = self.workspaces.resolve(workspace).await?;
        let mut found = self
            .store
            .schedules(Some(&workspace), Some(&name.replace('\0', " ")))
            .await
            .or_unavailable()?;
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
        let (workspace, schedule) = self.schedule(workspace, name).await?;
        principal.require_own(&workspace, &schedule.owner, &format!("the schedule {name}"))?;
        Ok((workspace, schedule))
    }

    async fn store_schedule(&self, workspace: &str, schedule: Schedule) -> Reply<Schedule> {
        self.store
            .put_schedule(workspace, &schedule)
            .await
            .or_unavailable()?;
        self.schedules.changed.notify_one();
        Ok(Response::new(view(schedule)))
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
