//! What the command line and the agent share: a connection to the scheduler, and file transfer over it.

mod connection;
mod download;
mod snapshot;
mod upload;

pub use crate::{
    connection::{Connection, is_transient},
    download::{BlobSink, download_blobs, download_manifest},
    snapshot::{Snapshot, hash_file},
    upload::{BlobSource, upload_blobs},
};

/// Called with the bytes moved so far, and the total.
pub type OnProgress = std::sync::Arc<dyn Fn(u64, u64) + Send + Sync>;
