//! The `Runs` service.

use std::sync::Arc;

use runyard_proto::*;
use tonic::{Request, Response};

use super::{Reply, Stream, caller, guard::Audited, reply, streamed, with_target};
use crate::services::runs::{
    lifecycle::{RunLifecycle, SubmitOutcome},
    queries::RunQueries,
    results::RunResults,
};

pub(crate) struct RunsApi {
    pub lifecycle: Arc<RunLifecycle>,
    pub queries: Arc<RunQueries>,
    pub results: Arc<RunResults>,
}

#[tonic::async_trait]
impl runs_server::Runs for RunsApi {
    type FollowRunStream = Stream<RunEvent>;
    type ReadLogStream = Stream<LogChunk>;
    type ReadMetricsStream = Stream<MetricSeries>;
    type ListRunFilesStream = Stream<RunFile>;

    async fn submit_run(&self, request: Request<SubmitRunRequest>) -> Reply<Run> {
        let principal = caller::user(&request)?;
        let audit_entry = request.extensions().get().cloned();
        let outcome = self
            .lifecycle
            .submit(&principal, request.into_inner(), audit_entry)
            .await?;
        Ok(submitted(outcome))
    }

    async fn rerun_run(&self, request: Request<RerunRunRequest>) -> Reply<Run> {
        let principal = caller::user(&request)?;
        let audit_entry = request.extensions().get().cloned();
        let outcome = self
            .lifecycle
            .rerun(&principal, request.into_inner(), audit_entry)
            .await?;
        Ok(submitted(outcome))
    }

    async fn is_prepared(&self, request: Request<SubmitRunRequest>) -> Reply<IsPreparedResponse> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.lifecycle.is_prepared(&principal, request).await)
    }

    async fn archive_run(&self, request: Request<ArchiveRunRequest>) -> Reply<Run> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.lifecycle.archive(&principal, request).await)
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<Run> {
        reply(self.queries.get(request.into_inner()).await)
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        reply(self.queries.list(request.into_inner()).await)
    }

    async fn cancel_run(&self, request: Request<CancelRunRequest>) -> Reply<Run> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.lifecycle.cancel(&principal, request).await)
    }

    async fn preempt_run(&self, request: Request<PreemptRunRequest>) -> Reply<Run> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.lifecycle.preempt(&principal, request).await)
    }

    async fn explain_run(&self, request: Request<GetRunRequest>) -> Reply<Explanation> {
        reply(self.queries.explain(request.into_inner()).await)
    }

    async fn delete_run(&self, request: Request<DeleteRunRequest>) -> Reply<DeleteRunResponse> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.lifecycle.delete(&principal, request).await)
    }

    async fn follow_run(&self, request: Request<FollowRunRequest>) -> Reply<Self::FollowRunStream> {
        Ok(streamed(self.results.follow(request.into_inner()).await?))
    }

    async fn read_log(&self, request: Request<ReadLogRequest>) -> Reply<Self::ReadLogStream> {
        Ok(streamed(self.results.read_log(request.into_inner()).await?))
    }

    async fn read_metrics(
        &self,
        request: Request<ReadMetricsRequest>,
    ) -> Reply<Self::ReadMetricsStream> {
        Ok(streamed(
            self.results.read_metrics(request.into_inner()).await?,
        ))
    }

    async fn list_run_files(
        &self,
        request: Request<ListRunFilesRequest>,
    ) -> Reply<Self::ListRunFilesStream> {
        let principal = caller::user(&request)?;
        Ok(streamed(
            self.results
                .list_files(&principal, request.into_inner())
                .await?,
        ))
    }
}

fn submitted(outcome: SubmitOutcome) -> Response<Run> {
    let is_new = matches!(outcome, SubmitOutcome::New(_));
    let (SubmitOutcome::New(run) | SubmitOutcome::Repeated(run)) = outcome else {
        return Response::new(Run::default());
    };
    let name = run.name.clone();
    let mut response = with_target(run, name);
    if is_new {
        response.extensions_mut().insert(Audited);
    }
    response
}
