//! What is gathered while one document is read.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use runyard_proto::{Content, content::Location};

use crate::{
    Definition, Document, Paths,
    composite::Registered,
    diagnostic::{Diagnostic, Result, Span},
    names,
    restrictions::Restriction,
    slips,
    yaml::{self, Entry, Node},
};

/// Files that include each other would otherwise never end.
const MAX_NESTED_FILES: usize = 16;
const MAX_REFERENCED_FILES: usize = 5000;

pub(crate) struct Reader {
    pub paths: Paths,
    pub registered: Registered,
    warnings: Vec<Diagnostic>,
    unsupported: Vec<Diagnostic>,
    azure_only: Vec<(String, Span)>,
    pub restrictions: Vec<Restriction>,
    referenced_files: Vec<PathBuf>,
    nested_files: usize,
    is_in_pipeline: bool,
}

impl Reader {
    pub fn new(paths: Paths) -> Self {
        Self {
            paths,
            registered: Registered::default(),
            warnings: Vec::new(),
            unsupported: Vec::new(),
            azure_only: Vec::new(),
            restrictions: Vec::new(),
            referenced_files: Vec::new(),
            nested_files: 0,
            is_in_pipeline: false,
        }
    }

    pub fn finish(mut self, definition: Definition) -> Document {
        if let Some((_, first)) = self.azure_only.first() {
            let mut keys: Vec<_> = self
                .azure_only
                .iter()
                .map(|(key, _)| format!("`{key}`"))
                .collect();
            let mut seen = HashSet::new();
            keys.retain(|key| seen.insert(key.clone()));
            self.warnings.push(first.error(format!(
                "ignored, as meaningful only inside Azure: {}",
                keys.join(", ")
            )));
        }
        let Self {
            mut warnings,
            mut unsupported,
            restrictions,
            referenced_files,
            ..
        } = self;
        // Several steps can include one file.
        for notes in [&mut warnings, &mut unsupported] {
            let mut seen = HashSet::new();
            notes.retain(|note| seen.insert(note.to_string()));
        }
        Document {
            definition,
            warnings,
            unsupported,
            restrictions,
            referenced_files,
            incomplete: None,
        }
    }

    pub fn warn(&mut self, warning: Diagnostic) {
        self.warnings.push(warning);
    }

    pub fn unsupported(&mut self, place: &Span, what: &str, hint: &str) {
        self.unsupported.push(
            place
                .error(format!("{what} is not supported yet"))
                .with_hint(hint),
        );
    }

    /// For what Azure's loader accepts and its service would refuse.
    pub fn refuse_at_submit(&mut self, error: Diagnostic) {
        self.unsupported.push(error);
    }

    /// Reads on only if nothing has been refused so far. What goes wrong from here on, Azure's loader would not see.
    pub fn unless_refused<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        if !self.unsupported.is_empty() {
            return None;
        }
        read(self)
            .map_err(|error| {
                self.unsupported
                    .extend(self.registered.wanted.is_none().then_some(error))
            })
            .ok()
    }

    /// Errors count, but what would only be refused at submit is forgotten.
    pub fn tentatively<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        let refused = self.unsupported.len();
        let result = read(self);
        self.unsupported.truncate(refused);
        self.registered.wanted = None;
        result
    }

    /// A name that Azure's loader does not look at, and that templates leave as `<PLACEHOLDER>`.
    pub fn name_for_submit(&mut self, node: &Node, name: &str, rule: names::Rule) -> String {
        if let Err(rule) = rule(name) {
            self.refuse_at_submit(node.error(rule));
        }
        name.into()
    }

    /// It comes first, since no other change would help.
    pub fn unsupported_as_a_whole(&mut self, place: &Span, what: &str, hint: &str) {
        self.unsupported(place, what, hint);
        self.unsupported.rotate_right(1);
    }

    pub fn with_bindings<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        let was_in_pipeline = std::mem::replace(&mut self.is_in_pipeline, true);
        let result = read(self);
        self.is_in_pipeline = was_in_pipeline;
        result
    }

    pub fn is_binding(&self, node: &Node) -> bool {
        self.is_in_pipeline && node.text().is_ok_and(|text| text.contains("${{"))
    }

    /// Reads the file that `node` names, which may name others in its turn.
    pub fn within_file<T>(
        &mut self,
        node: &Node,
        read: impl FnOnce(&mut Self, &Node) -> Result<T>,
    ) -> Result<T> {
        if self.nested_files == MAX_NESTED_FILES {
            let error = node.error(format!(
                "files include each other more than {MAX_NESTED_FILES} deep"
            ));
            return Err(error.with_hint("see whether one of them includes itself"));
        }
        let root = self.referenced_file(node)?;
        self.nested_files += 1;
        let result = read(self, &root);
        self.nested_files -= 1;
        result
    }

    pub fn azure_only(&mut self, entry: &Entry) {
        self.azure_only
            .push((entry.key.clone(), entry.place.clone()));
    }

    /// Parses the YAML file that `node` names.
    pub fn referenced_file(&mut self, node: &Node) -> Result<Node> {
        if self.referenced_files.len() == MAX_REFERENCED_FILES {
            let error = node.error(format!(
                "files are included more than {MAX_REFERENCED_FILES} times"
            ));
            return Err(error.with_hint("split the pipeline"));
        }
        let path = self.resolve(&node.place, node.text()?.trim())?;
        require_existing(&node.place, &path)?;
        let root = yaml::parse_file(&path)?;
        slips::check_repeated_keys(self, &root)?;
        self.referenced_files.push(path);
        Ok(root)
    }

    /// A file or folder to upload, as `written` at `place`.
    pub fn local_content(&self, place: &Span, written: &str) -> Result<(Content, PathBuf)> {
        if written.trim().is_empty() {
            return Err(place
                .error("the path is empty")
                .with_hint("`.` is the folder of this file"));
        }
        let path = self.resolve(place, written)?;
        if self.paths == Paths::MustExist {
            require_existing(place, &path)?;
        }
        let text = path.to_str().ok_or_else(|| {
            place
                .error("the path is not UTF-8")
                .with_hint("rename the folder")
        })?;
        Ok((
            Content {
                location: Some(Location::LocalPath(text.into())),
            },
            path,
        ))
    }

    pub fn resolve(&self, place: &Span, written: &str) -> Result<PathBuf> {
        if self.paths == Paths::Refused {
            let hint = "register it, and name it as in `azureml:NAME:1`, or submit the file with `runyard job create`";
            return Err(place
                .error(format!(
                    "`{written}` is a local file, which cannot be reached from here"
                ))
                .with_hint(hint));
        }
        Ok(resolve(place, written))
    }
}

/// Relative to the file that holds it. Backslashes are separators, unless a file really has them in its name.
pub(crate) fn resolve(place: &Span, written: &str) -> PathBuf {
    let written = written
        .strip_prefix("file://")
        .or(written.strip_prefix("file:"))
        .unwrap_or(written);
    let join = |relative: &str| {
        place
            .source
            .folder
            .join(relative)
            .components()
            .collect::<PathBuf>()
    };
    let literal = join(written);
    if written.contains('\\') && !literal.exists() {
        join(&written.replace('\\', "/"))
    } else {
        literal
    }
}

fn require_existing(place: &Span, path: &Path) -> Result<()> {
    let Err(error) = path.metadata() else {
        return Ok(());
    };
    let message = match error.kind() {
        std::io::ErrorKind::NotFound => format!("{} does not exist", path.display()),
        _ => format!("cannot read {}: {error}", path.display()),
    };
    Err(place
        .error(message)
        .with_hint("a path is relative to the file that holds it"))
}
