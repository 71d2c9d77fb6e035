//! The planner's data: ids, the stored records with their in-memory entries, and its inputs and outputs.

pub(crate) mod attempt;
pub(crate) mod changes;
pub(crate) mod compute;
pub(crate) mod ids;
pub(crate) mod input;
pub(crate) mod node;
pub(crate) mod run;
