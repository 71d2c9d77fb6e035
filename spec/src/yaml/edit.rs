//! Changing a tree from the command line, before it is validated.

use super::{Entry, Node, Scalar, Value};
use crate::diagnostic::{Result, Source, Span};

/// `a.b=value`. As in a file, `true` is a boolean and `null` removes the key.
pub(crate) fn set(root: &mut Node, assignment: &str) -> Result<()> {
    // The value may be a secret, so messages name the key alone.
    let (key, value) = assignment
        .split_once('=')
        .map_or((assignment, None), |(key, value)| (key, Some(value)));
    let place = argument(root, format!("--set {key}"));
    let value = value.ok_or_else(|| {
        place
            .error("there is no `=`")
            .with_hint("write it as in `--set inputs.rate=0.1`")
    })?;
    put(
        root,
        &key.split('.').collect::<Vec<_>>(),
        Node {
            value: Value::Scalar(Scalar {
                text: value.into(),
                plain: !value.is_empty(),
            }),
            place,
        },
    )
}

pub(crate) fn set_text(root: &mut Node, flag: &str, key: &str, value: &str) -> Result<()> {
    let place = argument(root, flag.into());
    put(
        root,
        &key.split('.').collect::<Vec<_>>(),
        Node {
            value: Value::Scalar(Scalar {
                text: value.into(),
                plain: false,
            }),
            place,
        },
    )
}

pub(crate) fn set_tag(root: &mut Node, name: &str, value: &str) -> Result<()> {
    let place = argument(root, "--tags".into());
    put(
        root,
        &["tags", name],
        Node {
            value: Value::Scalar(Scalar {
                text: value.into(),
                plain: false,
            }),
            place,
        },
    )
}

fn argument(root: &Node, name: String) -> Span {
    Span::whole(Source {
        name,
        text: String::new(),
        folder: root.place.source.folder.clone(),
    })
}

fn put(root: &mut Node, path: &[&str], new: Node) -> Result<()> {
    root.entries()?;
    if path.len() > 16 || path.contains(&"") {
        return Err(new
            .error("this is not the path of a key")
            .with_hint("write it as in `inputs.rate`"));
    }
    let empty = || Node {
        value: Value::Mapping(Vec::new()),
        place: new.place.clone(),
    };
    let (mut node, mut parent, mut walked) = (root, "", Vec::new());
    for &key in path {
        if node.is_null() {
            *node = empty();
        }
        let Value::Mapping(entries) = &mut node.value else {
            let error = new.error(format!(
                "`{parent}` is not `key: value` pairs, so it has no `{key}`"
            ));
            return Err(error.with_hint(format!(
                "remove it first, with `--set {}=null`, or write it out in the file",
                walked.join(".")
            )));
        };
        let index = entries
            .iter()
            .rposition(|entry| entry.key == key)
            .unwrap_or_else(|| {
                entries.push(Entry {
                    key: key.into(),
                    place: new.place.clone(),
                    node: empty(),
                });
                entries.len() - 1
            });
        (node, parent) = (&mut entries[index].node, key);
        walked.push(key);
    }
    *node = new;
    Ok(())
}
