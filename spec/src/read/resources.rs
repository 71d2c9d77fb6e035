//! A job's `resources`.

use runyard_proto::{DockerOptions, JobResources};

use super::{compute, fields::Fields};
use crate::{
    check,
    diagnostic::Result,
    docker_args,
    grammar::{Context, Shape, keys::command::JOB_RESOURCES},
    kubernetes::parse_cpus,
    yaml::{Node, Value},
};

pub(crate) fn read(context: &mut Context, node: &Node, serverless: bool) -> Result<JobResources> {
    let fields = Fields::open(context, node, &JOB_RESOURCES)?;
    let (gpus, gpu_thousandths) = fields.read("gpu", read_gpus)?.unwrap_or_default();
    let instance_type = fields
        .get("instance_type")
        .map(|node| read_type(context, node, serverless));
    let (docker, shm_size) = fields
        .read("docker_args", |node| read_docker_args(context, node))?
        .unwrap_or_default();
    Ok(JobResources {
        docker: (docker != DockerOptions::default()).then_some(docker),
        cpus: fields.read("cpu", read_cpus)?.unwrap_or(0.0),
        memory: fields
            .read("memory", |node| read_bytes(node, check::MIN_MEMORY))?
            .unwrap_or(0),
        gpus,
        gpu_thousandths,
        gpu_model: fields.text("gpu_model")?.trim().into(),
        gpu_memory: fields
            .read("gpu_memory", |node| read_bytes(node, check::MIN_MEMORY))?
            .unwrap_or(0),
        instance_count: fields
            .read("instance_count", read_node_count)?
            .filter(|count| *count > 1)
            .unwrap_or(0),
        instance_type: instance_type.transpose()?.unwrap_or_default(),
        shm_size: fields
            .read("shm_size", |node| read_bytes(node, 4096))?
            .or(shm_size)
            .unwrap_or(0),
    })
}

/// A Kubernetes compute names its own types, and any other compute ignores the key.
pub(crate) fn read_type(context: &mut Context, node: &Node, serverless: bool) -> Result<String> {
    if serverless {
        compute::read_size(context, node)
    } else {
        Ok(node.text()?.trim().into())
    }
}

/// Checks the `resources` of a step, a trial or a deployment, where a binding can stand for any value.
pub(crate) fn check(context: &mut Context, node: &Node) -> Result<()> {
    let is_used = |name: &str| {
        JOB_RESOURCES.keys().any(|key| {
            key.name == name && !matches!(key.shape, Shape::AzureOnly | Shape::Unsupported)
        })
    };
    let known = node
        .entries()?
        .iter()
        .filter(|entry| !context.is_binding(&entry.node) || !is_used(&entry.key));
    let known = Node {
        value: Value::Mapping(known.cloned().collect()),
        span: node.span.clone(),
    };
    // Whether the owner can have several nodes depends on its type.
    if let Some(count) = known.get("instance_count") {
        count.whole_number::<u32>()?;
    }
    read(context, &known.without(&["instance_count"]), false)?;
    Ok(())
}

/// A line, or a list of lines. Azure's loader does not look inside.
fn read_docker_args(context: &mut Context, node: &Node) -> Result<(DockerOptions, Option<u64>)> {
    let lines = node
        .one_or_more()
        .iter()
        .map(Node::text)
        .collect::<Result<Vec<_>>>()?;
    let parsed = match shlex::split(&lines.join(" ")) {
        Some(words) => docker_args::parse(words),
        None => Err("`docker_args` has a quote that is never closed".into()),
    };
    match parsed {
        Ok(parsed) => Ok(parsed),
        Err(why) => {
            context.refuse_at_submit(node.error(why));
            Ok((DockerOptions::default(), None))
        }
    }
}

fn read_node_count(node: &Node) -> Result<u32> {
    match node.whole_number()? {
        0 => Err(node
            .error("a job needs at least one node")
            .with_hint("use `instance_count: 1`")),
        count => Ok(count),
    }
}

/// Returns the number of GPUs and, for a fraction of one, its thousandths.
fn read_gpus(node: &Node) -> Result<(u32, u32)> {
    match node.text()?.trim().parse::<f64>() {
        Ok(part @ 0.001..1.0) => Ok((1, (part * 1000.0 + 1e-6) as u32)),
        Ok(number) if number.fract() != 0.0 => Err(node
            .mismatch("a whole number of GPUs, or a fraction of one")
            .with_hint("write it as `2` or `0.5`")),
        _ => Ok((node.whole_number()?, 0)),
    }
}

fn read_cpus(node: &Node) -> Result<f64> {
    parse_cpus(node.text()?.trim()).ok_or_else(|| {
        node.mismatch(&format!("a number of CPUs, at least {}", check::MIN_CPUS))
            .with_hint("write it as `2`, `0.5` or `500m`")
    })
}

fn read_bytes(node: &Node, min: u64) -> Result<u64> {
    let expected = || format!("a size of at least {}", runyard_text::bytes(min));
    let bytes = runyard_text::parse_bytes(node.text()?).filter(|bytes| *bytes >= min);
    bytes.ok_or_else(|| {
        node.mismatch(&expected())
            .with_hint("give a unit, as in `512m`, `4Gi` or `4GB`")
    })
}
