//! Kubernetes computes, and what a job's pod asks for there.

use std::collections::BTreeMap;

use runyard_proto::{
    Capacity, ComputeSpec, ComputeType, InstanceType, JobResources, KubernetesSpec, Toleration,
    Volume, pod, text,
};

use crate::{
    compute,
    diagnostic::{Result, suggest},
    docker_args,
    fields::Fields,
    grammar::compute::KUBERNETES,
    names,
    reader::{Reader, resolve},
    reference, resources,
    yaml::Node,
};

const GPU: &str = "nvidia.com/gpu";
const DEFAULT_INSTANCE_TYPE: &str = "defaultinstancetype";
const DEFAULT_MAX_PODS: u32 = 100;
/// Time for an autoscaler to add a node.
const DEFAULT_GANG_TIMEOUT_SECONDS: u32 = 600;
/// The part of a VM size that a pod requests. A node of that size keeps some of itself for Kubernetes, and must still hold the pod.
const REQUESTED_PART: f64 = 0.75;

pub(crate) fn read(reader: &mut Reader, root: &Node) -> Result<ComputeSpec> {
    let fields = Fields::open(reader, root, &KUBERNETES)?;
    let trimmed = |key| Ok(fields.text(key)?.trim().to_owned());
    let path = |node: &Node| {
        Ok(resolve(&node.span, node.text()?.trim())
            .display()
            .to_string())
    };
    let instance_types = fields
        .entries("instance_types")?
        .map(|entry| Ok((entry.key.clone(), read_type(&entry.node)?)))
        .collect::<Result<_>>()?;
    let namespace = fields.require("namespace", "ml")?;
    let kubernetes = KubernetesSpec {
        namespace: reader.name_for_submit(
            namespace,
            namespace.text()?.trim(),
            names::kubernetes_object,
        ),
        kubeconfig: fields.read("kubeconfig", path)?.unwrap_or_default(),
        context: trimmed("context")?,
        agent_image: fields
            .read("agent_image", |node| reference::name(node, names::image))?
            .unwrap_or_default(),
        build_compute: trimmed("build_compute")?
            .trim_start_matches("azureml:")
            .into(),
        instance_types,
        volumes: fields.list("volumes", read_volume)?,
        image_pull_secrets: fields.list("image_pull_secrets", |node| {
            reference::name(node, names::kubernetes_object)
        })?,
        service_account: trimmed("service_account")?,
        labels: fields.text_map("labels")?,
        annotations: fields.text_map("annotations")?,
        queue: trimmed("queue")?,
        gang_timeout_seconds: fields
            .read("gang_timeout", Node::whole_number)?
            .unwrap_or(DEFAULT_GANG_TIMEOUT_SECONDS),
        run_as_user: fields.read("run_as_user", Node::whole_number)?.unwrap_or(0),
    };
    Ok(ComputeSpec {
        kubernetes: Some(kubernetes),
        max_instances: fields
            .read("max_instances", Node::whole_number)?
            .unwrap_or(DEFAULT_MAX_PODS),
        low_priority: compute::is_low_priority(&fields)?,
        ..compute::read_common(&fields, ComputeType::Kubernetes)?
    })
}

/// An instance type is written like the `spec` of Azure's InstanceType resource.
fn read_type(node: &Node) -> Result<InstanceType> {
    let fields = Fields::checked(node, "an instance type");
    Ok(InstanceType {
        requests: read_amounts(node.get_nested("resources", "requests"))?,
        limits: read_amounts(node.get_nested("resources", "limits"))?,
        node_selector: fields.text_map("nodeSelector")?,
        tolerations: fields.list("tolerations", read_toleration)?,
    })
}

fn read_amounts(node: Option<&Node>) -> Result<BTreeMap<String, String>> {
    let mut amounts = BTreeMap::new();
    let Some(node) = node else {
        return Ok(amounts);
    };
    for entry in node.entries()?.iter().filter(|entry| !entry.node.is_null()) {
        let written = entry.node.text()?.trim();
        check_amount(&entry.key, written).map_err(|why| entry.node.error(why))?;
        amounts.insert(entry.key.clone(), written.into());
    }
    Ok(amounts)
}

fn read_toleration(node: &Node) -> Result<Toleration> {
    let fields = Fields::checked(node, "a toleration");
    Ok(Toleration {
        key: fields.text("key")?,
        operator: fields.text("operator")?,
        value: fields.text("value")?,
        effect: fields.text("effect")?,
    })
}

