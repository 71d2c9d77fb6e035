//! Pipelines and their steps.

use super::{automl, common::*, component, parallel, spark, sweep};
use crate::{
    diagnostic::Result,
    grammar::{
        Context, graph,
        shape::{
            Keys, Object,
            Shape::{self, *},
            check_tagged, choose, require,
        },
    },
    names,
    yaml::Node,
};

pub(super) const JOB: Object = Object::new(
    "a pipeline job",
    &[
        &[
            ("jobs", STEPS),
            ("component", component::INCLUDED),
            ("inputs", INPUTS),
            ("settings", SETTINGS),
        ],
        ANY_JOB,
        DESCRIBED,
    ],
)
.then(|context, root| {
    let has_one = root.get("jobs").is_some() != root.get("component").is_some();
    require(
        has_one,
        root,
        "component",
        "a pipeline job needs either `jobs` or `component`",
        "list its steps under `jobs`",
    )?;
    check_steps(context, root)
});

pub(super) const STEPS: Shape = Read("by name, [a step](#steps)");

pub(super) const SETTINGS: Shape = Is(Object::new(
    "a pipeline's `settings`",
    &[&[
        ("default_compute", Text),
        ("default_datastore", Text),
        ("force_rerun", Boolean),
        ("continue_on_step_failure", Boolean),
    ]],
)
.lenient());

pub(super) const ANY_STEP: Keys = &[
    ("inputs", INPUTS),
    ("outputs", OUTPUTS),
    ("compute", COMPUTE),
    ("identity", AzureOnly),
    ("services", SERVICES),
    ("comment", Text),
    ("name", Text),
    ("display_name", Text),
    ("experiment_name", Text),
    ("description", Text),
    ("tags", Map(&Any)),
    ("properties", Map(&Any)),
    ("parent_job_name", Unsupported),
];

const OF_COMPONENT: Keys = &[("component*", component::INCLUDED)];
const SPARK_CLUSTER: Keys = &[("resources", spark::CLUSTER)];

pub(crate) const INLINE: &[(&str, Object)] = &[
    (
        "command",
        Object::new("a command step", &[COMMAND, RUN_SETTINGS, LIMITS, ANY_STEP]),
    ),
    ("sweep", sweep::STEP),
    (
        "parallel",
        Object::new("a parallel step", &[parallel::SETTINGS, ANY_STEP]),
    ),
    (
        "spark",
        Object::new(
            "a Spark step",
            &[
                spark::REQUIRED,
                spark::SETTINGS,
                LIMITS,
                SPARK_CLUSTER,
                ANY_STEP,
            ],
        ),
    ),
    ("automl", automl::JOB),
    ("pipeline", PIPELINE_STEP),
];

pub(crate) const WITH_COMPONENT: &[(&str, Object)] = &[
    (
        "command",
        Object::new(
            "a command component's step",
            &[OF_COMPONENT, RUN_SETTINGS, LIMITS, ANY_STEP],
        )
        .lenient(),
    ),
    (
        "parallel",
        Object::new(
            "a parallel component's step",
            &[OF_COMPONENT, parallel::SETTINGS, ANY_STEP],
        )
        .lenient(),
    ),
    (
        "spark",
        Object::new(
            "a Spark component's step",
            &[
                OF_COMPONENT,
                spark::SETTINGS,
                LIMITS,
                SPARK_CLUSTER,
                ANY_STEP,
            ],
        )
        .lenient(),
    ),
    ("pipeline", PIPELINE_STEP),
];

const PIPELINE_STEP: Object = Object::new("a pipeline step", &[OF_COMPONENT, ANY_STEP]).lenient();

/// Azure's own services, and control flow that it keeps behind a preview flag. Their keys are not looked at.
const UNSUPPORTED_TYPES: [&str; 5] = [
    "import",
    "data_transfer",
    "if_else",
    "do_while",
    "parallel_for",
];

pub(crate) fn is_step_key(name: &str) -> bool {
    let mut keys = WITH_COMPONENT
        .iter()
        .chain(INLINE)
        .flat_map(|(_, step)| step.keys());
    name == "type" || keys.any(|key| key.name == name)
}

/// Checks the steps of a pipeline job or component.
pub(super) fn check_steps(context: &mut Context, pipeline: &Node) -> Result<()> {
    let Some(steps) = pipeline.get("jobs") else {
        return Ok(());
    };
    context.with_bindings(|context| check_named(context, steps, names::step, check_step))?;
    graph::check(pipeline, steps.entries()?)
}

fn check_step(context: &mut Context, step: &Node) -> Result<()> {
    if let Some(tag) = step.get("type")
        && let Ok(name) = choose(tag, UNSUPPORTED_TYPES.into_iter())
    {
        context.unsupported(
            &tag.span,
            &format!("a step of `type: {name}`"),
            "use a command step",
        );
        return Ok(());
    }
    let types = if step.get("component").is_some() {
        WITH_COMPONENT
    } else {
        INLINE
    };
    check_tagged(context, step, "type", Some("command"), types)?;
    Ok(())
}
