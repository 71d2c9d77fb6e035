//! Finding `${{…}}` in text, whatever it stands for.

use crate::yaml::Node;

/// The text between the braces of each expression.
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

/// Replaces each expression for which `replace` returns text. An unclosed expression is passed to `replace` as empty.
pub(crate) fn replace_expressions<E>(
    text: &str,
    mut replace: impl FnMut(&str) -> Result<Option<String>, E>,
) -> Result<String, E> {
    let mut pieces = text.split("${{");
    let mut replaced = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (inside, rest) = piece.split_once("}}").unwrap_or_default();
        match replace(inside.trim())? {
            Some(value) => {
                replaced += &value;
                replaced += rest;
            }
            None => {
                replaced += "${{";
                replaced += piece;
            }
        }
    }
    Ok(replaced)
}
