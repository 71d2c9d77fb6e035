//! The service around the planner.
//!
//! A module imports only from the layers after its own, which `scripts/check-layers` enforces:
//!
//! `server`, `api`, `controllers`, `services`, `cluster` and `auth`, `providers`, and then the
//! modules that all of them share.

mod api;
mod auth;
mod budget;
mod clock;
mod cluster;
mod config;
mod controllers;
mod credentials;
mod error;
mod host;
mod installation;
mod metrics;
mod net;
mod origin;
mod providers;
mod reflect;
mod server;
mod services;
mod term;
#[cfg(test)]
mod tests;

pub use runyard_store::new_secret;

pub use crate::{
    config::Config,
    installation::LeaderStatus,
    origin::claim_home,
    server::{Options, Scheduler, backup, process::check_home},
};
