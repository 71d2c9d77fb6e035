//! Immutable content: a backend that holds it, and an index in the store that says what is there.
//!
//! A blob is written before it is indexed, and unindexed before it is deleted, so the index
//! promises nothing false.

mod access;
mod backend;
mod bucket;
mod collect;
mod folder;
mod manifest_cache;
pub mod owner;
mod pins;

use std::{
    collections::{HashMap, HashSet},
    io,
    ops::Range,
    path::Path,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use prost::Message;
use runyard_proto::{Manifest, blob, unix_millis};

use self::{access::GrantedFolders, manifest_cache::ManifestCache, pins::Pins};
use crate::{IndexedBlob, Result, Store, error::Context};

pub use self::{
    access::Access,
    backend::{Backend, BlobLocation, Staged},
    collect::GcMode,
    pins::Pin,
};

/// Room for the most files that a folder may have.
const MAX_MANIFEST_BYTES: u64 = 256 << 20;
/// Hides a bucket's latency.
pub const READS_AT_ONCE: usize = 8;
const VERIFY_CHUNK_BYTES: u64 = 2 << 20;

#[derive(Clone)]
pub struct Blobs {
    backend: Arc<dyn Backend>,
    store: Store,
    pins: Arc<Pins>,
    manifest_cache: Arc<ManifestCache>,
    granted_folders: Arc<GrantedFolders>,
    /// Indexed, but found damaged or gone. They stay indexed, since a mount or a bucket may only be
    /// away.
    vanished: Arc<Mutex<HashSet<String>>>,
    /// How long an upload is kept before anything refers to it.
    grace_millis: i64,
}

impl Blobs {
    pub fn new(backend: Arc<dyn Backend>, store: Store, grace: Duration) -> Self {
        Self {
            backend,
            store,
            pins: Arc::default(),
            manifest_cache: Arc::default(),
            granted_folders: Arc::default(),
            vanished: Arc::default(),
            grace_millis: grace.as_millis() as i64,
        }
    }

    pub fn staging(&self) -> &Path {
        self.backend.staging()
    }

    pub async fn keep(&self, staged: Vec<Staged>, grantee: &str) -> Result<()> {
        if staged.is_empty() {
            return Ok(());
        }
        let _pin = self
            .pins
            .pin(staged.iter().map(|blob| blob.hash.as_str()))
            .await;
        let rows: Vec<_> = staged
            .iter()
            .map(|blob| self.new_entry(&blob.hash, blob.size))
            .collect();
        self.backend.keep(staged).await?;
        for row in &rows {
            self.vanished.lock().remove(&row.hash);
        }
        self.store.index_blobs(rows, Some(grantee)).await
    }

    /// Returns the hash, and a pin to hold until something refers to it. With no `grantee`, nobody
    /// can download it.
    pub async fn put(&self, data: Bytes, grantee: Option<&str>) -> Result<(String, Pin)> {
        let hash = blob::hash(&data);
        let size = data.len() as u64;
        let pin = self.pins.pin([hash.as_str()].into_iter()).await;
        // Google allows one write a second to an object, and a manifest is put whenever its path is
        // resolved.
        if let Err(error) = self.backend.put(&hash, data).await
            && !self.is_stored(&hash).await?
        {
            return Err(error.into());
        }
        self.vanished.lock().remove(&hash);
        self.store
            .index_blobs(vec![self.new_entry(&hash, size)], grantee)
            .await?;
        Ok((hash, pin))
    }

    async fn is_stored(&self, hash: &String) -> Result<bool> {
        let indexed = self.store.find_blobs(std::slice::from_ref(hash)).await?;
        Ok(!indexed.is_empty() && self.backend.has(hash).await?)
    }

    fn new_entry(&self, hash: &str, size: u64) -> IndexedBlob {
        IndexedBlob {
            hash: hash.into(),
            size,
            kept_until: unix_millis().saturating_add(self.grace_millis),
        }
    }

    /// A blob or a grant that expires before this time is renewed when someone is about to rely on
    /// it.
    fn renewal_horizon(&self) -> i64 {
        unix_millis().saturating_add(self.grace_millis / 2)
    }

    /// The blobs that are indexed. None of them is collected while the pin is held.
    pub async fn find(&self, hashes: &[String]) -> Result<(HashMap<String, IndexedBlob>, Pin)> {
        let pin = self.pins.pin(hashes.iter().map(String::as_str)).await;
        Ok((self.store.find_blobs(hashes).await?, pin))
    }

    /// Returns the first of the manifest's files that is not there, or else a pin on them all. The
    /// caller pins `hash`.
    pub async fn find_files(&self, hash: &str, manifest: &Manifest) -> Result<Result<Pin, String>> {
        let hashes = || manifest.files.iter().map(|file| &file.hash);
        let pin = self.pins.pin(hashes().map(String::as_str)).await;
        if !self.manifest_cache.promise(hash, 0) {
            let wanted: Vec<_> = hashes().cloned().collect();
            let found = self.store.find_blobs(&wanted).await?;
            if let Some(missing) = hashes().find(|hash| !found.contains_key(*hash)) {
                return Ok(Err(missing.clone()));
            }
            let vanished = self.vanished.lock();
            if manifest.files.len() >= blob::MANY_FILES
                && !hashes().any(|hash| vanished.contains(hash))
            {
                self.manifest_cache.add(hash);
            }
        }
        Ok(Ok(pin))
    }

    /// Whether the manifest is known to be there with all its files. They are then kept as if just
    /// uploaded.
    pub fn keep_if_whole(&self, hash: &str) -> bool {
        self.manifest_cache
            .promise(hash, unix_millis().saturating_add(self.grace_millis))
    }

    /// The hashes that the caller has to upload. The other blobs are renewed, since the caller will
    /// rely on them.
    pub async fn missing(
        &self,
        access: &Access,
        mut hashes: Vec<String>,
        verify: bool,
    ) -> Result<Vec<String>> {
        let (mut found, _pin) = self.find(&hashes).await?;
        let stored: Vec<_> = found.keys().cloned().collect();
        for unreadable in self.grant(access, &access.uploader, &stored).await? {
            found.remove(&unreadable);
        }
        if verify {
            let blobs: Vec<_> = found.values().cloned().collect();
            stream::iter(blobs)
                .map(|blob| self.verify(blob))
                .buffer_unordered(READS_AT_ONCE)
                .try_collect::<()>()
                .await?;
        }

        let soon = self.renewal_horizon();
        let expiring = found.values().filter(|blob| blob.kept_until < soon);
        let renewed: Vec<_> = expiring
            .map(|blob| self.new_entry(&blob.hash, blob.size))
            .collect();
        if !renewed.is_empty() {
            self.store.index_blobs(renewed, None).await?;
        }
        hashes.retain(|hash| !found.contains_key(hash) || self.vanished.lock().contains(hash));
        Ok(hashes)
    }

    /// The range is cut at the blob's end, but must begin inside it unless it is empty.
    pub async fn read(&self, hash: &str, range: Range<u64>) -> io::Result<Bytes> {
        let read = if range.is_empty() {
            Ok(Bytes::new())
        } else {
            self.backend.read(hash, range).await
        };
        if read
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        {
            self.distrust(hash);
        }
        read
    }

    /// Marks the blob as damaged or gone, so that its next upload is not skipped.
    fn distrust(&self, hash: &str) {
        tracing::error!(
            hash,
            "a stored blob is damaged or gone; the next upload of its content will mend it"
        );
        self.vanished.lock().insert(hash.into());
        self.manifest_cache.forget_all();
    }

    pub fn is_distrusted(&self, hash: &str) -> bool {
        self.vanished.lock().contains(hash)
    }

    async fn verify(&self, blob: IndexedBlob) -> io::Result<()> {
        let mut hasher = blake3::Hasher::new();
        for start in (0..blob.size).step_by(VERIFY_CHUNK_BYTES as usize) {
            let end = blob.size.min(start + VERIFY_CHUNK_BYTES);
            match self.read(&blob.hash, start..end).await {
                Ok(piece) => {
                    hasher.update(&piece);
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                // A bucket refuses a range beyond the end of an object that has been cut short.
                Err(_) if start > 0 => break,
                Err(error) => return Err(error),
            }
        }
        if hasher.finalize().to_hex().as_str() != blob.hash {
            self.distrust(&blob.hash);
        }
        Ok(())
    }

    /// `None` if that blob is no manifest.
    pub async fn read_manifest(&self, blob: &IndexedBlob) -> Result<Option<Manifest>> {
        if blob.size > MAX_MANIFEST_BYTES {
            return Ok(None);
        }
        let bytes = self
            .read(&blob.hash, 0..blob.size)
            .await
            .with_context(|| format!("cannot read {}", blob.hash))?;
        if blob::hash(&bytes) != blob.hash {
            self.distrust(&blob.hash);
            let message = format!("the stored blob {} is damaged", blob.hash);
            return Err(io::Error::new(io::ErrorKind::InvalidData, message).into());
        }
        Ok(Manifest::decode(bytes).ok())
    }
}
