//! A step's `${{parent.…}}`. Values are put in at once, so they can fill any setting. Data stays bound until it exists.

use std::collections::BTreeMap;

use runyard_proto::{Binding, DataInput, DataType, Input, Output, input};

use crate::{
    data,
    diagnostic::{Result, suggest},
    fields::Fields,
    inputs_outputs,
    reader::Reader,
    template::{replace_expressions, whole_expression},
    yaml::{Entry, Node, Value},
};

/// Steps whose inputs name each other's would otherwise never end.
const MAX_HOPS: usize = 32;
/// Texts for a shell, where a value must not be pasted.
const SCRIPTS: [&str; 3] = ["command", "program_arguments", "args"];

/// What a pipeline's steps can refer to.
pub(super) struct Scope<'a> {
    /// `None` is an optional input that was not given.
    pub inputs: BTreeMap<String, Option<Input>>,
    pub steps: &'a Node,
}

impl Scope<'_> {
    /// An inline component is left as it is, since its steps have another parent.
    pub fn bind_step(&self, step: &Node) -> Result<Node> {
        let mut for_scripts = Vec::new();
        let mut bound = step.map_values(|key, node| match key {
            "component" | "trial" => Ok(node.clone()),
            "inputs" | "outputs" => node.map_values(|_, port| self.bind_port(port, 0)),
            _ => self.bind(key, node, &mut for_scripts),
        })?;
        for Entry { key, node, .. } in for_scripts {
            let inputs = bound
                .get("inputs")
                .cloned()
                .unwrap_or_else(|| step.only(&[]));
            bound = bound.with("inputs", inputs.with(&key, self.bind_port(&node, 0)?));
        }
        Ok(bound)
    }

    fn bind_port(&self, port: &Node, hops: usize) -> Result<Node> {
        if port.is_mapping() {
            let mut bound = port.map_values(|key, node| {
                if key == "path" {
                    self.bind_port(node, hops)
                } else {
                    self.fill(node)
                }
            })?;
            // Another step's input may be a mapping itself, and an optional input may be absent.
            if let Some(path) = bound
                .entries()?
                .iter()
                .find(|it| it.key == "path" && (it.node.is_mapping() || it.node.is_null()))
                && port.get("path").is_some()
            {
                bound = path.node.clone();
            }
            return Ok(bound);
        }
        let Some(expression) = whole_expression(port) else {
            return self.fill(port);
        };
        // Older files leave `parent.` out.
        let path = expression.strip_prefix("parent.").unwrap_or(expression);
        let normal = Node::text_at(&port.place, &format!("${{{{parent.{path}}}}}"));
        match path.split_once('.') {
            Some(("jobs", rest)) if let Some((step, name)) = rest.split_once(".inputs.") => {
                let other = self
                    .steps
                    .get(step)
                    .and_then(|step| step.get("inputs")?.get(name))
                    .filter(|_| hops < MAX_HOPS);
                let missing = || {
                    port.error(format!("the step `{step}` gives no input `{name}`"))
                        .with_hint("bind both to an input of the pipeline")
                };
                self.bind_port(other.ok_or_else(missing)?, hops + 1)
            }
            Some(("jobs" | "outputs", _)) => Ok(normal),
            Some(("inputs", name))
                if self
                    .input(port, name)?
                    .is_some_and(|input| input.data().is_some()) =>
            {
                Ok(normal)
            }
            Some(("inputs", _)) => self.fill(&normal),
            _ => self.fill(port),
        }
    }

    /// A binding in a script becomes one more input, which is added to `for_scripts`.
    fn bind(&self, key: &str, node: &Node, for_scripts: &mut Vec<Entry>) -> Result<Node> {
        match &node.value {
            Value::Mapping(_) => node.map_values(|key, node| self.bind(key, node, for_scripts)),
            Value::List(items) => {
                let items = items
                    .iter()
                    .map(|item| self.bind("", item, for_scripts))
                    .collect::<Result<_>>()?;
                Ok(Node {
                    value: Value::List(items),
                    place: node.place.clone(),
                })
            }
            Value::Scalar(scalar) if SCRIPTS.contains(&key) => {
                let as_input = |expression: &str| {
                    let Some(name) = expression
                        .strip_prefix("parent.")
                        .filter(|path| !path.starts_with("outputs."))
                    else {
                        return Ok(None);
                    };
                    let (key, place) = (
                        format!("parent_{}", name.replace('.', "_")),
                        node.place.clone(),
                    );
                    for_scripts.push(Entry {
                        node: Node::text_at(&place, &format!("${{{{{expression}}}}}")),
                        key: key.clone(),
                        place,
                    });
                    Ok(Some(format!("${{{{inputs.{key}}}}}")))
                };
                Ok(Node::text_at(
                    &node.place,
                    &replace_expressions(&scalar.text, as_input)?,
                ))
            }
            Value::Scalar(_) => self.fill(node),
        }
    }

    /// Puts values into a scalar. One that is only an absent input becomes null.
    pub fn fill(&self, node: &Node) -> Result<Node> {
        let Some(text) = node
            .text()
            .ok()
            .filter(|text| text.contains("${{") && text.contains("parent."))
        else {
            return Ok(node.clone());
        };
        let mut is_absent = false;
        let filled = replace_expressions(text, |expression| {
            let Some(path) = expression.strip_prefix("parent.") else {
                return Ok(None);
            };
            match path
                .strip_prefix("inputs.")
                .map(|name| self.input(node, name))
                .transpose()?
            {
                Some(Some(Input {
                    value: Some(input::Value::Literal(value)),
                })) => Ok(Some(value.clone())),
                Some(None) => {
                    is_absent = true;
                    Ok(Some(String::new()))
                }
                _ => Err(node
                    .error(format!(
                        "`{expression}` is not a value, so it cannot stand here"
                    ))
                    .with_hint("bind it to an input or output of the step, and use that")),
            }
        })?;
        Ok(if is_absent && filled.trim().is_empty() {
            Node::null_at(&node.place)
        } else {
            Node::text_at(&node.place, &filled)
        })
    }

    fn input(&self, node: &Node, name: &str) -> Result<Option<&Input>> {
        let unknown = || {
            node.error(format!("the pipeline has no input `{name}`"))
                .with_hint(suggest(name, self.inputs.keys().map(String::as_str)))
        };
        self.inputs
            .get(name)
            .map(Option::as_ref)
            .ok_or_else(unknown)
    }
}

