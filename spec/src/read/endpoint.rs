//! Endpoint files.

use runyard_proto::{AuthMode, Endpoint};

use super::{fields::Fields, job};
use crate::{
    Kind,
    diagnostic::Result,
    grammar::{self, Context},
    yaml::Node,
};

/// For a file that the grammar has accepted.
pub(crate) fn read(context: &mut Context, root: &Node, kind: Kind) -> Result<Endpoint> {
    let fields = Fields::checked(root, "an endpoint");
    let shares = |key| {
        fields
            .entries(key)?
            .map(|entry| Ok((entry.key.clone(), entry.node.whole_number()?)))
            .collect::<Result<_>>()
    };
    let modes = [AuthMode::Key, AuthMode::AmlToken, AuthMode::AadToken];
    let named = fields.read("auth_mode", |node| {
        grammar::choose(node, modes.into_iter().map(AuthMode::name))
    })?;
    let auth_mode = modes.into_iter().find(|mode| Some(mode.name()) == named);
    let is_batch = kind == Kind::BatchEndpoint;
    let default_mode = if is_batch {
        AuthMode::AadToken
    } else {
        AuthMode::Key
    };
    let default_deployment = root.get_nested("defaults", "deployment_name");
    Ok(Endpoint {
        name: fields.text("name")?.trim().into(),
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        is_batch,
        auth_mode: auth_mode.unwrap_or(default_mode).into(),
        traffic: shares("traffic")?,
        mirror_traffic: shares("mirror_traffic")?,
        default_deployment: default_deployment.map_or(Ok(""), Node::text)?.trim().into(),
        compute: fields
            .read("compute", |node| job::read_compute(context, node))?
            .unwrap_or_default(),
        ..Endpoint::default()
    })
}
