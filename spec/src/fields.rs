//! A mapping whose keys are known in advance.

use std::collections::BTreeMap;

use crate::{
    diagnostic::{Result, suggest},
    reader::Reader,
    yaml::Node,
};

/// Present in what `az ml` shows, and dropped so that such output can be submitted.
const READ_ONLY: &[&str] =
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
            } else if keys.unsupported.contains(&key) {
                if !entry.node.is_null() {
                    reader.unsupported(&entry.place, &format!("`{key}`"), "remove the key to run the rest");
                }
            } else if !keys.used.contains(&key) && !READ_ONLY.contains(&key) {
                let known = keys.used.iter().chain(keys.azure_only).chain(keys.unsupported).copied();
                let error = entry.place.error(format!("`{key}` is not a key of {}", keys.of));
                return Err(error.with_hint(suggest(key, known)));
            }
        }
        Ok(Self { node, of: keys.of })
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

    /// Empty if absent.
    pub fn text_map(&self, key: &str) -> Result<BTreeMap<String, String>> {
        let entries = self.read(key, Node::entries)?.unwrap_or_default();
        let text = |node: &Node| Ok(if node.is_null() { String::new() } else { node.text()?.into() });
        entries.iter().map(|entry| Ok((entry.key.clone(), text(&entry.node)?))).collect()
    }
}
