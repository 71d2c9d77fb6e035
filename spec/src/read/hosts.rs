//! The machines that a compute's file lists.

use runyard_proto::SshHost;

use super::fields::Fields;
use crate::{
    diagnostic::Result,
    grammar::{Context, reference, resolve},
    names,
    yaml::Node,
};

/// `user@host`, or a mapping.
pub(crate) fn read(node: &Node) -> Result<SshHost> {
    if !node.is_mapping() {
        return Ok(SshHost {
            destination: reference::name(node, names::ssh_destination)?,
            ..SshHost::default()
        });
    }
    let fields = Fields::checked(node, "a host");
    Ok(SshHost {
        destination: reference::name(fields.require("ssh", "user@host")?, names::ssh_destination)?,
        port: fields
            .read("port", Node::whole_number::<u16>)?
            .unwrap_or(0)
            .into(),
        identity_file: fields
            .read("identity_file", read_key_path)?
            .unwrap_or_default(),
        folder: fields.text("dir")?,
        node: String::new(),
    })
}

/// Azure looks the address up. Here the name at the end of `resource_id` is given to `ssh`.
pub(crate) fn of_virtual_machine(context: &mut Context, fields: &Fields) -> Result<SshHost> {
    let id = fields.require("resource_id", "my-vm")?;
    let setting = |key| fields.get("ssh_settings")?.get(key);
    if let Some(password) = setting("admin_password") {
        context.warn(
            password.error("`admin_password` is not used: ssh asks for it if no key is accepted"),
        );
    }
    let user = match setting("admin_username") {
        Some(name) => format!("{}@", name.text()?),
        None => String::new(),
    };
    let host = id
        .text()?
        .trim()
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default();
    Ok(SshHost {
        destination: context.name_for_submit(id, &(user + host), names::ssh_destination),
        port: setting("ssh_port")
            .map(Node::whole_number::<u16>)
            .transpose()?
            .unwrap_or(0)
            .into(),
        identity_file: setting("ssh_private_key_file")
            .map(read_key_path)
            .transpose()?
            .unwrap_or_default(),
        ..SshHost::default()
    })
}

/// `ssh` expands a `~` itself.
fn read_key_path(node: &Node) -> Result<String> {
    let written = node.text()?.trim();
    Ok(if written.starts_with('~') {
        written.into()
    } else {
        resolve(&node.span, written).display().to_string()
    })
}
