//! Compute files.

use runyard_proto::ComputeSpec;

use crate::{
    diagnostic::Result,
    fields::{Fields, Keys},
    names,
    reader::Reader,
    reference, sizes,
    yaml::Node,
};

const KEYS: Keys = Keys {
    azure_only: &[
        "location",
        "resource_id",
        "identity",
        "network_settings",
        "ssh_public_access_enabled",
        "ssh_settings",
        "enable_node_public_ip",
    ],
    ..Keys::new(
        "a cluster",
        &[
            "name",
            "type",
            "description",
            "tags",
            "size",
            "min_instances",
            "max_instances",
            "idle_time_before_scale_down",
            "tier",
            "provider",
            "allow_host_environment",
        ],
    )
};

const TYPES: &[&str] = &["amlcompute", "computeinstance", "kubernetes", "virtualmachine", "synapsespark", "attached"];
const DEFAULT_MAX_INSTANCES: u32 = 4;
const DEFAULT_IDLE_SECONDS: u64 = 120;

pub(crate) fn read(reader: &mut Reader, root: &Node) -> Result<ComputeSpec> {
    if let Some(node) = root.get("type")
        && let other = node.choice(TYPES)?
        && other != "amlcompute"
    {
        return Err(node.error(format!("Runyard cannot read `{other}` computes yet")).with_hint("use `amlcompute`"));
    }
    let fields = Fields::open(reader, root, &KEYS)?;
    fields.require("type", "amlcompute")?;
    let min_instances = fields.read("min_instances", Node::whole_number)?.unwrap_or(0);
    let max_instances = fields.read("max_instances", Node::whole_number)?.unwrap_or(DEFAULT_MAX_INSTANCES);
    if let Some(node) = fields.get("min_instances").filter(|_| min_instances > max_instances) {
        let error = node.error(format!("min_instances is {min_instances}, but max_instances is {max_instances}"));
        return Err(error.with_hint("raise max_instances, or lower min_instances"));
    }
    Ok(ComputeSpec {
        name: reference::name(fields.require("name", "cpu-cluster")?, names::compute)?,
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        size: fields.read("size", |node| read_size(reader, node))?.unwrap_or(sizes::DEFAULT.into()),
        min_instances,
        max_instances,
        idle_seconds_before_scale_down: fields
            .read("idle_time_before_scale_down", Node::whole_number)?
            .unwrap_or(DEFAULT_IDLE_SECONDS),
        low_priority: fields.read("tier", |node| node.choice(&["dedicated", "low_priority"]))? == Some("low_priority"),
        provider: fields.text("provider")?,
        allow_host_environment: fields.read("allow_host_environment", Node::boolean)?.unwrap_or(false),
    })
}

pub(crate) fn read_size(reader: &mut Reader, node: &Node) -> Result<String> {
    let size = node.text()?.trim();
    if sizes::capacity(size).is_none() {
        reader.unsupported(&node.place, &format!("the size `{size}`"), sizes::HINT);
    }
    Ok(size.into())
}
