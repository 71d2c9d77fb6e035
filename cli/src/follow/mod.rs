//! Following a run to its end, through any break in the connection.

mod display;
mod lines;

use std::{process::ExitCode, time::Duration};

use runyard_proto::{FollowRunRequest, LogPosition, Run, RunStatus, refusal, run_event::Event};
use runyard_text as text;
use tonic::Status;

use crate::{
    connect::{Context, configured_server},
    interrupt,
};

pub use self::display::{Display, LogTarget};

const AWAY_NOTICE: &str =
    "The scheduler is away. The run goes on, and so will this, from the same byte.";
const RESTART_HINT: &str = "\nAny other command, such as `runyard job list`, starts it again.";
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);

/// Returns the run in its final state.
pub async fn follow(
    context: &Context,
    mut request: FollowRunRequest,
    display: &Display,
) -> anyhow::Result<Run> {
    request.workspace.clone_from(&context.workspace);
    // The last notice about the present outage. Only new bytes show that the outage is over.
    let mut last_notice = None;
    loop {
        let mut events = context
            .connect()
            .await?
            .runs()
            .follow_run(request.clone())
            .await
            .map(tonic::Response::into_inner);
        let status = loop {
            let next = match &mut events {
                Ok(events) => events.message().await,
                Err(status) => Err(status.clone()),
            };
            let event = match next {
                Ok(Some(event)) => event,
                Ok(None) => break Status::unavailable("the stream ended before the run"),
                Err(status) => break status,
            };
            context.is_committed.set(true);
            interrupt::note_run(&request.name);
            match event.event {
                Some(Event::Run(run)) => {
                    display.show_run(&run);
                    if run.status().is_final() {
                        return Ok(run);
                    }
                }
                Some(Event::Log(chunk)) => {
                    last_notice = None;
                    let position = chunk.position.unwrap_or_default();
                    display.show_log(&request.name, &position, &chunk.data)?;
                    request
                        .resume
                        .retain(|other| start_of(other) != start_of(&position));
                    request.resume.push(LogPosition {
                        offset: position.offset + chunk.data.len() as u64,
                        ..position
                    });
                }
                None => {}
            }
        };
        if !(context.is_committed.get() && runyard_client::is_transient(&status)) {
            return Err(status.into());
        }

        let notice = outage_notice(&status);
        if last_notice.as_ref() != Some(&notice) {
            display.notice(&notice);
            last_notice = Some(notice);
        }
        tokio::time::sleep(RECONNECT_PAUSE).await;
        context.rediscover().await;
    }
}

fn outage_notice(status: &Status) -> String {
    // Only the scheduler's own explanations have a hint.
    if refusal::hint(status).is_some() {
        format!("Waiting, since {}", text::printable(status.message()))
    } else if configured_server().is_none() {
        [AWAY_NOTICE, RESTART_HINT].concat()
    } else {
        AWAY_NOTICE.into()
    }
}

/// Names the log that a position is in.
fn start_of(position: &LogPosition) -> LogPosition {
    LogPosition {
        offset: 0,
        ..position.clone()
    }
}

pub fn exit_code(runs: &[Run]) -> ExitCode {
    if runs.iter().all(|run| run.status() == RunStatus::Completed) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
