//! Following a run to its end, through any break in the connection.

mod display;
mod lines;

use std::{process::ExitCode, time::Duration};

use runyard_proto::{FollowRunRequest, LogPosition, Run, RunStatus, run_event::Event};
use tonic::Status;

pub use self::display::{Display, LogTarget};
use crate::{connect::Context, interrupt};

const AWAY: &str = "The scheduler is away. The run goes on, and so will this, from the same byte.
If the scheduler is this machine's, any other command, such as `runyard job list`, starts it again.";
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);

/// Returns the run in its final state.
pub async fn follow(context: &Context, mut request: FollowRunRequest, display: &Display) -> anyhow::Result<Run> {
    request.workspace.clone_from(&context.workspace);
    // `None` until the scheduler has answered once: only then is it worth waiting for.
    let mut is_connected = None;
    loop {
        let mut events =
            context.connect().await?.runs().follow_run(request.clone()).await.map(tonic::Response::into_inner);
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
            if is_connected.replace(true).is_none() {
                interrupt::note_run(&request.name);
            }
            match event.event {
                Some(Event::Run(run)) => {
                    display.show_run(&run);
                    if run.status().is_final() {
                        return Ok(run);
                    }
                }
                Some(Event::Log(chunk)) => {
                    let position = chunk.position.unwrap_or_default();
                    display.show_log(&request.name, &position, &chunk.data)?;
                    request.resume.retain(|other| start_of(other) != start_of(&position));
                    request.resume.push(LogPosition { offset: position.offset + chunk.data.len() as u64, ..position });
                }
                None => {}
            }
        };
        match is_connected {
            Some(was_connected) if runyard_client::is_transient(&status) => {
                if was_connected {
                    display.notice(AWAY);
                }
                is_connected = Some(false);
                tokio::time::sleep(RECONNECT_PAUSE).await;
                context.look_again().await?;
            }
            _ => return Err(status.into()),
        }
    }
}

/// Names the log that a position is in.
fn start_of(position: &LogPosition) -> LogPosition {
    LogPosition { offset: 0, ..position.clone() }
}

pub fn exit_code(runs: &[Run]) -> ExitCode {
    if runs.iter().all(|run| run.status() == RunStatus::Completed) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
