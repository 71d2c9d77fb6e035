//! Fitting what a step gives to what its component declares.

use std::collections::BTreeMap;

use runyard_proto::{DataType, Input, Output, input};

use super::{binding, decimal, flag};
use crate::{
    diagnostic::{Result, suggest},
    grammar::number,
    inputs_outputs,
    reader::Reader,
    slips,
    yaml::{Entry, Node},
};

pub(super) type Ports = (BTreeMap<String, Input>, BTreeMap<String, Output>);

const VALUE_TYPES: [&str; 4] = ["string", "integer", "number", "boolean"];

pub(super) fn entries<'a>(node: &'a Node, key: &str) -> Result<&'a [Entry]> {
    Ok(node
        .get(key)
        .map(Node::entries)
        .transpose()?
        .unwrap_or_default())
}

/// With the component's defaults and types. The inputs that a sweep has `searched` need no value.
pub(super) fn read_ports(
    reader: &mut Reader,
    step: &Node,
    component: Option<&Node>,
    searched: &[&str],
) -> Result<Ports> {
    let mut inputs = binding::read_inputs(reader, step.get("inputs"))?;
    let mut outputs = binding::read_outputs(reader, step.get("outputs"))?;
    let Some(component) = component else {
        return Ok((inputs, outputs));
    };
    slips::check_expressions(reader, component, false);
    for side in ["inputs", "outputs"] {
        let declared = || {
            entries(component, side)
                .unwrap_or_default()
                .iter()
                .map(|entry| entry.key.as_str())
        };
        if let Some(extra) = entries(step, side)?
            .iter()
            .find(|given| !declared().any(|name| name == given.key))
        {
            let error = extra.place.error(format!(
                "`{}` is not among the component's {side}",
                extra.key
            ));
            return Err(error.with_hint(suggest(&extra.key, declared())));
        }
    }
    inputs.retain(|name, _| !searched.contains(&name.as_str()));
    for Entry {
        key: name,
        node: declared,
        ..
    } in entries(component, "inputs")?
        .iter()
        .filter(|it| !searched.contains(&it.key.as_str()))
    {
        let given = step.get("inputs").and_then(|inputs| inputs.get(name));
        match (inputs.get_mut(name).zip(given), declared.get("default")) {
            (Some((input, given)), _) => fit(input, name, given, declared)?,
            (None, Some(default)) if takes_value(declared) => {
                drop(inputs.insert(name.clone(), Input::literal(default.scalar()?.for_script())))
            }
            (None, Some(default)) => {
                let data = inputs_outputs::read_input(
                    reader,
                    &declared.only(&["type"]).with("path", default.clone()),
                )?;
                inputs.insert(name.clone(), Input { value: Some(data) });
            }
            (None, None) if flag(Some(declared), "optional")? == Some(true) => {}
            (None, None) => {
                let error = step.error(format!("the component needs the input `{name}`"));
                return Err(error.with_hint(format!(
                    "add `{name}: …` under `inputs`, or make it `optional`"
                )));
            }
        }
    }
    for entry in entries(component, "outputs")? {
        let output = outputs.entry(entry.key.clone()).or_default();
        output.r#type = data_type(&entry.node).map_or(output.r#type, Into::into);
    }
    Ok((inputs, outputs))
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
            check_value(&Node::text_at(&given.place, value), name, declared)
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
    let (text, wanted) = (value.text()?, type_of(declared));
    let amount = number(value).ok();
    match wanted.as_str() {
        "integer" if value.whole_number::<i128>().is_err() => return refuse("an integer".into()),
        "number" if amount.is_none() => return refuse("a number".into()),
        "boolean" if value.boolean().is_err() => return refuse("true or false".into()),
        _ => {}
    }
    match (
        amount,
        decimal(Some(declared), "min")?,
        decimal(Some(declared), "max")?,
    ) {
        (Some(amount), Some(least), _) if amount < least => {
            return refuse(format!("at least {least}"));
        }
        (Some(amount), _, Some(most)) if amount > most => return refuse(format!("at most {most}")),
        _ => {}
    }
    let choices = declared
        .get("enum")
        .map(Node::items)
        .transpose()?
        .unwrap_or_default();
    let is_it = |choice: &Node| {
        choice
            .scalar()
            .is_ok_and(|choice| choice.text == text || choice.for_script() == text)
    };
    if choices.is_empty() || choices.iter().any(is_it) {
        return Ok(());
    }
    refuse(format!(
        "one of {}",
        choices
            .iter()
            .flat_map(Node::text)
            .collect::<Vec<_>>()
            .join(", ")
    ))
}
