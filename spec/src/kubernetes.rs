//! What a job's pod asks for on a Kubernetes compute.

use std::collections::BTreeMap;

use runyard_proto::{Capacity, InstanceType, JobResources, KubernetesSpec};
use runyard_text as text;

use crate::{check, diagnostic::suggest};

pub(crate) const GPU: &str = "nvidia.com/gpu";
const DEFAULT_INSTANCE_TYPE: &str = "defaultinstancetype";
/// The part of a VM size that a pod requests. A node of that size keeps some of itself for Kubernetes, and must still
/// hold the pod.
const REQUESTED_PART: f64 = 0.75;

/// A job's instance type, with the job's own figures over it, and amounts as Kubernetes reads them.
/// `size` is what the type's name means as a VM size, if anything.
pub fn instance_type_for(
    spec: &KubernetesSpec,
    job: &JobResources,
    size: Option<Capacity>,
) -> Result<InstanceType, String> {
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
) -> Result<InstanceType, String> {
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

/// `2`, `0.5`, or `500m` as in Kubernetes.
pub(crate) fn parse_cpus(text: &str) -> Option<f64> {
    let (number, scale) = text
        .strip_suffix('m')
        .map_or((text, 1.0), |millis| (millis, 1000.0));
    let cpus = number.parse::<f64>().ok()? / scale;
    (cpus.is_finite() && cpus >= check::MIN_CPUS).then_some(cpus)
}

/// An absent resource counts as 0.
fn capacity_of(side: &BTreeMap<String, String>) -> Capacity {
    let amount = |resource| side.get(resource).map(String::as_str);
    Capacity {
        cpus: amount("cpu").and_then(parse_cpus).unwrap_or(0.0),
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

    fn shown(job: JobResources) -> Result<String, String> {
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
