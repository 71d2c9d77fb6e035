//! `runyard compute`.

pub(super) mod attach;
pub(super) mod compute_flags;
pub(super) mod detach;
pub(super) mod instance;
pub(super) mod join_token;
pub(super) mod prepare;

use clap::{Args, Subcommand};
use runyard_client::Connection;
use runyard_proto::{
    Compute, ComputeSpec, DeleteComputeRequest, DrainNodeRequest, GetComputeRequest,
    ListComputesRequest, ListNodesRequest, ListSizesRequest, Node, Place, PutComputeRequest,
    RemoveNodeRequest,
};
use tonic::Status;

use self::compute_flags::{Described, Description};
use super::{DONE, Exit, app_proxy};
use crate::{
    connect::Context,
    output::{json, table},
    terminal,
};

#[derive(Subcommand)]
pub enum Command {
    /// Create a cluster, an instance, or a pool for your own machines, from a file or from flags. One that exists is made to match
    Create(Description),
    /// Change a compute. What no flag names stays as it is, whatever the defaults below
    Update(Description),
    /// Print a compute, with its nodes counted by state
    Show(Named),
    /// List computes
    List {
        /// amlcompute, computeinstance, attached or kubernetes [default: all]
        #[arg(short = 't', long = "type", value_name = "TYPE")]
        compute_type: Option<String>,
    },
    /// List the VM sizes that are known by name, with their CPUs, memory and GPUs
    ListSizes {
        /// Accepted as in `az ml`, and ignored
        #[arg(short, long, alias = "type", short_alias = 't', hide = true)]
        location: Vec<String>,
    },
    /// Start an instance
    Start(Named),
    /// Stop an instance, and release its node. Its home folder stays
    Stop(instance::StopArguments),
    /// Stop an instance, and start it again
    Restart(instance::StopArguments),
    /// Open an instance's JupyterLab
    Open {
        #[command(flatten)]
        instance: Named,
        /// Print the link, and open nothing. It signs in one browser, within ten minutes
        #[arg(long)]
        print_url: bool,
    },
    /// Open a shell in an instance, or run one command there. It is also a ProxyCommand for ssh
    ConnectSsh {
        #[command(flatten)]
        instance: Named,
        #[command(flatten)]
        visit: crate::shell::Arguments,
    },
    /// Build a job's environment on a compute, as a run, so that the job will start at once
    Prepare(prepare::Prepare),
    /// Print whether a job's environment has been built on a compute
    IsPrepared(prepare::Arguments),
    /// List the nodes that a compute has now
    ListNodes(Named),
    /// Print the token with which machines join an attached compute
    JoinToken(join_token::Arguments),
    /// Make machines nodes over SSH, or a Kubernetes namespace a compute
    Attach(attach::Arguments),
    /// Wait for a machine's runs, and then remove it and all that was installed on it
    Detach(detach::Arguments),
    /// Let a node finish its runs, and give it no others
    Drain(NamedNode),
    /// Give a drained node work again
    Resume(NamedNode),
    /// Revoke an attached node's credential. Its agent clears its folder, and exits
    RemoveNode {
        #[command(flatten)]
        node: NamedNode,
        /// Also if it has runs, which are retried elsewhere
        #[arg(long)]
        force: bool,
    },
    /// Release a compute's nodes, and delete it
    Delete {
        #[command(flatten)]
        compute: Named,
        /// Needed for an instance, whose home folder goes with it
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct Named {
    /// The compute's name
    #[arg(short, long)]
    name: String,
}

#[derive(Args)]
pub struct NamedNode {
    /// The compute's name
    #[arg(short, long)]
    name: String,
    #[arg(long)]
    node: String,
}

pub async fn run(context: &Context, command: Command) -> Exit {
    match command {
        Command::Create(description) => {
            put(context, description.describe(context, false).await?).await
        }
        Command::Update(description) => {
            put(context, description.describe(context, true).await?).await
        }
        Command::Show(Named { name }) => show(context, &name).await,
        Command::List { compute_type } => list(context, compute_type).await,
        Command::ListSizes { .. } => list_sizes(context).await,
        Command::Start(Named { name }) => instance::start(context, name).await,
        Command::Stop(arguments) => instance::stop(context, arguments, false).await,
        Command::Restart(arguments) => instance::stop(context, arguments, true).await,
        Command::Open {
            instance,
            print_url,
        } => app_proxy::open_instance(context, instance.name, print_url).await,
        Command::ConnectSsh { instance, visit } => {
            let place = Place {
                instance: instance.name,
                ..Place::default()
            };
            crate::shell::run(context, place, visit).await
        }
        Command::Prepare(arguments) => prepare::prepare(context, arguments).await,
        Command::IsPrepared(arguments) => prepare::is_prepared(context, arguments).await,
        Command::ListNodes(Named { name }) => print_nodes(context, &name).await,
        Command::JoinToken(arguments) => join_token::run(context, arguments).await,
        Command::Attach(arguments) => attach::run(context, arguments).await,
        Command::Detach(arguments) => detach::run(context, arguments).await,
        Command::Drain(node) => drain(context, node, false).await,
        Command::Resume(node) => drain(context, node, true).await,
        Command::RemoveNode { node, force } => remove_node(context, node, force).await,
        Command::Delete { compute, yes } => delete(context, &compute.name, yes).await,
    }
}

async fn put(context: &Context, described: Described) -> Exit {
    let spec = match described {
        Described::Compute(spec) => *spec,
        Described::Instance(new) => {
            let stored = instance::put(context, *new).await?;
            return instance::print(context, stored).await;
        }
    };
    let name = spec.name.clone();
    let hosts = spec.hosts.clone();
    let connection = context.connect().await?;
    let mut compute = put_compute(&connection, spec).await?;
    if !hosts.is_empty()
        && let Some(actual) = &compute.spec
    {
        attach::attach_missing(&connection, hosts, actual).await?;
        compute = get_compute(&connection, &name).await?;
    }
    print_compute(context, &compute)
}

async fn show(context: &Context, name: &str) -> Exit {
    if let Ok(Some(found)) = instance::find(context, name).await {
        return instance::print(context, found).await;
    }
    let compute = get_compute(&context.connect().await?, name).await?;
    print_compute(context, &compute)
}

async fn list(context: &Context, compute_type: Option<String>) -> Exit {
    let mut computes = context.connect().await?.computes();
    let listed = computes
        .list_computes(ListComputesRequest {})
        .await?
        .into_inner();
    let mut shown: Vec<_> = listed.computes.iter().map(json::compute).collect();
    if let Some(wanted) = compute_type {
        shown.retain(|compute| compute["type"] == wanted.to_lowercase());
    }

    let mut columns = vec![
        "name",
        "type",
        "size",
        "node_count",
        "min_instances",
        "max_instances",
        "queued_runs",
    ];
    if instance::add_states(context, &mut shown).await {
        columns.push("state");
    }
    context.output.print_rows(shown.into(), &columns)?;
    DONE
}

async fn list_sizes(context: &Context) -> Exit {
    let mut computes = context.connect().await?.computes();
    let listed = computes.list_sizes(ListSizesRequest {}).await?.into_inner();
    let shown = listed.sizes.iter().map(json::size).collect();
    let columns = ["name", "cpus", "memory", "gpus", "gpu_model"];
    context.output.print_rows(shown, &columns)?;
    DONE
}

async fn print_nodes(context: &Context, compute: &str) -> Exit {
    let nodes = list_nodes(&context.connect().await?, compute).await?;
    let shown = nodes.iter().map(json::node).collect();
    let columns = [
        "name", "host", "state", "cpus", "memory", "gpus", "runtime", "runs", "reason",
    ];
    context.output.print_rows(shown, &columns)?;
    if context.output.is_for_a_person() {
        for node in &nodes {
            for warning in node.machine.iter().flat_map(|machine| &machine.warnings) {
                terminal::warn(format!("{}: {warning}", node.name));
            }
        }
    }
    DONE
}

async fn drain(context: &Context, NamedNode { name, node }: NamedNode, resume: bool) -> Exit {
    let request = DrainNodeRequest {
        compute: name,
        node: node.clone(),
        resume,
    };
    let mut computes = context.connect().await?.computes();
    computes.drain_node(request).await?;
    let verb = if resume { "Resumed" } else { "Draining" };
    terminal::step(verb, format!("node {node}"));
    DONE
}

async fn remove_node(context: &Context, NamedNode { name, node }: NamedNode, force: bool) -> Exit {
    let request = RemoveNodeRequest {
        compute: name.clone(),
        node: node.clone(),
        force,
    };
    let mut computes = context.connect().await?.computes();
    computes.remove_node(request).await?;
    terminal::step("Removed", format!("node {node} from {name}"));
    DONE
}

async fn delete(context: &Context, name: &str, is_confirmed: bool) -> Exit {
    if instance::find(context, name).await?.is_some() {
        instance::delete(context, name, is_confirmed).await?;
    } else {
        let request = DeleteComputeRequest { name: name.into() };
        let mut computes = context.connect().await?.computes();
        computes.delete_compute(request).await?;
    }
    terminal::step("Deleted", format!("compute {name}"));
    DONE
}

pub(super) async fn get_compute(connection: &Connection, name: &str) -> Result<Compute, Status> {
    let request = GetComputeRequest { name: name.into() };
    let reply = connection.computes().get_compute(request).await?;
    Ok(reply.into_inner())
}

pub(super) async fn put_compute(
    connection: &Connection,
    spec: ComputeSpec,
) -> Result<Compute, Status> {
    let request = PutComputeRequest {
        compute: Some(spec),
    };
    let reply = connection.computes().put_compute(request).await?;
    Ok(reply.into_inner())
}

async fn list_nodes(connection: &Connection, compute: &str) -> Result<Vec<Node>, Status> {
    let request = ListNodesRequest {
        compute: compute.into(),
    };
    let reply = connection.computes().list_nodes(request).await?;
    Ok(reply.into_inner().nodes)
}

fn print_compute(context: &Context, compute: &Compute) -> Exit {
    context
        .output
        .print(json::compute(compute), table::fields)?;
    DONE
}
