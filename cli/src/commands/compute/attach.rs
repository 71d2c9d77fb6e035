//! `runyard compute attach`.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use clap::Args;
use runyard_client::Connection;
use runyard_proto::{text::shell_word, *};

use serde::Deserialize;
use tonic::Code;

use super::compute_flags::{Described, Request};
use crate::{
    commands::{DONE, Exit},
    connect::Context,
    error::{bad_input, refused},
    load::{Overrides, Tags},
    output::{json, table},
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
    #[arg(long, value_name = "USER@HOST", num_args = 1.., required_unless_present_any = ["file", "resource_id", "namespace", "compute_type"])]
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
    let is_described = arguments.file.is_some() || arguments.resource_id.is_some();
    let (usual_name, usual_type) = match arguments.namespace {
        Some(_) => ("kubernetes", "kubernetes"),
        None => (
            "machines",
            if is_described {
                "virtualmachine"
            } else {
                "attached"
            },
        ),
    };
    let kubeconfig = arguments.kubeconfig.map(std::path::absolute).transpose()?;
    let flags = [
        (
            "--name",
            "name",
            arguments
                .name
                .or(arguments.file.is_none().then(|| usual_name.into())),
        ),
        (
            "--type",
            "type",
            arguments
                .compute_type
                .or(arguments.file.is_none().then(|| usual_type.into())),
        ),
        ("--namespace", "namespace", arguments.namespace),
        (
            "--kubeconfig",
            "kubeconfig",
            kubeconfig.map(|path| path.display().to_string()),
        ),
        ("--context", "context", arguments.context),
        ("--agent-image", "agent_image", arguments.agent_image),
        ("--build-compute", "build_compute", arguments.build_compute),
        ("--resource-id", "resource_id", arguments.resource_id),
        (
            "--admin-username",
            "ssh_settings.admin_username",
            arguments.admin_username,
        ),
    ];
    let (file, overrides) = (arguments.file.as_deref(), &arguments.overrides);
    let request = Request {
        file,
        flags: &flags,
        tags: &Tags::default(),
        overrides,
        usual_type,
        must_exist: false,
    };
    let Described::Compute(spec) = request.describe(context).await? else {
        return Err(bad_input(
            "an instance cannot be attached",
            "use `runyard compute create`",
        ));
    };
    let mut spec = *spec;
    if spec.kubernetes.is_some() {
        return attach_namespace(context, spec).await;
    }
    if !arguments.ssh.is_empty() {
        let like = spec
            .hosts
            .first()
            .filter(|_| spec.r#type() == ComputeType::VirtualMachine)
            .cloned()
            .unwrap_or_default();
        spec.hosts = arguments
            .ssh
            .into_iter()
            .map(|destination| SshHost {
                destination,
                ..like.clone()
            })
            .collect();
    }
    if !spec.is_attached() || spec.hosts.is_empty() {
        return Err(bad_input(
            "there is no machine to attach",
            "give `--ssh user@host`, or a file with `type: attached` and `hosts`",
        ));
    }
    let key = arguments
        .ssh_private_key_file
        .map(std::path::absolute)
        .transpose()?
        .map(|path| path.display().to_string());
    for host in &mut spec.hosts {
        runyard_spec::names::ssh_destination(&host.destination)
            .map_err(|rule| bad_input(rule, "give a port with `--ssh-port`"))?;
        host.port = arguments.ssh_port.map_or(host.port, Into::into);
        host.identity_file = key.clone().unwrap_or(host.identity_file.clone());
        host.folder = arguments.dir.clone().unwrap_or(host.folder.clone());
    }
    let connection = context.connect().await?;
    let replaces = is_described || !arguments.overrides.set.is_empty();
    match connection
        .computes()
        .get_compute(GetComputeRequest {
            name: spec.name.clone(),
        })
        .await
    {
        Err(status) if status.code() != Code::NotFound => return Err(status.into()),
        Ok(existing)
            if !replaces
                || !existing
                    .get_ref()
                    .spec
                    .as_ref()
                    .is_some_and(ComputeSpec::is_attached) => {}
        _ => drop(
            connection
                .computes()
                .put_compute(PutComputeRequest {
                    compute: Some(spec.clone()),
                })
                .await?,
        ),
    }
    let mut flags = arguments
        .gpus
        .map(|list| format!(" --gpus {}", shell_word(&list)))
        .unwrap_or_default();
    flags.extend(arguments.without_docker.then_some(" --without-docker"));
    attach_hosts(&connection, &spec.name, spec.hosts, &flags).await?;
    let compute = connection
        .computes()
        .get_compute(GetComputeRequest { name: spec.name })
        .await?;
    context
        .output
        .print(json::compute(compute.get_ref()), table::fields)
        .and(DONE)
}

async fn attach_namespace(context: &Context, spec: ComputeSpec) -> Exit {
    let mut computes = context.connect().await?.computes();
    let compute = computes
        .put_compute(PutComputeRequest {
            compute: Some(spec),
        })
        .await?;
    context
        .output
        .print(json::compute(compute.get_ref()), table::fields)
        .and(DONE)
}

/// Those of a file's hosts that are not nodes yet.
pub async fn attach_missing(
    connection: &Connection,
    wanted: Vec<SshHost>,
    actual: &ComputeSpec,
) -> anyhow::Result<()> {
    let is_missing = |host: &SshHost| {
        !actual
            .hosts
            .iter()
            .any(|it| (&it.destination, it.port) == (&host.destination, host.port))
    };
    attach_hosts(
        connection,
        &actual.name,
        wanted.into_iter().filter(is_missing).collect(),
        "",
    )
    .await
}

/// One at a time, since ssh may ask questions. One that fails does not hold up the rest.
async fn attach_hosts(
    connection: &Connection,
    compute: &str,
    hosts: Vec<SshHost>,
    agent_flags: &str,
) -> anyhow::Result<()> {
    let mut failures = Vec::new();
    for host in hosts {
        terminal::step("Attaching", &host.destination);
        failures.extend(
            attach_host(connection, compute, host, agent_flags)
                .await
                .err(),
        );
    }
    last_of(failures)
}

pub(in crate::commands) fn last_of(mut failures: Vec<anyhow::Error>) -> anyhow::Result<()> {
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
    let mut computes = connection.computes();
    let current = async || {
        anyhow::Ok(
            connection
                .computes()
                .get_compute(GetComputeRequest {
                    name: compute.into(),
                })
                .await?
                .into_inner()
                .spec
                .unwrap_or_default(),
        )
    };
    let request = CreateJoinTokenRequest {
        compute: compute.into(),
        lifetime_seconds: TOKEN_SECONDS,
    };
    let script = computes
        .create_join_token(request)
        .await?
        .into_inner()
        .script;
    let earlier = current()
        .await?
        .hosts
        .into_iter()
        .find(|it| (&it.destination, it.port) == (&host.destination, host.port));
    let folder = Some(host.folder.clone())
        .filter(|folder| !folder.is_empty())
        .or(earlier.map(|it| it.folder));
    let folder = folder
        .map(|folder| format!(" --dir {}", shell_word(folder.trim_start_matches("~/"))))
        .unwrap_or_default();
    let printed = ssh::run(
        &host,
        &format!("set -- --install{folder}{agent_flags}\n{script}"),
    )
    .await?;
    let destination = host.destination.clone();
    // A login script may have printed something first.
    let installed = printed
        .lines()
        .rev()
        .find_map(|line| serde_json::from_str(line).ok());
    let Installed { node, dir } = installed.ok_or_else(|| {
        refused(
            format!("{destination}: installing: it printed no result"),
            "its account must be able to run `sh`",
        )
    })?;
    let hosts = vec![SshHost {
        node: node.clone(),
        folder: dir.clone(),
        ..host
    }];
    computes
        .put_compute(PutComputeRequest {
            compute: Some(ComputeSpec {
                hosts,
                ..current().await?
            }),
        })
        .await?;
    let began = Instant::now();
    loop {
        let Some(found) = find_node(connection, compute, &node).await? else {
            return Err(refused(
                format!("{destination} is already the node {node} of another compute"),
                "detach it there first",
            ));
        };
        let is_ready = match found.state() {
            NodeState::Unreachable => false,
            NodeState::Draining => found.reason.contains("resume"),
            _ => true,
        };
        if let Some(Capacity { cpus, memory, gpus }) = found.capacity.filter(|_| is_ready) {
            let (cpus, gpus) = (text::counted(cpus, "CPU"), text::counted(gpus, "GPU"));
            terminal::step(
                "Attached",
                format!(
                    "{destination} as {node}, with {cpus}, {} and {gpus}",
                    text::bytes(memory)
                ),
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
    let nodes = connection
        .computes()
        .list_nodes(ListNodesRequest {
            compute: compute.into(),
        })
        .await?
        .into_inner()
        .nodes;
    Ok(nodes.into_iter().find(|node| node.name == name))
}
