//! Showing, listing and explaining runs.

mod job_file;
mod search;

use std::sync::Arc;

use runyard_proto::*;
use runyard_store::{RunFilter, Store};

use super::{reader::RunReader, view::RunViews};
use crate::{
    clock::now,
    cluster::planner_handle::PlannerHandle,
    error::Error,
    services::{assets::Assets, workspaces::Workspaces},
};

const DEFAULT_PAGE_SIZE: u32 = 50;
const MAX_PAGE_SIZE: u32 = 500;

pub(crate) struct RunQueries {
    pub store: Store,
    pub planner: PlannerHandle,
    pub workspaces: Arc<Workspaces>,
    pub assets: Arc<Assets>,
    pub run_reader: Arc<RunReader>,
    pub run_views: Arc<RunViews>,
}

impl RunQueries {
    pub async fn get(&self, request: GetRunRequest) -> Result<Run, Error> {
        let GetRunRequest { workspace, name } = request;
        let mut run = self.run_reader.find(&workspace, &name).await?;
        self.run_views.view_run(&mut run).await
    }

    pub async fn list(&self, request: ListRunsRequest) -> Result<ListRunsResponse, Error> {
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
            .await?;
        let next_page_token = match stored.last() {
            Some(last) if may_have_more => last.state.id.0.to_string(),
            _ => String::new(),
        };
        Ok(ListRunsResponse {
            runs: self.run_views.view_runs(&mut stored).await?,
            next_page_token,
        })
    }

    pub async fn explain(&self, request: GetRunRequest) -> Result<Explanation, Error> {
        let GetRunRequest { workspace, name } = request;
        let mut run = self.run_reader.find(&workspace, &name).await?;
        let id = run.state.id;
        let live = self
            .planner
            .read(move |planner| Some(planner.explain_fully(now(), planner.run(id)?)))
            .await?;
        if let Some(live) = live {
            return Ok(live);
        }
        let Run { status, reason, .. } = self.run_views.view_run(&mut run).await?;
        Ok(Explanation {
            name,
            status,
            reason,
            ..Explanation::default()
        })
    }
}
