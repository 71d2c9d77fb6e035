//! `runyard agent`.

use std::{
    io::Write,
    path::{PathBuf, absolute},
    time::Duration,
};

use anyhow::Context;
use clap::{Args, ValueEnum};
use runyard_agent::{
    Options, PowerOff,
    doctor::{self, Finding, Verdict},
    service::{self, InitSystem},
};
use runyard_proto::JoinToken;
use runyard_text as text;
use tokio_util::sync::CancellationToken;

use super::{DONE, Exit, daemon};
use crate::{
    error::{bad_input, refused},
    terminal,
};

#[derive(Args)]
pub struct Arguments {
    /// From `runyard compute join-token`. Needed the first time only
    #[arg(
        long,
        env = "RUNYARD_JOIN",
        hide_env_values = true,
        value_name = "TOKEN"
    )]
    join: Option<String>,
    /// The node's folder. Started again with the same one, it is the same node
    #[arg(long, value_name = "DIR", required_unless_present = "install")]
    dir: Option<PathBuf>,
    /// The node's name, when it joins [default: the host's name]
    #[arg(long)]
    name: Option<String>,
    /// For images, environments and data, such as 500GB [default: the scheduler's `cache_budget`]
    #[arg(
        long,
        value_name = "SIZE",
        value_parser = |size: &str| text::parse_bytes(size).ok_or("write it as in 500GB")
    )]
    cache_budget: Option<u64>,
    /// For packages, environments and data [default: DIR/cache]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// End everything that the node runs, remove its files but for the cache, and exit
    #[arg(long, conflicts_with_all = ["install", "uninstall"])]
    purge: bool,
    /// Check the machine, join, and leave the agent running as a service that outlasts a reboot
    #[arg(long)]
    install: bool,
    /// With --install: accept that jobs will run as plain processes
    #[arg(long, requires = "install")]
    without_docker: bool,
    /// End everything that the node runs, and remove the service, the program and the cache
    #[arg(long, conflicts_with = "install")]
    uninstall: bool,
    /// For a rented machine: power it off once it has had no scheduler and no work for this long, or is removed
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(5..))]
    power_off_after: Option<u64>,
    #[arg(long, value_name = "COMMAND", default_value = "poweroff")]
    power_off_with: String,
    /// Offer only these GPUs: numbers or UUIDs as `nvidia-smi -L` shows them, or `none` [default: all]
    #[arg(long, env = runyard_agent::GPUS_VARIABLE, value_name = "LIST", value_delimiter = ',')]
    gpus: Vec<String>,
    /// Run this every second. While it succeeds, the node's runs are preempted and it takes no others
    #[arg(long, value_name = "COMMAND")]
    evicted_when: Option<String>,
    /// What it does in a pod of a Kubernetes compute
    #[arg(long, hide = true)]
    pod: Option<PodRole>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum PodRole {
    Furnish,
    Sidecar,
}

impl Arguments {
    pub fn is_daemon(&self) -> bool {
        !(self.install || self.uninstall)
    }
}

pub async fn run(arguments: Arguments) -> Exit {
    if arguments.is_daemon() {
        daemon::start_logging();
    }

    let token = arguments.join.as_deref().and_then(JoinToken::from_text);
    let folder = match (arguments.dir, token) {
        (Some(folder), _) => absolute(folder)?,
        (None, Some(token)) => service::usual_folder(&token.installation)?,
        (None, None) => {
            return Err(bad_input(
                "that needs a whole join token",
                "get one with `runyard compute join-token -n NAME`",
            ));
        }
    };
    let cache = absolute(arguments.cache_dir.unwrap_or(folder.join("cache")))?;
    let options = Options {
        folder,
        cache,
        cache_budget: arguments.cache_budget,
        join_token: arguments.join,
        name: arguments.name,
        is_in_pod: arguments.pod.is_some(),
        gpus: arguments
            .gpus
            .into_iter()
            .filter(|name| !name.is_empty())
            .collect(),
        evicted_when: arguments
            .evicted_when
            .filter(|command| !command.trim().is_empty()),
        power_off: arguments.power_off_after.map(|seconds| PowerOff {
            after: Duration::from_secs(seconds),
            command: arguments.power_off_with,
        }),
    };

    if arguments.install {
        return install(&options, arguments.without_docker).await;
    }
    if arguments.uninstall {
        for left in service::uninstall(&options).await? {
            terminal::warn(format!(
                "jobs have left files of other users in {}; remove it as root",
                left.display()
            ));
        }
        terminal::step("Uninstalled", options.folder.display());
        return DONE;
    }
    if arguments.purge {
        runyard_agent::purge(options).await?;
        return DONE;
    }
    if arguments.pod == Some(PodRole::Furnish) {
        runyard_agent::init_pod(&options.folder).context("cannot prepare the pod's volume")?;
        return DONE;
    }
    run_until_stopped(options).await
}

async fn run_until_stopped(options: Options) -> Exit {
    let is_in_pod = options.is_in_pod;
    let signal = daemon::stop_signal()?;
    let winding_down = CancellationToken::new();
    let stop = async {
        signal.await;
        // A pod's files are deleted with the pod, so the agent goes on storing them until Kubernetes kills it.
        if is_in_pod {
            winding_down.cancel();
            std::future::pending().await
        }
    };
    tokio::select! {
        ended = runyard_agent::run(options, winding_down.clone()) => ended?,
        () = stop => tracing::info!("the agent is exiting; its runs go on"),
    }
    DONE
}

async fn check_machine(options: &Options, without_docker: bool) -> anyhow::Result<()> {
    let docker = if without_docker {
        None
    } else {
        Some(doctor::docker().await)
    };
    let others = [doctor::gpus(&options.gpus)?, doctor::disk(&options.folder)];

    if let Some(docker) = docker {
        let Finding { detail, remedy, .. } = &docker;
        if docker.verdict == Verdict::Failed {
            return Err(refused(
                format!("checking Docker: {detail}"),
                format!(
                    "{remedy}; or give `--without-docker` to `compute attach` or `agent --install`"
                ),
            ));
        }
        accept_finding(docker)?;
    }
    for finding in others {
        accept_finding(finding)?;
    }
    Ok(())
}

/// Prints a warning, and refuses a failure.
fn accept_finding(finding: Finding) -> anyhow::Result<()> {
    let Finding {
        check,
        verdict,
        detail,
        remedy,
    } = finding;
    match verdict {
        Verdict::Ok => {}
        Verdict::Warning => terminal::warn(format!("{detail}: {remedy}")),
        Verdict::Failed => return Err(refused(format!("checking the {check}: {detail}"), remedy)),
    }
    Ok(())
}

async fn install(options: &Options, without_docker: bool) -> Exit {
    check_machine(options, without_docker).await?;

    let installed = service::install(options)
        .await
        .context("installing the agent")?;
    let folder = options.folder.display();
    let node = installed.node;
    terminal::step(
        "Installed",
        format!(
            "node {node} in {folder}; `{folder}/runyard agent --uninstall --dir {folder}` removes it"
        ),
    );

    let service = match installed.keeper {
        InitSystem::Systemd => Some("systemd"),
        InitSystem::Cron => Some("cron"),
        InitSystem::Nothing => None,
    };
    if service.is_none() {
        terminal::warn(format!(
            "neither systemd nor cron can be used here, so after a reboot {folder}/start must be run"
        ));
    }

    // On one line, for `compute attach` to find.
    let result = serde_json::json!({"node": node, "dir": folder.to_string(), "service": service});
    writeln!(std::io::stdout(), "{result}")?;
    DONE
}
