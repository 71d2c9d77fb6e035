//! Sweeps, as jobs and as steps.

use super::{common::*, component, pipeline};
use crate::{
    diagnostic::Result,
    grammar::{
        Context,
        shape::{
            Keys, Object,
            Shape::{self, *},
            number, require,
        },
    },
    yaml::Node,
};

const TRIAL: Shape = Is(Object::new("a trial", &[COMMAND, RUN_SETTINGS]));

pub(super) const JOB: Object = Object::new(
    "a sweep job",
    &[
        &[("trial*", TRIAL), ("inputs", INPUTS)],
        SWEEP,
        ANY_JOB,
        DESCRIBED,
    ],
)
.then(check_sampling);

pub(super) const STEP: Object = Object::new(
    "a sweep step",
    &[
        &[("trial*", component::INCLUDED)],
        SWEEP,
        pipeline::ANY_STEP,
    ],
)
.lenient()
.then(check_sampling);

const SWEEP: Keys = &[
    (
        "objective*",
        Is(Object::new(
            "`objective`",
            &[&[
                ("goal*", Choice(&["maximize", "minimize"])),
                ("primary_metric*", Text),
            ]],
        )),
    ),
    (
        "limits*",
        Is(Object::new(
            "a sweep's `limits`",
            &[&[
                ("max_total_trials*", Between(1, 1000)),
                ("max_concurrent_trials", Count),
                ("timeout", Count),
                ("trial_timeout", Count),
                ("no_progress_timeout", Count),
            ]],
        )),
    ),
    ("search_space", Map(&PARAMETER)),
    ("sampling_algorithm", SAMPLING),
    ("early_termination", EARLY_TERMINATION),
    ("resources", RESOURCES),
    ("queue_settings", QUEUE_SETTINGS),
];

const SAMPLING: Shape = Either(&[
    Choice(&["random", "grid", "bayesian"]),
    Typed(&[
        (
            "random",
            Object::new(
                "random sampling",
                &[&[
                    ("seed", Count),
                    ("rule", Choice(&["random", "sobol"])),
                    ("logbase", Text),
                ]],
            ),
        ),
        ("grid", Object::new("grid sampling", &[])),
        ("bayesian", Object::new("Bayesian sampling", &[])),
    ]),
]);

const INTERVALS: Keys = &[("evaluation_interval", Count), ("delay_evaluation", Count)];

const EARLY_TERMINATION: Shape = Typed(&[
    (
        "bandit",
        Object::new(
            "a bandit policy",
            &[
                INTERVALS,
                &[("slack_factor", Number), ("slack_amount", Number)],
            ],
        ),
    ),
    (
        "median_stopping",
        Object::new("a median stopping policy", &[INTERVALS]),
    ),
    (
        "truncation_selection",
        Object::new(
            "a truncation policy",
            &[INTERVALS, &[("truncation_percentage*", Between(1, 99))]],
        ),
    ),
]);

const BOUNDS: Keys = &[("min_value*", Number), ("max_value*", Number)];
const MEAN_AND_DEVIATION: Keys = &[("mu*", Number), ("sigma*", Number)];
const ROUNDED: Keys = &[("q*", Number)];

const UNIFORM: Object = Object::new("a uniform distribution", &[BOUNDS]).then(check_bounds);
const ROUNDED_UNIFORM: Object =
    Object::new("a rounded uniform distribution", &[BOUNDS, ROUNDED]).then(check_bounds);
const NORMAL: Object = Object::new("a normal distribution", &[MEAN_AND_DEVIATION]);
const ROUNDED_NORMAL: Object = Object::new(
    "a rounded normal distribution",
    &[MEAN_AND_DEVIATION, ROUNDED],
);

const PARAMETER: Shape = Typed(&[
    (
        "choice",
        Object::new(
            "a choice",
            &[&[(
                "values*",
                List(&By("a value, or several by name", check_chosen)),
            )]],
        ),
    ),
    (
        "randint",
        Object::new("`randint`", &[&[("upper*", Between(1, i64::MAX))]]),
    ),
    ("uniform", UNIFORM),
    ("loguniform", UNIFORM),
    ("quniform", ROUNDED_UNIFORM),
    ("qloguniform", ROUNDED_UNIFORM),
    ("normal", NORMAL),
    ("lognormal", NORMAL),
    ("qnormal", ROUNDED_NORMAL),
    ("qlognormal", ROUNDED_NORMAL),
]);

/// A value, or several named ones, each of which may be drawn in its turn.
fn check_chosen(context: &mut Context, node: &Node) -> Result<()> {
    Either(&[Text, Map(&Either(&[Text, PARAMETER]))]).check(context, node)
}

fn check_bounds(_: &mut Context, node: &Node) -> Result<()> {
    let bound = |key| node.get(key).and_then(|node| number(node).ok());
    let (Some(min), Some(max)) = (bound("min_value"), bound("max_value")) else {
        return Ok(());
    };
    require(
        min <= max,
        node,
        "min_value",
        "`min_value` is above `max_value`",
        "swap them",
    )
}

fn check_sampling(_: &mut Context, sweep: &Node) -> Result<()> {
    let type_of = |node: &Node| {
        node.get("type")
            .unwrap_or(node)
            .text()
            .unwrap_or_default()
            .trim()
            .to_lowercase()
    };
    let algorithm = sweep
        .get("sampling_algorithm")
        .map(type_of)
        .unwrap_or_default();
    let allowed: &[_] = match algorithm.as_str() {
        "grid" => &["choice"],
        "bayesian" => &["choice", "uniform", "quniform"],
        _ => return Ok(()),
    };
    for parameter in sweep.entries_of("search_space").unwrap_or_default() {
        let drawn = type_of(&parameter.node);
        let message = format!(
            "{algorithm} sampling cannot draw `{}` from `{drawn}`",
            parameter.key
        );
        let hint = format!(
            "use {}, or `sampling_algorithm: random`",
            allowed.join(" or ")
        );
        require(
            !parameter.node.is_mapping() || allowed.contains(&drawn.as_str()),
            &parameter.node,
            "type",
            &message,
            &hint,
        )?;
    }
    Ok(())
}
