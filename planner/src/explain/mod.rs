//! What users are shown: why a run waits, and views of computes, nodes and queues. Nothing here
//! changes the planner's state.

mod runs;
mod unschedulable_reasons;
pub(crate) mod views;
