//! Workspace files.

use runyard_proto::Workspace;

use crate::{
    diagnostic::Result,
    fields::{Fields, Keys},
    names,
    reader::Reader,
    reference,
    yaml::Node,
};

const KEYS: Keys = Keys {
    azure_only: &[
        "location",
        "resource_group",
        "hbi_workspace",
        "storage_account",
        "container_registry",
        "key_vault",
        "application_insights",
        "customer_managed_key",
        "image_build_compute",
        "public_network_access",
        "identity",
        "primary_user_assigned_identity",
        "managed_network",
        "enable_data_isolation",
        "serverless_compute",
        "system_datastores_auth_mode",
        "network_acls",
        "provision_network_now",
        "allow_roleassignment_on_rg",
        "workspace_hub",
        "discovery_url",
        "mlflow_tracking_uri",
    ],
    ..Keys::new("a workspace", &["name", "display_name", "description", "tags"])
};

pub(crate) fn read(reader: &mut Reader, root: &Node) -> Result<Workspace> {
    let fields = Fields::open(reader, root, &KEYS)?;
    Ok(Workspace {
        name: reference::name(fields.require("name", "dev")?, names::workspace)?,
        display_name: fields.text("display_name")?,
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        ..Workspace::default()
    })
}
