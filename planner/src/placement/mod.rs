//! Where and when a queued run starts: fitting it to nodes and GPUs, booking its share, and
//! reserving or preempting capacity for it.

pub(crate) mod availability;
pub(crate) mod constraints;
pub(crate) mod fit;
pub(crate) mod gpus;
mod preemption;
pub(crate) mod reservation;
mod schedule;
mod shares;
pub(crate) mod targets;
