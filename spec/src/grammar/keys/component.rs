//! Components.

use super::{common::*, parallel, pipeline, spark};
use crate::{
    diagnostic::{DiagnosticKind, Result},
    grammar::{
        Context, reference,
        shape::{
            Keys, Object,
            Shape::{self, *},
            check_tagged, choose,
        },
    },
    names,
    yaml::Node,
};

/// A step's component. Its name is not checked, since it is discarded.
pub(super) const INCLUDED: Shape = By(
    "[a component](#components), written out, in a file or registered",
    |context, node| check_included(context, node, check_unnamed),
);

const ANY_COMPONENT: Keys = &[
    ("name", Text),
    ("version", Text),
    ("display_name", Text),
    ("is_deterministic", Boolean),
    (
        "inputs",
        By(
            "by name, [a component's input](#a-components-input)",
            check_inputs,
        ),
    ),
    (
        "outputs",
        By(
            "by name, [a component's output](#a-components-output)",
            check_outputs,
        ),
    ),
    ("additional_includes", List(&Any)),
    ("auto_delete_setting", AzureOnly),
    ("latest_version", Any),
];

pub(crate) const TYPES: &[(&str, Object)] = &[
    (
        "command",
        Object::new(
            "a command component",
            &[COMMAND, RUN_SETTINGS, ANY_COMPONENT, DESCRIBED],
        )
        .lenient(),
    ),
    (
        "spark",
        Object::new(
            "a Spark component",
            &[
                spark::REQUIRED,
                spark::SETTINGS,
                LIMITS,
                ANY_COMPONENT,
                DESCRIBED,
            ],
        )
        .lenient(),
    ),
    (
        "parallel",
        Object::new(
            "a parallel component",
            &[parallel::SETTINGS, ANY_COMPONENT, DESCRIBED],
        )
        .lenient(),
    ),
    (
        "pipeline",
        Object::new(
            "a pipeline component",
            &[&[("jobs*", pipeline::STEPS)], ANY_COMPONENT, DESCRIBED],
        )
        .lenient()
        .then(pipeline::check_steps),
    ),
];

const PORT_TYPES: &[&str] = &[
    "string",
    "integer",
    "number",
    "boolean",
    "uri_file",
    "uri_folder",
    "mltable",
    "mlflow_model",
    "custom_model",
    "triton_model",
    "path",
];

const ANY_PORT: Keys = &[
    ("type*", Choice(PORT_TYPES)),
    ("description", Text),
    (
        "mode",
        Choice(&[
            "ro_mount",
            "rw_mount",
            "mount",
            "download",
            "upload",
            "direct",
            "eval_mount",
            "eval_download",
            "link",
        ]),
    ),
];

pub(crate) const DECLARED_OUTPUT: Shape =
    Is(Object::new("a component's output", &[ANY_PORT]).lenient());

pub(crate) const DECLARED_INPUT: Shape = Is(Object::new(
    "a component's input",
    &[
        ANY_PORT,
        &[
            ("optional", Boolean),
            ("default", Any),
            ("min", Number),
            ("max", Number),
            ("enum", TEXTS),
        ],
    ],
)
.lenient()
.then(check_default));

fn check_inputs(context: &mut Context, node: &Node) -> Result<()> {
    check_named(context, node, names::pipeline_port, |context, node| {
        DECLARED_INPUT.check(context, node)
    })
}

fn check_outputs(context: &mut Context, node: &Node) -> Result<()> {
    check_named(context, node, names::pipeline_port, |context, node| {
        DECLARED_OUTPUT.check(context, node)
    })
}

fn check_default(context: &mut Context, input: &Node) -> Result<()> {
    let (Some(declared), Some(default)) = (input.get("type"), input.get("default")) else {
        return Ok(());
    };
    match choose(declared, PORT_TYPES.iter().copied())? {
        "integer" if default.whole_number::<i128>().is_err() => Err(default.mismatch("an integer")),
        "number" => Number.check(context, default),
        "boolean" => Boolean.check(context, default),
        _ => Ok(()),
    }
}

fn check_unnamed(context: &mut Context, node: &Node) -> Result<&'static str> {
    // A prompt flow has no `type`, and none of a component's keys.
    if node.get("type").is_none() && ["nodes", "flow"].iter().any(|key| node.get(key).is_some()) {
        context.unsupported(
            &node.span,
            "a prompt flow",
            "run it from a command component",
        );
        return Ok("parallel");
    }
    check_tagged(context, node, "type", Some("command"), TYPES)
}

/// Returns its type.
pub(crate) fn check_file(context: &mut Context, root: &Node) -> Result<&'static str> {
    let type_name = check_unnamed(context, root)?;
    let name = root.get("name").ok_or_else(|| {
        root.error("a component needs `name`")
            .with_kind(DiagnosticKind::MissingKey)
            .with_hint("add a line such as `name: train`")
    })?;
    reference::name(name, names::component)?;
    if let Some(version) = root.get("version") {
        reference::name(version, names::version)?;
    }
    Ok(type_name)
}
