//! `runyard compute attach`.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use clap::Args;
use runyard_client::Connection;
use runyard_proto::*;
use runyard_text as text;
use runyard_text::shell_word;
use serde::Deserialize;
use tonic::Code;

use super::{
    compute_flags::{Described, Request},
    get_compute, list_nodes, print_compute, put_compute,
};
use crate::{
    commands::Exit,
    connect::Context,
    error::{bad_input, refused},
    load::{Overrides, Tags},
    ssh, terminal,
};

const KUBERNETES: &str = "Kubernetes";
const TOKEN_SECONDS: u64 = 900;
const READY_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Arguments {
    /// An `attached` compute with `hosts`, a `virtualmachine`, or a `kubernetes` compute
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// The compute, which is created if there is none [default: machines, or kubernetes]
    #[arg(short, long)]
    name: Option<String>,
    /// A machine, as you would give it to ssh
    #[arg(
        long,
        value_name = "USER@HOST",
        num_args = 1..,
        required_unless_present_any = ["file", "resource_id", "namespace", "compute_type"]
    )]
    ssh: Vec<String>,
    #[arg(long, value_name = "PORT")]
    ssh_port: Option<u16>,
    #[arg(long, value_name = "FILE")]
    ssh_private_key_file: Option<PathBuf>,
    /// The agent's folder on the machine, where its cache goes too [default: under /var/lib, or the user's home]
    #[arg(long, value_name = "DIR")]
    dir: Option<String>,
    /// Accept a machine on which jobs will run as plain processes
    #[arg(long)]
    without_docker: bool,
    /// Offer only these GPUs: numbers or UUIDs as `nvidia-smi -L` shows them, or `none` [default: all]
    #[arg(long, value_name = "LIST")]
    gpus: Option<String>,
    /// As in `az ml`. The name at its end is given to ssh
    #[arg(long, hide = true)]
    resource_id: Option<String>,
    #[arg(long, hide = true)]
    admin_username: Option<String>,
    /// attached, virtualmachine or kubernetes [default: as the other flags suggest]
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    compute_type: Option<String>,
    /// Where its pods go
    #[arg(long, conflicts_with = "ssh", help_heading = KUBERNETES)]
    namespace: Option<String>,
    /// A file on the scheduler's machine [default: the scheduler's service account, or its user's file]
    #[arg(long, value_name = "FILE", help_heading = KUBERNETES)]
    kubeconfig: Option<PathBuf>,
    /// [default: the kubeconfig's current one]
    #[arg(long, help_heading = KUBERNETES)]
    context: Option<String>,
    /// From deploy/Dockerfile, where the cluster can pull it
    #[arg(long, value_name = "IMAGE", help_heading = KUBERNETES)]
    agent_image: Option<String>,
    /// The compute that builds its environments, with Docker [default: local]
    #[arg(long, value_name = "NAME", help_heading = KUBERNETES)]
    build_compute: Option<String>,
    #[command(flatten)]
    overrides: Overrides,
}

/// What `agent --install` prints.
#[derive(Deserialize)]
struct Installed {
    node: String,
    dir: String,
}

pub async fn run(context: &Context, arguments: Arguments) -> Exit {
    let mut spec = arguments.describe(context).await?;
    if spec.kubernetes.is_some() {
        return attach_namespace(context, spec).await;
    }
    arguments.set_hosts(&mut spec)?;

    let connection = context.connect().await?;
    let replaces = arguments.has_description() || !arguments.overrides.set.is_empty();
    create_or_replace(&connection, &spec, replaces).await?;
    attach_hosts(
        &connection,
        &spec.name,
        spec.hosts,
        &arguments.agent_flags(),
    )
    .await?;

    let compute = get_compute(&connection, &spec.name).await?;
    print_compute(context, &compute)
}

impl Arguments {
    fn has_description(&self) -> bool {
        self.file.is_some() || self.resource_id.is_some()
    }

