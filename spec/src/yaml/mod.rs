//! A YAML tree that remembers where each value stood, and each scalar exactly as it was typed.

mod compose;
mod edit;
mod indent;
mod json;
mod parse;
mod scalar;
mod source;

pub(crate) use self::{
    edit::{set, set_tag, set_text},
    parse::{parse, parse_built_in, parse_file},
    scalar::{Scalar, ScalarType},
    source::{read_source, read_text},
};
use crate::diagnostic::{Diagnostic, Result, Source, Span, suggest};

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub value: Value,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub(crate) enum Value {
    Scalar(Scalar),
    List(Vec<Node>),
    /// In the file's order. A key may repeat, and then the last one counts.
    Mapping(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub key: String,
    pub span: Span,
    pub node: Node,
}

impl Entry {
    /// Whether a flag, such as `--set`, has added its key.
    pub fn is_from_flag(&self) -> bool {
        self.span.source.is_flag
    }
}

impl Node {
    pub fn empty_mapping() -> Self {
        let source = Source {
            name: "the command line".into(),
            text: String::new(),
            folder: ".".into(),
            is_flag: false,
        };
        Self {
            value: Value::Mapping(Vec::new()),
            span: Span::whole(source),
        }
    }

    pub fn error(&self, message: impl Into<String>) -> Diagnostic {
        self.span.error(message)
    }

    pub fn is_null(&self) -> bool {
        matches!(&self.value, Value::Scalar(scalar) if scalar.r#type() == ScalarType::Null)
    }

    pub fn is_mapping(&self) -> bool {
        matches!(self.value, Value::Mapping(_))
    }

    /// A key whose value is null counts as absent.
    pub fn get(&self, key: &str) -> Option<&Node> {
        let Value::Mapping(entries) = &self.value else {
            return None;
        };
        entries
            .iter()
            .rfind(|entry| entry.key == key)
            .map(|entry| &entry.node)
            .filter(|node| !node.is_null())
    }

    /// The value of `inner` in the mapping under `key`.
    pub fn get_nested(&self, key: &str, inner: &str) -> Option<&Node> {
        self.get(key)?.get(inner)
    }

    /// Whether one of this mapping's entries counts: it is not null, and no later entry repeats its key.
    pub fn is_effective(&self, entry: &Entry) -> bool {
        self.get(&entry.key)
            .is_some_and(|last| std::ptr::eq(last, &entry.node))
    }

    /// Compares values, ignoring the order of keys and the style of quotes.
    pub fn is_equivalent_to(&self, other: &Self) -> bool {
        let is_in_other = |entry: &Entry| match other.get(&entry.key) {
            Some(value) => entry.node.is_equivalent_to(value),
            None => entry.node.is_null(),
        };
        match (&self.value, &other.value) {
            (Value::Scalar(own), Value::Scalar(others)) => own.for_script() == others.for_script(),
            (Value::List(own), Value::List(others)) => {
                own.len() == others.len()
                    && own
                        .iter()
                        .zip(others)
                        .all(|(own, other)| own.is_equivalent_to(other))
            }
            (Value::Mapping(own), Value::Mapping(others)) => {
                own.len() == others.len() && own.iter().all(is_in_other)
            }
            _ => false,
        }
    }

    /// Whether any scalar, at any depth, is wanted.
    pub fn has_text(&self, is_wanted: &impl Fn(&str) -> bool) -> bool {
        match &self.value {
            Value::Scalar(scalar) => is_wanted(&scalar.text),
            Value::List(items) => items.iter().any(|item| item.has_text(is_wanted)),
            Value::Mapping(entries) => entries.iter().any(|entry| entry.node.has_text(is_wanted)),
        }
    }

    pub fn entries(&self) -> Result<&[Entry]> {
        match &self.value {
            Value::Mapping(entries) => Ok(entries),
            _ => Err(self
                .mismatch("`key: value` pairs")
                .with_hint("check the indentation, and the space after each `:`")),
        }
    }

    /// The entries of the mapping under `key`, or none if the key is absent.
    pub fn entries_of(&self, key: &str) -> Result<&[Entry]> {
        self.get(key).map_or(Ok(&[]), Node::entries)
    }

    /// A list's items. Any other value stands for a list of one.
    pub fn one_or_more(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn items(&self) -> Result<&[Node]> {
        match &self.value {
            Value::List(items) => Ok(items),
            _ => Err(self
                .mismatch("a list")
                .with_hint("start each item with `- `")),
        }
    }

    /// Any scalar, as typed.
    pub fn text(&self) -> Result<&str> {
        self.scalar().map(|scalar| scalar.text.as_str())
    }

    pub fn scalar(&self) -> Result<&Scalar> {
        match &self.value {
            Value::Scalar(scalar) => Ok(scalar),
            _ => Err(self
                .mismatch("a single value")
                .with_hint("put it in quotes if it holds `: ` or starts with `[` or `{`")),
        }
    }

    pub fn boolean(&self) -> Result<bool> {
        match Scalar::plain(self.text()?).r#type() {
            ScalarType::Boolean(value) => Ok(value),
            _ => Err(self.mismatch("true or false")),
        }
    }

    /// Quotes around the number do not matter.
    pub fn whole_number<T: std::str::FromStr>(&self) -> Result<T> {
        let digits = self.text()?.trim().replace('_', "");
        let digits = digits.strip_suffix(".0").unwrap_or(&digits);
        digits.parse().map_err(|_| {
            self.mismatch("a whole number, 0 or more")
                .with_hint("write digits only, with no unit; a time is in seconds, unless its key says otherwise")
        })
    }

    /// One of `choices`, in any letter case.
    pub fn choice(&self, choices: &[&'static str]) -> Result<&'static str> {
        let text = self.text()?;
        choices
            .iter()
            .copied()
            .find(|choice| choice.eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| {
                self.error(format!("`{text}` is not a value that this key takes"))
                    .with_hint(suggest(text, choices.iter().copied()))
            })
    }

    pub fn mismatch(&self, expected: &str) -> Diagnostic {
        let found = match &self.value {
            _ if self.is_null() => "nothing".into(),
            Value::Scalar(scalar) => {
                format!("`{}`", runyard_text::shorten(&scalar.text, 60))
            }
            Value::List(_) => "a list".into(),
            Value::Mapping(_) => "`key: value` pairs".into(),
        };
        self.error(format!("expected {expected}, but found {found}"))
    }
}
