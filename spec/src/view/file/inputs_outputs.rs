//! A job's `inputs` and `outputs`.

use std::collections::BTreeMap;

use runyard_proto::{self as proto, IfExists};
use serde::Serialize;

use super::location;
use crate::view::shared::non_empty;

#[derive(Serialize)]
pub(super) struct Ports<'a> {
    pub inputs: Inputs<'a>,
    outputs: BTreeMap<&'a str, Output<'a>>,
}

pub(super) type Inputs<'a> = BTreeMap<&'a str, Option<Input<'a>>>;

impl<'a> Ports<'a> {
    pub fn new(
        inputs: &'a BTreeMap<String, proto::Input>,
        outputs: &'a BTreeMap<String, proto::Output>,
    ) -> Self {
        Self {
            inputs: inputs
                .iter()
                .map(|(name, input)| (name.as_str(), Input::new(input)))
                .collect(),
            outputs: outputs
                .iter()
                .map(|(name, output)| (name.as_str(), Output::new(output)))
                .collect(),
        }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Input<'a> {
    Literal(&'a str),
    Binding(String),
    Data {
        r#type: &'static str,
        path: Option<String>,
        mode: Option<&'static str>,
    },
}

impl<'a> Input<'a> {
    fn new(input: &'a proto::Input) -> Option<Self> {
        Some(match input.value.as_ref()? {
            proto::input::Value::Literal(text) => Self::Literal(text),
            proto::input::Value::Data(data) => match &data.binding {
                Some(binding) => Self::binding(binding),
                None => Self::data(data),
            },
        })
    }

    fn binding(proto::Binding { step, port }: &proto::Binding) -> Self {
        Self::Binding(if step.is_empty() {
            expression(&format!("parent.inputs.{port}"))
        } else {
            expression(&format!("parent.jobs.{step}.outputs.{port}"))
        })
    }

    fn data(data: &proto::DataInput) -> Self {
        let path = match &data.asset {
            Some(asset) => Some(format!("azureml:{asset}")),
            None if data.source.is_empty() => location(data.content.as_ref()),
            None => Some(data.source.clone()),
        };
        Self::Data {
            r#type: data.r#type().name(),
            path,
            mode: data.direct.then_some("direct"),
        }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum Output<'a> {
    Binding(String),
    Data {
        r#type: &'static str,
        path: Option<&'a str>,
        mode: Option<&'static str>,
        if_exists: Option<&'static str>,
        name: Option<&'a str>,
        version: Option<&'a str>,
    },
}

impl<'a> Output<'a> {
    fn new(output: &'a proto::Output) -> Self {
        if let Some(port) = non_empty(&output.pipeline_output) {
            return Self::Binding(expression(&format!("parent.outputs.{port}")));
        }
        let asset = output.asset.as_ref();
        Self::Data {
            r#type: output.r#type().name(),
            path: non_empty(&output.path),
            mode: output.is_mounted.then_some("rw_mount"),
            if_exists: match output.if_exists() {
                IfExists::Unspecified => None,
                IfExists::Replace => Some("replace"),
                IfExists::Merge => Some("merge"),
            },
            name: asset.and_then(|asset| non_empty(&asset.name)),
            version: asset.and_then(|asset| non_empty(&asset.version)),
        }
    }
}

/// `inputs.data` becomes `${{inputs.data}}`.
pub(super) fn expression(inside: &str) -> String {
    format!("${{{{{inside}}}}}")
}
