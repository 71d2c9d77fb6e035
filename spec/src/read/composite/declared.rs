//! Fitting what a step gives to what its component declares.

use runyard_proto::{DataType, Input, input};

use super::{binding, decimal, flag};
use crate::{
    diagnostic::{Result, suggest},
    grammar::{Context, number},
    read::{
        inputs_outputs::{self, Ports},
        slips,
    },
    yaml::{Entry, Node},
};

const VALUE_TYPES: [&str; 4] = ["string", "integer", "number", "boolean"];

/// Reads a step's inputs and outputs, with the component's defaults and types. The inputs that a sweep has `searched`
/// need no value.
pub(super) fn read_ports(
    context: &mut Context,
    step: &Node,
    component: Option<&Node>,
    searched: &[&str],
) -> Result<Ports> {
    let mut inputs = binding::read_inputs(context, step)?;
    let mut outputs = binding::read_outputs(context, step)?;
    let Some(component) = component else {
        return Ok(Ports { inputs, outputs });
    };
    slips::check_expressions(context, component, false);
    check_all_declared(step, component, "inputs")?;
    check_all_declared(step, component, "outputs")?;

    inputs.retain(|name, _| !searched.contains(&name.as_str()));
    for declared in component.entries_of("inputs")? {
        let name = &declared.key;
        if searched.contains(&name.as_str()) {
            continue;
        }
        if let Some(input) = inputs.get_mut(name)
            && let Some(given) = step.get_nested("inputs", name)
        {
            fit(input, name, given, &declared.node)?;
        } else if let Some(default) = default_input(context, step, declared)? {
            inputs.insert(name.clone(), default);
        }
    }

    for declared in component.entries_of("outputs")? {
        let output = outputs.entry(declared.key.clone()).or_default();
        if let Some(data_type) = data_type(&declared.node) {
            output.set_type(data_type);
        }
    }
    Ok(Ports { inputs, outputs })
}

/// `side` is `inputs` or `outputs`.
fn check_all_declared(step: &Node, component: &Node, side: &str) -> Result<()> {
    let declared = component.entries_of(side).unwrap_or_default();
    let names = || declared.iter().map(|entry| entry.key.as_str());
    for Entry { key, span, .. } in step.entries_of(side)? {
        if !names().any(|name| name == key) {
            let error = span.error(format!("`{key}` is not among the component's {side}"));
            return Err(error.with_hint(suggest(key, names())));
        }
    }
    Ok(())
}

/// The value of an input that the step does not give. `None` if the input is optional and has no default.
fn default_input(context: &mut Context, step: &Node, declared: &Entry) -> Result<Option<Input>> {
    let Entry {
        key: name, node, ..
    } = declared;
    match node.get("default") {
        Some(default) if takes_value(node) => {
            Ok(Some(Input::literal(default.scalar()?.for_script())))
        }
        Some(default) => {
            let written = node.only(&["type"]).with("path", default.clone());
            let data = inputs_outputs::read_input(context, &written)?;
            Ok(Some(Input { value: Some(data) }))
        }
        None if flag(Some(node), "optional")? == Some(true) => Ok(None),
        None => {
            let error = step.error(format!("the component needs the input `{name}`"));
            Err(error.with_hint(format!(
                "add `{name}: …` under `inputs`, or make it `optional`"
            )))
        }
    }
}

fn type_of(declared: &Node) -> String {
    declared
        .get("type")
        .and_then(|name| name.text().ok())
        .unwrap_or_default()
        .trim()
        .to_lowercase()
}

fn takes_value(declared: &Node) -> bool {
    VALUE_TYPES.contains(&type_of(declared).as_str())
}

fn data_type(declared: &Node) -> Option<DataType> {
    DataType::ALL
        .into_iter()
        .find(|known| known.name() == type_of(declared))
}

fn fit(input: &mut Input, name: &str, given: &Node, declared: &Node) -> Result<()> {
    let wanted = type_of(declared);
    match (&mut input.value, takes_value(declared)) {
        (Some(input::Value::Literal(value)), true) => {
            check_value(&Node::text_at(&given.span, value), name, declared)
        }
        (Some(input::Value::Data(data)), false) => {
            if data.binding.is_some() && data.r#type() == DataType::Unspecified {
                data.r#type = data_type(declared).unwrap_or_default().into();
            }
            Ok(())
        }
        (_, true) => Err(given
            .error(format!(
                "the component's input `{name}` is a {wanted}, but this is data"
            ))
            .with_hint("give a value")),
        (_, false) => {
            let error = given.error(format!(
                "the component's input `{name}` is a {wanted}, but this is a value"
            ));
            Err(error.with_hint(format!(
                "write `{{type: {wanted}, path: …}}`, or bind it to data"
            )))
        }
    }
}

fn check_value(value: &Node, name: &str, declared: &Node) -> Result<()> {
    let refuse =
        |what: String| Err(value.mismatch(&format!("{what} for the component's input `{name}`")));
    let text = value.text()?;
    let amount = number(value).ok();
    match type_of(declared).as_str() {
        "integer" if value.whole_number::<i128>().is_err() => return refuse("an integer".into()),
        "number" if amount.is_none() => return refuse("a number".into()),
        "boolean" if value.boolean().is_err() => return refuse("true or false".into()),
        _ => {}
    }

    let min = decimal(Some(declared), "min")?;
    let max = decimal(Some(declared), "max")?;
    match (amount, min, max) {
        (Some(amount), Some(min), _) if amount < min => return refuse(format!("at least {min}")),
        (Some(amount), _, Some(max)) if amount > max => return refuse(format!("at most {max}")),
        _ => {}
    }
    let choices = declared
        .get("enum")
        .map(Node::items)
        .transpose()?
        .unwrap_or_default();
    let is_chosen = |choice: &Node| {
        choice
            .scalar()
            .is_ok_and(|choice| choice.text == text || choice.for_script() == text)
    };
    if choices.is_empty() || choices.iter().any(is_chosen) {
        return Ok(());
    }
    let choices: Vec<_> = choices.iter().flat_map(Node::text).collect();
    refuse(format!("one of {}", choices.join(", ")))
}
