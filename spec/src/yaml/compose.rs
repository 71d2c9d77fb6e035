//! Making trees from the parts of others. Each part keeps its place, and so its line and its folder.

use super::{Entry, Node, Scalar, Value};
use crate::diagnostic::{Result, Span};

impl Node {
    /// It stays text, whatever it looks like.
    pub fn text_at(place: &Span, text: &str) -> Self {
        Self {
            value: Value::Scalar(Scalar {
                text: text.into(),
                plain: false,
            }),
            place: place.clone(),
        }
    }

    pub fn null_at(place: &Span) -> Self {
        Self {
            value: Value::Scalar(Scalar::plain("")),
            place: place.clone(),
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
        self.get(key)
            .map_or(self.clone(), |node| self.with(key, node.without(&[inner])))
    }

    pub fn with(&self, key: &str, node: Self) -> Self {
        let added = Entry {
            key: key.into(),
            place: node.place.clone(),
            node,
        };
        self.mapping(
            self.own_entries()
                .filter(|entry| entry.key != key)
                .chain([&added]),
        )
    }

    /// With the keys of `top` in place of its own. Mappings are merged, but for an environment, which is one thing.
    pub fn overlaid(&self, top: &Self) -> Self {
        let mut merged = top.mapping(self.own_entries());
        for Entry { key, node, .. } in top
            .own_entries()
            .filter(|entry| !entry.node.is_null() || self.get(&entry.key).is_none())
        {
            let below = self
                .get(key)
                .filter(|below| below.is_mapping() && node.is_mapping() && key != "environment");
            merged = merged.with(
                key,
                below.map_or(node.clone(), |below| below.overlaid(node)),
            );
        }
        merged
    }

    /// What is no mapping stays as it is.
    pub fn map_values(&self, mut change: impl FnMut(&str, &Self) -> Result<Self>) -> Result<Self> {
        let Value::Mapping(entries) = &self.value else {
            return Ok(self.clone());
        };
        let changed = |Entry { key, place, node }: &Entry| {
            Ok(Entry {
                key: key.clone(),
                place: place.clone(),
                node: change(key, node)?,
            })
        };
        Ok(Self {
            value: Value::Mapping(entries.iter().map(changed).collect::<Result<_>>()?),
            place: self.place.clone(),
        })
    }

    fn own_entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries().unwrap_or_default().iter()
    }

    fn mapping<'a>(&self, entries: impl Iterator<Item = &'a Entry>) -> Self {
        Self {
            value: Value::Mapping(entries.cloned().collect()),
            place: self.place.clone(),
        }
    }
}
