//! The `Server` service.

use std::sync::Arc;

use runyard_proto::*;
use runyard_store::blobs::GcMode;
use tonic::{Request, Response};

use super::{Reply, reply};
use crate::{
    controllers::gc::GarbageCollector,
    error::{Error, report},
    services::server::ServerControl,
    term::Term,
};

pub(crate) struct ServerApi {
    pub term: Term,
    pub server: Arc<ServerControl>,
    pub collector: Arc<GarbageCollector>,
}

#[tonic::async_trait]
impl server_server::Server for ServerApi {
    async fn get_server_status(&self, _: Request<GetServerStatusRequest>) -> Reply<ServerStatus> {
        reply(self.server.status().await)
    }

    async fn get_time(&self, _: Request<GetTimeRequest>) -> Reply<GetTimeResponse> {
        Ok(Response::new(GetTimeResponse {
            unix_millis: unix_millis(),
        }))
    }

    async fn stop_server(&self, request: Request<StopServerRequest>) -> Reply<StopServerResponse> {
        reply(self.server.stop(request.into_inner()).await)
    }

    async fn resume_server(&self, _: Request<ResumeServerRequest>) -> Reply<ResumeServerResponse> {
        reply(self.server.resume().await)
    }

    async fn collect_garbage(
        &self,
        _: Request<CollectGarbageRequest>,
    ) -> Reply<CollectGarbageResponse> {
        let collected = self
            .term
            .shutdown
            .run_until_cancelled(self.collector.collect(GcMode::Everything))
            .await
            .ok_or_else(Error::stopping)?;
        reply(collected.map_err(report))
    }
}
