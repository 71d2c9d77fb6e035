//! An error or a warning that points at a place in a file.

use std::{fmt, path::PathBuf, sync::Arc};

use runyard_text as text;

pub(crate) type Result<T> = std::result::Result<T, Diagnostic>;

/// A file's text, or a command-line argument.
#[derive(Debug)]
pub(crate) struct Source {
    pub name: String,
    pub text: String,
    /// The base of the relative paths in the text.
    pub folder: PathBuf,
    /// Whether it is a command-line flag, such as `--set`.
    pub is_flag: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub source: Arc<Source>,
    /// From 1, or 0 for the source as a whole.
    pub line: usize,
}

#[derive(Clone, Debug)]
pub struct Diagnostic {
    pub kind: DiagnosticKind,
    pub message: String,
    pub hint: Option<String>,
    span: Span,
    has_excerpt: bool,
}

/// The problems that a caller may treat specially, without reading the message.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum DiagnosticKind {
    /// A mapping lacks a key that it requires.
    MissingKey,
    /// A local file or folder does not exist.
    MissingFile,
    /// An input or an output is named, but the job does not have it.
    UnknownPort,
    Other,
}

impl Span {
    pub fn whole(source: Source) -> Self {
        Self {
            source: Arc::new(source),
            line: 0,
        }
    }

    pub fn at_line(&self, line: usize) -> Self {
        Self {
            source: self.source.clone(),
            line,
        }
    }

    pub fn error(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic {
            kind: DiagnosticKind::Other,
            message: message.into(),
            hint: None,
            span: self.clone(),
            has_excerpt: true,
        }
    }
}

impl Diagnostic {
    pub(crate) fn with_kind(self, kind: DiagnosticKind) -> Self {
        Self { kind, ..self }
    }

    pub(crate) fn with_hint(self, hint: impl Into<String>) -> Self {
        Self {
            hint: Some(hint.into()),
            ..self
        }
    }

    /// For a line that may hold a secret.
    pub(crate) fn without_excerpt(self) -> Self {
        Self {
            has_excerpt: false,
            ..self
        }
    }

    /// From 1, or 0 for the file as a whole.
    pub fn line(&self) -> usize {
        self.span.line
    }

    /// The offending line of the file, with its number.
    pub fn excerpt(&self) -> Option<String> {
        if !self.has_excerpt {
            return None;
        }
        let index = self.span.line.checked_sub(1)?;
        let line = self.span.source.text.lines().nth(index)?;
        Some(format!("{:>5} | {}", self.span.line, quoted(line, 160)))
    }

    /// On one line, with the hint.
    pub fn summary(&self) -> String {
        match &self.hint {
            Some(hint) => format!("{self} ({hint})"),
            None => self.to_string(),
        }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = quoted(&self.message, 600);
        match self.span.line {
            0 => write!(f, "{}: {message}", self.span.source.name),
            line => write!(f, "{}:{line}: {message}", self.span.source.name),
        }
    }
}

impl std::error::Error for Diagnostic {}

/// Secrets are masked before the text is cut: in a URL that was cut before its `@`, the password would go unnoticed.
fn quoted(text: &str, max_characters: usize) -> String {
    text::shorten(&text::without_secrets(text), max_characters).into()
}

/// The one of `known` that `word` may be a misspelling of.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = text::shorten(word, 100).to_lowercase();
    let scored = known.into_iter().map(|candidate| {
        (
            strsim::jaro_winkler(&word, &candidate.to_lowercase()),
            candidate,
        )
    });
    scored
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// A hint for a word that is none of `known`: the nearest one, or else all of them.
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    match nearest(word, known.iter().copied()) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None if known.is_empty() => "there are none to choose from".into(),
        None => format!("use one of: {}", known.join(", ")),
    }
}
