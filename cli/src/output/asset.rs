//! The JSON of assets. Programs rely on these fields, so they are only ever added to.

use runyard_proto::*;
use runyard_spec::view::summary::{self, data_path};
use serde_json::{Value, json};

use super::json::{optional, time};

pub fn asset(asset: &Asset) -> Value {
    let details = match &asset.spec {
        Some(asset::Spec::Environment(spec)) => environment_spec(spec),
        Some(asset::Spec::Data(data)) => data_spec(asset, data),
        Some(asset::Spec::Model(model)) => filled_from(
            data_spec(asset, model),
            json!({"stage": optional(&asset.stage)}),
        ),
        Some(asset::Spec::Component(component)) => component_spec(component),
        None => json!({}),
    };
    let common = json!({
        "name": asset.name,
        "version": asset.version,
        "id": format!("azureml:{}:{}", asset.name, asset.version),
        "labels": asset.labels,
        "description": optional(&asset.description),
        "tags": asset.tags,
        "properties": asset.properties,
        "created_at": time(asset.created_at),
        "archived": asset.archived,
    });
    filled_from(common, details)
}

/// Adds the fields of `second` that `first` lacks.
fn filled_from(mut first: Value, second: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut first, second) {
        for (key, value) in more {
            fields.entry(key).or_insert(value);
        }
    }
    first
}

fn data_spec(asset: &Asset, data: &DataSpec) -> Value {
    let content = data.content.clone().unwrap_or_default();
    json!({
        "type": data.r#type().name(),
        "path": data_path(&asset.source, Some(&content)),
        "content_hash": optional(content.manifest()),
        "job_name": optional(&asset.run),
    })
}

fn component_spec(component: &ComponentSpec) -> Value {
    let mut definition: Value = serde_json::from_str(&component.definition).unwrap_or_default();
    let mut replace = |pointer: &str, value: Value| {
        if let Some(place) = definition.pointer_mut(pointer) {
            *place = value;
        }
    };
    for (pointer, code) in &component.code {
        replace(pointer, json!({"content_hash": code.manifest()}));
    }
    for (pointer, spec) in &component.environments {
        replace(pointer, environment_spec(spec));
    }
    filled_from(json!({"type": component.r#type}), definition)
}

fn environment_spec(spec: &EnvironmentSpec) -> Value {
    json!(summary::EnvironmentSpec::new(spec))
}
