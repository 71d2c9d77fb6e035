//! A mapping whose keys are known in advance.

use std::collections::BTreeMap;

use crate::{diagnostic::Result, grammar::Object, reader::Reader, yaml::Node};

pub(crate) struct Fields<'a> {
    node: &'a Node,
    of: &'static str,
}

impl<'a> Fields<'a> {
    pub fn open(reader: &mut Reader, node: &'a Node, object: &Object) -> Result<Self> {
        object.check_before_reading(reader, node).map(|()| Self {
            node,
            of: object.of,
        })
    }

    /// For a mapping whose keys the grammar has checked.
    pub fn checked(node: &'a Node, of: &'static str) -> Self {
        Self { node, of }
    }

    pub fn get(&self, key: &str) -> Option<&'a Node> {
        self.node.get(key)
    }

    /// `example` is a value to suggest.
    pub fn require(&self, key: &str, example: &str) -> Result<&'a Node> {
        let missing = || self.node.error(format!("{} needs `{key}`", self.of));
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

    /// Empty if absent. One value stands for a list of one.
    pub fn list<T>(&self, key: &str, read: impl FnMut(&Node) -> Result<T>) -> Result<Vec<T>> {
        let items = self.get(key).map_or(&[][..], |node| {
            node.items().unwrap_or(std::slice::from_ref(node))
        });
        items.iter().map(read).collect()
    }

    /// Empty if absent.
    pub fn text_map(&self, key: &str) -> Result<BTreeMap<String, String>> {
        let entries = self.read(key, Node::entries)?.unwrap_or_default();
        let text = |node: &Node| {
            Ok(if node.is_null() {
                String::new()
            } else {
                node.text()?.into()
            })
        };
        entries
            .iter()
            .map(|entry| Ok((entry.key.clone(), text(&entry.node)?)))
            .collect()
    }
}
