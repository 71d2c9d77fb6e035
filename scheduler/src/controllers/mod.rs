//! Background loops. Each reads the state, asks `runyard_control` or the planner what to do, and does
//! that. All that it must remember is in the store, so a new term simply starts it again.

pub(crate) mod deployments;
pub(crate) mod gc;
pub(crate) mod instances;
pub(crate) mod nodes;
pub(crate) mod parent_runs;
pub(crate) mod pods;
pub(crate) mod schedules;
pub(crate) mod webhooks;
