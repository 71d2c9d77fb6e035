//! Component files, as assets that need nothing on the client's disk.

use runyard_proto::{Asset, ComponentSpec, asset};
use serde_json::{Map, Value as Json};

use crate::{
    data,
    diagnostic::Result,
    environment,
    fields::Fields,
    grammar, job,
    reader::Reader,
    reference::{self, Reference},
    yaml::{Node, ScalarType, Value},
};

/// The author chooses the names under these keys, so a `code` or an `environment` there is not special.
const FREE_FORM: [&str; 8] = [
    "inputs",
    "outputs",
    "tags",
    "properties",
    "environment_variables",
    "conf",
    "search_space",
    "settings",
];

/// These describe the asset, and are left out of the component's definition.
const ASSET_KEYS: [&str; 6] = [
    "$schema",
    "name",
    "version",
    "description",
    "tags",
    "properties",
];

pub(crate) fn read(reader: &mut Reader, root: &Node) -> Result<Asset> {
    let type_name = grammar::check_component(reader, root)?;
    let spec = read_spec(reader, root, type_name)?;
    let fields = Fields::checked(root, "a component");
    data::asset_of(&fields, asset::Spec::Component(spec))
}

/// For a component that the grammar has accepted.
pub(crate) fn read_spec(
    reader: &mut Reader,
    root: &Node,
    type_name: &str,
) -> Result<ComponentSpec> {
    let mut spec = ComponentSpec {
        r#type: type_name.into(),
        ..ComponentSpec::default()
    };
    // The grammar has already reported every warning, so this pass's are discarded.
    let mut quiet = Reader::new(reader.paths);
    let mut definition = quiet.with_bindings(|quiet| gather(quiet, root, "", &mut spec))?;
    if let Some(keys) = definition.as_object_mut() {
        keys.retain(|key, _| !ASSET_KEYS.contains(&key.as_str()));
    }
    spec.definition = definition.to_string();
    if let Some(includes) = root.get("additional_includes") {
        reader.unsupported(
            &includes.span,
            "`additional_includes`",
            "copy them into the folder that `code` names",
        );
    }
    Ok(spec)
}

/// Converts the node to JSON, and moves its code and environments into `spec`, by their JSON pointers.
fn gather(
    reader: &mut Reader,
    node: &Node,
    pointer: &str,
    spec: &mut ComponentSpec,
) -> Result<Json> {
    let Value::Mapping(entries) = &node.value else {
        return Ok(json(node));
    };
    let mut keys = Map::new();
    for entry in entries {
        let node = &entry.node;
        let escaped_key = entry.key.replace('~', "~0").replace('/', "~1");
        let inner = format!("{pointer}/{escaped_key}");
        let value = match entry.key.as_str() {
            _ if node.is_null() || reader.is_binding(node) => json(node),
            _ if pointer.ends_with("/jobs") => gather(reader, node, &inner, spec)?,
            key if FREE_FORM.contains(&key) => json(node),
            "code" if let Some(code) = job::read_code(reader, node)? => {
                spec.code.insert(inner, code);
                Json::Null
            }
            "environment"
                if let Some(environment) = environment::read_for_job(reader, node)?.spec =>
            {
                spec.environments.insert(inner, environment);
                Json::Null
            }
            "component" | "trial"
                if !node.is_mapping()
                    && matches!(reference::read(reader, node, "")?, Reference::Local(_)) =>
            {
                reader.within_file(node, |reader, file| gather(reader, file, &inner, spec))?
            }
            _ => gather(reader, node, &inner, spec)?,
        };
        keys.insert(entry.key.clone(), value);
    }
    Ok(keys.into())
}

/// A number that JSON would write otherwise stays text, as typed.
pub(crate) fn json(node: &Node) -> Json {
    match &node.value {
        Value::Scalar(scalar) => match scalar.r#type() {
            ScalarType::Null => Json::Null,
            ScalarType::Boolean(value) => value.into(),
            ScalarType::Text => match scalar.text.parse::<serde_json::Number>() {
                Ok(number) if scalar.plain && number.to_string() == scalar.text => {
                    Json::Number(number)
                }
                _ => Json::String(scalar.text.clone()),
            },
        },
        Value::List(items) => items.iter().map(json).collect(),
        Value::Mapping(entries) => entries
            .iter()
            .map(|entry| (entry.key.clone(), json(&entry.node)))
            .collect(),
    }
}
