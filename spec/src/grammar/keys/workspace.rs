//! Workspaces.

use crate::grammar::shape::{Object, Shape::*};

pub(crate) const WORKSPACE: Object = Object::new(
    "a workspace",
    &[
        &[
            ("name*", Text),
            ("display_name", Text),
            ("description", Text),
            ("tags", Map(&Text)),
        ],
        &[
            ("location", AzureOnly),
            ("resource_group", AzureOnly),
            ("hbi_workspace", AzureOnly),
            ("storage_account", AzureOnly),
            ("container_registry", AzureOnly),
            ("key_vault", AzureOnly),
            ("application_insights", AzureOnly),
            ("customer_managed_key", AzureOnly),
            ("image_build_compute", AzureOnly),
            ("public_network_access", AzureOnly),
            ("identity", AzureOnly),
            ("primary_user_assigned_identity", AzureOnly),
            ("managed_network", AzureOnly),
            ("enable_data_isolation", AzureOnly),
            ("serverless_compute", AzureOnly),
            ("system_datastores_auth_mode", AzureOnly),
            ("network_acls", AzureOnly),
            ("provision_network_now", AzureOnly),
            ("allow_roleassignment_on_rg", AzureOnly),
            ("workspace_hub", AzureOnly),
            ("discovery_url", AzureOnly),
            ("mlflow_tracking_uri", AzureOnly),
        ],
    ],
);
