//! Conda files. What does not affect the packages (`name`, `prefix`, comments) is dropped here.

use runyard_proto::CondaSpec;

use crate::{
    check,
    diagnostic::{Result, suggest},
    inputs_outputs,
    reader::Reader,
    requirements, slips,
    yaml::{Entry, Node},
};

const KEYS: [&str; 5] = ["name", "prefix", "channels", "dependencies", "variables"];

/// `node` is a path, or the file's content written inline.
pub(crate) fn read(reader: &mut Reader, node: &Node) -> Result<CondaSpec> {
    let root = if node.is_mapping() {
        node.clone()
    } else {
        reader.referenced_file(node)?
    };
    let not_conda = |error: crate::Diagnostic| {
        error.with_hint("a conda file has `dependencies:`, with a list of packages under it")
    };
    let unknown: Vec<_> = root
        .entries()
        .map_err(not_conda)?
        .iter()
        .filter(|it| !KEYS.contains(&&*it.key))
        .collect();
    let not_a_key = |entry: &Entry| {
        let hint = if entry.key == "pip" {
            "write `- pip:` under `dependencies`".into()
        } else {
            suggest(&entry.key, KEYS)
        };
        entry
            .place
            .error(format!("`{}` is not a key of a conda file", entry.key))
            .with_hint(hint)
    };
    let Some(dependencies) = root.get("dependencies") else {
        let no_dependencies = || not_conda(root.error("there are no dependencies"));
        return Err(unknown
            .first()
            .map_or_else(no_dependencies, |entry| not_a_key(entry)));
    };
    // Conda itself ignores them.
    for entry in unknown {
        slips::note_unknown_key(
            reader,
            (&root, entry),
            ["channels", "dependencies", "variables", "pip"],
            not_a_key(entry),
        );
    }

    let mut conda = CondaSpec {
        variables: inputs_outputs::read_variables(root.get("variables"))?,
        ..CondaSpec::default()
    };
    for channel in root
        .get("channels")
        .map(Node::items)
        .transpose()?
        .unwrap_or_default()
    {
        conda.channels.push(read_word(channel)?);
    }
    for item in dependencies.items()?.iter().filter(|item| !item.is_null()) {
        if !item.is_mapping() {
            conda.dependencies.push(read_word(item)?);
            continue;
        }
        for entry in item.entries()? {
            if entry.key != "pip" {
                let error = entry
                    .place
                    .error(format!("`{}:` is not a package", entry.key));
                return Err(error.with_hint(
                    "write a version as in `numpy=1.26`; only `pip:` has a list under it",
                ));
            }
            for line in if entry.node.is_null() {
                &[]
            } else {
                entry.node.items()?
            } {
                requirements::add_line(reader, &mut conda, &line.place, line.text()?, 0)?;
            }
        }
    }
    if conda.dependencies.is_empty() && conda.pip.is_empty() {
        return Err(not_conda(dependencies.error("there are no dependencies")));
    }
    Ok(conda)
}

fn read_word(node: &Node) -> Result<String> {
    let word = node
        .text()?
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    check::conda_word(&word).map_err(|rule| {
        node.error(rule)
            .with_hint("pip's options belong under `- pip:`")
    })?;
    Ok(word)
}
