//! Following a run. A follower is only a set of offsets, and is served when it reads, so a slow one costs nothing.

use std::collections::BTreeMap;

use futures::future::OptionFuture;
use runyard_planner::RunName;
use runyard_proto::{run_event::Event, *};
use tonic::Status;

use crate::{
    api::Stream,
    error::OrUnavailable,
    leader::Leader,
    store::{LogKey, StoredRun},
};

/// What to send next.
enum Step {
    Run(Box<Run>),
    Log(RunName, LogKey),
}

pub(in crate::api) fn position(run: &str, key: LogKey, offset: u64) -> LogPosition {
    LogPosition {
        run: run.into(),
        attempt: key.attempt,
        rank: key.rank,
        stream: key.stream.into(),
        offset,
    }
}

impl Leader {
    pub(in crate::api) fn follow(
        &self,
        mut run: StoredRun,
        request: FollowRunRequest,
    ) -> Stream<RunEvent> {
        let leader = self.clone();
        Box::pin(async_stream::try_stream! {
            let mut run_changed = leader.run_changed.subscribe(run.state.id);
            let mut compute_changed = leader.compute_changed.subscribe(run.state.compute.clone());
            let mut log_grown = leader.logs.grown.subscribe(run.state.id);
            let (mut build_changed, mut build_log_grown) = (None, None);
            let mut offsets = BTreeMap::new();
            let (mut sent, mut state_changed) = (None, true);
            loop {
                let mut news = None;
                if state_changed {
                    news = Some(leader.view_run(&mut run).await?).filter(|view| sent.as_ref() != Some(view));
                    sent = news.clone().or(sent);
                    let build = run.state.live_attempt().and_then(|attempt| attempt.build());
                    build_changed = build.map(|(id, _)| leader.run_changed.subscribe(*id));
                    build_log_grown = build.map(|(id, _)| leader.logs.grown.subscribe(*id));
                }
                for step in steps(&run, &request, news) {
                    let (name, key) = match step {
                        Step::Log(name, key) => (name, key),
                        Step::Run(view) => {
                            yield RunEvent { event: Some(Event::Run(*view)) };
                            continue;
                        }
                    };
                    let offset = offsets.entry(key).or_insert_with(|| resumed(&request, &name, key));
                    // A log that grows as fast as it is read must not hold back the rest.
                    let end = leader.logs.length(key).await.or_unavailable()?;
                    while *offset < end {
                        let data = leader.logs.read(key, *offset).await.or_unavailable()?;
                        if data.is_empty() {
                            Err(Status::data_loss(format!("a part of the log of {name} is missing from the store")))?;
                        }
                        let position = Some(position(name.as_str(), key, *offset));
                        *offset += data.len() as u64;
                        yield RunEvent { event: Some(Event::Log(LogChunk { position, data, length: 0 })) };
                    }
                }
                if run.state.end.is_some() {
                    break;
                }
                let woken = tokio::select! {
                    biased;
                    () = run_changed.woken() => Ok(true),
                    Some(()) = OptionFuture::from(build_changed.as_mut().map(|changed| changed.woken())) => Ok(true),
                    () = compute_changed.woken() => Ok(true),
                    () = log_grown.woken() => Ok(false),
                    Some(()) = OptionFuture::from(build_log_grown.as_mut().map(|grown| grown.woken())) => Ok(false),
                    () = leader.shutdown.cancelled() => Err(Status::unavailable("the scheduler is stopping")),
                };
                state_changed = woken?;
            }
        })
    }
}

/// The chosen logs, with the run's new state, if any, at the point in them that it belongs to.
fn steps(run: &StoredRun, request: &FollowRunRequest, mut news: Option<Run>) -> Vec<Step> {
    let state = &run.state;
    let mut steps = Vec::new();
    for (attempt, number) in state
        .attempts
        .iter()
        .zip(1..)
        .filter(|(_, number)| *number >= request.first_attempt)
    {
        let mut announce = |steps: &mut Vec<_>, status| {
            steps.extend(
                news.take_if(|_| attempt.status() == status)
                    .map(|view| Step::Run(Box::new(view))),
            );
        };
        let own = |stream, rank| {
            Step::Log(
                state.name.clone(),
                LogKey::new(state.id, number, rank, stream),
            )
        };
        let build = attempt.build().cloned().filter(|_| !request.skip_build_log);
        let mut build_log =
            build.map(|(id, name)| Step::Log(name, LogKey::new(id, 1, 0, LogStream::User)));
        steps
            .extend(build_log.take_if(|_| attempt.ranks.iter().any(|rank| rank.environment_built)));
        announce(&mut steps, RunStatus::Preparing);
        steps.extend(build_log);
        let (node, _) = run.layout().place_of(request.rank);
        steps.extend((!request.skip_system_log).then(|| own(LogStream::System, node)));
        announce(&mut steps, RunStatus::Running);
        // The first bytes can overtake the word that the command has started, which would then land inside a line.
        let has_started = attempt.status() != RunStatus::Preparing;
        let has_mpirun =
            has_started && run.layout().framework() == Framework::Mpi && !request.skip_system_log;
        steps.extend(has_mpirun.then(|| own(LogStream::Mpi, 0)));
        steps.extend(
            (has_started && !request.skip_user_log).then(|| own(LogStream::User, request.rank)),
        );
    }
    // It has no attempts, but a log all the same: its children's comings and goings, or that of the run it reuses.
    let has_log = state.is_controlled() && !request.skip_user_log;
    steps.extend(has_log.then(|| {
        Step::Log(
            state.name.clone(),
            LogKey::new(state.id, 1, 0, LogStream::User),
        )
    }));
    steps.extend(news.map(|view| Step::Run(Box::new(view))));
    steps
}

fn resumed(request: &FollowRunRequest, name: &RunName, key: LogKey) -> u64 {
    let is_this_log = |at: &&LogPosition| {
        at.run == name.as_str() && LogKey::new(key.run, at.attempt, at.rank, at.stream()) == key
    };
    request
        .resume
        .iter()
        .find(is_this_log)
        .map_or(0, |at| at.offset)
}
