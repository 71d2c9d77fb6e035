//! What Docker nodes and pods must agree on about images.

use std::collections::BTreeMap;

/// An image's or a channel's name, as the longest pattern that matches it replaces it.
pub fn mirrored(name: &str, mirrors: &BTreeMap<String, String>) -> String {
    let longest = mirrors.iter().filter(|(pattern, _)| matches(pattern, name)).max_by_key(|(pattern, _)| pattern.len());
    longest.map_or(name, |(_, replacement)| replacement).into()
}

fn matches(pattern: &str, name: &str) -> bool {
    let mut parts: Vec<_> = pattern.split('*').collect();
    let Some(rest) = name.strip_prefix(parts.remove(0)) else { return false };
    let Some(last) = parts.pop() else { return rest.is_empty() };
    parts.iter().try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)).is_some_and(|rest| rest.ends_with(last))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_matching_pattern_wins() {
        let mirrors = [("mcr.*", "short"), ("mcr.*/azureml/*:latest", "long"), ("python", "exact")];
        let mirrors = mirrors.map(|(pattern, replacement)| (pattern.into(), replacement.into())).into();
        let mapped =
            ["mcr.x/azureml/a:latest", "mcr.x/azureml/a:1", "python", "python:3"].map(|name| mirrored(name, &mirrors));
        assert_eq!(mapped, ["long", "short", "exact", "python:3"]);
    }
}
