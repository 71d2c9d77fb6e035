//! Uploading and downloading blobs.

use std::{
    io,
    num::NonZero,
    sync::{Arc, LazyLock},
};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use runyard_client::{IncomingBlob, Staging};
use runyard_proto::{blob::CHUNK_BYTES, *};
use runyard_store::{
    Store,
    blobs::{Access, Blobs, READS_AT_ONCE, Staged},
    disk_reserve::{DiskReserve, has_room_to_spare},
};
use runyard_text as text;
use rustix::fs::{Advice, fadvise};
use tokio::{runtime::Handle, sync::mpsc};

use crate::{
    auth::Caller,
    budget::Budget,
    cluster::gc_trigger::GcTrigger,
    error::Error,
    metrics::Metrics,
    services::{
        blob_grants::BlobGrants,
        references::manifests::{not_uploaded, require_hashes},
    },
};

/// An upload that breaks keeps what it committed, so the next one need not send it again.
const COMMIT_EVERY_BLOBS: usize = 2000;
const COMMIT_EVERY_BYTES: u64 = 256 << 20;
const WRITE_BACK_BYTES: u64 = 16 << 20;

/// Each upload holds a blocking thread, and needs another to finish, so uploads must never take
/// them all.
static UPLOADS: LazyLock<Budget> = LazyLock::new(|| Budget::new(128, 64));

pub(crate) struct BlobTransfers {
    pub metrics: Arc<Metrics>,
    pub reserve: Arc<DiskReserve>,
    pub store: Store,
    pub blobs: Blobs,
    pub gc_trigger: Arc<GcTrigger>,
    pub blob_grants: Arc<BlobGrants>,
}

impl BlobTransfers {
    pub async fn find_missing(
        &self,
        caller: &Caller,
        request: FindMissingBlobsRequest,
    ) -> Result<FindMissingBlobsResponse, Error> {
        require_hashes(&request.hashes)?;
        let access = self.blob_grants.access_of(caller).await?;
        let FindMissingBlobsRequest { hashes, verify } = request;
        let hashes = self.blobs.missing(&access, hashes, verify).await?;
        let arrived = hashes.iter().map(|hash| {
            (
                hash.clone(),
                IncomingBlob::arrived(self.staging(&access), hash),
            )
        });
        let partial = arrived.filter(|(_, bytes)| *bytes > 0).collect();
        Ok(FindMissingBlobsResponse { hashes, partial })
    }

    pub async fn find_manifest(
        &self,
        caller: &Caller,
        request: FindManifestRequest,
    ) -> Result<FindManifestResponse, Error> {
        let access = self.blob_grants.access_of(caller).await?;
        let hash = &request.hash;
        let is_whole = self.blobs.can_read_folder(&access, hash) && self.blobs.keep_if_whole(hash);
        Ok(FindManifestResponse { is_whole })
    }

