//! The Python that runs inside jobs, as pairs of a path and its text.

/// Stands in for Azure ML's first SDK. Agents mount it.
pub const SDK_V1: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sdk_v1.rs"));

/// What the children of parallel steps and AutoML jobs, replicas, instances and a job's services run.
pub const PROGRAMS: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/programs.rs"));
