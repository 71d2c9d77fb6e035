//! A step's `${{parent.…}}`. Values are put in at once, so they can fill any setting. Data stays bound until it exists.

use std::collections::BTreeMap;

use runyard_proto::{Binding, DataInput, DataType, Input, Output, input};

use crate::{
    diagnostic::{Result, Span, suggest},
    grammar::Context,
    read::{data, fields::Fields, inputs_outputs},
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
            if let Some(path) = bound.entries()?.iter().find(|entry| {
                entry.key == "path" && (entry.node.is_mapping() || entry.node.is_null())
            }) && port.get("path").is_some()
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
        let normal = Node::text_at(&port.span, &format!("${{{{parent.{path}}}}}"));
        match path.split_once('.') {
            Some(("jobs", rest)) if let Some((step, name)) = rest.split_once(".inputs.") => {
                match self
                    .steps
                    .get(step)
                    .and_then(|step| step.get_nested("inputs", name))
                {
                    Some(other) if hops < MAX_HOPS => self.bind_port(other, hops + 1),
                    _ => Err(port
                        .error(format!("the step `{step}` gives no input `{name}`"))
                        .with_hint("bind both to an input of the pipeline")),
                }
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

    /// Fills in a setting. The inputs that its scripts need are added to `for_scripts`.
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
                    span: node.span.clone(),
                })
            }
            Value::Scalar(scalar) if SCRIPTS.contains(&key) => {
                bind_script(&scalar.text, &node.span, for_scripts)
            }
            Value::Scalar(_) => self.fill(node),
        }
    }

    /// Puts values into a scalar. A scalar that holds nothing but an absent input becomes null.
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
            let input = match path.strip_prefix("inputs.") {
                Some(name) => Some(self.input(node, name)?),
                None => None,
            };
            match input {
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
            Node::null_at(&node.span)
        } else {
            Node::text_at(&node.span, &filled)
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

/// Replaces each binding in a script with a reference to a new input of the step, which is added to `inputs`.
fn bind_script(script: &str, span: &Span, inputs: &mut Vec<Entry>) -> Result<Node> {
    let bound = replace_expressions(script, |expression| {
        let Some(name) = expression
            .strip_prefix("parent.")
            .filter(|path| !path.starts_with("outputs."))
        else {
            return Ok(None);
        };
        let key = format!("parent_{}", name.replace('.', "_"));
        let reference = format!("${{{{inputs.{key}}}}}");
        inputs.push(Entry {
            key,
            span: span.clone(),
            node: Node::text_at(span, &format!("${{{{{expression}}}}}")),
        });
        Ok(Some(reference))
    })?;
    Ok(Node::text_at(span, &bound))
}

/// What follows `parent.` in a bound port, which may be the `path` of a mapping.
fn bound_to(port: &Node) -> Option<&str> {
    whole_expression(port.get("path").unwrap_or(port))?.strip_prefix("parent.")
}

/// Null inputs are left out.
pub(super) fn read_inputs(context: &mut Context, step: &Node) -> Result<BTreeMap<String, Input>> {
    step.entries_of("inputs")?
        .iter()
        .filter(|entry| !entry.node.is_null())
        .map(|entry| Ok((entry.key.clone(), read_input(context, &entry.node)?)))
        .collect()
}

fn read_input(context: &mut Context, node: &Node) -> Result<Input> {
    let Some(path) = bound_to(node) else {
        return Ok(Input {
            value: Some(inputs_outputs::read_input(context, node)?),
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

pub(super) fn read_outputs(context: &mut Context, step: &Node) -> Result<BTreeMap<String, Output>> {
    step.entries_of("outputs")?
        .iter()
        .map(|entry| Ok((entry.key.clone(), read_output(context, &entry.node)?)))
        .collect()
}

/// An output with no `type` is left unspecified, for its component or its pipeline to decide.
fn read_output(context: &mut Context, node: &Node) -> Result<Output> {
    let pipeline_output = match bound_to(node) {
        None => "",
        Some(path) => path.strip_prefix("outputs.").ok_or_else(|| {
            node.error("an output can be bound only to one of the pipeline's")
                .with_hint("write `${{parent.outputs.NAME}}`")
        })?,
    };
    let own = if pipeline_output.is_empty() {
        node.clone()
    } else {
        node.without(&["path"])
    };
    let mut output = inputs_outputs::read_output(context, &own)?;
    output.pipeline_output = pipeline_output.into();
    if node.get("type").is_none() {
        output.set_type(DataType::Unspecified);
    }
    Ok(output)
}
