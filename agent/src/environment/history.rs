//! The recipes that this machine has built for each workspace, so that a rebuild can say what changed.

use std::{collections::BTreeSet, fs, io, path::PathBuf};

use runyard_proto::blob;

use crate::{cache::Cache, files};

/// More differences than this, and it is another environment altogether.
const MAX_CHANGES: usize = 12;

fn folder(cache: &Cache, workspace: &str) -> PathBuf {
    cache.path("recipes").join(blob::hash(workspace.as_bytes()))
}

pub(super) fn record(
    cache: &Cache,
    workspace: &str,
    key: &str,
    recipe: &[String],
) -> io::Result<()> {
    fs::create_dir_all(folder(cache, workspace))?;
    files::write_atomically(
        &folder(cache, workspace).join(key),
        shown(recipe).join("\n").as_bytes(),
        0o644,
    )
}

pub(super) fn explain(cache: &Cache, workspace: &str, recipe: &[String]) -> String {
    let earlier = fs::read_dir(folder(cache, workspace))
        .into_iter()
        .flatten()
        .flatten();
    let mut earlier: Vec<_> = earlier
        .filter_map(|entry| {
            let modified = entry.metadata().ok()?.modified().ok()?;
            Some((modified, fs::read_to_string(entry.path()).ok()?))
        })
        .collect();
    earlier.sort_by(|a, b| b.cmp(a));

    let recipe = shown(recipe);
    let nearest = earlier
        .iter()
        .filter_map(|(_, text)| changes(text, &recipe))
        .min_by_key(Vec::len);
    match nearest.filter(|changes| changes.len() <= MAX_CHANGES) {
        None => "==> Building a new environment".into(),
        Some(changes) if changes.is_empty() => {
            "==> Building the environment again, since it has been removed".into()
        }
        Some(changes) => {
            format!(
                "==> Building, since this changed from the nearest earlier environment:\n{}",
                changes.join("\n")
            )
        }
    }
}

/// `None` if one recipe is a Dockerfile's and the other a conda file's.
fn changes(earlier: &str, recipe: &[String]) -> Option<Vec<String>> {
    let old: BTreeSet<_> = earlier.lines().collect();
    let new: BTreeSet<_> = recipe.iter().map(String::as_str).collect();
    let is_dockerfile =
        |lines: &BTreeSet<&str>| lines.iter().any(|line| line.starts_with("dockerfile "));
    if is_dockerfile(&old) != is_dockerfile(&new) {
        return None;
    }
    let removed = old.difference(&new).map(|line| format!("    - {line}"));
    let added = new.difference(&old).map(|line| format!("    + {line}"));
    Some(removed.chain(added).collect())
}

/// Without the passwords that an index's or a channel's URL may hold.
fn shown(recipe: &[String]) -> Vec<String> {
    recipe
        .iter()
        .map(|line| runyard_text::without_secrets(line))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rebuild_is_compared_only_with_its_own_workspaces_builds() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::open(root.path().into(), None).unwrap();
        record(
            &cache,
            "vision",
            "key",
            &["pip six".into(), "pip torch==1".into()],
        )
        .unwrap();

        let next = ["pip six".into(), "pip torch==2".into()];
        let explained = explain(&cache, "vision", &next);
        assert!(explained.ends_with(":\n    - pip torch==1\n    + pip torch==2"));
        assert_eq!(
            explain(&cache, "speech", &next),
            "==> Building a new environment"
        );
    }
}
