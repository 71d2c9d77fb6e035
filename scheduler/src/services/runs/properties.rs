//! The properties of a job that the scheduler sets for users to read.

use runyard_mlflow::{PARENT_TAG, ROOT_TAG};

/// Properties of a child's job, which MLflow shows as tags.
pub(crate) const INHERITED: [&str; 2] = [PARENT_TAG, ROOT_TAG];

/// The prefix of the properties that the scheduler sets.
pub(crate) const OWN_PREFIX: &str = "runyard.";

pub(crate) const SCHEDULED_FOR_PROPERTY: &str = "runyard.scheduled_for";
