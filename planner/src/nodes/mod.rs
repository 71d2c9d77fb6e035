//! How nodes come and go: their lifecycle, health and autoscaling, and what is particular to
//! attached machines, pools and pods.

mod attached;
pub(crate) mod health;
pub(crate) mod index;
mod lifecycle;
pub(crate) mod pods;
mod pools;
mod scaling;
pub(crate) mod usage;