fn read_volume(node: &Node) -> Result<Volume> {
    let volume = match node.text()?.trim().split(':').collect::<Vec<_>>()[..] {
        [claim, path, ref mode @ ..] if matches!(mode, [] | ["ro" | "rw"]) => Volume {
            claim: claim.into(),
            path: path.trim_end_matches('/').into(),
            read_only: mode == ["ro"],
        },
        _ => {
            return Err(node
                .mismatch("a claim and a path")
                .with_hint("write it as `datasets:/data` or `datasets:/data:ro`"));
        }
    };
    check_volume(&volume).map_err(|why| node.error(why))?;
    Ok(volume)
}

fn check_volume(Volume { claim, path, .. }: &Volume) -> std::result::Result<(), String> {
    names::kubernetes_object(claim)?;
    docker_args::check_path(path)?;
    let overlaps =
        |own: &&str| docker_args::is_within(own, path) || docker_args::is_within(path, own);
    match [pod::NODE_FOLDER, pod::SHARED_MOUNT]
        .into_iter()
        .find(overlaps)
    {
        Some(own) => Err(format!(
            "a volume cannot be at {path}, since Runyard has {own}"
        )),
        None => Ok(()),
    }
}

/// Kubernetes itself checks the resources that Runyard does not count.
fn check_amount(resource: &str, written: &str) -> std::result::Result<(), String> {
    let (is_valid, example) = match resource {
        "cpu" => (resources::parse_cpus(written).is_some(), "`2` or `500m`"),
        "memory" => (
            text::parse_bytes(written).is_some_and(|bytes| bytes >= crate::check::MIN_MEMORY),
            "`4Gi`",
        ),
        GPU => (written.parse::<u32>().is_ok(), "`1`"),
        _ => (true, ""),
    };
    if !is_valid {
        return Err(format!(
            "`{written}` is no amount of {resource}: write it as {example}"
        ));
    }
    Ok(())
}

pub(crate) fn check(spec: &KubernetesSpec) -> std::result::Result<(), String> {
    names::kubernetes_object(&spec.namespace)?;
    spec.volumes.iter().try_for_each(check_volume)?;
    for instance_type in spec.instance_types.values() {
        for (resource, written) in instance_type.requests.iter().chain(&instance_type.limits) {
            check_amount(resource, written)?;
        }
    }
    if spec.gang_timeout_seconds == 0 {
        return Err("`gang_timeout` is in seconds, and at least 1".into());
    }
    Ok(())
}

/// A job's instance type, with the job's own figures over it, and amounts as Kubernetes reads them.
/// `size` is what the type's name means as a VM size, if anything.
pub fn instance_type_for(
    spec: &KubernetesSpec,
    job: &JobResources,
    size: Option<Capacity>,
) -> std::result::Result<InstanceType, String> {
    let name = if job.instance_type.is_empty() {
        DEFAULT_INSTANCE_TYPE
    } else {
        &job.instance_type
    };
    let mut chosen = find_instance_type(spec, name, size)?;
    for side in [&mut chosen.requests, &mut chosen.limits] {
        // A job file's `512m` is MiB, and to Kubernetes it would be half a byte.
        side.extend(amounts(capacity_of(side)));
        side.extend(amounts(Capacity {
            cpus: job.cpus,
            memory: job.memory,
            gpus: job.gpus,
        }));
    }
    // Kubernetes wants GPUs as a limit, and takes the request from that.
    if let Some(gpus) = chosen.requests.remove(GPU) {
        chosen.limits.entry(GPU.into()).or_insert(gpus);
    }
    Ok(chosen)
}