/// What follows `parent.` in a bound port, which may be the `path` of a mapping.
fn bound_to(port: &Node) -> Option<&str> {
    whole_expression(port.get("path").unwrap_or(port))?.strip_prefix("parent.")
}

/// Those that are null are left out.
pub(super) fn read_inputs(
    reader: &mut Reader,
    node: Option<&Node>,
) -> Result<BTreeMap<String, Input>> {
    let entries = node
        .map(Node::entries)
        .transpose()?
        .unwrap_or_default()
        .iter()
        .filter(|entry| !entry.node.is_null());
    entries
        .map(|entry| Ok((entry.key.clone(), read_input(reader, &entry.node)?)))
        .collect()
}

fn read_input(reader: &mut Reader, node: &Node) -> Result<Input> {
    let Some(path) = bound_to(node) else {
        return Ok(Input {
            value: Some(inputs_outputs::read_input(reader, node)?),
        });
    };
    let (step, port) = match path.split_once('.') {
        Some(("inputs", name)) => ("", name),
        Some(("jobs", rest)) if let Some(output) = rest.split_once(".outputs.") => output,
        _ => {
            let hint = "write `${{parent.inputs.NAME}}` or `${{parent.jobs.STEP.outputs.NAME}}`";
            return Err(node
                .error(format!("an input cannot be bound to `{path}`"))
                .with_hint(hint));
        }
    };
    let fields = Fields::checked(node, "an input");
    Ok(Input::from(DataInput {
        r#type: data::read_type(&fields, &DataType::ALL)?
            .unwrap_or_default()
            .into(),
        direct: fields.text("mode")?.eq_ignore_ascii_case("direct"),
        binding: Some(Binding {
            step: step.into(),
            port: port.into(),
        }),
        ..DataInput::default()
    }))
}

/// One that names no type has none yet.
pub(super) fn read_outputs(
    reader: &mut Reader,
    node: Option<&Node>,
) -> Result<BTreeMap<String, Output>> {
    let mut read = |node: &Node| {
        let pipeline_output = match bound_to(node).map(|path| path.strip_prefix("outputs.")) {
            Some(None) => {
                return Err(node
                    .error("an output can be bound only to one of the pipeline's")
                    .with_hint("write `${{parent.outputs.NAME}}`"));
            }
            bound => bound.flatten().unwrap_or_default().to_owned(),
        };
        let own = if pipeline_output.is_empty() {
            node.clone()
        } else {
            node.without(&["path"])
        };
        let output = inputs_outputs::read_output(reader, &own)?;
        Ok(Output {
            r#type: if node.get("type").is_some() {
                output.r#type
            } else {
                0
            },
            pipeline_output,
            ..output
        })
    };
    node.map(Node::entries)
        .transpose()?
        .unwrap_or_default()
        .iter()
        .map(|entry| Ok((entry.key.clone(), read(&entry.node)?)))
        .collect()
}
