//! MLflow's JSON and search syntax, as its clients send and expect them. Nothing here does I/O.

mod batch;
mod entities;
mod error;
mod request;
pub mod search;

pub use crate::{
    batch::Batch,
    entities::*,
    error::Error,
    request::{Arguments, Route},
};
