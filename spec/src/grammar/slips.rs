//! Misspelt and repeated keys, which Azure's loader lets through, and which would run with another value than their
//! author meant.

use std::collections::HashMap;

use super::Context;
use crate::{
    diagnostic::{Diagnostic, Result, nearest},
    yaml::{Entry, Node, Value},
};

/// Keys on which no result depends. Outputs are whole in whichever datastore they land.
const WITHOUT_EFFECT: [&str; 6] = [
    "description",
    "display_name",
    "experiment_name",
    "tags",
    "properties",
    "default_datastore",
];

/// For a key of `mapping` that is none of `known`. The key is refused if it came from a flag or is a
/// misspelling of a key that affects the result. Otherwise it gets a warning.
pub(crate) fn note_unknown_key<'a>(
    context: &mut Context,
    mapping: &Node,
    entry: &Entry,
    known: impl IntoIterator<Item = &'a str>,
    error: Diagnostic,
) {
    let is_meant = |key: &&str| {
        mapping.get(key).is_none() || strsim::damerau_levenshtein(key, &entry.key) <= 2
    };
    let meant = nearest(&entry.key, known).filter(is_meant);
    if entry.is_from_flag() || meant.is_some_and(|key| !WITHOUT_EFFECT.contains(&key)) {
        context.refuse_at_submit(error);
    } else {
        context.warn(error);
    }
}

pub(crate) fn check_repeated_keys(context: &mut Context, node: &Node) -> Result<()> {
    let entries = match &node.value {
        Value::Scalar(_) => return Ok(()),
        Value::List(items) => {
            for item in items {
                check_repeated_keys(context, item)?;
            }
            return Ok(());
        }
        Value::Mapping(entries) => entries,
    };
    let mut seen = HashMap::new();
    for entry in entries {
        let Entry { key, span, node } = entry;
        if let Some(earlier) = seen.insert(key, entry) {
            let repeated = format!("`{key}` is also on line {}", earlier.span.line);
            if !earlier.node.is_equivalent_to(node) && !WITHOUT_EFFECT.contains(&key.as_str()) {
                let error = span.error(format!("{repeated}, with other content"));
                return Err(error.with_hint("remove one, or merge the two"));
            }
            context.warn(span.error(format!("{repeated}; the one on line {} counts", span.line)));
        }
        check_repeated_keys(context, node)?;
    }
    Ok(())
}
