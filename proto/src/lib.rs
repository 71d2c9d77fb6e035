//! The `runyard.v1` API, and the few rules about its messages that both ends must agree on.

mod accessors;
pub mod blob;
mod join;
mod recipe;
pub mod refusal;
pub mod text;

#[allow(clippy::large_enum_variant)]
mod generated {
    tonic::include_proto!("runyard.v1");
}
pub use crate::{accessors::ContentRole, generated::*};

/// The API's own description, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The version of the agent protocol that this build speaks.
pub const PROTOCOL_VERSION: u32 = 1;

/// An agent holds a POSIX lock on this file in its folder, by which a provider can find its process.
pub const AGENT_LOCK_FILE: &str = "agent.lock";

/// The largest gRPC message that either end accepts.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// The time as the API gives it.
pub fn unix_millis() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64)
}
