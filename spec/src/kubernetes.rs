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
/// Of a VM size. A node of that size keeps some of itself for Kubernetes, and must still hold the pod.
const REQUESTED_PART: f64 = 0.75;

pub(crate) fn read(reader: &mut Reader, root: &Node) -> Result<ComputeSpec> {
    let fields = Fields::open(reader, root, &KUBERNETES)?;
    let word = |key| Ok(fields.text(key)?.trim().to_owned());
    let path = |node: &Node| {
        Ok(resolve(&node.place, node.text()?.trim())
            .display()
            .to_string())
    };
    let types = fields
        .read("instance_types", Node::entries)?
        .unwrap_or_default()
        .iter();
    let types = types
        .filter(|it| !it.node.is_null())
        .map(|it| Ok((it.key.clone(), read_type(&it.node)?)));
    let instance_types = types.collect::<Result<_>>()?;
    let namespace = fields.require("namespace", "ml")?;
    let kubernetes = KubernetesSpec {
        namespace: reader.name_for_submit(
            namespace,
            namespace.text()?.trim(),
            names::kubernetes_object,
        ),
        kubeconfig: fields.read("kubeconfig", path)?.unwrap_or_default(),
        context: word("context")?,
        agent_image: fields
            .read("agent_image", |node| reference::name(node, names::image))?
            .unwrap_or_default(),
        build_compute: word("build_compute")?.trim_start_matches("azureml:").into(),
        instance_types,
        volumes: fields.list("volumes", read_volume)?,
        image_pull_secrets: fields.list("image_pull_secrets", |node| {
            reference::name(node, names::kubernetes_object)
        })?,
        service_account: word("service_account")?,
        labels: fields.text_map("labels")?,
        annotations: fields.text_map("annotations")?,
        queue: word("queue")?,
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

/// It is written as the `spec` of Azure's InstanceType resource is.
fn read_type(node: &Node) -> Result<InstanceType> {
    let fields = Fields::checked(node, "an instance type");
    let amounts = |side| {
        let entries = fields
            .get("resources")
            .and_then(|sides| sides.get(side))
            .map(Node::entries)
            .transpose()?;
        let amounts = entries
            .unwrap_or_default()
            .iter()
            .filter(|it| !it.node.is_null())
            .map(|it| {
                let written = it.node.text()?.trim();
                let checked = check_amount(&it.key, written).map_err(|why| it.node.error(why));
                checked.map(|()| (it.key.clone(), written.into()))
            });
        amounts.collect::<Result<_>>()
    };
    let toleration = |node: &Node| {
        let fields = Fields::checked(node, "a toleration");
        let [key, operator, value, effect] =
            ["key", "operator", "value", "effect"].map(|key| fields.text(key));
        Ok(Toleration {
            key: key?,
            operator: operator?,
            value: value?,
            effect: effect?,
        })
    };
    Ok(InstanceType {
        requests: amounts("requests")?,
        limits: amounts("limits")?,
        node_selector: fields.text_map("nodeSelector")?,
        tolerations: fields.list("tolerations", toleration)?,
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
    check_volume(&volume)
        .map(|()| volume)
        .map_err(|why| node.error(why))
}

fn check_volume(Volume { claim, path, .. }: &Volume) -> std::result::Result<(), String> {
    names::kubernetes_object(claim).and(docker_args::check_path(path))?;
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
    is_valid
        .then_some(())
        .ok_or_else(|| format!("`{written}` is no amount of {resource}: write it as {example}"))
}

pub(crate) fn check(spec: &KubernetesSpec) -> std::result::Result<(), String> {
    names::kubernetes_object(&spec.namespace)?;
    spec.volumes.iter().try_for_each(check_volume)?;
    let mut amounts = spec
        .instance_types
        .values()
        .flat_map(|it| it.requests.iter().chain(&it.limits));
    amounts.try_for_each(|(resource, written)| check_amount(resource, written))?;
    (spec.gang_timeout_seconds > 0)
        .then_some(())
        .ok_or("`gang_timeout` is in seconds, and at least 1".into())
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
    let defined = spec
        .instance_types
        .iter()
        .find(|(other, _)| other.eq_ignore_ascii_case(name));
    let mut chosen = match (defined, size.filter(|size| size.memory < u64::MAX)) {
        (Some((_, defined)), _) => defined.clone(),
        (None, Some(size)) => {
            let (cpus, memory) = (
                size.cpus * REQUESTED_PART,
                (size.memory as f64 * REQUESTED_PART) as u64,
            );
            InstanceType {
                requests: amounts(Capacity {
                    cpus,
                    memory,
                    ..size
                }),
                limits: amounts(size),
                ..<_>::default()
            }
        }
        _ if name.eq_ignore_ascii_case(DEFAULT_INSTANCE_TYPE) => InstanceType {
            requests: amounts(Capacity {
                cpus: 0.5,
                memory: 1 << 30,
                gpus: 0,
            }),
            ..<_>::default()
        },
        _ => {
            let known = spec
                .instance_types
                .keys()
                .map(String::as_str)
                .filter(|it| *it != DEFAULT_INSTANCE_TYPE);
            return Err(format!(
                "has no instance type {name}: {}",
                suggest(name, known.chain([DEFAULT_INSTANCE_TYPE]))
            ));
        }
    };
    for side in [&mut chosen.requests, &mut chosen.limits] {
        // A job file's `512m` is MiB, and to Kubernetes it would be half a byte.
        side.extend(amounts(counted(side)));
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

/// The CPUs that it is promised, the memory that it is held to, and its GPUs.
pub fn share_of(instance_type: &InstanceType) -> Capacity {
    let (requests, limits) = (
        counted(&instance_type.requests),
        counted(&instance_type.limits),
    );
    Capacity {
        cpus: if requests.cpus > 0.0 {
            requests.cpus
        } else {
            limits.cpus
        },
        ..limits
    }
}

/// What is absent is 0.
fn counted(side: &BTreeMap<String, String>) -> Capacity {
    Capacity {
        cpus: side
            .get("cpu")
            .and_then(|it| resources::parse_cpus(it))
            .unwrap_or(0.0),
        memory: side
            .get("memory")
            .and_then(|it| text::parse_bytes(it))
            .unwrap_or(0),
        gpus: side.get(GPU).and_then(|it| it.parse().ok()).unwrap_or(0),
    }
}

fn amounts(Capacity { cpus, memory, gpus }: Capacity) -> BTreeMap<String, String> {
    let amounts = [
        (cpus > 0.0).then(|| ("cpu", format!("{:.0}m", cpus * 1000.0))),
        (memory > 0).then(|| ("memory", format!("{}Mi", memory.div_ceil(1 << 20)))),
        (gpus > 0).then(|| (GPU, gpus.to_string())),
    ];
    amounts
        .into_iter()
        .flatten()
        .map(|(resource, amount)| (resource.into(), amount))
        .collect()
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
        let (requests, limits) = (
            pairs(&[("cpu", "2"), (GPU, "1")]),
            pairs(&[("memory", "512m"), ("rdma/hca", "1")]),
        );
        let instance_types = [(
            "gpu".into(),
            InstanceType {
                requests,
                limits,
                ..<_>::default()
            },
        )]
        .into();
        let size = crate::sizes::capacity(&job.instance_type);
        let chosen = instance_type_for(
            &KubernetesSpec {
                instance_types,
                ..<_>::default()
            },
            &job,
            size,
        )?;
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
