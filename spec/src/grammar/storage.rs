//! Models that are written inside a deployment, and the datastores that cannot be used.

use super::{
    common::{DESCRIBED, PATH},
    shape::{Keys, Object, Shape, Shape::*},
};
use crate::{diagnostic::Result, names, reader::Reader, yaml::Node};

const MODEL_TYPES: &[&str] = &["custom_model", "mlflow_model", "triton_model"];

pub(super) const MODEL_KEYS: Keys = &[
    ("name", Name(names::asset)),
    ("version", Name(names::version)),
    ("type", Choice(MODEL_TYPES)),
    ("path", PATH),
    ("stage", Text),
    ("flavors", Map(&Any)),
    ("datastore", Text),
    ("job_name", Any),
    ("system_metadata", AzureOnly),
    ("default_deployment_template", AzureOnly),
    ("allowed_deployment_templates", AzureOnly),
];

pub(super) const DATASTORES: &[(&str, Object)] = &[
    (
        "azure_file",
        Object::new("a file datastore", &[&[("file_share_name*", Text)], ACCOUNT, ANY_DATASTORE, DESCRIBED]),
    ),
    ("azure_data_lake_gen1", Object::new("a data lake", &[&[("store_name*", Text)], ANY_DATASTORE, DESCRIBED])),
    (
        "one_lake",
        Object::new(
            "a OneLake datastore",
            &[
                &[("one_lake_workspace_name*", Text), ("endpoint*", Text), ("artifact", Map(&Text))],
                ANY_DATASTORE,
                DESCRIBED,
            ],
        ),
    ),
];

const ACCOUNT: Keys = &[("account_name*", Text), ("endpoint", Text), ("protocol", Text)];
const ANY_DATASTORE: Keys = &[("name*", Name(names::asset)), ("credentials", By(check_credentials))];

const CREDENTIALS: Shape = Is(Object::new(
    "`credentials`",
    &[
        &[("account_key", Text), ("sas_token", Text), ("authority_url", Text), ("resource_url", Text)],
        &[
            ("tenant_id", Text),
            ("client_id", Text),
            ("client_secret", Text),
            ("certificate", Text),
            ("thumbprint", Text),
        ],
    ],
));

fn check_credentials(reader: &mut Reader, node: &Node) -> Result<()> {
    let checked = match node.is_mapping() {
        true => CREDENTIALS.check(reader, node),
        false => {
            Err(node.error("`credentials` must be `key: value` pairs").with_hint("write it as in `account_key: KEY`"))
        }
    };
    checked.map_err(|error| error.without_excerpt())
}
