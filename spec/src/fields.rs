//! A mapping whose keys are known in advance.

use std::collections::BTreeMap;

use crate::{
    diagnostic::{Result, suggest},
    reader::Reader,
    yaml::Node,
};

/// Present in what `az ml` shows, and dropped so that such output can be submitted.
pub(crate) const READ_ONLY: &[&str] =
    &["$schema", "id", "status", "creation_context", "log_files", "provisioning_state", "resourceGroup"];

pub(crate) struct Keys {
    /// As in "not a key of a command job".
    pub of: &'static str,
    pub used: &'static [&'static str],
    /// Accepted with a notice, since they mean something only inside Azure.
    pub azure_only: &'static [&'static str],
    /// Would change the result, so they are refused by name at submit.
    pub unsupported: &'static [&'static str],
}

impl Keys {
    pub const fn new(of: &'static str, used: &'static [&'static str]) -> Self {
        Self { of, used, azure_only: &[], unsupported: &[] }
    }
}

pub(crate) struct Fields<'a> {
    node: &'a Node,
    of: &'static str,
}

impl<'a> Fields<'a> {
    /// Unknown keys are reported first: a missing key is usually a misspelt one.
    pub fn open(reader: &mut Reader, node: &'a Node, keys: &Keys) -> Result<Self> {
        for entry in node.entries()? {
            let key = entry.key.as_str();
            if keys.azure_only.contains(&key) {
                reader.azure_only(entry);
            } else if ![keys.used, keys.unsupported, READ_ONLY].iter().any(|known| known.contains(&key)) {
                let known = keys.used.iter().chain(keys.azure_only).chain(keys.unsupported).copied();
                let error = entry.place.error(format!("`{key}` is not a key of {}", keys.of));
                return Err(error.with_hint(suggest(key, known)));
            }
        }
        let fields = Self { node, of: keys.of };
        fields.refuse(reader, keys.unsupported);
        Ok(fields)
    }

    /// Names those of `keys` that it has as unsupported.
    pub fn refuse(&self, reader: &mut Reader, keys: &[&str]) {
        let entries = self.node.entries().unwrap_or_default().iter();
        for entry in entries.filter(|entry| keys.contains(&entry.key.as_str()) && !entry.node.is_null()) {
            reader.unsupported(&entry.place, &format!("`{}`", entry.key), "remove the key to run the rest");
        }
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
        self.get(key).ok_or_else(|| missing().with_hint(format!("add a line such as `{key}: {example}`")))
    }

    pub fn read<T>(&self, key: &str, read: impl FnOnce(&'a Node) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// Empty if absent.
    pub fn text(&self, key: &str) -> Result<String> {
        Ok(self.read(key, Node::text)?.unwrap_or_default().into())
    }

    /// Empty if absent. One value stands for a list of one.
    pub fn list<T>(&self, key: &str, read: impl FnMut(&Node) -> Result<T>) -> Result<Vec<T>> {
        let items = self.get(key).map_or(&[][..], |node| node.items().unwrap_or(std::slice::from_ref(node)));
        items.iter().map(read).collect()
    }

    /// Empty if absent.
    pub fn text_map(&self, key: &str) -> Result<BTreeMap<String, String>> {
        let entries = self.read(key, Node::entries)?.unwrap_or_default();
        let text = |node: &Node| Ok(if node.is_null() { String::new() } else { node.text()?.into() });
        entries.iter().map(|entry| Ok((entry.key.clone(), text(&entry.node)?))).collect()
    }
}
