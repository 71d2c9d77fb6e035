//! The `Views` service.

use std::sync::Arc;

use runyard_proto::*;
use tonic::Request;

use super::{Reply, Stream, reply, streamed};
use crate::services::runs::{queries::RunQueries, results::RunResults, watch::Watches};

pub(crate) struct ViewsApi {
    pub queries: Arc<RunQueries>,
    pub results: Arc<RunResults>,
    pub watches: Arc<Watches>,
}

#[tonic::async_trait]
impl views_server::Views for ViewsApi {
    type WatchStream = Stream<Change>;

    async fn watch(&self, request: Request<WatchRequest>) -> Reply<Self::WatchStream> {
        Ok(streamed(self.watches.watch(request.into_inner()).await?))
    }

    async fn search_runs(&self, request: Request<SearchRunsRequest>) -> Reply<SearchRunsResponse> {
        reply(self.queries.search(request.into_inner()).await)
    }

    async fn list_experiments(
        &self,
        request: Request<ListExperimentsRequest>,
    ) -> Reply<ListExperimentsResponse> {
        reply(self.queries.list_experiments(request.into_inner()).await)
    }

    async fn list_metrics(
        &self,
        request: Request<ReadMetricsRequest>,
    ) -> Reply<ListMetricsResponse> {
        reply(self.results.list_metrics(request.into_inner()).await)
    }

    async fn read_charts(&self, request: Request<ReadChartsRequest>) -> Reply<ReadChartsResponse> {
        reply(self.results.read_charts(request.into_inner()).await)
    }

    async fn search_log(&self, request: Request<SearchLogRequest>) -> Reply<SearchLogResponse> {
        reply(self.results.search_log(request.into_inner()).await)
    }

    async fn read_job_file(
        &self,
        request: Request<ReadJobFileRequest>,
    ) -> Reply<ReadJobFileResponse> {
        reply(self.queries.read_job_file(request.into_inner()).await)
    }
}
