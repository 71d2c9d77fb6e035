//! Compute files.

use runyard_proto::{ComputeSpec, ComputeType, Quota};

use super::{
    fields::Fields, hosts, inputs_outputs, instance, kubernetes, read_checked, refuse_type,
};
use crate::{
    Definition,
    diagnostic::Result,
    docker_args,
    grammar::{self, Context, keys, reference},
    names, sizes,
    yaml::Node,
};

const TYPES: &[&str] = &[
    "amlcompute",
    "computeinstance",
    "kubernetes",
    "virtualmachine",
    "synapsespark",
    "attached",
];
const DEFAULT_MAX_INSTANCES: u32 = 4;
const DEFAULT_IDLE_SECONDS: u64 = 120;

pub(crate) fn read(context: &mut Context, root: &Node) -> Result<Definition> {
    let type_name = root
        .get("type")
        .map(|node| node.choice(TYPES))
        .transpose()?;
    let compute = match type_name {
        None | Some("amlcompute") => read_cluster(context, root)?,
        Some("attached") => {
            let fields = Fields::open(context, root, &keys::compute::ATTACHED)?;
            let hosts = fields.list("hosts", hosts::read)?;
            ComputeSpec {
                hosts,
                ..read_common(&fields, ComputeType::Attached)?
            }
        }
        Some("virtualmachine") => {
            context.tentatively(|context| check_whole(context, root))?;
            let fields = Fields::checked(root, "a virtual machine");
            let hosts = vec![hosts::of_virtual_machine(context, &fields)?];
            ComputeSpec {
                hosts,
                ..read_common(&fields, ComputeType::VirtualMachine)?
            }
        }
        Some("kubernetes") => kubernetes::read(context, root)?,
        Some("computeinstance") => {
            let type_name = check_whole(context, root)?;
            return Ok(read_checked(context, Some(type_name), |context| {
                Ok(Definition::Instance(instance::read(context, root)?.into()))
            }));
        }
        Some(_) => {
            let type_name = check_whole(context, root)?;
            let hint = "use `amlcompute`, `kubernetes`, or `attached` for machines of your own";
            return Ok(refuse_type(context, root, type_name, hint));
        }
    };
    Ok(Definition::Compute(compute.into()))
}

fn check_whole(context: &mut Context, root: &Node) -> Result<&'static str> {
    grammar::check_tagged(context, root, "type", None, keys::compute::TYPES)
}

pub(crate) fn read_common(fields: &Fields, compute_type: ComputeType) -> Result<ComputeSpec> {
    let switch = |key| Ok(fields.read(key, Node::boolean)?.unwrap_or(false));
    let folder = |node: &Node| match node.text()?.trim_end_matches('/') {
        "" => Ok("/".into()),
        path => {
            docker_args::check_path(path).map_err(|why| node.error(why))?;
            Ok(path.into())
        }
    };
    let quotas = fields
        .entries("quotas")?
        .map(|entry| Ok((entry.key.clone(), read_quota(&entry.node)?)));
    Ok(ComputeSpec {
        r#type: compute_type.into(),
        name: reference::name(fields.require("name", "cpu-cluster")?, names::compute)?,
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        allow_host_environment: switch("allow_host_environment")?,
        allow_metadata_service: switch("allow_metadata_service")?,
        allow_node_network: switch("allow_node_network")?,
        allow_root_on_datastores: switch("allow_root_on_datastores")?,
        allow_docker_args: switch("allow_docker_args")?,
        allow_host_mounts: fields.list("allow_host_mounts", folder)?,
        mounts: fields.list("mounts", |node| {
            docker_args::mount(node.text()?.trim()).map_err(|why| node.error(why))
        })?,
        caches: fields.list("caches", |node| reference::name(node, names::cache))?,
        environment_variables: inputs_outputs::read_variables(fields.get("environment_variables"))?,
        run_as_submitter: switch("run_as_submitter")?,
        quotas: quotas.collect::<Result<_>>()?,
        network_interface: fields.text("network_interface")?.trim().into(),
        ..ComputeSpec::default()
    })
}

fn read_quota(node: &Node) -> Result<Quota> {
    let fields = Fields::checked(node, "a quota");
    Ok(Quota {
        gpus: fields.read("gpu", grammar::number)?,
        cpus: fields.read("cpu", grammar::number)?,
        runs: fields.read("runs", Node::whole_number)?,
    })
}

fn read_cluster(context: &mut Context, root: &Node) -> Result<ComputeSpec> {
    let fields = Fields::open(context, root, &keys::compute::CLUSTER)?;
    fields.require("type", "amlcompute")?;
    let min_instances = fields
        .read("min_instances", Node::whole_number)?
        .unwrap_or(0);
    let max_instances = fields
        .read("max_instances", Node::whole_number)?
        .unwrap_or(DEFAULT_MAX_INSTANCES);
    if min_instances > max_instances
        && let Some(node) = fields.get("min_instances")
    {
        let error = node.error(format!(
            "min_instances is {min_instances}, but max_instances is {max_instances}"
        ));
        return Err(error.with_hint("raise max_instances, or lower min_instances"));
    }
    let common = read_common(&fields, ComputeType::Cluster)?;
    Ok(ComputeSpec {
        size: fields
            .read("size", |node| read_size(context, node))?
            .unwrap_or(sizes::DEFAULT.into()),
        min_instances,
        max_instances,
        idle_seconds_before_scale_down: fields
            .read("idle_time_before_scale_down", Node::whole_number)?
            .unwrap_or(DEFAULT_IDLE_SECONDS),
        low_priority: is_low_priority(&fields)?,
        provider: fields.text("provider")?,
        ..common
    })
}

pub(crate) fn is_low_priority(fields: &Fields) -> Result<bool> {
    let tier = fields.read("tier", |node| node.choice(&["dedicated", "low_priority"]))?;
    Ok(tier == Some("low_priority"))
}

pub(crate) fn read_size(context: &mut Context, node: &Node) -> Result<String> {
    let size = node.text()?.trim();
    if sizes::capacity(size).is_none() {
        context.warn(node.error(format!(
            "`{size}` is none of Azure's known sizes, so the scheduler must define it"
        )));
    }
    Ok(context.name_for_submit(node, size, names::size))
}
