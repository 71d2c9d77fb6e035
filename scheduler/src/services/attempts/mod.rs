//! What agents ask of the scheduler about an attempt, and what they send it.

pub(crate) mod builds;
pub(crate) mod calls;
pub(crate) mod records;
pub(crate) mod resuming;
pub(crate) mod work;
