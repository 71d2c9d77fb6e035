//! The computes that are neither clusters nor pools.

use super::{
    common::{ENVIRONMENT, PORT, VARIABLES},
    schedule,
    shape::{Keys, Object, Shape, Shape::*},
};
use crate::names;

pub(super) const TYPES: &[(&str, Object)] = &[
    ("computeinstance", Object::new("a compute instance", &[INSTANCE, ANY_COMPUTE])),
    (
        "virtualmachine",
        Object::new("a virtual machine", &[&[("resource_id*", Text), ("ssh_settings", SSH)], ANY_COMPUTE]),
    ),
    (
        "synapsespark",
        Object::new(
            "a Synapse Spark pool",
            &[&[("scale_settings", AzureOnly), ("auto_pause_settings", AzureOnly)], ANY_COMPUTE],
        ),
    ),
];

const ANY_COMPUTE: Keys = &[
    ("name*", Name(names::compute)),
    ("description", Text),
    ("tags", Map(&Any)),
    ("location", AzureOnly),
    ("resource_id", AzureOnly),
    ("identity", AzureOnly),
];

const SSH: Shape = Is(Object::new(
    "`ssh_settings`",
    &[&[
        ("admin_username", Text),
        ("admin_password", Text),
        ("ssh_port", PORT),
        ("ssh_private_key_file", Text),
        ("ssh_key_value", Text),
    ]],
));

const INSTANCE: Keys = &[
    ("size", Text),
    ("provider", Text),
    ("user", Text),
    ("environment", ENVIRONMENT),
    ("environment_variables", VARIABLES),
    ("mounts", List(&Text)),
    ("caches", List(&Text)),
    ("run_as_submitter", Boolean),
    ("allow_host_environment", Boolean),
    ("idle_time_before_shutdown_minutes", Count),
    ("idle_time_before_shutdown", Text),
    (
        "setup_scripts",
        Is(Object::new("`setup_scripts`", &[&[("creation_script", SCRIPT), ("startup_script", SCRIPT)]])),
    ),
    ("custom_applications", List(&APPLICATION)),
    ("schedules", Is(Object::new("`schedules`", &[&[("compute_start_stop", List(&START_OR_STOP))]]))),
    ("ssh_public_access_enabled", Boolean),
    ("ssh_settings", SSH),
    ("enable_root_access", Boolean),
    ("create_on_behalf_of", AzureOnly),
    ("network_settings", AzureOnly),
    ("enable_sso", AzureOnly),
    ("enable_os_patching", AzureOnly),
    ("enable_node_public_ip", AzureOnly),
    ("release_quota_on_stop", AzureOnly),
];

const SCRIPT: Shape =
    Is(Object::new("a set-up script", &[&[("path", Text), ("command", Text), ("timeout_minutes", Count)]]));

const APPLICATION: Shape = Is(Object::new(
    "a custom application",
    &[&[
        ("name*", Text),
        ("type", Choice(&["docker"])),
        ("image", Is(Object::new("`image`", &[&[("reference", Text)]]))),
        ("endpoints", List(&Is(Object::new("an endpoint", &[&[("target", PORT), ("published", PORT)]])))),
        ("bind_mounts", List(&Is(Object::new("a mount", &[&[("source", Text), ("target", Text)]])))),
        ("environment_variables", VARIABLES),
    ]],
));

const START_OR_STOP: Shape = Is(Object::new(
    "a start or a stop",
    &[&[
        ("action*", Choice(&["start", "stop"])),
        ("state", Choice(&["enabled", "disabled"])),
        ("trigger", schedule::TRIGGER),
    ]],
));
