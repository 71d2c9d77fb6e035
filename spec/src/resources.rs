//! A job's `resources`.

use runyard_proto::JobResources;

use crate::{
    check, compute,
    diagnostic::Result,
    fields::{Fields, Keys},
    reader::Reader,
    yaml::Node,
};

const KEYS: Keys = Keys {
    azure_only: &["locations", "properties"],
    unsupported: &["docker_args", "max_instance_count"],
    ..Keys::new("`resources`", &["cpu", "memory", "gpu", "instance_count", "instance_type", "shm_size"])
};

/// `instance_type` only counts where the job is `serverless`.
pub(crate) fn read(reader: &mut Reader, node: &Node, serverless: bool) -> Result<JobResources> {
    let fields = Fields::open(reader, node, &KEYS)?;
    if let Some(count) = fields.get("instance_count") {
        match count.whole_number::<u32>()? {
            0 => return Err(count.error("a job needs at least one node").with_hint("use `instance_count: 1`")),
            1 => {}
            _ => reader.unsupported(&count.place, "a job on several nodes", "use `instance_count: 1`"),
        }
    }
    let instance_type = fields.get("instance_type").filter(|_| serverless).map(|node| compute::read_size(reader, node));
    Ok(JobResources {
        cpus: fields.read("cpu", read_cpus)?.unwrap_or(0.0),
        memory: fields.read("memory", |node| read_bytes(node, check::MIN_MEMORY))?.unwrap_or(0),
        gpus: fields.read("gpu", Node::whole_number)?.unwrap_or(0),
        instance_type: instance_type.transpose()?.unwrap_or_default(),
        shm_size: fields.read("shm_size", |node| read_bytes(node, 4096))?.unwrap_or(0),
    })
}

/// `2`, `0.5`, or `500m` as in Kubernetes.
fn read_cpus(node: &Node) -> Result<f64> {
    let text = node.text()?.trim();
    let (number, scale) = text.strip_suffix('m').map_or((text, 1.0), |millis| (millis, 1000.0));
    let cpus = number.parse::<f64>().ok().map(|number| number / scale);
    cpus.filter(|cpus| cpus.is_finite() && *cpus >= check::MIN_CPUS).ok_or_else(|| {
        node.mismatch(&format!("a number of CPUs, at least {}", check::MIN_CPUS))
            .with_hint("write it as `2`, `0.5` or `500m`")
    })
}

fn read_bytes(node: &Node, least: u64) -> Result<u64> {
    let expected = || format!("a size of at least {}", runyard_proto::text::bytes(least));
    let bytes = parse_bytes(node.text()?).filter(|bytes| *bytes >= least);
    bytes.ok_or_else(|| node.mismatch(&expected()).with_hint("give a unit, as in `512m`, `4Gi` or `4GB`"))
}

/// Every unit is base 1024, however it is spelt.
fn parse_bytes(text: &str) -> Option<u64> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"].iter().position(|prefix| {
        unit.strip_prefix(prefix)
            .is_some_and(|rest| matches!(rest, "" | "b") || (!prefix.is_empty() && matches!(rest, "i" | "ib")))
    })?;
    let bytes = number.trim().parse::<f64>().ok()? * 1024f64.powi(power as i32);
    (bytes >= 0.0).then_some(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::parse_bytes;

    #[test]
    fn every_spelling_of_a_unit_is_base_1024() {
        for text in ["64m", "64Mi", "64MB", "64 MiB", "65536k", "0.0625g", "67108864"] {
            assert_eq!(parse_bytes(text), Some(64 << 20), "{text}");
        }
        for text in ["", "m", "64x", "-1g", "1,5g", "64i"] {
            assert_eq!(parse_bytes(text), None, "{text}");
        }
    }
}
