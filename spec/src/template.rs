//! Finding `${{…}}` in text, whatever it stands for.

use crate::yaml::Node;

/// What is between the braces of each.
pub(crate) fn expressions(text: &str) -> impl Iterator<Item = &str> {
    text.split("${{")
        .skip(1)
        .filter_map(|rest| Some(rest.split_once("}}")?.0.trim()))
}

/// What is between the braces, if the node is one expression and nothing else.
pub(crate) fn whole_expression(node: &Node) -> Option<&str> {
    let inside = node
        .text()
        .ok()?
        .trim()
        .strip_prefix("${{")?
        .strip_suffix("}}")?;
    Some(inside.trim()).filter(|inside| !inside.contains("}}"))
}

/// Replaces each for which `replace` gives a text. One that is never closed comes to it as empty.
pub(crate) fn replace_expressions<E>(
    text: &str,
    mut replace: impl FnMut(&str) -> Result<Option<String>, E>,
) -> Result<String, E> {
    let mut pieces = text.split("${{");
    let mut replaced = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (inside, rest) = piece.split_once("}}").unwrap_or_default();
        replaced +=
            &replace(inside.trim())?.map_or_else(|| format!("${{{{{piece}"), |new| new + rest);
    }
    Ok(replaced)
}
