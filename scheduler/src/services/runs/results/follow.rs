//! Following a run. A follower is only a set of offsets, and is served when it reads, so a slow
//! follower costs nothing.

use std::{collections::BTreeMap, sync::Arc};

use futures::{Stream, future::OptionFuture};
use runyard_planner::RunName;
use runyard_proto::{run_event::Event, *};
use runyard_store::{LogKey, StoredRun};

use super::{RunResults, part_is_missing, position};
use crate::{error::Error, services::runs::reader::check_rank};

/// What to send next.
enum Step {
    Run(Box<Run>),
    Log(RunName, LogKey),
}

impl RunResults {
    pub async fn follow(
        self: &Arc<Self>,
        request: FollowRunRequest,
    ) -> Result<impl Stream<Item = Result<RunEvent, Error>> + use<>, Error> {
        let mut run = self
            .run_reader
            .find(&request.workspace, &request.name)
            .await?;
        check_rank(&run, LogStream::User, request.rank)?;

        let service = self.clone();
        Ok(async_stream::try_stream! {
            let notifications = &service.notifications;
            let mut run_changed = notifications.run_changed.subscribe(run.state.id);
            let mut compute_changed =
                notifications.compute_changed.subscribe(run.state.compute.clone());
            let mut log_grown = service.logs.grown.subscribe(run.state.id);
            let mut build_changed = None;
            let mut build_log_grown = None;
            let mut offsets = BTreeMap::new();
            let mut last_sent = None;
            let mut state_changed = true;
            loop {
                let mut new_view = None;
                if state_changed {
                    let view = service.run_views.view_run(&mut run).await?;
                    if last_sent.as_ref() != Some(&view) {
                        last_sent = Some(view.clone());
                        new_view = Some(view);
                    }
                    let build = run.state.live_attempt().and_then(|attempt| attempt.build());
                    build_changed = build.map(|(id, _)| notifications.run_changed.subscribe(*id));
                    build_log_grown = build.map(|(id, _)| service.logs.grown.subscribe(*id));
                }

                for step in steps(&run, &request, new_view) {
                    let (name, key) = match step {
                        Step::Log(name, key) => (name, key),
                        Step::Run(view) => {
                            yield RunEvent { event: Some(Event::Run(*view)) };
                            continue;
                        }
                    };
                    let offset = offsets
                        .entry(key)
                        .or_insert_with(|| resume_offset(&request, &name, key));
                    // A log that grows as fast as it is read must not hold back the rest.
                    let end = service.logs.length(key).await?;
                    while *offset < end {
                        let data = service.logs.read(key, *offset).await?;
                        if data.is_empty() {
                            Err(part_is_missing(name.as_str()))?;
                        }
                        let position = Some(position(name.as_str(), key, *offset));
                        *offset += data.len() as u64;
                        let chunk = LogChunk { position, data, length: 0 };
                        yield RunEvent { event: Some(Event::Log(chunk)) };
                    }
                }
                if run.state.end.is_some() {
                    break;
                }

                let build_changes =
                    OptionFuture::from(build_changed.as_mut().map(|changed| changed.woken()));
                let build_log_grows =
                    OptionFuture::from(build_log_grown.as_mut().map(|grown| grown.woken()));
                let woken = tokio::select! {
                    biased;
                    () = run_changed.woken() => Ok(true),
                    Some(()) = build_changes => Ok(true),
                    () = compute_changed.woken() => Ok(true),
                    () = log_grown.woken() => Ok(false),
                    Some(()) = build_log_grows => Ok(false),
                    () = service.term.shutdown.cancelled() => Err(Error::stopping()),
                };
                state_changed = woken?;
            }
        })
    }
}

/// The chosen logs, with the run's new state, if any, at the point in them that it belongs to.
fn steps(run: &StoredRun, request: &FollowRunRequest, mut new_view: Option<Run>) -> Vec<Step> {
    let state = &run.state;
    let mut steps = Vec::new();
    for (attempt, number) in state.attempts.iter().zip(1..) {
        if number < request.first_attempt {
            continue;
        }
        let mut announce = |steps: &mut Vec<_>, status| {
            if attempt.status() == status
                && let Some(view) = new_view.take()
            {
                steps.push(Step::Run(Box::new(view)));
            }
        };
        let own_log = |stream, rank| {
            let key = LogKey::new(state.id, number, rank, stream);
            Step::Log(state.name.clone(), key)
        };

        // The log of a build that has finished comes before the new state.
        let mut build_log = None;
        if !request.skip_build_log
            && let Some((id, name)) = attempt.build()
        {
            build_log = Some(Step::Log(
                name.clone(),
                LogKey::new(*id, 1, 0, LogStream::User),
            ));
        }
        let is_built = attempt.ranks.iter().any(|rank| rank.environment_built);
        if is_built && let Some(log) = build_log.take() {
            steps.push(log);
        }
        announce(&mut steps, RunStatus::Preparing);
        if let Some(log) = build_log {
            steps.push(log);
        }

        if !request.skip_system_log {
            let (node, _) = run.layout().place_of(request.rank);
            steps.push(own_log(LogStream::System, node));
        }
        announce(&mut steps, RunStatus::Running);

        // The command's first bytes can overtake the report that it has started, which would then
        // land inside a line.
        if attempt.status() == RunStatus::Preparing {
            continue;
        }
        if run.layout().framework() == Framework::Mpi && !request.skip_system_log {
            steps.push(own_log(LogStream::Mpi, 0));
        }
        if !request.skip_user_log {
            steps.push(own_log(LogStream::User, request.rank));
        }
    }

    // A controlled run has no attempts, but has a log: its children's starts and ends, or the log
    // of the run it reuses.
    if state.is_controlled() && !request.skip_user_log {
        let key = LogKey::new(state.id, 1, 0, LogStream::User);
        steps.push(Step::Log(state.name.clone(), key));
    }
    if let Some(view) = new_view {
        steps.push(Step::Run(Box::new(view)));
    }
    steps
}

fn resume_offset(request: &FollowRunRequest, name: &RunName, key: LogKey) -> u64 {
    let is_this_log = |at: &&LogPosition| {
        at.run == name.as_str() && LogKey::new(key.run, at.attempt, at.rank, at.stream()) == key
    };
    request
        .resume
        .iter()
        .find(is_this_log)
        .map_or(0, |at| at.offset)
}
