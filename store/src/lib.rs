//! Everything durable: the database, blobs, logs, and the encryption of secrets.

pub mod blobs;
mod db;
pub mod disk_reserve;
pub mod encryption;
mod error;
pub mod locations;
pub mod logs;
pub mod notify;
#[cfg(test)]
mod tests;
mod urls;

pub use crate::{
    db::*,
    error::{Cause, Result, StoreError},
};

/// 256 random bits.
pub fn new_secret() -> String {
    runyard_proto::blob::hash(&rand::random::<[u8; 32]>())
}
