//! A run as clients see it.

use std::sync::Arc;

use prost::Message;
use runyard_planner::{self as planner, RunId, RunKind};
use runyard_proto::*;
use runyard_store::{
    AttemptMetadata, EnvironmentRecord, Store, StoredRun, disk_reserve::DiskReserve, logs::Logs,
};

use super::reader::RunReader;
use crate::{
    clock::now,
    cluster::{agents::AgentRegistry, parents::ParentRegistry, planner_handle::PlannerHandle},
    error::{Error, recent_failure},
};

/// Describes runs, with what the planner, the agents and the controllers know of them.
pub(crate) struct RunViews {
    pub reserve: Arc<DiskReserve>,
    pub store: Store,
    pub logs: Arc<Logs>,
    pub planner: PlannerHandle,
    pub agents: Arc<AgentRegistry>,
    pub parents: Arc<ParentRegistry>,
    pub run_reader: Arc<RunReader>,
}

impl RunViews {
    /// Brings each run's state up to date, and adds what only the planner and the agent know.
    pub async fn view_runs(&self, runs: &mut [StoredRun]) -> Result<Vec<Run>, Error> {
        let live: Vec<_> = runs
            .iter()
            .map(|run| run.state.end.is_none().then_some(run.state.id))
            .collect();
        let explain = move |planner: &planner::Planner| {
            let explained = |id: Option<_>| {
                planner
                    .run(id?)
                    .map(|run| (run.clone(), planner.explain(now(), run)))
            };
            live.into_iter().map(explained).collect::<Vec<_>>()
        };
        let explanations = self.planner.read(explain).await?;

        let mut views = Vec::new();
        for (run, explanation) in runs.iter_mut().zip(explanations) {
            let mut reason = String::new();
            match explanation {
                Some(current) => (run.state, reason) = current,
                // It has ended since it was read.
                None if run.state.end.is_none() => *run = self.store.run(run.state.id).await?,
                None => {}
            }
            views.push(self.view(run, reason));
        }
        Ok(views)
    }

    pub async fn view_by_id(&self, id: RunId) -> Result<Run, Error> {
        let mut run = self.store.run(id).await?;
        self.view_run(&mut run).await
    }

    pub async fn view_run(&self, run: &mut StoredRun) -> Result<Run, Error> {
        let mut view = self.view_runs(std::slice::from_mut(run)).await?.remove(0);
        let labels = self.store.labels(run.last_attempt()).await?;
        if let Some((_, hash)) = labels.notes(AttemptMetadata::Used).next() {
            view.used = self
                .store
                .fact(EnvironmentRecord::Used, &String::from_utf8_lossy(hash))
                .await?;
        }
        let registered = labels.notes(AttemptMetadata::Registered);
        view.registered = registered
            .filter_map(|(output, asset)| Some((output.into(), AssetRef::decode(asset).ok()?)))
            .collect();

        let live_board = if run.state.end.is_none() {
            self.parents.board(run.state.id)
        } else {
            None
        };
        view.board = live_board.or(labels.last_board());
        if let Some(board) = &view.board {
            view.warnings.extend(board.warnings.clone());
        }
        view.warnings.extend(labels.warnings());

        if let Some(job) = &mut view.job {
            let placed = self.run_reader.outputs_of(run).await?;
            for (name, output) in job.outputs_mut() {
                output.external = placed.get(name).and_then(|placed| placed.external.clone());
            }
            job.tags.retain(|tag, _| !labels.is_removed(tag));
            if let Some(name) = labels.tags.get(runyard_mlflow::NAME_TAG) {
                job.display_name.clone_from(name);
            }
        }
        view.timeline = super::timeline::of(run, &labels);
        Ok(Run {
            parameters: labels.parameters,
            logged_tags: labels.tags,
            ..view
        })
    }

    /// What the agent reports of the live attempt, or else of the build that the attempt waits for.
    fn progress_of(&self, state: &planner::Run) -> Option<Progress> {
        let attempt = state.live_attempt()?;
        let of_build = || {
            attempt
                .ranks
                .iter()
                .filter(|rank| rank.phase == Phase::NeedsBuild)
                .find_map(|rank| self.agents.activity(rank.build.as_ref()?.0))
        };
        let own = self
            .agents
            .activity(state.id)
            .filter(|report| report.phase() == attempt.phase());
        own.or_else(of_build)?.progress
    }

