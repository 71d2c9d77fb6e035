//! Online and batch endpoints, and their deployments.

use super::{
    asset,
    common::*,
    component,
    parallel::{RETRY_SETTINGS, THRESHOLD},
    pipeline,
};
use crate::{
    diagnostic::Result,
    grammar::{
        Context,
        shape::{
            Keys, Object,
            Shape::{self, *},
            choose, require,
        },
    },
    names,
    yaml::Node,
};

const ANY_ENDPOINT: Keys = &[
    ("name*", Name(names::endpoint)),
    ("auth_mode", Choice(&["key", "aml_token", "aad_token"])),
    ("identity", AzureOnly),
    ("location", AzureOnly),
    ("scoring_uri", Any),
    ("openapi_uri", Any),
    ("kind", Any),
];

pub(crate) const ONLINE_ENDPOINT: Object = Object::new(
    "an online endpoint",
    &[
        &[
            ("traffic", By("by deployment, a percentage", check_traffic)),
            ("mirror_traffic", Map(&Between(0, 50))),
            ("compute", Text),
            ("public_network_access", AzureOnly),
        ],
        ANY_ENDPOINT,
        DESCRIBED,
    ],
);

pub(crate) const BATCH_ENDPOINT: Object = Object::new(
    "a batch endpoint",
    &[
        &[(
            "defaults",
            Is(Object::new("`defaults`", &[&[("deployment_name", Text)]])),
        )],
        ANY_ENDPOINT,
        DESCRIBED,
    ],
);

fn check_traffic(context: &mut Context, node: &Node) -> Result<()> {
    Map(&Between(0, 100)).check(context, node)?;
    let total: u64 = node
        .entries()?
        .iter()
        .filter_map(|entry| entry.node.whole_number::<u64>().ok())
        .sum();
    require(
        total <= 100,
        node,
        "",
        &format!("the shares of traffic add up to {total}"),
        "they are percentages, of at most 100 in all",
    )
}

const NAMED: Keys = &[("name*", Name(names::endpoint)), ("endpoint_name*", Text)];

const SERVED: Keys = &[
    ("model", Either(&[PATH, Is(asset::MODEL)])),
    (
        "code_configuration",
        Is(Object::new(
            "`code_configuration`",
            &[&[("code", CODE), ("scoring_script", Text)]],
        )),
    ),
    ("environment", ENVIRONMENT),
    ("environment_variables", VARIABLES),
];

const ROUTE: Shape = Is(Object::new(
    "a route",
    &[&[("port*", PORT), ("path*", Text)]],
));

pub(super) const INFERENCE_CONFIG: Shape = Is(Object::new(
    "`inference_config`",
    &[&[
        ("liveness_route*", ROUTE),
        ("readiness_route*", ROUTE),
        ("scoring_route*", ROUTE),
    ]],
));

const PROBE: Shape = Is(Object::new(
    "a probe",
    &[&[
        ("initial_delay", Count),
        ("period", Count),
        ("timeout", Count),
        ("success_threshold", Count),
        ("failure_threshold", Count),
    ]],
));

const SCALING: Shape = Typed(&[
    ("default", Object::new("default scaling", &[])),
    (
        "target_utilization",
        Object::new(
            "scaling by utilization",
            &[&[
                ("min_instances", Count),
                ("max_instances", Count),
                ("polling_interval", Count),
                ("scale_down_delay", Count),
                ("target_utilization_percentage", Between(1, 100)),
            ]],
        ),
    ),
]);

const SHARE: Shape = Is(Object::new(
    "a share of a node",
    &[&[("cpu", Text), ("memory", Text), ("gpu", Text)]],
));

const ONLINE: Keys = &[
    ("type", Read("`managed` or `kubernetes`")),
    ("compute", COMPUTE),
    ("instance_type", Text),
    ("instance_count", Count),
    ("model_mount_path", Text),
    ("scale_settings", SCALING),
    ("liveness_probe", PROBE),
    ("readiness_probe", PROBE),
    (
        "request_settings",
        Is(Object::new(
            "`request_settings`",
            &[&[
                ("request_timeout_ms", Count),
                ("max_concurrent_requests_per_instance", Count),
                ("max_queue_wait_ms", Count),
            ]],
        )),
    ),
    (
        "resources",
        Is(Object::new(
            "a deployment's `resources`",
            &[&[("requests", SHARE), ("limits", SHARE)]],
        )),
    ),
    ("data_collector", Unsupported),
    ("app_insights_enabled", AzureOnly),
    ("egress_public_network_access", AzureOnly),
    ("private_network_connection", AzureOnly),
];

pub(crate) const ONLINE_DEPLOYMENT: Object =
    Object::new("an online deployment", &[NAMED, SERVED, ONLINE, DESCRIBED]);

/// Returns its type, spelt as Azure spells it.
pub(crate) fn check_online_deployment(context: &mut Context, root: &Node) -> Result<&'static str> {
    ONLINE_DEPLOYMENT.check(context, root)?;
    root.get("type").map_or(Ok("Managed"), |node| {
        choose(node, ["Managed", "Kubernetes"].into_iter())
    })
}

const BATCH_SETTINGS: Keys = &[
    ("mini_batch_size", Count),
    ("max_concurrency_per_instance", Count),
    ("instance_count", Count),
    ("error_threshold", THRESHOLD),
    ("retry_settings", RETRY_SETTINGS),
    ("logging_level", Text),
    ("output_action", Choice(&["append_row", "summary_only"])),
    ("output_file_name", Text),
    ("environment_variables", VARIABLES),
];

pub(crate) const MODEL_DEPLOYMENT: Object = Object::new(
    "a batch deployment",
    &[
        &[
            ("type", Read("`model`")),
            ("compute", COMPUTE),
            ("resources", RESOURCES),
            (
                "settings",
                Is(Object::new(
                    "a batch deployment's `settings`",
                    &[BATCH_SETTINGS],
                )),
            ),
        ],
        NAMED,
        SERVED,
        BATCH_SETTINGS,
        DESCRIBED,
    ],
);

pub(crate) const PIPELINE_DEPLOYMENT: Object = Object::new(
    "a pipeline deployment",
    &[
        &[("type*", Choice(&["pipeline"]))],
        &[
            ("component", component::INCLUDED),
            ("job_definition", Unsupported),
            ("settings", pipeline::SETTINGS),
        ],
        NAMED,
        DESCRIBED,
    ],
);

/// Returns its type.
pub(crate) fn check_batch_deployment(context: &mut Context, root: &Node) -> Result<&'static str> {
    let type_name = root.get("type").map_or(Ok("model"), |node| {
        choose(node, ["model", "pipeline"].into_iter())
    })?;
    let object = if type_name == "model" {
        MODEL_DEPLOYMENT
    } else {
        PIPELINE_DEPLOYMENT
    };
    object.check(context, root)?;
    Ok(type_name)
}
