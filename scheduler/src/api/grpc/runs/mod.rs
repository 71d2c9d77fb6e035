//! The `Runs` service.

mod files;
pub(crate) mod follow;

use std::sync::Arc;

use runyard_planner::{Input, RunKind};
use runyard_proto::{runs_server::Runs, *};
use runyard_store::{LogKey, RunFilter, Store, StoredRun, disk_reserve::DiskReserve, logs::Logs};
use tonic::{Request, Response};

use self::follow::position;
use crate::{
    api::grpc::{Reply, Stream, caller, guard::Audited, with_target},
    auth::users::Principal,
    clock::now,
    cluster::{gc_trigger::GcTrigger, notifications::Notifications, planner_handle::PlannerHandle},
    error::{Error, OrUnavailable},
    services::{
        attempts::builds::Builds,
        dependents::Dependents,
        references::Origin,
        runs::{
            properties::OWN_PREFIX,
            reader::{RunReader, attempt_id, check_rank},
            view::RunViews,
        },
        submit::{Submissions, Submitted},
        tracking::Tracking,
        workspaces::Workspaces,
    },
    term::Term,
};

const DEFAULT_PAGE_SIZE: u32 = 50;
const MAX_PAGE_SIZE: u32 = 500;

#[derive(Clone)]
pub(crate) struct RunsApi {
    pub reserve: Arc<DiskReserve>,
    pub term: Term,
    pub store: Store,
    pub logs: Arc<Logs>,
    pub planner: PlannerHandle,
    pub notifications: Arc<Notifications>,
    pub gc_trigger: Arc<GcTrigger>,
    pub workspaces: Arc<Workspaces>,
    pub run_reader: Arc<RunReader>,
    pub run_views: Arc<RunViews>,
    pub submissions: Arc<Submissions>,
    pub dependents: Arc<Dependents>,
    pub builds: Arc<Builds>,
    pub tracking: Arc<Tracking>,
}

impl RunsApi {
    async fn own_run(
        &self,
        principal: &Principal,
        workspace: &str,
        name: &str,
    ) -> Result<StoredRun, Error> {
        let run = self.run_reader.find(workspace, name).await?;
        principal.require_own(&run.workspace, &run.owner, &format!("the run {name}"))?;
        Ok(run)
    }

    async fn submitted(&self, Submitted { id, is_new, view }: Submitted) -> Reply<Run> {
        let run = match view {
            Some(view) => view,
            None => {
                let mut stored = self.store.run(id).await.or_unavailable()?;
                self.run_views.view_run(&mut stored).await?
            }
        };
        let name = run.name.clone();
        let mut response = with_target(run, name);
        if is_new {
            response.extensions_mut().insert(Audited);
        }
        Ok(response)
    }
}

#[tonic::async_trait]
impl Runs for RunsApi {
    type FollowRunStream = Stream<RunEvent>;
    type ReadLogStream = Stream<LogChunk>;
    type ReadMetricsStream = Stream<MetricSeries>;
    type ListRunFilesStream = Stream<RunFile>;

    async fn submit_run(&self, request: Request<SubmitRunRequest>) -> Reply<Run> {
        let owner = caller::user(&request)?.name.clone();
        let audit_entry = request.extensions().get().cloned();
        let mut request = request.into_inner();
        // What `job show` prints can be submitted, and must not pass for a schedule's run or a rerun.
        if let Some(job) = &mut request.job {
            job.properties.retain(|key, _| !key.starts_with(OWN_PREFIX));
        }
        if request.validate_only {
            self.submissions
                .validate(owner, request, Origin::Client)
                .await?;
            return Ok(Response::new(Run::default()));
        }
        let submitted = self
            .submissions
            .submit(owner, request, Origin::Client, audit_entry)
            .await?;
        self.submitted(submitted).await
    }

    async fn rerun_run(&self, request: Request<RerunRunRequest>) -> Reply<Run> {
        let owner = caller::user(&request)?.name.clone();
        let audit_entry = request.extensions().get().cloned();
        let submitted = self
            .submissions
            .rerun(owner, request.into_inner(), audit_entry)
            .await?;
        self.submitted(submitted).await
    }

