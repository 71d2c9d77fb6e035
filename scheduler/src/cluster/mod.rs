//! A term's live state: the planner's task, and what is known of agents, tunnels and parent runs.

pub(crate) mod agents;
pub(crate) mod compute_cache;
pub(crate) mod folders;
pub(crate) mod gc_trigger;
pub(crate) mod notifications;
pub(crate) mod parents;
pub(crate) mod planner_handle;
pub(crate) mod planner_task;
pub(crate) mod tunnels;
