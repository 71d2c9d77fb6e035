//! `runyard compute`.

pub(super) mod attach;
pub(super) mod compute_flags;
pub(super) mod detach;
pub(super) mod instance;
pub(super) mod join_token;
pub(super) mod prepare;

use clap::{Args, Subcommand};
use runyard_proto::{
    DeleteComputeRequest, DrainNodeRequest, GetComputeRequest, ListComputesRequest,
    ListNodesRequest, ListSizesRequest, Place, PutComputeRequest, RemoveNodeRequest,
};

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
    Stop(instance::Stopping),
    /// Stop an instance, and start it again
    Restart(instance::Stopping),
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
    let computes = async || anyhow::Ok(context.connect().await?.computes());
    let (resume, start) = (
        matches!(command, Command::Resume(_)),
        matches!(command, Command::Restart(_)),
    );
    let is_update = matches!(command, Command::Update(_));
    let spec = match command {
        Command::Start(Named { name }) => return instance::start(context, name).await,
        Command::Stop(stopping) | Command::Restart(stopping) => {
            return instance::stop(context, stopping, start).await;
        }
        Command::Open {
            instance,
            print_url,
        } => return app_proxy::open_instance(context, instance.name, print_url).await,
        Command::ConnectSsh { instance, visit } => {
            return crate::shell::run(
                context,
                Place {
                    instance: instance.name,
                    ..Place::default()
                },
                visit,
            )
            .await;
        }
        Command::Create(description) | Command::Update(description) => {
            match description.describe(context, is_update).await? {
                Described::Compute(spec) => *spec,
                Described::Instance(new) => {
                    return instance::print(context, instance::put(context, *new).await?).await;
                }
            }
        }
        Command::Show(Named { name }) => {
            if let Ok(Some(found)) = instance::find(context, &name).await {
                return instance::print(context, found).await;
            }
            context.output.print(
                json::compute(
                    computes()
                        .await?
                        .get_compute(GetComputeRequest { name })
                        .await?
                        .get_ref(),
                ),
                table::fields,
            )?;
            return DONE;
        }
        Command::ListSizes { .. } => {
            let sizes = computes()
                .await?
                .list_sizes(ListSizesRequest {})
                .await?
                .into_inner()
                .sizes;
            let columns = ["name", "cpus", "memory", "gpus", "gpu_model"];
            return context
                .output
                .print(sizes.iter().map(json::size).collect(), |all| {
                    table::rows(all, &columns)
                })
                .and(DONE);
        }
        Command::Prepare(arguments) => return prepare::prepare(context, arguments).await,
        Command::IsPrepared(arguments) => return prepare::is_prepared(context, arguments).await,
        Command::List { compute_type } => {
            let listed = computes()
                .await?
                .list_computes(ListComputesRequest {})
                .await?
                .into_inner()
                .computes;
            let is_wanted = |compute: &serde_json::Value| {
                compute_type
                    .as_ref()
                    .is_none_or(|of| compute["type"] == of.to_lowercase())
            };
            let mut columns = vec![
                "name",
                "type",
                "size",
                "node_count",
                "min_instances",
                "max_instances",
                "queued_runs",
            ];
            let mut shown: Vec<_> = listed.iter().map(json::compute).filter(is_wanted).collect();
            if instance::add_states(context, &mut shown).await {
                columns.push("state");
            }
            context
                .output
                .print(shown.into(), |all| table::rows(all, &columns))?;
            return DONE;
        }
        Command::ListNodes(Named { name }) => {
            let nodes = computes()
                .await?
                .list_nodes(ListNodesRequest { compute: name })
                .await?
                .into_inner()
                .nodes;
            let columns = [
                "name", "host", "state", "cpus", "memory", "gpus", "runtime", "runs", "reason",
            ];
            context
                .output
                .print(nodes.iter().map(json::node).collect(), |all| {
                    table::rows(all, &columns)
                })?;
            for node in nodes.iter().filter(|_| context.output.is_for_a_person()) {
                node.machine
                    .iter()
                    .flat_map(|machine| &machine.warnings)
                    .for_each(|warning| terminal::warn(format!("{}: {warning}", node.name)));
            }
            return DONE;
        }
        Command::JoinToken(arguments) => return join_token::run(context, arguments).await,
        Command::Attach(arguments) => return attach::run(context, arguments).await,
        Command::Detach(arguments) => return detach::run(context, arguments).await,
        Command::Drain(NamedNode { name, node }) | Command::Resume(NamedNode { name, node }) => {
            computes()
                .await?
                .drain_node(DrainNodeRequest {
                    compute: name,
                    node: node.clone(),
                    resume,
                })
                .await?;
            terminal::step(
                if resume { "Resumed" } else { "Draining" },
                format!("node {node}"),
            );
            return DONE;
        }
        Command::RemoveNode {
            node: NamedNode { name, node },
            force,
        } => {
            computes()
                .await?
                .remove_node(RemoveNodeRequest {
                    compute: name.clone(),
                    node: node.clone(),
                    force,
                })
                .await?;
            terminal::step("Removed", format!("node {node} from {name}"));
            return DONE;
        }
        Command::Delete {
            compute: Named { name },
            yes,
        } => {
            match instance::find(context, &name).await? {
                Some(_) => instance::delete(context, &name, yes).await?,
                None => drop(
                    computes()
                        .await?
                        .delete_compute(DeleteComputeRequest { name: name.clone() })
                        .await?,
                ),
            }
            terminal::step("Deleted", format!("compute {name}"));
            return DONE;
        }
    };
    let (name, hosts) = (spec.name.clone(), spec.hosts.clone());
    let mut compute = computes()
        .await?
        .put_compute(PutComputeRequest {
            compute: Some(spec),
        })
        .await?;
    if let Some(actual) = compute
        .get_ref()
        .spec
        .as_ref()
        .filter(|_| !hosts.is_empty())
    {
        attach::attach_missing(&context.connect().await?, hosts, actual).await?;
        compute = computes()
            .await?
            .get_compute(GetComputeRequest { name })
            .await?;
    }
    context
        .output
        .print(json::compute(compute.get_ref()), table::fields)?;
    DONE
}
