//! End-to-end tests of the real binary, on a real Docker engine and without one.
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod commands;
mod conda;
mod diabetes;
mod files;
mod gpus;
mod grpc;
mod images;
mod limits;
mod logs;
mod mlflow;
mod recovery;
mod stopping;
mod waiting;
