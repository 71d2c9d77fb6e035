//! A job's inputs, outputs and variables.

use std::collections::BTreeMap;

use runyard_proto::{DataInput, DataType, Input, Output, input};

use crate::{
    data,
    diagnostic::Result,
    fields::{Fields, Keys},
    names,
    reader::Reader,
    reference::{self, Reference},
    yaml::{Node, Value},
};

const INPUT_KEYS: Keys = Keys {
    unsupported: &["datastore", "path_on_compute"],
    ..Keys::new("an input", &["type", "path", "mode", "value", "description"])
};
const OUTPUT_KEYS: Keys =
    Keys { unsupported: &["path", "name", "version"], ..Keys::new("an output", &["type", "mode", "description"]) };

/// Reads a mapping whose keys follow `rule`.
fn read_each<T>(
    node: Option<&Node>,
    rule: names::Rule,
    mut read: impl FnMut(&Node) -> Result<T>,
) -> Result<BTreeMap<String, T>> {
    let mut all = BTreeMap::new();
    for entry in node.map(Node::entries).transpose()?.unwrap_or_default() {
        rule(&entry.key).map_err(|rule| entry.place.error(rule))?;
        all.insert(entry.key.clone(), read(&entry.node)?);
    }
    Ok(all)
}

pub(crate) fn read_variables(node: Option<&Node>) -> Result<BTreeMap<String, String>> {
    read_each(node, names::variable, |value| Ok(value.scalar()?.for_script()))
}

pub(crate) fn read_inputs(reader: &mut Reader, node: Option<&Node>) -> Result<BTreeMap<String, Input>> {
    read_each(node, names::port, |input| Ok(Input { value: Some(read_input(reader, input)?) }))
}

pub(crate) fn read_outputs(reader: &mut Reader, node: Option<&Node>) -> Result<BTreeMap<String, Output>> {
    read_each(node, names::port, |output| {
        if output.is_null() {
            return Ok(Output { r#type: DataType::UriFolder.into() });
        }
        let fields = Fields::open(reader, output, &OUTPUT_KEYS)?;
        read_mode(reader, &fields, &["rw_mount", "upload", "mount", "direct"])?;
        Ok(Output { r#type: data::read_type(&fields, &DataType::ALL)?.into() })
    })
}

fn read_input(reader: &mut Reader, node: &Node) -> Result<input::Value> {
    match &node.value {
        Value::Scalar(scalar) if !node.is_null() => return Ok(input::Value::Literal(scalar.for_script())),
        Value::Mapping(_) => {}
        _ => {
            let error = node.mismatch("a value, or `type` and `path`");
            return Err(error.with_hint("put the value in quotes to pass it as text"));
        }
    }
    let fields = Fields::open(reader, node, &INPUT_KEYS)?;
    if let Some(value) = fields.get("value") {
        return Ok(input::Value::Literal(value.scalar()?.for_script()));
    }
    read_mode(reader, &fields, &["ro_mount", "download", "direct", "eval_mount", "eval_download"])?;
    let data_type = data::read_type(&fields, &DataType::ALL)?;
    let path = fields.require("path", "./data")?;
    let mut input = DataInput { r#type: data_type.into(), ..DataInput::default() };
    match reference::read(reader, path, data::PATH_HINT)? {
        Reference::Local(written) => input.content = Some(data::local_data(reader, path, written, data_type)?),
        Reference::Asset(asset) => {
            // Left unspecified, the type is the asset's.
            input =
                DataInput { r#type: fields.get("type").map_or(0, |_| input.r#type), asset: Some(asset), content: None };
        }
        Reference::Remote => {}
    }
    Ok(input::Value::Data(input))
}

/// Mounting and downloading look the same to a script. The other modes do not.
fn read_mode(reader: &mut Reader, fields: &Fields, modes: &[&'static str]) -> Result<()> {
    if let Some(node) = fields.get("mode")
        && let mode @ ("direct" | "eval_mount" | "eval_download") = node.choice(modes)?
    {
        reader.unsupported(&node.place, &format!("`mode: {mode}`"), "remove the key to get a path on the node");
    }
    Ok(())
}
