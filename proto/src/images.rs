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

/// Whether a pull failed for the network, the registry or the disk, and not for the name.
pub fn pull_may_pass(answer: &str) -> bool {
    const SIGNS: [&str; 8] = [
        "connection reset",
        "unexpected EOF",
        "TLS handshake timeout",
        "i/o timeout",
        "Client.Timeout",
        "network is unreachable",
        "HTTP status: 5",
        "no space left",
    ];
    SIGNS.iter().any(|sign| answer.contains(sign))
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

    #[test]
    fn only_a_fault_that_may_pass_is_retried() {
        assert!(pull_may_pass("received unexpected HTTP status: 503 Service Unavailable"));
        assert!(!pull_may_pass("manifest for a:1 not found: manifest unknown"));
    }
}
