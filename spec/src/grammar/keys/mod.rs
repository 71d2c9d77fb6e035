//! The keys of every kind of file, a module for each. docs/yaml.md is generated from these tables.

pub(crate) mod asset;
pub(crate) mod automl;
pub(crate) mod command;
mod common;
pub(crate) mod component;
pub(crate) mod compute;
pub(crate) mod datastore;
pub(crate) mod endpoint;
mod parallel;
pub(crate) mod pipeline;
pub(crate) mod schedule;
mod spark;
mod sweep;
pub(crate) mod workspace;

use super::Object;

/// Every type of job but `command`.
pub(crate) const JOBS: &[(&str, Object)] = &[
    ("sweep", sweep::JOB),
    ("pipeline", pipeline::JOB),
    ("spark", spark::JOB),
    ("automl", automl::JOB),
];
