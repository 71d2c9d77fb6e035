//! A run as clients see it.

use runyard_planner::{self as planner, RunKind};
use runyard_proto::{refusal::refuse, *};
use tonic::{Code, Status};

use super::Api;
use crate::{error::OrUnavailable, now, store::StoredRun};

impl Api {
    pub(super) async fn stored_run(&self, workspace: &str, name: &str) -> Result<StoredRun, Status> {
        let run = self.store.find_run(&self.workspace(workspace).await?, name).await.or_unavailable()?;
        run.ok_or_else(|| refuse(Code::NotFound, format!("there is no run named {name}"), "see `runyard job list`"))
    }

    /// Brings each run's state up to date, and adds what only the planner and the agent know.
    pub(super) async fn view_runs(&self, runs: &mut [StoredRun]) -> Result<Vec<Run>, Status> {
        let live: Vec<_> = runs.iter().map(|run| run.state.end.is_none().then_some(run.state.id)).collect();
        let explain = move |planner: &planner::Planner| {
            let explained = |id: Option<_>| planner.run(id?).map(|run| (run.clone(), planner.explain(now(), run)));
            live.into_iter().map(explained).collect::<Vec<_>>()
        };
        let explanations = self.engine.read(explain).await?;
        let mut views = Vec::new();
        for (run, explanation) in runs.iter_mut().zip(explanations) {
            let mut reason = String::new();
            match explanation {
                Some(current) => (run.state, reason) = current,
                // It has ended since it was read.
                None if run.state.end.is_none() => *run = self.store.run(run.state.id).await.or_unavailable()?,
                None => {}
            }
            views.push(self.view(run, reason));
        }
        Ok(views)
    }

    pub(super) async fn view_run(&self, run: &mut StoredRun) -> Result<Run, Status> {
        let view = self.view_runs(std::slice::from_mut(run)).await?.remove(0);
        let labels = self.store.labels(run.attempt_id(0)?).await.or_unavailable()?;
        Ok(Run { parameters: labels.parameters, logged_tags: labels.tags, ..view })
    }

    fn view(&self, run: &StoredRun, mut reason: String) -> Run {
        let state = &run.state;
        let activity = |attempt: &planner::Attempt| {
            let of_build =
                || self.fleet.activity(attempt.build.as_ref().filter(|_| attempt.phase == Phase::NeedsBuild)?.0);
            self.fleet.activity(state.id).filter(|report| report.phase() == attempt.phase).or_else(of_build)
        };
        let progress = state.live_attempt().and_then(activity).and_then(|report| report.progress);
        if let Some(progress) = &progress {
            reason = format!("{}: {}.", reason.trim_end_matches('.'), progress.activity);
        }
        let (run_type, mut job) = match state.kind {
            RunKind::Command(_) => (RunType::Command, run.job.clone()),
            RunKind::Build { .. } => (RunType::Build, environment_alone(&run.job)),
        };
        job.name = state.name.to_string();
        if job.display_name.is_empty() {
            job.display_name = job.name.clone();
        }
        Run {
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
            reason: state.end.as_ref().map_or(reason, |end| end.reason.clone()),
            warnings: run.warnings.clone(),
            created_at: run.created_at,
            ended_at: state.end.as_ref().map_or(0, |end| end.at.0),
            progress,
            ..Run::default()
        }
    }
}

impl StoredRun {
    /// 0 means the last, or the first to come if there has been none.
    pub(super) fn attempt_id(&self, number: u32) -> Result<AttemptId, Status> {
        let last = self.state.attempts.len().max(1) as u32;
        if number > last {
            let message = format!("{} has no attempt {number}", self.state.name);
            return Err(refuse(Code::NotFound, message, format!("its last is attempt {last}")));
        }
        Ok(AttemptId { run: self.state.id.0, number: if number == 0 { last } else { number } })
    }
}

fn view_attempt(attempt: &planner::Attempt, number: u32, live_reason: &str) -> Attempt {
    Attempt {
        number,
        nodes: vec![attempt.node.to_string()],
        status: attempt.status().into(),
        exit_code: attempt.end.as_ref().and_then(|end| end.exit_code),
        reason: attempt.end.as_ref().map_or(live_reason, |end| &end.reason).into(),
        build: attempt.build.as_ref().map(|(_, name)| name.to_string()).unwrap_or_default(),
        assigned_at: attempt.assigned_at.0,
        started_at: attempt.started_at.map_or(0, |at| at.0),
        ended_at: attempt.end.as_ref().map_or(0, |end| end.at.0),
    }
}

fn environment_alone(job: &JobSpec) -> JobSpec {
    let environment = job.command().and_then(|command| command.environment.clone());
    JobSpec {
        r#type: Some(job_spec::Type::Command(CommandJob { environment, ..CommandJob::default() })),
        ..JobSpec::default()
    }
}
