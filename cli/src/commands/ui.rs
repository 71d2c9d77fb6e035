//! `runyard ui`, and `--web`.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use clap::Args;
use runyard_proto::{CreateTicketRequest, GetWorkspaceRequest};

use super::{DONE, Exit};
use crate::{
    connect::{Context, server_url, variable},
    terminal,
};

#[derive(Args)]
pub struct Arguments {
    /// Print the link, and open nothing. It signs in one browser, within ten minutes
    #[arg(long)]
    print_url: bool,
}

pub async fn run(context: &Context, arguments: &Arguments) -> Exit {
    let link = link(context, "runs").await?;
    if arguments.print_url || !open(&link) {
        writeln!(std::io::stdout(), "{link}")?;
    }
    DONE
}

/// The run exists whether or not its page opens, so a failure is only a warning.
pub async fn show_run(context: &Context, name: &str) {
    match link(context, &format!("runs/{name}")).await {
        Ok(link) if open(&link) => {}
        // What goes to standard error often ends up in a log, so the ticket is left out.
        Ok(link) => terminal::say(link.split('?').next().unwrap_or_default()),
        Err(error) => terminal::warn(format!(
            "cannot open the page: {}",
            crate::error::message(&error)
        )),
    }
}

pub fn page_url(server: &str, workspace: &str) -> String {
    format!("{server}/#/{workspace}")
}

/// The ticket is in the fragment, which a browser sends to nobody.
async fn link(context: &Context, view: &str) -> anyhow::Result<String> {
    let connection = context.connect().await?;
    let request = GetWorkspaceRequest {
        name: context.workspace.clone(),
    };
    let workspace = connection.workspaces().get_workspace(request).await?;
    let ticket = connection
        .people()
        .create_ticket(CreateTicketRequest {})
        .await?
        .into_inner()
        .ticket;
    let page = page_url(&server_url(context).await?, &workspace.get_ref().name);
    Ok(format!("{page}/{view}?ticket={ticket}"))
}

pub fn open(link: &str) -> bool {
    let has_screen = variable("DISPLAY").is_some() || variable("WAYLAND_DISPLAY").is_some();
    let default_opener = if cfg!(target_os = "macos") {
        Some("open")
    } else {
        has_screen.then_some("xdg-open")
    };
    let start = |browser: String| {
        let mut command = Command::new(browser);
        command
            .arg(link)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // Ctrl-C on a `--stream` must not close the browser.
        std::os::unix::process::CommandExt::process_group(&mut command, 0)
            .spawn()
            .is_ok()
    };
    let is_open = variable("BROWSER").is_some_and(start)
        || default_opener.map(String::from).is_some_and(start);
    if is_open {
        terminal::step("Opened", link.split('?').next().unwrap_or_default());
    } else {
        terminal::warn(
            "there is no browser here. Open this elsewhere, if need be through `ssh -L`:",
        );
    }
    is_open
}
