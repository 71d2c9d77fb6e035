//! `runyard server` and its subcommands. Only `gc` and `resume` start a scheduler.

#[cfg(target_os = "linux")]
pub(super) mod claim;
#[cfg(target_os = "linux")]
pub(super) mod serve;
#[cfg(target_os = "linux")]
pub(super) mod transfer;

use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use runyard_proto::{
    CollectGarbageRequest, GetServerStatusRequest, ResumeServerRequest, ServerStatus,
    StopServerRequest,
};
use runyard_text as text;
use serde_json::json;

use super::{DONE, Exit};
use crate::{
    connect::{self, Context},
    error::refused,
    home::{Home, ServerInfo, ServerState, process_namespace},
    output::table,
    terminal,
};

/// Longer than a scheduler takes to shut down when its store is unreachable.
const EXIT_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// An address and a port, such as 0.0.0.0:7070. Off loopback it speaks TLS [default: as last time, or loopback]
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
    /// Release the nodes that it started, and stop it
    Stop {
        /// Cancel live runs, where it would otherwise refuse
        #[arg(long)]
        force: bool,
        /// Leave nodes and runs going, for the next scheduler to take over. SIGTERM does the same
        #[arg(long, conflicts_with = "force")]
        keep_nodes: bool,
    },
    /// Let a restored or copied home act. The original must be gone for good
    Resume,
    /// Delete now the runs past their retention, and the blobs that nothing refers to
    Gc,
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    Transfer(transfer::Command),
}

pub async fn run(context: &Context, arguments: Arguments) -> Exit {
    match arguments.command {
        #[cfg(target_os = "linux")]
        None => serve::run(arguments.listen, arguments.personal).await,
        #[cfg(not(target_os = "linux"))]
        None => Err(refused(
            "the scheduler runs on Linux only",
            "set RUNYARD_SERVER and RUNYARD_TOKEN to use one there",
        )),
        #[cfg(target_os = "linux")]
        Some(Command::Transfer(command)) => transfer::run(context, command).await,
        Some(Command::Status) => status(context).await,
        Some(Command::Stop { force, keep_nodes }) => stop(force, keep_nodes).await,
        Some(Command::Resume) => resume(context).await,
        Some(Command::Gc) => collect_garbage(context).await,
    }
}

async fn collect_garbage(context: &Context) -> Exit {
    let mut server = context.connect().await?.server();
    let freed = server
        .collect_garbage(CollectGarbageRequest {})
        .await?
        .into_inner();
    let shown = json!({"runs": freed.runs, "blobs": freed.blobs, "bytes": freed.bytes});
    context.output.print(shown, |_| {
        let runs = text::counted(freed.runs, "run");
        let blobs = text::counted(freed.blobs, "blob");
        let size = text::bytes(freed.bytes);
        format!("Deleted {runs} and {blobs}, which frees {size}.")
    })?;
    DONE
}

/// The home's scheduler, unless another is configured.
async fn local_server_info() -> anyhow::Result<Option<ServerInfo>> {
    if connect::configured_server().is_some() {
        Ok(None)
    } else {
        connect::server_info(&Home::locate()?).await
    }
}

fn not_running_message() -> anyhow::Result<String> {
    Ok(format!(
        "no scheduler is running for {}",
        Home::locate()?.path().display()
    ))
}

async fn status(context: &Context) -> Exit {
    let server_info = local_server_info().await?;
    let own_url = server_info
        .as_ref()
        .and_then(|server_info| server_info.addresses.first().cloned());
    let (status, waits_for) = match server_info {
        Some(mut standby) if standby.waits_for.is_some() => {
            let waits_for = standby.waits_for.take();
            (standby_status(standby), waits_for)
        }
        _ => (leader_status().await?, None),
    };
    if let Some(own_url) = own_url
        && own_url != status.url
    {
        terminal::warn(format!(
            "this home's own scheduler, at {own_url}, does not answer; this is the one that leads"
        ));
    }

    let leads = waits_for.is_none();
    let inert = (!status.inert.is_empty()).then_some(status.inert);
    let shown = json!({
        "url": status.url,
        "pid": status.pid,
        "role": if inert.is_some() { "inert" } else if leads { "leader" } else { "standby" },
        "reason": waits_for.or(inert),
        "version": leads.then_some(status.version),
        "installation": status.installation,
        "live_runs": leads.then_some(status.live_runs),
        "nodes": leads.then_some(status.nodes),
        "addresses": status.addresses,
        "fingerprint": status.fingerprint,
    });
    context.output.print(shown, table::fields)?;
    DONE
}

