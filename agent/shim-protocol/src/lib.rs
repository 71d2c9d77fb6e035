//! What the shim shares with the agent and the command line.
//!
//! An agent adopts the running shims of earlier releases, so the formats in [`protocol`], [`shell`] and [`usage`] can only
//! be added to. Their tests hold the bytes of release 0.1.0.

#[cfg(target_os = "linux")]
pub mod firewall;
#[cfg(target_os = "linux")]
mod listeners;
pub mod mask;
pub mod protocol;
pub mod shell;
pub mod usage;
