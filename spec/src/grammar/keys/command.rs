//! Command jobs, and the parts that every type of job reads as they do.

use super::common::*;
use crate::grammar::shape::{
    Object,
    Shape::{self, *},
};

pub(crate) const JOB: Object = Object::new(
    "a command job",
    &[
        &[("type", Choice(&["command"]))],
        COMMAND,
        &[("inputs", INPUTS)],
        RUN_SETTINGS,
        LIMITS,
        ANY_JOB,
        DESCRIBED,
    ],
);

pub(crate) const AN_INPUT: Object = Object::new(
    "an input",
    &[&[
        ("type", DATA_TYPE),
        ("path", PATH),
        ("mode", Read("`ro_mount`, `download` or `direct`")),
        ("value", Text),
        ("description", Any),
        ("datastore", AzureOnly),
        ("path_on_compute", Unsupported),
    ]],
);

pub(crate) const AN_OUTPUT: Object = Object::new(
    "an output",
    &[&[
        ("type", DATA_TYPE),
        ("mode", Read("`rw_mount`, `upload`, `mount` or `direct`")),
        ("description", Any),
        ("path", Read("[a place on a datastore](data.md#outputs)")),
        ("if_exists", Choice(&["replace", "merge"])),
        ("name", Text),
        ("version", Text),
    ]],
);

const DATA_TYPE: Shape =
    Read("`uri_file`, `uri_folder`, `mltable`, `custom_model`, `mlflow_model` or `triton_model`");
const BYTES: Shape = Read("bytes with a unit, as in `512m` or `4Gi`");

pub(crate) const JOB_RESOURCES: Object = Object::new(
    "`resources`",
    &[&[
        ("cpu", Read("a number of CPUs, as in `2`, `0.5` or `500m`")),
        ("memory", BYTES),
        (
            "gpu",
            Read("a whole number, or [a fraction of one](gpus.md#fractions)"),
        ),
        ("gpu_model", Text),
        ("gpu_memory", BYTES),
        ("instance_count", Count),
        ("instance_type", SIZE),
        ("shm_size", BYTES),
        ("docker_args", Either(&[Text, TEXTS])),
        ("locations", AzureOnly),
        ("properties", AzureOnly),
        ("max_instance_count", Unsupported),
    ]],
);
