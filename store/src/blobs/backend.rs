//! A place for immutable content, named by hash. A blob that is visible there is whole and durable.

use std::{
    fmt, fs, io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use runyard_client::{IncomingBlob, RESUMABLE_BYTES};
use tempfile::TempPath;
use url::Url;

use super::{bucket::Bucket, folder::Folder};
use crate::{Result, StoreError, error::Context};

/// A file beside the blobs that names their installation, since collecting another installation's
/// blobs would destroy them.
pub(super) const MARKER: &str = "runyard-owner";

#[async_trait]
pub trait Backend: Send + Sync {
    /// The local folder in which blobs are received and checked.
    fn staging(&self) -> &Path;

    async fn keep(&self, blobs: Vec<Staged>) -> io::Result<()>;

    /// The caller has computed the hash.
    async fn put(&self, hash: &str, data: Bytes) -> io::Result<()>;

    /// The range is not empty, and is cut at the blob's end. A missing blob is `NotFound`.
    async fn read(&self, hash: &str, range: Range<u64>) -> io::Result<Bytes>;

    async fn has(&self, hash: &str) -> io::Result<bool>;

    /// A missing blob counts as deleted.
    async fn delete(&self, hashes: Vec<String>) -> io::Result<()>;

    /// Each blob's hash, and when it was written. Files that are not named as blobs are left out.
    fn list(&self) -> BoxStream<'static, io::Result<(String, i64)>>;

    async fn marker(&self) -> io::Result<Option<String>>;

    async fn set_marker(&self, text: &str) -> io::Result<()>;
}

/// Checked against its hash, but neither durable nor visible yet.
pub struct Staged {
    pub hash: String,
    pub size: u64,
    pub(super) path: TempPath,
    /// A large blob stays locked, and if it cannot be kept, stays in staging for the next try.
    pub(super) lock: Option<fs::File>,
}

impl Staged {
    /// For a file in the staging folder whose hash was worked out as it was written.
    pub fn hashed(path: TempPath, hash: String, size: u64) -> Self {
        Self {
            hash,
            size,
            path,
            lock: None,
        }
    }

    /// `None` if the content does not match its hash.
    pub fn new(blob: IncomingBlob) -> io::Result<Option<Self>> {
        let hash = blob.hash().to_owned();
        let size = blob.length();
        let Some((file, mut path)) = blob.finish()?.map(tempfile::NamedTempFile::into_parts) else {
            return Ok(None);
        };
        let is_resumable = size >= RESUMABLE_BYTES;
        path.disable_cleanup(is_resumable);
        Ok(Some(Self {
            hash,
            size,
            path,
            lock: is_resumable.then_some(file),
        }))
    }
}

#[derive(Clone, PartialEq)]
pub enum BlobLocation {
    Folder(PathBuf),
    Bucket(Url),
}

impl BlobLocation {
    pub fn in_home(home: &Path) -> Self {
        Self::Folder(home.join("blobs"))
    }

    pub fn parse(text: &str) -> Result<Self> {
        match Url::parse(text.trim()) {
            Ok(url) if matches!(url.scheme(), "s3" | "az" | "gs") && url.has_host() => {
                Ok(Self::Bucket(url))
            }
            Ok(url) if let ("file", Ok(path)) = (url.scheme(), url.to_file_path()) => {
                Ok(Self::Folder(path))
            }
            _ => Err(StoreError::refused(
                "blobs must be at a URL such as s3://bucket/prefix, az://container, \
                 gs://bucket or file:///folder",
            )),
        }
    }

    /// The blobs in a home or a backup, in which nothing is created.
    pub fn read_only(home: &Path) -> Arc<dyn Backend> {
        Arc::new(Folder::new(&home.join("blobs")))
    }

    /// A bucket's blobs pass through a folder in `home`.
    pub fn open(&self, home: &Path) -> Result<Arc<dyn Backend>> {
        let opened = || -> Result<_> {
            let backend: Arc<dyn Backend> = match self {
                Self::Folder(root) => Arc::new(Folder::new(root)),
                Self::Bucket(url) => {
                    let bucket = Bucket::new(url, home.join("staging"));
                    Arc::new(bucket.map_err(StoreError::Refused)?)
                }
            };
            fs::create_dir_all(backend.staging())?;
            Ok(backend)
        };
        opened().with_context(|| format!("cannot use {self} for blobs"))
    }
}

impl fmt::Display for BlobLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Bucket(url) => f.write_str(&crate::urls::shown(url)),
        }
    }
}

/// Relative to the backend's root.
pub(super) fn path_of(hash: &str) -> io::Result<String> {
    if !runyard_proto::blob::is_hash(hash) {
        return Err(io::Error::new(
            io::ErrorKind::NotFound,
            "that is not a hash",
        ));
    }
    Ok(format!("{}/{hash}", &hash[..2]))
}

/// `None` for what is not a blob.
pub(super) fn hash_at(relative: &str) -> Option<String> {
    let hash = relative.get(3..)?;
    (path_of(hash).ok()? == relative).then(|| hash.into())
}
