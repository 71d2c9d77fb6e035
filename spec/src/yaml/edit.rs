//! Changing a tree from the command line, before it is validated.

use super::{Entry, Node, Scalar, Value};
use crate::diagnostic::{Result, Source, Span};

/// `a.b=value`. As in a file, `true` is a boolean and `null` removes the key.
pub(crate) fn set(root: &mut Node, assignment: &str) -> Result<()> {
    let (key, value) = match assignment.split_once('=') {
        Some((key, value)) => (key, Some(value)),
        None => (assignment, None),
    };
    // The value may be a secret, so messages name the key alone.
    let span = flag_span(root, format!("--set {key}"));
    let Some(value) = value else {
        return Err(span
            .error("there is no `=`")
            .with_hint("write it as in `--set inputs.rate=0.1`"));
    };

    let scalar = Scalar {
        text: value.into(),
        plain: !value.is_empty(),
    };
    let node = Node {
        value: Value::Scalar(scalar),
        span,
    };
    let path: Vec<_> = key.split('.').collect();
    put(root, &path, node)
}

pub(crate) fn set_text(root: &mut Node, flag: &str, key: &str, value: &str) -> Result<()> {
    let span = flag_span(root, flag.into());
    let path: Vec<_> = key.split('.').collect();
    put(root, &path, Node::text_at(&span, value))
}

pub(crate) fn set_tag(root: &mut Node, name: &str, value: &str) -> Result<()> {
    let span = flag_span(root, "--tags".into());
    put(root, &["tags", name], Node::text_at(&span, value))
}

fn flag_span(root: &Node, name: String) -> Span {
    Span::whole(Source {
        name,
        text: String::new(),
        folder: root.span.source.folder.clone(),
        is_flag: true,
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
        span: new.span.clone(),
    };

    let mut node = root;
    let mut parent = "";
    let mut walked = Vec::new();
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
        let index = match entries.iter().rposition(|entry| entry.key == key) {
            Some(index) => index,
            None => {
                entries.push(Entry {
                    key: key.into(),
                    span: new.span.clone(),
                    node: empty(),
                });
                entries.len() - 1
            }
        };
        node = &mut entries[index].node;
        parent = key;
        walked.push(key);
    }
    *node = new;
    Ok(())
}
