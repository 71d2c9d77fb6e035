//! The properties of a job that the scheduler sets. MLflow shows them as tags.

use runyard_mlflow::{PARENT_TAG, ROOT_TAG};

/// Properties of a child's job, which MLflow shows as tags.
pub(crate) const INHERITED: [&str; 2] = [PARENT_TAG, ROOT_TAG];

/// Why a step was or was not reused.
pub(crate) const REUSE: &str = "runyard.reuse";

/// A later step may reuse the run, or its parent, so its attempts record what lies outside the job.
pub(crate) const OBSERVES: &str = "runyard.observes";

/// Where a trial lies in its search space.
pub(crate) const POINT: &str = "runyard.point";

/// The prefix of the properties that the scheduler sets.
pub(crate) const OWN_PREFIX: &str = "runyard.";

/// Marks a run that was refused before its job was resolved, so that nothing in that job can be
/// trusted.
pub(crate) const UNRESOLVED_PROPERTY: &str = "runyard.unresolved";

pub(crate) const SCHEDULED_FOR_PROPERTY: &str = "runyard.scheduled_for";

/// Marks a job whose macros have been replaced by one run's values.
pub(crate) const MACROS_FILLED_PROPERTY: &str = "runyard.macros_filled";
