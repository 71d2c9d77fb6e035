//! The script with which a machine becomes a node.

use runyard_proto::JoinToken;
use runyard_text::shell_word;

use crate::installation::Installation;

pub(crate) fn join_script(installation: &Installation, token: &JoinToken) -> String {
    let addresses: Vec<_> = token
        .addresses
        .iter()
        .map(|address| address.trim_end_matches('/'))
        .collect();
    let settings = [
        ("addresses", addresses.join(" ")),
        ("architecture", std::env::consts::ARCH.into()),
        ("pin", installation.public_key_pin.clone()),
        ("secret", token.secret.clone()),
        ("token", token.to_text()),
    ];
    let settings: String = settings
        .iter()
        .map(|(name, value)| format!("{name}={}\n", shell_word(value)))
        .collect();
    format!("#!/bin/sh\n{settings}{}", include_str!("join.sh"))
}