/// One of the compute's own types, else a VM size, else the built-in default.
fn find_instance_type(
    spec: &KubernetesSpec,
    name: &str,
    size: Option<Capacity>,
) -> std::result::Result<InstanceType, String> {
    let defined = spec
        .instance_types
        .iter()
        .find(|(other, _)| other.eq_ignore_ascii_case(name));
    if let Some((_, defined)) = defined {
        return Ok(defined.clone());
    }
    if let Some(size) = size
        && size.memory < u64::MAX
    {
        let requested = Capacity {
            cpus: size.cpus * REQUESTED_PART,
            memory: (size.memory as f64 * REQUESTED_PART) as u64,
            ..size
        };
        return Ok(InstanceType {
            requests: amounts(requested),
            limits: amounts(size),
            ..InstanceType::default()
        });
    }
    if name.eq_ignore_ascii_case(DEFAULT_INSTANCE_TYPE) {
        let requested = Capacity {
            cpus: 0.5,
            memory: 1 << 30,
            gpus: 0,
        };
        return Ok(InstanceType {
            requests: amounts(requested),
            ..InstanceType::default()
        });
    }

    let known = spec
        .instance_types
        .keys()
        .map(String::as_str)
        .filter(|known| *known != DEFAULT_INSTANCE_TYPE);
    let hint = suggest(name, known.chain([DEFAULT_INSTANCE_TYPE]));
    Err(format!("has no instance type {name}: {hint}"))
}

/// The CPUs that a pod of this type is promised, the memory that it is limited to, and its GPUs.
pub fn share_of(instance_type: &InstanceType) -> Capacity {
    let requests = capacity_of(&instance_type.requests);
    let limits = capacity_of(&instance_type.limits);
    let cpus = if requests.cpus > 0.0 {
        requests.cpus
    } else {
        limits.cpus
    };
    Capacity { cpus, ..limits }
}

/// An absent resource counts as 0.
fn capacity_of(side: &BTreeMap<String, String>) -> Capacity {
    let amount = |resource| side.get(resource).map(String::as_str);
    Capacity {
        cpus: amount("cpu").and_then(resources::parse_cpus).unwrap_or(0.0),
        memory: amount("memory").and_then(text::parse_bytes).unwrap_or(0),
        gpus: amount(GPU)
            .and_then(|count| count.parse().ok())
            .unwrap_or(0),
    }
}

fn amounts(Capacity { cpus, memory, gpus }: Capacity) -> BTreeMap<String, String> {
    let mut amounts = BTreeMap::new();
    if cpus > 0.0 {
        amounts.insert("cpu".into(), format!("{:.0}m", cpus * 1000.0));
    }
    if memory > 0 {
        amounts.insert("memory".into(), format!("{}Mi", memory.div_ceil(1 << 20)));
    }
    if gpus > 0 {
        amounts.insert(GPU.into(), gpus.to_string());
    }
    amounts
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(job: JobResources) -> std::result::Result<String, String> {
        let pairs = |pairs: &[(&str, &str)]| {
            pairs
                .iter()
                .map(|(a, b)| (a.to_string(), b.to_string()))
                .collect()
        };
        let gpu_type = InstanceType {
            requests: pairs(&[("cpu", "2"), (GPU, "1")]),
            limits: pairs(&[("memory", "512m"), ("rdma/hca", "1")]),
            ..InstanceType::default()
        };
        let spec = KubernetesSpec {
            instance_types: [("gpu".into(), gpu_type)].into(),
            ..KubernetesSpec::default()
        };
        let size = crate::sizes::capacity(&job.instance_type);
        let chosen = instance_type_for(&spec, &job, size)?;
        Ok(format!("{:?} {:?}", chosen.requests, chosen.limits).replace('"', ""))
    }

    fn of_type(name: &str) -> JobResources {
        JobResources {
            instance_type: name.into(),
            ..JobResources::default()
        }
    }

    #[test]
    fn a_type_is_the_computes_own_or_a_vm_size_and_the_jobs_figures_go_over_it() {
        for (job, expected) in [
            (of_type(""), "{cpu: 500m, memory: 1024Mi} {}"),
            (
                of_type("GPU"),
                "{cpu: 2000m} {memory: 512Mi, nvidia.com/gpu: 1, rdma/hca: 1}",
            ),
            (
                JobResources {
                    gpus: 4,
                    cpus: 0.5,
                    ..of_type("gpu")
                },
                "{cpu: 500m} {cpu: 500m, memory: 512Mi, nvidia.com/gpu: 4, rdma/hca: 1}",
            ),
            (
                of_type("Standard_DS3_v2"),
                "{cpu: 3000m, memory: 10752Mi} {cpu: 4000m, memory: 14336Mi}",
            ),
        ] {
            assert_eq!(shown(job).unwrap(), expected);
        }
        assert_eq!(
            shown(of_type("gpus")).unwrap_err(),
            "has no instance type gpus: did you mean `gpu`?"
        );
    }
}