    async fn is_prepared(&self, request: Request<SubmitRunRequest>) -> Reply<IsPreparedResponse> {
        let principal = caller::user(&request)?;
        let prepared = self
            .builds
            .has_prepared(&principal.name, request.into_inner())
            .await?;
        Ok(Response::new(IsPreparedResponse { prepared }))
    }

    async fn archive_run(&self, request: Request<ArchiveRunRequest>) -> Reply<Run> {
        let principal = caller::user(&request)?;
        let ArchiveRunRequest {
            workspace,
            name,
            restore,
        } = request.into_inner();
        let mut run = self.own_run(&principal, &workspace, &name).await?;
        for id in self.run_reader.with_descendants(run.clone()).await? {
            self.store
                .archive_run(id, !restore)
                .await
                .or_unavailable()?;
        }
        Ok(Response::new(Run {
            archived: !restore,
            ..self.run_views.view_run(&mut run).await?
        }))
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<Run> {
        let GetRunRequest { workspace, name } = request.into_inner();
        let mut run = self.run_reader.find(&workspace, &name).await?;
        Ok(Response::new(self.run_views.view_run(&mut run).await?))
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        let request = request.into_inner();
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let limit = if request.page_size == 0 {
            DEFAULT_PAGE_SIZE
        } else {
            request.page_size.min(MAX_PAGE_SIZE)
        };
        let before = match request.page_token.as_str() {
            "" => i64::MAX,
            token => token
                .parse()
                .map_err(|_| Error::invalid("`page_token` is not one that ListRuns gave"))?,
        };
        if !request.parent.is_empty() {
            self.run_reader.find(&workspace, &request.parent).await?;
        }

        let filter = RunFilter {
            of: request.r#type(),
            parent: &request.parent,
            archived_too: request.include_archived,
        };
        let (mut stored, may_have_more) = self
            .store
            .list_runs(&workspace, filter, before, limit)
            .await
            .or_unavailable()?;
        let next_page_token = match stored.last() {
            Some(last) if may_have_more => last.state.id.0.to_string(),
            _ => String::new(),
        };
        Ok(Response::new(ListRunsResponse {
            runs: self.run_views.view_runs(&mut stored).await?,
            next_page_token,
        }))
    }

    async fn cancel_run(&self, request: Request<CancelRunRequest>) -> Reply<Run> {
        let principal = caller::user(&request)?;
        let CancelRunRequest { workspace, name } = request.into_inner();
        let mut run = self.own_run(&principal, &workspace, &name).await?;
        match run.state.kind {
            RunKind::Mlflow if run.state.end.is_none() => {
                self.tracking
                    .set_mlflow_status(&mut run, RunStatus::Canceled, unix_millis())
                    .await?
            }
            _ => self.planner.apply(Input::Cancel(run.state.id)).await?,
        }
        Ok(Response::new(self.run_views.view_run(&mut run).await?))
    }

    async fn preempt_run(&self, request: Request<PreemptRunRequest>) -> Reply<Run> {
        let principal = caller::user(&request)?;
        let PreemptRunRequest { workspace, name } = request.into_inner();
        let mut run = self.own_run(&principal, &workspace, &name).await?;
        self.planner.apply(Input::Preempt(run.state.id)).await?;
        Ok(Response::new(self.run_views.view_run(&mut run).await?))
    }

    async fn explain_run(&self, request: Request<GetRunRequest>) -> Reply<Explanation> {
        let GetRunRequest { workspace, name } = request.into_inner();
        let mut run = self.run_reader.find(&workspace, &name).await?;
        let id = run.state.id;
        let live = self
            .planner
            .read(move |planner| Some(planner.explain_fully(now(), planner.run(id)?)))
            .await?;
        if let Some(live) = live {
            return Ok(Response::new(live));
        }
        let Run { status, reason, .. } = self.run_views.view_run(&mut run).await?;
        Ok(Response::new(Explanation {
            name,
            status,
            reason,
            ..Explanation::default()
        }))
    }

    async fn delete_run(&self, request: Request<DeleteRunRequest>) -> Reply<DeleteRunResponse> {
        let principal = caller::user(&request)?;
        let DeleteRunRequest { workspace, name } = request.into_inner();
        let run = self.own_run(&principal, &workspace, &name).await?;
        let parent = run.state.child_of.as_ref().map(|of| of.parent);
        let has_live_parent = self
            .planner
            .read(move |planner| parent.is_some_and(|id| planner.run(id).is_some()))
            .await?;
        if has_live_parent || run.state.end.is_none() {
            let live = if has_live_parent { &run.parent } else { &name };
            let hint = format!("wait for it, or end it with `runyard job cancel -n {live}`");
            return Err(Error::failed_precondition(format!("{live} has not ended"))
                .with_hint(hint)
                .into());
        }

        let run_tree = self.run_reader.with_descendants(run).await?;
        self.dependents.require_unread(&name, &run_tree).await?;
        self.reserve.tend();
        // Children go first, so that a call which breaks off can be repeated.
        for id in run_tree.into_iter().rev() {
            self.store.delete_run(id).await.or_unavailable()?;
            self.logs.discard(id);
        }
        self.gc_trigger.note_deletion();
        Ok(Response::new(DeleteRunResponse {}))
    }

    async fn follow_run(&self, request: Request<FollowRunRequest>) -> Reply<Self::FollowRunStream> {
        let request = request.into_inner();
        let run = self
            .run_reader
            .find(&request.workspace, &request.name)
            .await?;
        check_rank(&run, LogStream::User, request.rank)?;
        Ok(Response::new(self.follow(run, request)))
    }

    async fn read_log(&self, request: Request<ReadLogRequest>) -> Reply<Self::ReadLogStream> {
        let api = self.clone();
        let request = request.into_inner();
        let run = self
            .run_reader
            .find(&request.workspace, &request.name)
            .await?;
        check_rank(&run, request.stream(), request.rank)?;
        let key = LogKey::new(
            run.state.id,
            attempt_id(&run, request.attempt)?.number,
            request.rank,
            request.stream(),
        );
        let log_length = self.logs.length(key).await.or_unavailable()?;
        let mut offset = match request.tail_lines {
            Some(lines) => self
                .logs
                .start_of_last_lines(key, log_length, lines)
                .await
                .or_unavailable()?,
            None => request
                .tail_bytes
                .map_or(request.offset, |bytes| log_length.saturating_sub(bytes)),
        };
        let end = request.max_bytes.map_or(log_length, |max_bytes| {
            log_length.min(offset.saturating_add(max_bytes))
        });

        Ok(Response::new(Box::pin(async_stream::try_stream! {
            loop {
                let mut data = api.logs.read(key, offset).await.or_unavailable()?;
                data.truncate(end.saturating_sub(offset) as usize);
                let length = data.len() as u64;
                yield LogChunk { position: Some(position(&request.name, key, offset)), data, length: log_length };
                offset += length;
                if offset >= end {
                    break;
                }
                if length == 0 {
                    let message = format!("a part of the log of {} is missing from the store", request.name);
                    Err(Error::data_loss(message))?;
                }
            }
        })))
    }

    async fn read_metrics(
        &self,
        request: Request<ReadMetricsRequest>,
    ) -> Reply<Self::ReadMetricsStream> {
        let api = self.clone();
        let request = request.into_inner();
        let run = self
            .run_reader
            .find(&request.workspace, &request.name)
            .await?;
        let id = attempt_id(&run, request.attempt)?;
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            let mut last = None;
            loop {
                let mut rows = api.store.metrics_after(id, request.system, last.as_ref()).await.or_unavailable()?;
                for series in rows.chunk_by(|a, b| a.name == b.name) {
                    let points = series.iter().map(|row| row.point).collect();
                    yield MetricSeries { name: series[0].name.clone(), points };
                }
                last = rows.pop();
                if last.is_none() {
                    break;
                }
            }
        })))
    }

    async fn list_run_files(
        &self,
        request: Request<ListRunFilesRequest>,
    ) -> Reply<Self::ListRunFilesStream> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        let run = self
            .run_reader
            .find(&request.workspace, &request.name)
            .await?;
        let files = self.list_files(run, request, &principal.name)?;
        Ok(Response::new(files))
    }
}
