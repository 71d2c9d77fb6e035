//! What users do to a run, from submitting it to deleting it.

use std::sync::Arc;

use runyard_planner::{Input, RunKind};
use runyard_proto::*;
use runyard_store::{Store, StoredRun, disk_reserve::DiskReserve, logs::Logs};

use super::{reader::RunReader, view::RunViews};
use crate::{
    auth::users::Principal,
    cluster::{gc_trigger::GcTrigger, planner_handle::PlannerHandle},
    error::Error,
    services::{
        attempts::builds::Builds,
        dependents::Dependents,
        submit::{Submissions, Submitted, request::RunRequest},
        tracking::Tracking,
    },
};

pub(crate) enum SubmitOutcome {
    /// The request asked only for validation.
    Valid,
    New(Run),
    /// An earlier request with the same idempotency key has made the run.
    Repeated(Run),
}

pub(crate) struct RunLifecycle {
    pub reserve: Arc<DiskReserve>,
    pub store: Store,
    pub logs: Arc<Logs>,
    pub planner: PlannerHandle,
    pub gc_trigger: Arc<GcTrigger>,
    pub run_reader: Arc<RunReader>,
    pub run_views: Arc<RunViews>,
    pub submissions: Arc<Submissions>,
    pub dependents: Arc<Dependents>,
    pub builds: Arc<Builds>,
    pub tracking: Arc<Tracking>,
}

impl RunLifecycle {
    /// `audit_entry` is stored with the run, if the run is new.
    pub async fn submit(
        &self,
        principal: &Principal,
        request: SubmitRunRequest,
        audit_entry: Option<AuditEntry>,
    ) -> Result<SubmitOutcome, Error> {
        let validate_only = request.validate_only;
        let request = RunRequest::from_client(&principal.name, request)?;
        if validate_only {
            self.submissions.validate(request).await?;
            return Ok(SubmitOutcome::Valid);
        }
        let submitted = self.submissions.submit(request, audit_entry).await?;
        self.show_submitted(submitted).await
    }

    pub async fn rerun(
        &self,
        principal: &Principal,
        request: RerunRunRequest,
        audit_entry: Option<AuditEntry>,
    ) -> Result<SubmitOutcome, Error> {
        let submitted = self
            .submissions
            .rerun(principal.name.clone(), request, audit_entry)
            .await?;
        self.show_submitted(submitted).await
    }

    pub async fn is_prepared(
        &self,
        principal: &Principal,
        request: SubmitRunRequest,
    ) -> Result<IsPreparedResponse, Error> {
        let prepared = self.builds.has_prepared(&principal.name, request).await?;
        Ok(IsPreparedResponse { prepared })
    }

    pub async fn archive(
        &self,
        principal: &Principal,
        request: ArchiveRunRequest,
    ) -> Result<Run, Error> {
        let ArchiveRunRequest {
            workspace,
            name,
            restore,
        } = request;
        let mut run = self.own_run(principal, &workspace, &name).await?;
        for id in self.run_reader.with_descendants(run.clone()).await? {
            self.store.archive_run(id, !restore).await?;
        }
        Ok(Run {
            archived: !restore,
            ..self.run_views.view_run(&mut run).await?
        })
    }

    pub async fn cancel(
        &self,
        principal: &Principal,
        request: CancelRunRequest,
    ) -> Result<Run, Error> {
        let CancelRunRequest { workspace, name } = request;
        let mut run = self.own_run(principal, &workspace, &name).await?;
        match run.state.kind {
            RunKind::Mlflow if run.state.end.is_none() => {
                self.tracking
                    .set_mlflow_status(&mut run, RunStatus::Canceled, unix_millis())
                    .await?
            }
            _ => self.planner.apply(Input::Cancel(run.state.id)).await?,
        }
        self.run_views.view_run(&mut run).await
    }

    pub async fn preempt(
        &self,
        principal: &Principal,
        request: PreemptRunRequest,
    ) -> Result<Run, Error> {
        let PreemptRunRequest { workspace, name } = request;
        let mut run = self.own_run(principal, &workspace, &name).await?;
        self.planner.apply(Input::Preempt(run.state.id)).await?;
        self.run_views.view_run(&mut run).await
    }

    pub async fn delete(
        &self,
        principal: &Principal,
        request: DeleteRunRequest,
    ) -> Result<DeleteRunResponse, Error> {
        let DeleteRunRequest { workspace, name } = request;
        let run = self.own_run(principal, &workspace, &name).await?;
        let parent = run.state.child_of.as_ref().map(|of| of.parent);
        let has_live_parent = self
            .planner
            .read(move |planner| parent.is_some_and(|id| planner.run(id).is_some()))
            .await?;
        if has_live_parent || run.state.end.is_none() {
            let live = if has_live_parent { &run.parent } else { &name };
            let hint = format!("wait for it, or end it with `runyard job cancel -n {live}`");
            return Err(Error::failed_precondition(format!("{live} has not ended")).with_hint(hint));
        }

        let run_tree = self.run_reader.with_descendants(run).await?;
        self.dependents.require_unread(&name, &run_tree).await?;
        self.reserve.tend();
        // Children go first, so that a call which breaks off can be repeated.
        for id in run_tree.into_iter().rev() {
            self.store.delete_run(id).await?;
            self.logs.discard(id);
        }
        self.gc_trigger.note_deletion();
        Ok(DeleteRunResponse {})
    }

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

    async fn show_submitted(&self, submitted: Submitted) -> Result<SubmitOutcome, Error> {
        let run = match submitted.view {
            Some(view) => view,
            None => self.run_views.view_by_id(submitted.id).await?,
        };
        Ok(if submitted.is_new {
            SubmitOutcome::New(run)
        } else {
            SubmitOutcome::Repeated(run)
        })
    }
}
