//! A job's inputs, outputs and variables.

use std::collections::BTreeMap;

use runyard_proto::{AssetRef, Content, DataInput, DataType, IfExists, Input, Output, input};

use super::{data, fields::Fields};
use crate::{
    diagnostic::Result,
    grammar::{
        Context,
        keys::command::{AN_INPUT, AN_OUTPUT},
        reference::{self, Reference},
    },
    macros, names, uri,
    yaml::{Node, Value},
};

/// A job's or a step's inputs and outputs.
pub(crate) struct Ports {
    pub inputs: BTreeMap<String, Input>,
    pub outputs: BTreeMap<String, Output>,
}

/// Reads a mapping whose keys follow `rule`.
fn read_each<T>(
    node: Option<&Node>,
    rule: names::Rule,
    mut read: impl FnMut(&Node) -> Result<T>,
) -> Result<BTreeMap<String, T>> {
    let mut all = BTreeMap::new();
    for entry in node.map(Node::entries).transpose()?.unwrap_or_default() {
        rule(&entry.key).map_err(|rule| entry.span.error(rule))?;
        all.insert(entry.key.clone(), read(&entry.node)?);
    }
    Ok(all)
}

pub(crate) fn read_variables(node: Option<&Node>) -> Result<BTreeMap<String, String>> {
    read_each(node, names::variable, |value| {
        Ok(value.scalar()?.for_script())
    })
}

pub(crate) fn read_inputs(
    context: &mut Context,
    node: Option<&Node>,
) -> Result<BTreeMap<String, Input>> {
    read_each(node, names::port, |input| {
        Ok(Input {
            value: Some(read_input(context, input)?),
        })
    })
}

pub(crate) fn read_outputs(
    context: &mut Context,
    node: Option<&Node>,
) -> Result<BTreeMap<String, Output>> {
    read_each(node, names::port, |output| read_output(context, output))
}

pub(crate) fn read_output(context: &mut Context, node: &Node) -> Result<Output> {
    if node.is_null() {
        return Ok(Output {
            r#type: DataType::UriFolder.into(),
            ..Output::default()
        });
    }
    let fields = Fields::open(context, node, &AN_OUTPUT)?;
    let path = fields.text("path")?.trim().to_owned();
    if let Some(node) = fields.get("path")
        && !path.contains("parent.")
        && let Err(why) = uri::for_output(&macros::with_any_time(&path), "run", "output")
    {
        context.refuse_at_submit(node.error(why));
    }
    let mut name_of = |key, rule: names::Rule| {
        fields.read(key, |node| {
            Ok(context.name_for_submit(node, node.text()?.trim(), rule))
        })
    };
    let name = name_of("name", names::asset)?;
    let version = name_of("version", names::version)?;
    if name.is_none()
        && let Some(version) = fields.get("version")
    {
        context.refuse_at_submit(
            version
                .error("an output with a `version` needs a `name`")
                .with_hint("add one"),
        );
    }
    let mode = read_mode(context, &fields, &["rw_mount", "upload", "mount", "direct"])?;
    let if_exists = match fields.read("if_exists", |node| node.choice(&["replace", "merge"]))? {
        None => IfExists::Unspecified,
        Some("replace") => IfExists::Replace,
        Some(_) => IfExists::Merge,
    };
    Ok(Output {
        direct: mode == Some("direct"),
        is_mounted: mode.is_some_and(|mode| mode != "upload"),
        if_exists: if_exists.into(),
        r#type: data::read_type(&fields, &DataType::ALL)?
            .unwrap_or(DataType::UriFolder)
            .into(),
        asset: name.map(|name| AssetRef::new(name, version.unwrap_or_default())),
        path,
        ..Output::default()
    })
}

pub(crate) fn read_input(context: &mut Context, node: &Node) -> Result<input::Value> {
    match &node.value {
        Value::Scalar(scalar) if !node.is_null() => {
            return Ok(input::Value::Literal(scalar.for_script()));
        }
        Value::Mapping(_) => {}
        _ => {
            let error = node.mismatch("a value, or `type` and `path`");
            return Err(error.with_hint("put the value in quotes to pass it as text"));
        }
    }
    let fields = Fields::open(context, node, &AN_INPUT)?;
    if let Some(value) = fields.get("value") {
        return Ok(input::Value::Literal(value.scalar()?.for_script()));
    }
    let modes = [
        "ro_mount",
        "download",
        "direct",
        "eval_mount",
        "eval_download",
    ];
    let direct = read_mode(context, &fields, &modes)? == Some("direct");
    let given_type = data::read_type(&fields, &DataType::ALL)?;
    let data_type = given_type.unwrap_or(DataType::UriFolder);
    let path = fields.require("path", "./data")?;
    let mut input = DataInput {
        r#type: data_type.into(),
        direct,
        ..DataInput::default()
    };
    match reference::read_data(context, path)? {
        Reference::Local(written) => {
            input.content = Some(data::local_data(context, path, written, data_type)?)
        }
        Reference::Uri(uri) => input.content = Some(Content::at_uri(uri)),
        // Left unspecified, the type is the asset's.
        Reference::Asset(asset) => {
            input.asset = Some(asset);
            input.r#type = given_type.unwrap_or_default().into();
        }
        Reference::Remote => {}
    }
    Ok(input::Value::Data(input))
}

fn read_mode(
    context: &mut Context,
    fields: &Fields,
    modes: &[&'static str],
) -> Result<Option<&'static str>> {
    let Some(node) = fields.get("mode").filter(|node| !context.is_binding(node)) else {
        return Ok(None);
    };
    let mode = node.choice(modes)?;
    if mode.starts_with("eval_") {
        context.unsupported(
            &node.span,
            &format!("`mode: {mode}`"),
            "remove the key to get the MLTable's own folder",
        );
    }
    Ok(Some(mode))
}
