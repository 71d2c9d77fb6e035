//! Workspace files.

use runyard_proto::Workspace;

use super::fields::Fields;
use crate::{
    diagnostic::Result,
    grammar::{Context, keys::workspace::WORKSPACE, reference},
    names,
    yaml::Node,
};

pub(crate) fn read(context: &mut Context, root: &Node) -> Result<Workspace> {
    let fields = Fields::open(context, root, &WORKSPACE)?;
    Ok(Workspace {
        name: reference::name(fields.require("name", "dev")?, names::workspace)?,
        display_name: fields.text("display_name")?,
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        ..Workspace::default()
    })
}
