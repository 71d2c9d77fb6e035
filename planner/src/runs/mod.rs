//! What happens to a run apart from queueing and placement: submission, agents' reports, builds,
//! retries, child runs and its end.

mod builds;
mod lifecycle;
mod parent_runs;
mod reports;
mod retry_policy;
