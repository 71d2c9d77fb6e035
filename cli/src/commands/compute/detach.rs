//! `runyard compute detach`.

use std::time::Duration;

use clap::Args;
use runyard_client::Connection;
use runyard_proto::*;
use runyard_text as text;
use runyard_text::shell_word;

use crate::{
    commands::{
        DONE, Exit,
        compute::{
            attach::{find_node, report_failures},
            get_compute, list_nodes,
        },
    },
    connect::Context,
    error::refused,
    ssh,
    terminal::{self, StatusLine},
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Arguments {
    /// The compute
    #[arg(short, long)]
    name: String,
    /// A node's name, or its machine as it was attached [default: all, and then the compute is deleted]
    #[arg(long, alias = "ssh")]
    node: Option<String>,
    /// Do not wait for its runs, which are retried elsewhere
    #[arg(long)]
    force: bool,
    /// Accepted as in `az ml`. There is no prompt
    #[arg(short, long, hide = true)]
    yes: bool,
}

pub async fn run(
    context: &Context,
    Arguments {
        name, node, force, ..
    }: Arguments,
) -> Exit {
    let connection = context.connect().await?;
    let mut computes = connection.computes();
    let compute = get_compute(&connection, &name).await?;
    let spec = compute.spec.unwrap_or_default();
    if !spec.is_attached() && spec.kubernetes.is_none() {
        return Err(refused(
            format!("{name} is a cluster"),
            format!("use `runyard compute delete -n {name}`"),
        ));
    }

    let nodes = match &node {
        Some(node) => {
            let host = spec.hosts.iter().find(|host| host.destination == *node);
            vec![host.map_or(node, |host| &host.node).clone()]
        }
        // A Kubernetes compute's pods go with their runs.
        None if spec.kubernetes.is_some() => Vec::new(),
        None => {
            let nodes = list_nodes(&connection, &name).await?;
            nodes.into_iter().map(|node| node.name).collect()
        }
    };
    for node in &nodes {
        computes
            .drain_node(DrainNodeRequest {
                compute: name.clone(),
                node: node.clone(),
                resume: false,
            })
            .await?;
    }

    let mut failures = Vec::new();
    for node in nodes {
        let host = spec.hosts.iter().find(|host| host.node == node);
        if let Err(error) = detach_node(&connection, &name, &node, host, force).await {
            failures.push(error);
        }
    }
    report_failures(failures)?;

    if node.is_none() {
        computes
            .delete_compute(DeleteComputeRequest { name: name.clone() })
            .await?;
        terminal::step("Deleted", format!("compute {name}"));
    }
    DONE
}

async fn detach_node(
    connection: &Connection,
    compute: &str,
    node: &str,
    host: Option<&SshHost>,
    force: bool,
) -> anyhow::Result<()> {
    wait_for_runs(connection, compute, node, force).await?;
    // The machine comes first, so that a try which cannot reach it can be repeated.
    let warning = uninstall_agent(node, host, force).await?;
    connection
        .computes()
        .remove_node(RemoveNodeRequest {
            compute: compute.into(),
            node: node.into(),
            force: true,
        })
        .await?;
    if let Some(warning) = warning {
        terminal::warn(warning);
    }
    terminal::step("Detached", format!("{node} from {compute}"));
    Ok(())
}

async fn wait_for_runs(
    connection: &Connection,
    compute: &str,
    node: &str,
    force: bool,
) -> anyhow::Result<()> {
    let status = StatusLine::new();
    let mut has_announced = false;
    while let Some(found) = find_node(connection, compute, node).await? {
        if force || found.runs.is_empty() {
            break;
        }
        if !has_announced {
            has_announced = true;
            terminal::step(
                "Draining",
                format!("{node}; `--force` would move its runs, and Ctrl-C leaves it drained"),
            );
        }
        status.show(&format!("waiting for {}", text::some_of(&found.runs)), 0, 0);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// Returns a warning if the agent may be left on the machine.
async fn uninstall_agent(
    node: &str,
    host: Option<&SshHost>,
    force: bool,
) -> anyhow::Result<Option<String>> {
    let Some(host) = host else {
        return Ok(Some(format!(
            "{node} was not attached over SSH. If its agent is installed, run there: {}",
            uninstall_command("DIR")
        )));
    };
    let start_script = shell_word(&format!("{}/start", host.folder));
    let uninstall = uninstall_command(&host.folder);
    match ssh::run(host, &format!("[ ! -e {start_script} ] || {uninstall}")).await {
        Ok(_) => Ok(None),
        Err(error) if force => Ok(Some(format!(
            "{error}. To clear it, run there: {uninstall}"
        ))),
        Err(error) => Err(refused(
            error.to_string(),
            format!("{node} stays drained. If the machine is gone for good, give `--force`"),
        )),
    }
}

fn uninstall_command(folder: &str) -> String {
    let program = shell_word(&format!("{folder}/runyard"));
    format!("{program} agent --uninstall --dir {}", shell_word(folder))
}