/// A standby refuses calls, so its status comes from the home's lock file.
fn standby_status(server_info: ServerInfo) -> ServerStatus {
    ServerStatus {
        url: server_info.addresses.first().cloned().unwrap_or_default(),
        pid: server_info.pid,
        addresses: server_info.addresses,
        fingerprint: server_info.fingerprint,
        installation: server_info.installation,
        ..ServerStatus::default()
    }
}

async fn leader_status() -> anyhow::Result<ServerStatus> {
    let Some(connection) = connect::find_scheduler().await? else {
        return Err(refused(
            not_running_message()?,
            "any command that needs one starts it, and so does `runyard server`",
        ));
    };
    let status = connection
        .server()
        .get_server_status(GetServerStatusRequest {})
        .await?;
    Ok(status.into_inner())
}

async fn resume(context: &Context) -> Exit {
    // A copy that shares the original's store does not even start.
    #[cfg(target_os = "linux")]
    if connect::configured_server().is_none() && Home::locate()?.path().exists() {
        runyard_scheduler::claim_home(Home::locate()?.path())?;
    }
    context
        .connect()
        .await?
        .server()
        .resume_server(ResumeServerRequest {})
        .await?;

    // The scheduler drops its connections as it begins to act.
    let mut server = context.connect().await?.server();
    let deadline = Instant::now() + EXIT_TIMEOUT;
    while !server
        .get_server_status(GetServerStatusRequest {})
        .await
        .is_ok_and(|status| status.get_ref().inert.is_empty())
    {
        anyhow::ensure!(
            Instant::now() < deadline,
            "the scheduler has not begun to act; see `runyard server status`"
        );
        tokio::time::sleep(connect::POLL_INTERVAL).await;
    }
    terminal::step(
        "Resumed",
        "the scheduler, which now acts on its machines, runs, schedules and webhooks",
    );
    DONE
}

async fn stop(force: bool, keep_nodes: bool) -> Exit {
    if connect::variable("RUNYARD_SERVER").is_none() && Home::locate()?.login()?.is_some() {
        let hint =
            "use `runyard logout` to stop this machine's own, or stop that one on its machine";
        return Err(refused(
            "you are logged in to a scheduler that others may be using",
            hint,
        ));
    }
    let server_info = local_server_info().await?;
    // A standby gets a signal, since a call would reach the leader, which is another home's.
    let to_signal = server_info
        .as_ref()
        .filter(|server_info| keep_nodes || server_info.waits_for.is_some());
    let what = match to_signal {
        Some(server_info) if server_info.namespace != process_namespace() => {
            return Err(refused(
                "the scheduler runs in a container or on another machine",
                "send it SIGTERM there",
            ));
        }
        Some(server_info) => {
            let pid = rustix::process::Pid::from_raw(server_info.pid as i32)
                .ok_or_else(|| anyhow::anyhow!("it has no id"))?;
            rustix::process::kill_process(pid, rustix::process::Signal::TERM)?;
            "the scheduler; its nodes and runs go on"
        }
        None if keep_nodes && connect::configured_server().is_some() => {
            return Err(refused(
                "`--keep-nodes` works on the scheduler's own machine",
                "run it there, without RUNYARD_SERVER",
            ));
        }
        None => {
            let Some(connection) = connect::find_scheduler().await? else {
                terminal::say(not_running_message()?);
                return DONE;
            };
            connection
                .server()
                .stop_server(StopServerRequest { force })
                .await?;
            "the scheduler and the nodes that it started"
        }
    };
    if let Some(stopping) = server_info {
        wait_for_exit(stopping.pid).await?;
    }
    terminal::step("Stopped", what);
    DONE
}

async fn wait_for_exit(pid: u32) -> anyhow::Result<()> {
    let home = Home::locate()?;
    let deadline = Instant::now() + EXIT_TIMEOUT;
    while matches!(home.server_state()?, ServerState::Running(now) if now.pid == pid) {
        if Instant::now() > deadline {
            let message =
                format!("the scheduler, process {pid}, has been told to stop, but has not exited");
            return Err(refused(
                message,
                "it may be frozen; killing it harms no run",
            ));
        }
        tokio::time::sleep(connect::POLL_INTERVAL).await;
    }
    Ok(())
}
