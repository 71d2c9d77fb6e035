//! `runyard server status` and `stop`. Neither starts a scheduler.

use clap::{Args, Subcommand};
use runyard_proto::{GetServerStatusRequest, StopServerRequest};
use serde_json::json;

use super::{DONE, Exit};
use crate::{
    connect::{self, Context},
    error::refused,
    home::{Home, ServerState},
    output::table,
    terminal,
};

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// A loopback address and port [default: the port that this home had last]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// As started in the background by another command
    #[arg(long, hide = true)]
    personal: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Print the scheduler's URL and process id, or exit with 1 if there is none
    Status,
    /// Release its nodes, and stop it
    Stop {
        /// Cancel live runs, where it would otherwise refuse
        #[arg(long)]
        force: bool,
    },
}

pub async fn run(context: &Context, arguments: Arguments) -> Exit {
    let Some(command) = arguments.command else {
        #[cfg(target_os = "linux")]
        return super::serve::run(arguments.listen, arguments.personal).await;
        #[cfg(not(target_os = "linux"))]
        return Err(refused(
            "the scheduler runs on Linux only",
            "set RUNYARD_SERVER and RUNYARD_TOKEN to use one there",
        ));
    };
    let home = Home::locate()?;
    let none = format!("no scheduler is running for {}", home.path().display());
    match (command, connect::find_scheduler().await?) {
        (Command::Status, None) => {
            return Err(refused(none, "any command that needs one starts it, and so does `runyard server`"));
        }
        (Command::Stop { .. }, None) => terminal::say(none),
        (Command::Status, Some(connection)) => {
            let status = connection.server().get_server_status(GetServerStatusRequest {}).await?.into_inner();
            let shown = json!({
                "url": status.url,
                "pid": status.pid,
                "version": status.version,
                "installation": status.installation,
                "live_runs": status.live_runs,
                "nodes": status.nodes,
            });
            context.output.print(shown, table::fields)?;
        }
        (Command::Stop { force }, Some(connection)) => {
            connection.server().stop_server(StopServerRequest { force }).await?;
            drop(connection);
            while connect::configured_server().is_none() && matches!(home.server_state()?, ServerState::Running { .. })
            {
                tokio::time::sleep(connect::LOOK_AGAIN).await;
            }
            terminal::step("Stopped", "the scheduler and its nodes");
        }
    }
    DONE
}
