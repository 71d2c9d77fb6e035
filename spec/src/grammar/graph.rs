//! What a pipeline's bindings refer to, and the order that they imply.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    diagnostic::{Result, suggest},
    template::expressions,
    yaml::{Entry, Node, Value},
};

pub(super) fn check(pipeline: &Node, steps: &[Entry]) -> Result<()> {
    let inputs = pipeline
        .get("inputs")
        .map(Node::entries)
        .transpose()?
        .unwrap_or_default();
    let [input_names, step_names] = [inputs, steps].map(|entries| {
        entries
            .iter()
            .map(|entry| entry.key.as_str())
            .collect::<BTreeSet<_>>()
    });
    let mut waits = BTreeMap::new();
    for step in steps {
        let mut earlier = BTreeSet::new();
        for (node, path) in bindings(&step.node) {
            let (name, known, what) =
                match (path.strip_prefix("inputs."), path.strip_prefix("jobs.")) {
                    (Some(name), _) => (name, &input_names, "input"),
                    (_, Some(rest)) => (
                        rest.split('.').next().unwrap_or_default(),
                        &step_names,
                        "step",
                    ),
                    _ => continue,
                };
            if !known.contains(name) {
                return Err(node
                    .error(format!("the pipeline has no {what} `{name}`"))
                    .with_hint(suggest(name, known.iter().copied())));
            }
            earlier.extend((what == "step" && path.contains(".outputs.")).then_some(name));
        }
        waits.insert(step.key.as_str(), earlier);
    }
    match find_circle(&waits) {
        Some(circle) => {
            let first = steps
                .iter()
                .rfind(|step| step.key == circle[0])
                .map_or(&pipeline.place, |step| &step.place);
            let error = first.error(format!(
                "these steps wait for each other: {}",
                circle.join(" → ")
            ));
            Err(error.with_hint("a step cannot use an output that comes from its own"))
        }
        None => Ok(()),
    }
}

/// What follows `parent.` in each of the step's expressions. A component's own steps have another parent.
fn bindings(step: &Node) -> Vec<(&Node, &str)> {
    let (mut found, mut unvisited) = (Vec::new(), vec![step]);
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
    expression
        .strip_prefix("parent.")
        .or(expression.starts_with("jobs.").then_some(expression))
}

/// Its first step is also its last. Every step that is waited for is a key.
pub(crate) fn find_circle<'a>(
    waits: &BTreeMap<&'a str, BTreeSet<&'a str>>,
) -> Option<Vec<&'a str>> {
    let mut finished = BTreeSet::new();
    for (start, earlier) in waits {
        let (mut path, mut on_path) = (vec![(*start, earlier.iter())], BTreeSet::from([*start]));
        while let Some((step, unvisited)) = path.last_mut() {
            match unvisited.find(|name| !finished.contains(**name)).copied() {
                Some(next) if on_path.insert(next) => path.push((next, waits[next].iter())),
                Some(next) => {
                    return Some(
                        path.iter()
                            .map(|(step, _)| *step)
                            .skip_while(|step| *step != next)
                            .chain([next])
                            .collect(),
                    );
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
