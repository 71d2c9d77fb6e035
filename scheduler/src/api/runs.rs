//! The `Runs` service.

use runyard_planner::Input;
use runyard_proto::{runs_server::Runs, *};
use tonic::{Request, Response};

use super::{Api, Reply, Stream, follow::position};
use crate::{
    auth,
    error::{OrUnavailable, invalid},
    logs::LogKey,
};

const DEFAULT_PAGE: u32 = 50;
const LARGEST_PAGE: u32 = 500;

/// Where logs appear among a run's files. The first is where Azure puts it.
const LOG_FILES: [(&str, LogStream); 2] =
    [("user_logs/std_log.txt", LogStream::User), ("system_logs/runyard.txt", LogStream::System)];

#[tonic::async_trait]
impl Runs for Api {
    type FollowRunStream = Stream<RunEvent>;
    type ReadLogStream = Stream<LogChunk>;
    type ReadMetricsStream = Stream<MetricSeries>;
    type ListRunFilesStream = Stream<RunFile>;

    async fn submit_run(&self, request: Request<SubmitRunRequest>) -> Reply<Run> {
        let Some(id) = self.submit(auth::user(&request)?, request.into_inner()).await? else {
            return Ok(Response::new(Run::default()));
        };
        Ok(Response::new(self.view_run(&mut self.store.run(id).await.or_unavailable()?).await?))
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<Run> {
        let GetRunRequest { workspace, name } = request.into_inner();
        Ok(Response::new(self.view_run(&mut self.stored_run(&workspace, &name).await?).await?))
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        let request = request.into_inner();
        let workspace = self.workspace(&request.workspace).await?;
        let limit = if request.page_size == 0 { DEFAULT_PAGE } else { request.page_size.min(LARGEST_PAGE) };
        let before = match request.page_token.as_str() {
            "" => i64::MAX,
            token => token.parse().map_err(|_| invalid("`page_token` is not one that ListRuns gave"))?,
        };
        let mut stored =
            self.store.list_runs(&workspace, request.r#type(), before, limit + 1).await.or_unavailable()?;
        let mut bytes = 0;
        let fitting = stored.iter().take(limit as usize).take_while(|run| {
            bytes += prost::Message::encoded_len(&run.job);
            bytes <= MAX_MESSAGE_BYTES / 2
        });
        let count = fitting.count();
        let next_page_token =
            if count < stored.len() { stored[count.max(1) - 1].state.id.0.to_string() } else { String::new() };
        stored.truncate(count.max(1));
        Ok(Response::new(ListRunsResponse { runs: self.view_runs(&mut stored).await?, next_page_token }))
    }

    async fn cancel_run(&self, request: Request<CancelRunRequest>) -> Reply<Run> {
        let CancelRunRequest { workspace, name } = request.into_inner();
        let mut run = self.stored_run(&workspace, &name).await?;
        self.engine.apply(Input::Cancel(run.state.id)).await?;
        Ok(Response::new(self.view_run(&mut run).await?))
    }

    async fn follow_run(&self, request: Request<FollowRunRequest>) -> Reply<Self::FollowRunStream> {
        let request = request.into_inner();
        let run = self.stored_run(&request.workspace, &request.name).await?;
        Ok(Response::new(self.follow(run, request)))
    }

    async fn read_log(&self, request: Request<ReadLogRequest>) -> Reply<Self::ReadLogStream> {
        let (api, request) = (self.clone(), request.into_inner());
        let run = self.stored_run(&request.workspace, &request.name).await?;
        if request.rank > 0 {
            return Err(tonic::Status::not_found(format!("{} has only rank 0", request.name)));
        }
        let key = LogKey::new(run.state.id, run.attempt_id(request.attempt)?.number, request.rank, request.stream());
        let end = self.logs.length(key).await.or_unavailable()?;
        let mut offset = match request.tail_lines {
            Some(lines) => self.logs.start_of_last_lines(key, end, lines).await.or_unavailable()?,
            None => 0,
        };
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            loop {
                let mut data = api.logs.read(key, offset).await.or_unavailable()?;
                data.truncate((end - offset) as usize);
                let length = data.len() as u64;
                yield LogChunk { position: Some(position(&request.name, key, offset)), data };
                offset += length;
                if offset >= end || length == 0 {
                    break;
                }
            }
        })))
    }

    async fn read_metrics(&self, request: Request<ReadMetricsRequest>) -> Reply<Self::ReadMetricsStream> {
        let (api, request) = (self.clone(), request.into_inner());
        let id = self.stored_run(&request.workspace, &request.name).await?.attempt_id(request.attempt)?;
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            let mut last = None;
            loop {
                let mut rows = api.store.metrics_after(id, request.system, last.as_ref()).await.or_unavailable()?;
                for series in rows.chunk_by(|a, b| a.name == b.name) {
                    yield MetricSeries { name: series[0].name.clone(), points: series.iter().map(|row| row.point).collect() };
                }
                last = rows.pop();
                if last.is_none() {
                    break;
                }
            }
        })))
    }

    async fn list_run_files(&self, request: Request<ListRunFilesRequest>) -> Reply<Self::ListRunFilesStream> {
        let (api, request) = (self.clone(), request.into_inner());
        let run = self.stored_run(&request.workspace, &request.name).await?;
        let id = run.attempt_id(request.attempt)?;
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            let mut last = None;
            loop {
                let files = api.store.files_after(id, last.as_ref()).await.or_unavailable()?;
                last = files.last().cloned();
                if last.is_none() {
                    break;
                }
                for file in files {
                    yield file;
                }
            }
            for (path, stream) in LOG_FILES {
                let key = LogKey::new(run.state.id, id.number, 0, stream);
                let size = api.logs.length(key).await.or_unavailable()?;
                if size > 0 || (stream == LogStream::User && !run.state.attempts.is_empty()) {
                    let source = Some(run_file::Source::Log(position(&request.name, key, 0)));
                    yield RunFile { path: path.into(), size, source, ..RunFile::default() };
                }
            }
        })))
    }
}
