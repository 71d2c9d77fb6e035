//! A mapping whose keys are known in advance.

use std::collections::BTreeMap;

use crate::{
    diagnostic::{DiagnosticKind, Result},
    grammar::{Context, Object},
    yaml::{Entry, Node},
};

pub(crate) struct Fields<'a> {
    node: &'a Node,
    /// What messages call the mapping, as in "a command job".
    title: &'static str,
}

impl<'a> Fields<'a> {
    /// Checks the mapping's keys against `object` first.
    pub fn open(context: &mut Context, node: &'a Node, object: &Object) -> Result<Self> {
        object.check_before_reading(context, node)?;
        Ok(Self {
            node,
            title: object.title,
        })
    }

    /// For a mapping whose keys the grammar has checked.
    pub fn checked(node: &'a Node, title: &'static str) -> Self {
        Self { node, title }
    }

    pub fn get(&self, key: &str) -> Option<&'a Node> {
        self.node.get(key)
    }

    /// `example` is a value to suggest.
    pub fn require(&self, key: &str, example: &str) -> Result<&'a Node> {
        let missing = || {
            self.node
                .error(format!("{} needs `{key}`", self.title))
                .with_kind(DiagnosticKind::MissingKey)
        };
        self.get(key)
            .ok_or_else(|| missing().with_hint(format!("add a line such as `{key}: {example}`")))
    }

    pub fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(&'a Node) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// Empty if absent.
    pub fn text(&self, key: &str) -> Result<String> {
        Ok(self.read(key, Node::text)?.unwrap_or_default().into())
    }

    /// The entries under `key` that are not null.
    pub fn entries(&self, key: &str) -> Result<impl Iterator<Item = &'a Entry> + use<'a>> {
        let entries = self.node.entries_of(key)?;
        Ok(entries.iter().filter(|entry| !entry.node.is_null()))
    }

    /// Empty if absent. One value stands for a list of one.
    pub fn list<T>(&self, key: &str, read: impl FnMut(&Node) -> Result<T>) -> Result<Vec<T>> {
        let items = self.get(key).map(Node::one_or_more).unwrap_or_default();
        items.iter().map(read).collect()
    }

    /// Empty if absent.
    pub fn text_map(&self, key: &str) -> Result<BTreeMap<String, String>> {
        let mut map = BTreeMap::new();
        for Entry { key, node, .. } in self.node.entries_of(key)? {
            let text = if node.is_null() { "" } else { node.text()? };
            map.insert(key.clone(), text.into());
        }
        Ok(map)
    }
}
