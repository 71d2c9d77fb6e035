//! The `Views` service.

mod charts;
mod job_file;
mod log_search;
mod run_search;
mod thinning;
mod watch;

use std::sync::Arc;

use runyard_proto::{views_server::Views, *};
use runyard_store::{Store, logs::Logs};
use tonic::{Request, Response};

use crate::{
    api::grpc::{Reply, Stream},
    auth::authenticator::Authenticator,
    cluster::notifications::Notifications,
    error::OrUnavailable,
    services::{
        assets::Assets,
        runs::{
            reader::{RunReader, attempt_id},
            view::RunViews,
        },
        workspaces::Workspaces,
    },
    term::Term,
};

#[derive(Clone)]
pub(crate) struct ViewsApi {
    pub term: Term,
    pub store: Store,
    pub logs: Arc<Logs>,
    pub notifications: Arc<Notifications>,
    pub authenticator: Arc<Authenticator>,
    pub workspaces: Arc<Workspaces>,
    pub assets: Arc<Assets>,
    pub run_reader: Arc<RunReader>,
    pub run_views: Arc<RunViews>,
}

#[tonic::async_trait]
impl Views for ViewsApi {
    type WatchStream = Stream<Change>;

    async fn watch(&self, request: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        let WatchRequest { workspace, run } = request.into_inner();
        let changes = if run.is_empty() {
            self.workspaces.resolve(&workspace).await?;
            self.changes(None)
        } else {
            let run = self.run_reader.find(&workspace, &run).await?;
            self.changes(Some(&run))
        };
        Ok(Response::new(changes))
    }

    async fn search_runs(&self, request: Request<SearchRunsRequest>) -> Reply<SearchRunsResponse> {
        Ok(Response::new(
            self.matching_runs(request.into_inner()).await?,
        ))
    }

    async fn list_experiments(
        &self,
        request: Request<ListExperimentsRequest>,
    ) -> Reply<ListExperimentsResponse> {
        let experiments = self
            .experiment_summaries(&request.get_ref().workspace)
            .await?;
        Ok(Response::new(ListExperimentsResponse { experiments }))
    }

    async fn list_metrics(
        &self,
        request: Request<ReadMetricsRequest>,
    ) -> Reply<ListMetricsResponse> {
        let ReadMetricsRequest {
            workspace,
            name,
            attempt,
            system,
        } = request.into_inner();
        let run = self.run_reader.find(&workspace, &name).await?;
        let id = attempt_id(&run, attempt)?;
        Ok(Response::new(ListMetricsResponse {
            names: self.store.metric_names(id, system).await.or_unavailable()?,
        }))
    }

    async fn read_charts(&self, request: Request<ReadChartsRequest>) -> Reply<ReadChartsResponse> {
        Ok(Response::new(ReadChartsResponse {
            charts: self.charts(request.into_inner()).await?,
        }))
    }

    async fn search_log(&self, request: Request<SearchLogRequest>) -> Reply<SearchLogResponse> {
        Ok(Response::new(self.find_in_log(request.into_inner()).await?))
    }

    async fn read_job_file(
        &self,
        request: Request<ReadJobFileRequest>,
    ) -> Reply<ReadJobFileResponse> {
        Ok(Response::new(self.job_file(request.into_inner()).await?))
    }
}
