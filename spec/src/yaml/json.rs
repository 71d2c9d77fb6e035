//! A tree as JSON.

use serde_json::Value as Json;

use super::{Node, ScalarType, Value};

impl Node {
    /// A number that JSON would write otherwise stays text, as typed.
    pub fn to_json(&self) -> Json {
        match &self.value {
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
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Mapping(entries) => entries
                .iter()
                .map(|entry| (entry.key.clone(), entry.node.to_json()))
                .collect(),
        }
    }
}