    async fn describe(&self, context: &Context) -> anyhow::Result<ComputeSpec> {
        let (default_name, default_type) = if self.namespace.is_some() {
            ("kubernetes", "kubernetes")
        } else if self.has_description() {
            ("machines", "virtualmachine")
        } else {
            ("machines", "attached")
        };
        let mut name = self.name.clone();
        let mut compute_type = self.compute_type.clone();
        if self.file.is_none() {
            name.get_or_insert_with(|| default_name.into());
            compute_type.get_or_insert_with(|| default_type.into());
        }
        let kubeconfig = absolute_path(self.kubeconfig.as_deref())?;

        let flags = [
            ("--name", "name", name),
            ("--type", "type", compute_type),
            ("--namespace", "namespace", self.namespace.clone()),
            ("--kubeconfig", "kubeconfig", kubeconfig),
            ("--context", "context", self.context.clone()),
            ("--agent-image", "agent_image", self.agent_image.clone()),
            (
                "--build-compute",
                "build_compute",
                self.build_compute.clone(),
            ),
            ("--resource-id", "resource_id", self.resource_id.clone()),
            (
                "--admin-username",
                "ssh_settings.admin_username",
                self.admin_username.clone(),
            ),
        ];
        let request = Request {
            file: self.file.as_deref(),
            flags: &flags,
            tags: &Tags::default(),
            overrides: &self.overrides,
            default_type,
            must_exist: false,
        };
        match request.describe(context).await? {
            Described::Compute(spec) => Ok(*spec),
            Described::Instance(_) => Err(bad_input(
                "an instance cannot be attached",
                "use `runyard compute create`",
            )),
        }
    }

    /// Applies `--ssh`, and the flags that hold for every host.
    fn set_hosts(&self, spec: &mut ComputeSpec) -> anyhow::Result<()> {
        if !self.ssh.is_empty() {
            let template = match spec.hosts.first() {
                Some(host) if spec.r#type() == ComputeType::VirtualMachine => host.clone(),
                _ => SshHost::default(),
            };
            spec.hosts = self
                .ssh
                .iter()
                .map(|destination| SshHost {
                    destination: destination.clone(),
                    ..template.clone()
                })
                .collect();
        }
        if !spec.is_attached() || spec.hosts.is_empty() {
            return Err(bad_input(
                "there is no machine to attach",
                "give `--ssh user@host`, or a file with `type: attached` and `hosts`",
            ));
        }

        let key_file = absolute_path(self.ssh_private_key_file.as_deref())?;
        for host in &mut spec.hosts {
            runyard_spec::names::ssh_destination(&host.destination)
                .map_err(|rule| bad_input(rule, "give a port with `--ssh-port`"))?;
            if let Some(port) = self.ssh_port {
                host.port = port.into();
            }
            if let Some(key_file) = &key_file {
                host.identity_file.clone_from(key_file);
            }
            if let Some(dir) = &self.dir {
                host.folder.clone_from(dir);
            }
        }
        Ok(())
    }

    /// Further arguments for `agent --install`, each with a space before it.
    fn agent_flags(&self) -> String {
        let mut flags = String::new();
        if let Some(gpus) = &self.gpus {
            flags += &format!(" --gpus {}", shell_word(gpus));
        }
        if self.without_docker {
            flags += " --without-docker";
        }
        flags
    }
}

fn absolute_path(path: Option<&Path>) -> std::io::Result<Option<String>> {
    let path = path.map(std::path::absolute).transpose()?;
    Ok(path.map(|path| path.display().to_string()))
}

/// An existing compute is replaced only if `replaces` is set and it is an attached one.
async fn create_or_replace(
    connection: &Connection,
    spec: &ComputeSpec,
    replaces: bool,
) -> anyhow::Result<()> {
    let should_put = match get_compute(connection, &spec.name).await {
        Ok(existing) => replaces && existing.spec.as_ref().is_some_and(ComputeSpec::is_attached),
        Err(status) if status.code() == Code::NotFound => true,
        Err(status) => return Err(status.into()),
    };
    if should_put {
        put_compute(connection, spec.clone()).await?;
    }
    Ok(())
}

async fn attach_namespace(context: &Context, spec: ComputeSpec) -> Exit {
    let compute = put_compute(&context.connect().await?, spec).await?;
    print_compute(context, &compute)
}

fn is_same_machine(host: &SshHost, other: &SshHost) -> bool {
    host.destination == other.destination && host.port == other.port
}

/// Attaches the hosts in `wanted` that are not nodes yet.
pub async fn attach_missing(
    connection: &Connection,
    wanted: Vec<SshHost>,
    actual: &ComputeSpec,
) -> anyhow::Result<()> {
    let is_missing = |host: &SshHost| {
        !actual
            .hosts
            .iter()
            .any(|known| is_same_machine(known, host))
    };
    let missing = wanted.into_iter().filter(is_missing).collect();
    attach_hosts(connection, &actual.name, missing, "").await
}

