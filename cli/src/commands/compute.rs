//! `runyard compute`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use runyard_proto::{
    Compute, ComputeSpec, DeleteComputeRequest, GetComputeRequest, ListComputesRequest, ListNodesRequest,
    PutComputeRequest,
};
use runyard_spec::{Definition, Kind};
use serde_json::Value;

use super::{DONE, Exit};
use crate::{
    connect::Context,
    documents::{Flag, Overrides},
    error::bad_input,
    output::{json, table},
    terminal,
};

#[derive(Subcommand)]
pub enum Command {
    /// Create a cluster from a file or from flags. One that exists is made to match
    Create(Description),
    /// Change a cluster's limits
    Update(Description),
    /// Print a compute, with its nodes counted by state
    Show(Named),
    /// List computes
    List,
    /// List the nodes that a compute has now
    ListNodes(Named),
    /// Release a compute's nodes, and delete it
    Delete {
        #[command(flatten)]
        compute: Named,
        /// Accepted as in `az ml`. There is no prompt, since a compute with live runs is refused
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
pub struct Description {
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[arg(short, long, required_unless_present = "file")]
    name: Option<String>,
    /// [default: amlcompute]
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    compute_type: Option<String>,
    /// An Azure VM size, or `machine` [default: Standard_DS3_v2]
    #[arg(long)]
    size: Option<String>,
    /// [default: 0]
    #[arg(long, value_name = "COUNT")]
    min_instances: Option<u32>,
    /// [default: 4]
    #[arg(long, value_name = "COUNT")]
    max_instances: Option<u32>,
    /// [default: 120]
    #[arg(long, value_name = "SECONDS")]
    idle_time_before_scale_down: Option<u64>,
    /// dedicated or low_priority
    #[arg(long)]
    tier: Option<String>,
    #[arg(long)]
    description: Option<String>,
    #[command(flatten)]
    overrides: Overrides,
}

pub async fn run(context: &Context, command: Command) -> Exit {
    let computes = async || anyhow::Ok(context.connect().await?.computes());
    let spec = match command {
        Command::Create(description) => {
            let spec = description.load(&[])?;
            if let Ok(existing) = computes().await?.get_compute(GetComputeRequest { name: spec.name.clone() }).await {
                warn_of_changes(existing.into_inner().spec.unwrap_or_default(), spec.clone());
            }
            spec
        }
        Command::Update(description) => {
            let name = description.name.clone().map_or_else(|| description.load(&[]).map(|spec| spec.name), Ok)?;
            let current = computes().await?.get_compute(GetComputeRequest { name }).await?.into_inner();
            description.change(current.spec.unwrap_or_default())?
        }
        Command::Show(Named { name }) => {
            context.output.print(
                json::compute(computes().await?.get_compute(GetComputeRequest { name }).await?.get_ref()),
                table::fields,
            )?;
            return DONE;
        }
        Command::List => {
            let listed = computes().await?.list_computes(ListComputesRequest {}).await?.into_inner().computes;
            let columns = ["name", "size", "node_count", "min_instances", "max_instances", "queued_runs"];
            context.output.print(listed.iter().map(json::compute).collect(), |all| table::rows(all, &columns))?;
            return DONE;
        }
        Command::ListNodes(Named { name }) => {
            let nodes = computes().await?.list_nodes(ListNodesRequest { compute: name }).await?.into_inner().nodes;
            let columns = ["name", "state", "cpus", "memory", "gpus", "runtime", "runs", "reason"];
            context.output.print(nodes.iter().map(json::node).collect(), |all| table::rows(all, &columns))?;
            for node in nodes.iter().filter(|_| context.output.is_for_a_person()) {
                node.machine
                    .iter()
                    .flat_map(|machine| &machine.warnings)
                    .for_each(|warning| terminal::warn(format!("{}: {warning}", node.name)));
            }
            return DONE;
        }
        Command::Delete { compute: Named { name }, .. } => {
            computes().await?.delete_compute(DeleteComputeRequest { name: name.clone() }).await?;
            terminal::step("Deleted", format!("compute {name}"));
            return DONE;
        }
    };
    let compute = computes().await?.put_compute(PutComputeRequest { compute: Some(spec) }).await?;
    context.output.print(json::compute(compute.get_ref()), table::fields)?;
    DONE
}

/// By their keys in a file.
fn settings(spec: ComputeSpec) -> [(&'static str, Option<String>); 7] {
    let shown = json::compute(&Compute { spec: Some(spec), ..Compute::default() });
    let text = |value: &Value| value.as_str().map(Into::into).or((!value.is_null()).then(|| value.to_string()));
    [
        "size",
        "min_instances",
        "max_instances",
        "idle_time_before_scale_down",
        "tier",
        "allow_host_environment",
        "description",
    ]
    .map(|key| (key, text(&shown[key])))
}

/// As in Azure, creating a compute that exists resets what is not given, which should not pass unseen.
fn warn_of_changes(old: ComputeSpec, new: ComputeSpec) {
    let name = new.name.clone();
    for ((key, old), (_, new)) in settings(old).into_iter().zip(settings(new)).filter(|(old, new)| old != new) {
        let [old, new] = [old, new].map(|value| value.unwrap_or("nothing".into()));
        terminal::warn(format!("{name} exists, and its {key} changes from {old} to {new}"));
    }
}

impl Description {
    /// `beneath` holds values that the flags override.
    fn load(&self, beneath: &[Flag]) -> anyhow::Result<ComputeSpec> {
        let flags = [
            ("--name", "name", self.name.clone()),
            ("--type", "type", self.compute_type.clone().or(self.file.is_none().then(|| "amlcompute".into()))),
            ("--size", "size", self.size.clone()),
            ("--min-instances", "min_instances", self.min_instances.map(|count| count.to_string())),
            ("--max-instances", "max_instances", self.max_instances.map(|count| count.to_string())),
            (
                "--idle-time-before-scale-down",
                "idle_time_before_scale_down",
                self.idle_time_before_scale_down.map(|seconds| seconds.to_string()),
            ),
            ("--tier", "tier", self.tier.clone()),
            ("--description", "description", self.description.clone()),
        ];
        match self.overrides.load(self.file.as_deref(), &[beneath, &flags].concat(), Kind::Compute)?.definition {
            Definition::Compute(spec) => Ok(spec),
            _ => unreachable!("it was validated as a compute"),
        }
    }

    /// A file describes the whole compute. Flags change only what they name.
    fn change(&self, current: ComputeSpec) -> anyhow::Result<ComputeSpec> {
        let kept = settings(current.clone())
            .map(|(key, value)| ("the compute as it is", key, value.filter(|_| self.file.is_none())));
        let mut changed = self.load(&kept)?;
        if changed.name != current.name {
            return Err(bad_input("a compute's name cannot change", "create another compute"));
        }
        if self.file.is_none() {
            changed.provider =
                Some(changed.provider).filter(|provider| !provider.is_empty()).unwrap_or(current.provider);
            changed.tags = current.tags.into_iter().chain(changed.tags).collect();
        }
        Ok(changed)
    }
}
