//! Workspace files.

use runyard_proto::Workspace;

use crate::{
    diagnostic::Result, fields::Fields, grammar::workspace::WORKSPACE, names, reader::Reader,
    reference, yaml::Node,
};

pub(crate) fn read(reader: &mut Reader, root: &Node) -> Result<Workspace> {
    let fields = Fields::open(reader, root, &WORKSPACE)?;
    Ok(Workspace {
        name: reference::name(fields.require("name", "dev")?, names::workspace)?,
        display_name: fields.text("display_name")?,
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        ..Workspace::default()
    })
}
