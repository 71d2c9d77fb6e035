//! The way to the scheduler, and file transfer over it.

mod connection;
mod daemon_log;
mod dial;
mod download;
mod exclusions;
mod hashes;
mod incoming;
mod retry;
mod snapshot;
pub mod tls;
pub mod tree;
pub mod tunnel;
mod upload;

pub use crate::{
    connection::{Connection, Target},
    daemon_log::open_daemon_log,
    download::{BlobSink, download_blobs, download_manifest},
    incoming::{IncomingBlob, RESUMABLE_BYTES, Staging},
    retry::{Backoff, RetryBudget, backoff, cause, is_transient},
    snapshot::{Snapshot, hash_file},
    upload::{BlobSource, upload_blobs, upload_snapshot},
};

/// Called with the bytes moved so far, and the total.
pub type OnProgress = std::sync::Arc<dyn Fn(u64, u64) + Send + Sync>;
