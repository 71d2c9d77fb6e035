//! What a pipeline's bindings refer to, and the order that they imply.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    diagnostic::{Result, suggest},
    template::expressions,
    yaml::{Entry, Node, Value},
};

pub(super) fn check(pipeline: &Node, steps: &[Entry]) -> Result<()> {
    let input_names = keys_of(pipeline.entries_of("inputs")?);
    let step_names = keys_of(steps);
    let mut dependencies = BTreeMap::new();
    for step in steps {
        let mut earlier = BTreeSet::new();
        for (node, path) in bindings(&step.node) {
            if let Some(input) = path.strip_prefix("inputs.") {
                require_known(node, "input", input, &input_names)?;
            } else if let Some(rest) = path.strip_prefix("jobs.") {
                let other = rest.split('.').next().unwrap_or_default();
                require_known(node, "step", other, &step_names)?;
                if path.contains(".outputs.") {
                    earlier.insert(other);
                }
            }
        }
        dependencies.insert(step.key.as_str(), earlier);
    }
    match find_cycle(&dependencies) {
        Some(cycle) => {
            let first = steps
                .iter()
                .rfind(|step| step.key == cycle[0])
                .map_or(&pipeline.span, |step| &step.span);
            let error = first.error(format!(
                "these steps wait for each other: {}",
                cycle.join(" → ")
            ));
            Err(error.with_hint("a step cannot use an output that comes from its own"))
        }
        None => Ok(()),
    }
}

fn require_known(binding: &Node, what: &str, name: &str, known: &BTreeSet<&str>) -> Result<()> {
    if known.contains(name) {
        return Ok(());
    }
    let error = binding.error(format!("the pipeline has no {what} `{name}`"));
    Err(error.with_hint(suggest(name, known.iter().copied())))
}

fn keys_of(entries: &[Entry]) -> BTreeSet<&str> {
    entries.iter().map(|entry| entry.key.as_str()).collect()
}

/// What follows `parent.` in each of the step's expressions. A component's own steps have another parent.
fn bindings(step: &Node) -> Vec<(&Node, &str)> {
    let mut found = Vec::new();
    let mut unvisited = vec![step];
    while let Some(node) = unvisited.pop() {
        match &node.value {
            Value::Scalar(scalar) => {
                found.extend(
                    expressions(&scalar.text)
                        .filter_map(|inside| Some((node, after_parent(inside)?))),
                );
            }
            Value::List(items) => unvisited.extend(items.iter().rev()),
            Value::Mapping(entries) => {
                let is_own = |entry: &&Entry| {
                    !(std::ptr::eq(node, step)
                        && entry.key == "component"
                        && entry.node.is_mapping())
                };
                unvisited.extend(entries.iter().rev().filter(is_own).map(|entry| &entry.node));
            }
        }
    }
    found
}

/// Older files leave `parent.` out.
fn after_parent(expression: &str) -> Option<&str> {
    if expression.starts_with("jobs.") {
        return Some(expression);
    }
    expression.strip_prefix("parent.")
}

/// Returns a cycle with its first step repeated at the end. Every step that is depended on must be a key.
pub(crate) fn find_cycle<'a>(
    dependencies: &BTreeMap<&'a str, BTreeSet<&'a str>>,
) -> Option<Vec<&'a str>> {
    let mut finished = BTreeSet::new();
    for (start, earlier) in dependencies {
        let mut path = vec![(*start, earlier.iter())];
        let mut on_path = BTreeSet::from([*start]);
        while let Some((step, unvisited)) = path.last_mut() {
            match unvisited.find(|name| !finished.contains(**name)).copied() {
                Some(next) if on_path.contains(next) => {
                    let cycle = path
                        .iter()
                        .map(|(step, _)| *step)
                        .skip_while(|step| *step != next);
                    return Some(cycle.chain([next]).collect());
                }
                Some(next) => {
                    on_path.insert(next);
                    path.push((next, dependencies[next].iter()));
                }
                None => {
                    on_path.remove(*step);
                    finished.insert(*step);
                    path.pop();
                }
            }
        }
    }
    None
}
