//! What is gathered while one document is read.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use runyard_proto::{Content, content::Location};

use crate::{
    Definition, Document, Paths,
    diagnostic::{Diagnostic, Place, Result},
    yaml::{self, Entry, Node, Value},
};

pub(crate) struct Reader {
    pub paths: Paths,
    warnings: Vec<Diagnostic>,
    unsupported: Vec<Diagnostic>,
    azure_only: Vec<(String, Place)>,
    referenced_files: Vec<PathBuf>,
}

impl Reader {
    pub fn new(paths: Paths) -> Self {
        Self {
            paths,
            warnings: Vec::new(),
            unsupported: Vec::new(),
            azure_only: Vec::new(),
            referenced_files: Vec::new(),
        }
    }

    pub fn finish(mut self, definition: Definition) -> Document {
        if let Some((_, first)) = self.azure_only.first() {
            let keys: Vec<_> = self.azure_only.iter().map(|(key, _)| format!("`{key}`")).collect();
            self.warnings.push(first.error(format!("ignored, as meaningful only inside Azure: {}", keys.join(", "))));
        }
        let Self { warnings, unsupported, referenced_files, .. } = self;
        Document { definition, warnings, unsupported, referenced_files }
    }

    pub fn warn(&mut self, warning: Diagnostic) {
        self.warnings.push(warning);
    }

    pub fn unsupported(&mut self, place: &Place, what: &str, hint: &str) {
        self.unsupported.push(place.error(format!("{what} is not supported yet")).with_hint(hint));
    }

    pub fn azure_only(&mut self, entry: &Entry) {
        self.azure_only.push((entry.key.clone(), entry.place.clone()));
    }

    pub fn note_duplicate_keys(&mut self, node: &Node) {
        match &node.value {
            Value::Scalar(_) => {}
            Value::List(items) => items.iter().for_each(|item| self.note_duplicate_keys(item)),
            Value::Mapping(entries) => {
                let mut lines = HashMap::new();
                for Entry { key, place, node } in entries {
                    if let Some(earlier) = lines.insert(key, place.line) {
                        self.warn(place.error(format!(
                            "`{key}` is also on line {earlier}; the one on line {} counts",
                            place.line
                        )));
                    }
                    self.note_duplicate_keys(node);
                }
            }
        }
    }

    /// Parses the YAML file that `node` names.
    pub fn referenced_file(&mut self, node: &Node) -> Result<Node> {
        let path = resolve(&node.place, node.text()?);
        require_existing(&node.place, &path)?;
        let root = yaml::parse_file(&path)?;
        self.note_duplicate_keys(&root);
        self.referenced_files.push(path);
        Ok(root)
    }

    /// A file or folder to upload, as `written` at `place`.
    pub fn local_content(&self, place: &Place, written: &str) -> Result<(Content, PathBuf)> {
        if written.trim().is_empty() {
            return Err(place.error("the path is empty").with_hint("`.` is the folder of this file"));
        }
        let path = resolve(place, written);
        if self.paths == Paths::MustExist {
            require_existing(place, &path)?;
        }
        let text = path.to_str().ok_or_else(|| place.error("the path is not UTF-8").with_hint("rename the folder"))?;
        Ok((Content { location: Some(Location::LocalPath(text.into())) }, path))
    }
}

/// Relative to the file that holds it. Backslashes are separators, unless a file really has them in its name.
pub(crate) fn resolve(place: &Place, written: &str) -> PathBuf {
    let written = written.strip_prefix("file://").or(written.strip_prefix("file:")).unwrap_or(written);
    let join = |relative: &str| place.source.folder.join(relative).components().collect::<PathBuf>();
    let literal = join(written);
    if written.contains('\\') && !literal.exists() { join(&written.replace('\\', "/")) } else { literal }
}

fn require_existing(place: &Place, path: &Path) -> Result<()> {
    let Err(error) = path.metadata() else { return Ok(()) };
    let message = match error.kind() {
        std::io::ErrorKind::NotFound => format!("{} does not exist", path.display()),
        _ => format!("cannot read {}: {error}", path.display()),
    };
    Err(place.error(message).with_hint("a path is relative to the file that holds it"))
}
