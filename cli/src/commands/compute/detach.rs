//! `runyard compute detach`.

use std::time::Duration;

use clap::Args;
use runyard_client::Connection;
use runyard_proto::{text::shell_word, *};

use crate::{
    commands::{
        DONE, Exit,
        compute::attach::{find_node, last_of},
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
    let spec = computes
        .get_compute(GetComputeRequest { name: name.clone() })
        .await?
        .into_inner()
        .spec
        .unwrap_or_default();
    if !spec.is_attached() && spec.kubernetes.is_none() {
        return Err(refused(
            format!("{name} is a cluster"),
            format!("use `runyard compute delete -n {name}`"),
        ));
    }
    let nodes = match &node {
        Some(node) => {
            vec![
                spec.hosts
                    .iter()
                    .find(|host| host.destination == *node)
                    .map_or(node, |host| &host.node)
                    .clone(),
            ]
        }
        // Its pods go with their runs.
        None if spec.kubernetes.is_some() => Vec::new(),
        None => computes
            .list_nodes(ListNodesRequest {
                compute: name.clone(),
            })
            .await?
            .into_inner()
            .nodes
            .into_iter()
            .map(|it| it.name)
            .collect(),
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
        failures.extend(
            detach_node(&connection, &name, &node, host, force)
                .await
                .err(),
        );
    }
    last_of(failures)?;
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
    let (status, mut has_said) = (StatusLine::new(), false);
    while let Some(found) = find_node(connection, compute, node)
        .await?
        .filter(|it| !force && !it.runs.is_empty())
    {
        if !std::mem::replace(&mut has_said, true) {
            terminal::step(
                "Draining",
                format!("{node}; `--force` would move its runs, and Ctrl-C leaves it drained"),
            );
        }
        status.show(&format!("waiting for {}", text::some_of(&found.runs)), 0, 0);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    drop(status);
    // The machine comes first, so that a try which cannot reach it can be repeated.
    let uninstall = |folder: &str| {
        format!(
            "{} agent --uninstall --dir {}",
            shell_word(&format!("{folder}/runyard")),
            shell_word(folder)
        )
    };
    let left = match host {
        Some(host) => match ssh::run(
            host,
            &format!(
                "[ ! -e {} ] || {}",
                shell_word(&format!("{}/start", host.folder)),
                uninstall(&host.folder)
            ),
        )
        .await
        {
            Ok(_) => None,
            Err(error) if force => Some(format!(
                "{error}. To clear it, run there: {}",
                uninstall(&host.folder)
            )),
            Err(error) => {
                return Err(refused(
                    error.to_string(),
                    format!(
                        "{node} stays drained. If the machine is gone for good, give `--force`"
                    ),
                ));
            }
        },
        None => Some(format!(
            "{node} was not attached over SSH. If its agent is installed, run there: {}",
            uninstall("DIR")
        )),
    };
    connection
        .computes()
        .remove_node(RemoveNodeRequest {
            compute: compute.into(),
            node: node.into(),
            force: true,
        })
        .await?;
    left.into_iter().for_each(terminal::warn);
    terminal::step("Detached", format!("{node} from {compute}"));
    Ok(())
}
