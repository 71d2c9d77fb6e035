//! Spark, as a job, a component and a step.

use super::common::*;
use crate::grammar::shape::{
    Keys, Object,
    Shape::{self, *},
    require,
};

pub(super) const JOB: Object = Object::new(
    "a Spark job",
    &[
        REQUIRED,
        &[("inputs", INPUTS), ("resources", CLUSTER)],
        SETTINGS,
        LIMITS,
        ANY_JOB,
        DESCRIBED,
    ],
);

pub(super) const REQUIRED: Keys = &[("entry*", ENTRY)];

pub(super) const SETTINGS: Keys = &[
    ("entry", ENTRY),
    ("code", CODE),
    ("args", Text),
    ("conf", Map(&Any)),
    ("environment", ENVIRONMENT),
    ("py_files", TEXTS),
    ("jars", TEXTS),
    ("files", TEXTS),
    ("archives", TEXTS),
    ("environment_variables", VARIABLES),
    ("queue_settings", QUEUE_SETTINGS),
    ("retries", Count),
];

pub(super) const CLUSTER: Shape = Is(Object::new(
    "Spark's `resources`",
    &[&[("instance_type", Text), ("runtime_version", Text)]],
));

const ENTRY: Shape = Is(Object::new(
    "`entry`",
    &[&[
        ("file", Text),
        ("class_name", Text),
        ("spark_job_entry_type", Any),
    ]],
)
.then(|_, node| {
    let has_one = node.get("file").is_some() != node.get("class_name").is_some();
    require(
        has_one,
        node,
        "class_name",
        "`entry` needs either `file` or `class_name`",
        "write it as in `file: main.py`",
    )
}));
