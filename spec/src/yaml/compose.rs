//! Making trees from the parts of others. Each part keeps its span, and so its line and its folder.

use super::{Entry, Node, Scalar, Value};
use crate::diagnostic::{Result, Span};

impl Node {
    /// A scalar that stays text, whatever it looks like.
    pub fn text_at(span: &Span, text: &str) -> Self {
        Self {
            value: Value::Scalar(Scalar {
                text: text.into(),
                plain: false,
            }),
            span: span.clone(),
        }
    }

    pub fn null_at(span: &Span) -> Self {
        Self {
            value: Value::Scalar(Scalar::plain("")),
            span: span.clone(),
        }
    }

    pub fn only(&self, keys: &[&str]) -> Self {
        self.mapping(
            self.own_entries()
                .filter(|entry| keys.contains(&entry.key.as_str())),
        )
    }

    pub fn without(&self, keys: &[&str]) -> Self {
        self.mapping(
            self.own_entries()
                .filter(|entry| !keys.contains(&entry.key.as_str())),
        )
    }

    pub fn without_within(&self, key: &str, inner: &str) -> Self {
        match self.get(key) {
            Some(node) => self.with(key, node.without(&[inner])),
            None => self.clone(),
        }
    }

    pub fn with(&self, key: &str, node: Self) -> Self {
        let added = Entry {
            key: key.into(),
            span: node.span.clone(),
            node,
        };
        self.mapping(
            self.own_entries()
                .filter(|entry| entry.key != key)
                .chain([&added]),
        )
    }

    /// Lays the keys of `top` over this node's. Mappings are merged, but an `environment` is replaced whole.
    pub fn overlaid(&self, top: &Self) -> Self {
        let mut merged = top.mapping(self.own_entries());
        for Entry { key, node, .. } in top.own_entries() {
            let value = match self.get(key) {
                Some(_) if node.is_null() => continue,
                Some(below) if below.is_mapping() && node.is_mapping() && key != "environment" => {
                    below.overlaid(node)
                }
                _ => node.clone(),
            };
            merged = merged.with(key, value);
        }
        merged
    }

    /// A node that is not a mapping is returned unchanged.
    pub fn map_values(&self, mut change: impl FnMut(&str, &Self) -> Result<Self>) -> Result<Self> {
        let Value::Mapping(entries) = &self.value else {
            return Ok(self.clone());
        };
        let changed = |Entry { key, span, node }: &Entry| {
            Ok(Entry {
                key: key.clone(),
                span: span.clone(),
                node: change(key, node)?,
            })
        };
        Ok(Self {
            value: Value::Mapping(entries.iter().map(changed).collect::<Result<_>>()?),
            span: self.span.clone(),
        })
    }

    fn own_entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries().unwrap_or_default().iter()
    }

    fn mapping<'a>(&self, entries: impl Iterator<Item = &'a Entry>) -> Self {
        Self {
            value: Value::Mapping(entries.cloned().collect()),
            span: self.span.clone(),
        }
    }
}