    /// An error of `chunks` is returned as it is.
    pub async fn upload<E: From<Error>>(
        self: &Arc<Self>,
        caller: &Caller,
        mut chunks: impl Stream<Item = Result<BlobChunk, E>> + Unpin,
    ) -> Result<UploadBlobsResponse, E> {
        let busy = || {
            Error::unavailable("the scheduler is busy with other uploads").with_hint("try again")
        };
        let permit = UPLOADS.try_take(&caller.name(), 1).ok_or_else(busy)?;
        let access = self.blob_grants.access_of(caller).await?;

        let (sender, receiver) = mpsc::channel(4);
        let service = self.clone();
        let writing = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            service.write_chunks(&access, receiver)
        });

        while let Some(chunk) = chunks.try_next().await? {
            if sender.send(chunk).await.is_err() {
                break;
            }
        }
        drop(sender);
        writing.await.map_err(Error::from)??;
        Ok(UploadBlobsResponse {})
    }

    pub async fn download(
        self: &Arc<Self>,
        caller: &Caller,
        request: DownloadBlobsRequest,
    ) -> Result<impl Stream<Item = Result<BlobChunk, Error>> + use<>, Error> {
        let access = self.blob_grants.access_of(caller).await?;
        let DownloadBlobsRequest { hashes, mut offset } = request;
        require_hashes(&hashes)?;
        let readable: Vec<_> = self
            .blobs
            .readable(&access, &hashes)
            .await?
            .into_iter()
            .collect();
        let found = self.store.find_blobs(&readable).await?;

        let pieces = hashes.into_iter().flat_map(move |hash| {
            let size = found.get(&hash).map(|blob| blob.size);
            // The offset applies to the first blob only.
            let first = std::mem::take(&mut offset).min(size.unwrap_or(0));
            // Even an empty blob has one piece.
            let starts = (first..size.unwrap_or(0).max(first + 1)).step_by(CHUNK_BYTES);
            starts.map(move |start| (hash.clone(), start, size))
        });
        let service = self.clone();
        let read = move |(hash, offset, size)| service.clone().read_piece(hash, offset, size);
        Ok(stream::iter(pieces).map(read).buffered(READS_AT_ONCE))
    }

    fn staging<'a>(&'a self, access: &'a Access) -> Staging<'a> {
        Staging::of_sender(self.blobs.staging(), &access.uploader)
    }

    async fn read_piece(
        self: Arc<Self>,
        hash: String,
        offset: u64,
        size: Option<u64>,
    ) -> Result<BlobChunk, Error> {
        let size = size.ok_or_else(|| not_uploaded(&hash))?;
        let end = size.min(offset + CHUNK_BYTES as u64);
        match self.blobs.read(&hash, offset..end).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let message = format!("the blob {hash} is gone from the scheduler's storage");
                Err(Error::data_loss(message)
                    .with_hint("submitting or registering the same file again brings it back"))
            }
            read => Ok(BlobChunk {
                data: read?,
                last: end == size,
                hash,
                offset,
                size,
                base: String::new(),
            }),
        }
    }

    fn write_chunks(
        &self,
        access: &Access,
        mut chunks: mpsc::Receiver<BlobChunk>,
    ) -> Result<(), Error> {
        let keep = |staged| Handle::current().block_on(self.blobs.keep(staged, &access.uploader));
        let mut staged = Vec::new();
        let mut staged_bytes = 0;
        let mut current = None;
        while let Some(chunk) = chunks.blocking_recv() {
            let mut incoming = match current.take() {
                Some(incoming) => incoming,
                None => self.begin_blob(access, &chunk)?,
            };
            require_size(incoming.length() + chunk.data.len() as u64)?;
            incoming.write(&chunk.data)?;
            self.metrics.uploaded_bytes.inc_by(chunk.data.len() as u64);
            if !chunk.last {
                start_writing_back(&incoming, chunk.data.len() as u64);
                current = Some(incoming);
                continue;
            }

            let Some(blob) = Staged::new(incoming)? else {
                let hint = "a file may have changed while it was being uploaded; try again";
                return Err(
                    Error::data_loss("uploaded content does not match its hash").with_hint(hint)
                );
            };
            staged_bytes += blob.size;
            staged.push(blob);
            if staged.len() >= COMMIT_EVERY_BLOBS || staged_bytes >= COMMIT_EVERY_BYTES {
                keep(std::mem::take(&mut staged))?;
                staged_bytes = 0;
            }
        }

        keep(staged)?;
        if current.is_some() {
            return Err(Error::invalid("the upload ended inside a blob"));
        }
        Ok(())
    }

    fn begin_blob(&self, access: &Access, first: &BlobChunk) -> Result<IncomingBlob, Error> {
        require_size(first.size)?;
        let arrived = if first.base.is_empty() {
            first.offset
        } else {
            0
        };
        let rest = first.size.saturating_sub(arrived);
        self.reserve
            .require_room_for(rest.min(CHUNK_BYTES as u64) as usize)
            .inspect_err(|_| self.gc_trigger.hurry())?;
        if !has_room_to_spare(self.blobs.staging(), rest) {
            self.gc_trigger.hurry();
            let message = format!(
                "the scheduler's disk has no room for a file of {}",
                text::bytes(first.size)
            );
            return Err(Error::resource_exhausted(message)
                .with_hint(Error::disk_full().hint().unwrap_or_default()));
        }

        let mut incoming =
            IncomingBlob::begin(self.staging(access), &first.hash, first.size, arrived)?;
        if !first.base.is_empty() {
            self.copy_base(access, first, &mut incoming)?;
        }
        if incoming.length() != first.offset {
            return Err(
                Error::unavailable("another upload of the same content is under way")
                    .with_hint("try again"),
            );
        }
        Ok(incoming)
    }

    fn copy_base(
        &self,
        access: &Access,
        first: &BlobChunk,
        incoming: &mut IncomingBlob,
    ) -> Result<(), Error> {
        let base = std::slice::from_ref(&first.base);
        require_hashes(base)?;
        let (found, _pin) = Handle::current().block_on(self.blobs.find(base))?;
        let readable = Handle::current().block_on(self.blobs.readable(access, base))?;
        if readable.is_empty()
            || found
                .get(&first.base)
                .is_none_or(|base| base.size != first.offset)
        {
            return Err(
                Error::unavailable("the blob that it begins with is not here")
                    .with_hint("send all of it"),
            );
        }

        for start in (0..first.offset).step_by(CHUNK_BYTES) {
            let end = first.offset.min(start + CHUNK_BYTES as u64);
            let piece = Handle::current().block_on(self.blobs.read(&first.base, start..end))?;
            incoming.write(&piece)?;
        }
        Ok(())
    }
}

/// Lets the disk work while the rest arrives, so that little is left for the sync at the end.
fn start_writing_back(blob: &IncomingBlob, just_added: u64) {
    let steps = blob.length() / WRITE_BACK_BYTES;
    if steps > (blob.length() - just_added) / WRITE_BACK_BYTES {
        // On pages that are not written yet, this advice starts the write, and does not wait for
        // it.
        let _ = fadvise(
            blob.file(),
            (steps - 1) * WRITE_BACK_BYTES,
            NonZero::new(WRITE_BACK_BYTES),
            Advice::DontNeed,
        );
    }
}

fn require_size(bytes: u64) -> Result<(), Error> {
    if bytes > blob::MAX_FILE_BYTES {
        let message = format!(
            "a file may be at most {}",
            text::bytes(blob::MAX_FILE_BYTES)
        );
        return Err(Error::invalid(message).with_hint("split it"));
    }
    Ok(())
}