    /// Why results may not be stored now.
    fn storage_trouble(&self) -> Option<String> {
        if let Some(failure) = recent_failure() {
            return Some(failure);
        }
        let has_room = self.reserve.tend();
        (!has_room).then(|| Error::disk_full().message().into())
    }

    /// Adds to the planner's `reason` what only the agents and the controllers know.
    fn live_reason(
        &self,
        state: &planner::Run,
        progress: Option<&Progress>,
        mut reason: String,
    ) -> String {
        if let Some(progress) = progress {
            reason = format!("{}: {}.", reason.trim_end_matches('.'), progress.activity);
        }
        if state
            .live_attempt()
            .is_some_and(|attempt| attempt.phase() == Phase::Finalizing)
            && let Some(trouble) = self.storage_trouble()
        {
            reason = format!(
                "{reason} It may have to wait, since {}.",
                trouble.trim_end_matches('.')
            );
        }
        if state.is_controlled() {
            let summary = self
                .parents
                .summary(state.id)
                .unwrap_or_else(|| "Starting".into());
            reason = format!("{summary}. {reason}").trim_end().into();
        }
        reason
    }

    pub fn view(&self, run: &StoredRun, reason: String) -> Run {
        let state = &run.state;
        let progress = self.progress_of(state);
        let reason = self.live_reason(state, progress.as_ref(), reason);

        let (run_type, mut job) = match state.kind {
            RunKind::Command(_) | RunKind::Controlled { .. } => {
                (run.job.listed_type(), run.job.clone())
            }
            RunKind::Mlflow => (RunType::Mlflow, run.job.clone()),
            RunKind::Build { .. } => (RunType::Build, environment_alone(&run.job)),
        };
        job.name = state.name.to_string();
        if job.display_name.is_empty() {
            job.display_name = job.name.clone();
        }
        let reused = state.is_reused();
        let reuse_reason = run.notes.reuse_reason.clone().unwrap_or_default();

        let ending = state.end.as_ref().map(|end| {
            if end.status == RunStatus::Completed && !reused {
                format!("{} {reuse_reason}", end.reason).trim_end().into()
            } else {
                end.reason.clone()
            }
        });

        Run {
            reused,
            reuse_reason,
            name: job.name.clone(),
            workspace: run.workspace.clone(),
            owner: run.owner.clone(),
            r#type: run_type.into(),
            status: state.status().into(),
            exit_code: state.end.as_ref().and_then(|end| end.exit_code),
            compute: state.compute.to_string(),
            job: Some(job),
            attempts: state
                .attempts
                .iter()
                .zip(1..)
                .map(|(attempt, number)| view_attempt(attempt, number, &reason))
                .collect(),
            reason: ending.unwrap_or(reason),
            warnings: run.warnings.clone(),
            created_at: run.created_at,
            ended_at: state.end.as_ref().map_or(0, |end| end.at.0),
            progress,
            parent: run.parent.clone(),
            archived: run.archived,
            ..Run::default()
        }
    }
}

fn view_attempt(attempt: &planner::Attempt, number: u32, live_reason: &str) -> Attempt {
    Attempt {
        number,
        nodes: attempt
            .ranks
            .iter()
            .map(|rank| rank.node.to_string())
            .collect(),
        gpus: attempt
            .ranks
            .iter()
            .flat_map(|rank| &rank.gpus)
            .map(ToString::to_string)
            .collect(),
        preempted: attempt.is_preempted()
            && attempt
                .end
                .as_ref()
                .is_none_or(|end| end.status == RunStatus::Canceled),
        status: attempt.status().into(),
        exit_code: attempt.end.as_ref().and_then(|end| end.exit_code),
        reason: attempt
            .end
            .as_ref()
            .map_or(live_reason, |end| &end.reason)
            .into(),
        build: attempt
            .build()
            .map(|(_, name)| name.to_string())
            .unwrap_or_default(),
        assigned_at: attempt.assigned_at.0,
        started_at: attempt.started_at.map_or(0, |at| at.0),
        ended_at: attempt.end.as_ref().map_or(0, |end| end.at.0),
    }
}

fn environment_alone(job: &JobSpec) -> JobSpec {
    let environment = job
        .command()
        .and_then(|command| command.environment.clone());
    JobSpec {
        r#type: Some(job_spec::Type::Command(CommandJob {
            environment,
            ..CommandJob::default()
        })),
        ..JobSpec::default()
    }
}
