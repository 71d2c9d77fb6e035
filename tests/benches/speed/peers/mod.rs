//! The other schedulers, each with one node on this machine and the settings that suit short jobs best.

mod hyperqueue;
mod nomad;
mod slurm;

pub use self::{hyperqueue::HyperQueue, nomad::Nomad, slurm::Slurm};

/// How many jobs each scheduler may run at once, and how many submissions are in flight.
pub const AT_ONCE: usize = 16;

pub fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}
