//! Keys by which an Azure file promises less access than Runyard gives. Ignoring one would leave open what its author
//! believes to be closed.

use crate::{
    Diagnostic,
    yaml::{Entry, Node},
};

pub const RESTRICTING_KEYS: [&str; 11] = [
    "customer_managed_key",
    "egress_public_network_access",
    "enable_data_isolation",
    "enable_node_public_ip",
    "enable_root_access",
    "hbi_workspace",
    "managed_network",
    "network_acls",
    "network_settings",
    "private_network_connection",
    "public_network_access",
];

/// The file must be refused, unless an admin has waived the key.
#[derive(Debug)]
pub struct Restriction {
    pub key: String,
    pub refusal: Diagnostic,
}

impl Restriction {
    pub(crate) fn of(entry: &Entry) -> Option<Self> {
        let Entry { key, node, span } = entry;
        let restricts = match key.as_str() {
            "public_network_access" | "egress_public_network_access" => !is_text(node, "enabled"),
            "enable_node_public_ip" | "enable_root_access" => !is_boolean(node, true),
            "enable_data_isolation" | "hbi_workspace" | "private_network_connection" => {
                !is_boolean(node, false)
            }
            "managed_network" => node
                .get("isolation_mode")
                .is_some_and(|mode| !is_text(mode, "disabled")),
            "network_acls" => !node
                .get("default_action")
                .is_some_and(|action| is_text(action, "allow")),
            other => RESTRICTING_KEYS.contains(&other),
        };
        if !restricts || node.is_null() {
            return None;
        }

        let error = span.error(format!(
            "`{key}` asks for less access than Runyard can enforce"
        ));
        let refusal = error.with_hint(
            "remove the key, or, once your own network or disks see to it, have an admin add it to `waived_keys` in the \
             scheduler's config.toml and restart it",
        );
        Some(Self {
            key: key.clone(),
            refusal,
        })
    }
}

fn is_text(node: &Node, word: &str) -> bool {
    node.text()
        .is_ok_and(|text| word.eq_ignore_ascii_case(text.trim()))
}

fn is_boolean(node: &Node, value: bool) -> bool {
    node.boolean().is_ok_and(|given| given == value)
}
