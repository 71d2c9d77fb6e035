//! What Docker nodes and pods must agree on about images.

use std::collections::BTreeMap;

/// An image's or a channel's name, as the longest pattern that matches it replaces it.
pub fn mirrored(name: &str, mirrors: &BTreeMap<String, String>) -> String {
    replacement(name, mirrors)
        .filter(|replacement| !replacement.is_empty())
        .unwrap_or(name)
        .into()
}

/// Whether a node without Docker may do without the image, and put a conda file's packages on its own system.
pub fn is_waived(name: &str, mirrors: &BTreeMap<String, String>) -> bool {
    replacement(name, mirrors) == Some("")
}

fn replacement<'a>(name: &str, mirrors: &'a BTreeMap<String, String>) -> Option<&'a str> {
    let longest = mirrors
        .iter()
        .filter(|(pattern, _)| matches(pattern, name))
        .max_by_key(|(pattern, _)| pattern.len());
    longest.map(|(_, replacement)| replacement.as_str())
}

fn matches(pattern: &str, name: &str) -> bool {
    let mut parts: Vec<_> = pattern.split('*').collect();
    let Some(mut rest) = name.strip_prefix(parts.remove(0)) else {
        return false;
    };
    let Some(last) = parts.pop() else {
        return rest.is_empty();
    };
    for part in parts {
        let Some((_, after)) = rest.split_once(part) else {
            return false;
        };
        rest = after;
    }
    rest.ends_with(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_matching_pattern_wins() {
        let mirrors = [
            ("mcr.*", "short"),
            ("mcr.*/azureml/*:latest", "long"),
            ("python", "exact"),
        ];
        let mirrors = mirrors
            .map(|(pattern, replacement)| (pattern.into(), replacement.into()))
            .into();
        let mapped = [
            "mcr.x/azureml/a:latest",
            "mcr.x/azureml/a:1",
            "python",
            "python:3",
        ]
        .map(|name| mirrored(name, &mirrors));
        assert_eq!(mapped, ["long", "short", "exact", "python:3"]);
    }
}
