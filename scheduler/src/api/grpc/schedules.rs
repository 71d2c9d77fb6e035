//! The `Schedules` service.

use std::sync::Arc;

use runyard_proto::*;
use tonic::Request;

use super::{Reply, caller, reply};
use crate::services::schedules::Schedules;

pub(crate) struct SchedulesApi {
    pub schedules: Arc<Schedules>,
}

#[tonic::async_trait]
impl schedules_server::Schedules for SchedulesApi {
    async fn put_schedule(&self, request: Request<PutScheduleRequest>) -> Reply<Schedule> {
        let principal = caller::user(&request)?;
        reply(self.schedules.put(&principal, request.into_inner()).await)
    }

    async fn get_schedule(&self, request: Request<ScheduleName>) -> Reply<Schedule> {
        reply(self.schedules.get(request.into_inner()).await)
    }

    async fn list_schedules(
        &self,
        request: Request<ListSchedulesRequest>,
    ) -> Reply<ListSchedulesResponse> {
        reply(self.schedules.list(request.into_inner()).await)
    }

    async fn enable_schedule(&self, request: Request<EnableScheduleRequest>) -> Reply<Schedule> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.schedules.enable(&principal, request).await)
    }

    async fn trigger_schedule(&self, request: Request<TriggerScheduleRequest>) -> Reply<Run> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.schedules.trigger(&principal, request).await)
    }

    async fn delete_schedule(
        &self,
        request: Request<ScheduleName>,
    ) -> Reply<DeleteScheduleResponse> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.schedules.delete(&principal, request).await)
    }
}