/// One at a time, since ssh may ask questions. A host that fails does not hold up the rest.
async fn attach_hosts(
    connection: &Connection,
    compute: &str,
    hosts: Vec<SshHost>,
    agent_flags: &str,
) -> anyhow::Result<()> {
    let mut failures = Vec::new();
    for host in hosts {
        terminal::step("Attaching", &host.destination);
        if let Err(error) = attach_host(connection, compute, host, agent_flags).await {
            failures.push(error);
        }
    }
    report_failures(failures)
}

/// Reports all failures but the last, which is returned for the caller to report.
pub(in crate::commands) fn report_failures(mut failures: Vec<anyhow::Error>) -> anyhow::Result<()> {
    let last = failures.pop();
    for failure in &failures {
        crate::error::report(failure);
    }
    last.map_or(Ok(()), Err)
}

async fn attach_host(
    connection: &Connection,
    compute: &str,
    host: SshHost,
    agent_flags: &str,
) -> anyhow::Result<()> {
    let installed = install_agent(connection, compute, &host, agent_flags).await?;

    let destination = host.destination.clone();
    let mut spec = current_spec(connection, compute).await?;
    spec.hosts = vec![SshHost {
        node: installed.node.clone(),
        folder: installed.dir.clone(),
        ..host
    }];
    put_compute(connection, spec).await?;

    wait_until_ready(connection, compute, &destination, &installed).await
}

async fn current_spec(connection: &Connection, compute: &str) -> anyhow::Result<ComputeSpec> {
    let compute = get_compute(connection, compute).await?;
    Ok(compute.spec.unwrap_or_default())
}

async fn install_agent(
    connection: &Connection,
    compute: &str,
    host: &SshHost,
    agent_flags: &str,
) -> anyhow::Result<Installed> {
    let request = CreateJoinTokenRequest {
        compute: compute.into(),
        lifetime_seconds: TOKEN_SECONDS,
    };
    let token = connection.computes().create_join_token(request).await?;
    let script = token.into_inner().script;

    let known_hosts = current_spec(connection, compute).await?.hosts;
    let folder = if host.folder.is_empty() {
        let earlier = known_hosts
            .iter()
            .find(|known| is_same_machine(known, host));
        earlier.map(|earlier| &earlier.folder)
    } else {
        Some(&host.folder)
    };
    let dir_flag = match folder {
        Some(folder) => format!(" --dir {}", shell_word(folder.trim_start_matches("~/"))),
        None => String::new(),
    };

    let script = format!("set -- --install{dir_flag}{agent_flags}\n{script}");
    let printed = ssh::run(host, &script).await?;
    // A login script may have printed something first.
    let installed = printed
        .lines()
        .rev()
        .find_map(|line| serde_json::from_str(line).ok());
    installed.ok_or_else(|| {
        refused(
            format!("{}: installing: it printed no result", host.destination),
            "its account must be able to run `sh`",
        )
    })
}

async fn wait_until_ready(
    connection: &Connection,
    compute: &str,
    destination: &str,
    Installed { node, dir }: &Installed,
) -> anyhow::Result<()> {
    let began = Instant::now();
    loop {
        let Some(found) = find_node(connection, compute, node).await? else {
            return Err(refused(
                format!("{destination} is already the node {node} of another compute"),
                "detach it there first",
            ));
        };
        let is_ready = match found.state() {
            NodeState::Unreachable => false,
            NodeState::Draining => !found.is_unready,
            _ => true,
        };
        if is_ready && let Some(capacity) = found.capacity {
            let cpus = text::counted(capacity.cpus, "CPU");
            let memory = text::bytes(capacity.memory);
            let gpus = text::counted(capacity.gpus, "GPU");
            terminal::step(
                "Attached",
                format!("{destination} as {node}, with {cpus}, {memory} and {gpus}"),
            );
            return Ok(());
        }
        if began.elapsed() > READY_TIMEOUT {
            let hint = format!("on that machine, run `{dir}/runyard doctor --dir {dir}`");
            return Err(refused(
                format!("{destination}: waiting for its agent: {}", found.reason),
                hint,
            ));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub(in crate::commands) async fn find_node(
    connection: &Connection,
    compute: &str,
    name: &str,
) -> anyhow::Result<Option<Node>> {
    let nodes = list_nodes(connection, compute).await?;
    Ok(nodes.into_iter().find(|node| node.name == name))
}
