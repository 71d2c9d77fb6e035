//! What a job refers to: uploads, assets, datastores and other runs' outputs.

pub(crate) mod locate;
pub(crate) mod manifests;
pub(crate) mod programs;
pub(crate) mod resolve;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    Client,
    /// The scheduler has made the job, or has resolved it before, so it is trusted and what it
    /// refers to is fixed.
    Scheduler,
}
