//! The state of one document's checking and reading: its warnings and refusals, and the files that it includes.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use runyard_proto::{Content, content::Location};

use super::{Registered, Restriction, slips};
use crate::{
    diagnostic::{Diagnostic, DiagnosticKind, Result, Span},
    names,
    yaml::{self, Entry, Node},
};

/// Files that include each other would otherwise never end.
const MAX_NESTED_FILES: usize = 16;
const MAX_REFERENCED_FILES: usize = 5000;

/// How the local paths in a file are treated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Paths {
    MustExist,
    Unchecked,
    /// For a file from another machine, which must learn nothing of this one's disk.
    Refused,
}

/// A value whose rules no table can state, and which is valid if it can be read.
#[derive(Clone, Copy)]
pub(crate) enum ValueKind {
    Code,
    Compute,
    Environment,
    Input,
    Job,
    KeepWorkdir,
    Output,
    Resources,
}

/// Reads a value and discards the result. The layer above supplies it, so that the grammar imports no reader.
type ValueChecker = fn(&mut Context, ValueKind, &Node) -> Result<()>;

pub(crate) struct Findings {
    pub warnings: Vec<Diagnostic>,
    pub unsupported: Vec<Diagnostic>,
    pub restrictions: Vec<Restriction>,
    pub referenced_files: Vec<PathBuf>,
}

pub(crate) struct Context {
    pub paths: Paths,
    value_checker: ValueChecker,
    pub registered: Registered,
    warnings: Vec<Diagnostic>,
    unsupported: Vec<Diagnostic>,
    azure_only: Vec<(String, Span)>,
    pub restrictions: Vec<Restriction>,
    referenced_files: Vec<PathBuf>,
    nested_files: usize,
    is_in_pipeline: bool,
}

impl Context {
    pub fn new(paths: Paths, value_checker: ValueChecker) -> Self {
        Self {
            paths,
            value_checker,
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

    pub fn finish(mut self) -> Findings {
        if let Some((_, first)) = self.azure_only.first() {
            let mut keys: Vec<_> = self
                .azure_only
                .iter()
                .map(|(key, _)| format!("`{key}`"))
                .collect();
            let mut seen = HashSet::new();
            keys.retain(|key| seen.insert(key.clone()));
            let message = format!(
                "ignored, as meaningful only inside Azure: {}",
                keys.join(", ")
            );
            self.warnings.push(first.error(message));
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
        Findings {
            warnings,
            unsupported,
            restrictions,
            referenced_files,
        }
    }

    pub fn check_by_reading(&mut self, kind: ValueKind, node: &Node) -> Result<()> {
        (self.value_checker)(self, kind, node)
    }

    pub fn warn(&mut self, warning: Diagnostic) {
        self.warnings.push(warning);
    }

    pub fn unsupported(&mut self, span: &Span, what: &str, hint: &str) {
        let error = span.error(format!("{what} is not supported yet"));
        self.unsupported.push(error.with_hint(hint));
    }

    /// For what Azure's loader accepts and its service would refuse.
    pub fn refuse_at_submit(&mut self, error: Diagnostic) {
        self.unsupported.push(error);
    }

    /// Runs `read` only if nothing has been refused so far. Azure's loader would not see its errors, so they are
    /// refused at submit and leave the file valid.
    pub fn unless_refused<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        if !self.unsupported.is_empty() {
            return None;
        }
        match read(self) {
            Ok(value) => Some(value),
            // Reading stopped for a component that the caller has yet to fetch.
            Err(_) if self.registered.wanted.is_some() => None,
            Err(error) => {
                self.unsupported.push(error);
                None
            }
        }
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

    /// This refusal is listed first, since no other change would help.
    pub fn unsupported_as_a_whole(&mut self, span: &Span, what: &str, hint: &str) {
        self.unsupported(span, what, hint);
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
            .push((entry.key.clone(), entry.span.clone()));
    }

    /// Parses the YAML file that `node` names.
    pub fn referenced_file(&mut self, node: &Node) -> Result<Node> {
        if self.referenced_files.len() == MAX_REFERENCED_FILES {
            let error = node.error(format!(
                "files are included more than {MAX_REFERENCED_FILES} times"
            ));
            return Err(error.with_hint("split the pipeline"));
        }
        let path = self.resolve(&node.span, node.text()?.trim())?;
        require_existing(&node.span, &path)?;
        let root = yaml::parse_file(&path)?;
        slips::check_repeated_keys(self, &root)?;
        self.referenced_files.push(path);
        Ok(root)
    }

    /// A file or folder to upload, as `written` at `place`.
    pub fn local_content(&self, span: &Span, written: &str) -> Result<(Content, PathBuf)> {
        if written.trim().is_empty() {
            return Err(span
                .error("the path is empty")
                .with_hint("`.` is the folder of this file"));
        }
        let path = self.resolve(span, written)?;
        if self.paths == Paths::MustExist {
            require_existing(span, &path)?;
        }
        let text = path.to_str().ok_or_else(|| {
            span.error("the path is not UTF-8")
                .with_hint("rename the folder")
        })?;
        let content = Content {
            location: Some(Location::LocalPath(text.into())),
        };
        Ok((content, path))
    }

    pub fn resolve(&self, span: &Span, written: &str) -> Result<PathBuf> {
        if self.paths == Paths::Refused {
            let error = span.error(format!(
                "`{written}` is a local file, which cannot be reached from here"
            ));
            return Err(error.with_hint(
                "register it, and name it as in `azureml:NAME:1`, or submit the file with `runyard job create`",
            ));
        }
        Ok(resolve(span, written))
    }
}

/// Resolves a path against the folder of the file that holds it. Backslashes are separators, unless a file really has them in its name.
pub(crate) fn resolve(span: &Span, written: &str) -> PathBuf {
    let written = written
        .strip_prefix("file://")
        .or(written.strip_prefix("file:"))
        .unwrap_or(written);
    let join = |relative: &str| {
        span.source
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

fn require_existing(span: &Span, path: &Path) -> Result<()> {
    let Err(error) = path.metadata() else {
        return Ok(());
    };
    let diagnostic = match error.kind() {
        std::io::ErrorKind::NotFound => span
            .error(format!("{} does not exist", path.display()))
            .with_kind(DiagnosticKind::MissingFile),
        _ => span.error(format!("cannot read {}: {error}", path.display())),
    };
    Err(diagnostic.with_hint("a path is relative to the file that holds it"))
}
