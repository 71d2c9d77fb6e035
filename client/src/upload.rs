//! Uploading only what the scheduler lacks.

use std::{
    collections::BTreeMap,
    fs,
    io::{Read, Seek, SeekFrom},
    path::PathBuf,
};

use anyhow::Context;
use bytes::Bytes;
use runyard_proto::{
    BlobChunk, File, FindManifestRequest, FindMissingBlobsRequest,
    blob::{self, CHUNK_BYTES},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use crate::{Connection, OnProgress, RetryBudget, Snapshot};

const MAX_HASHES_PER_CALL: usize = 20_000;

#[derive(Clone)]
pub enum BlobSource {
    File {
        path: PathBuf,
        size: u64,
    },
    /// A file that begins with the blob `base`, so only the rest is sent if the scheduler has that.
    GrownFile {
        path: PathBuf,
        size: u64,
        base: File,
    },
    Memory(Bytes),
}

impl BlobSource {
    fn size(&self) -> u64 {
        match self {
            Self::File { size, .. } | Self::GrownFile { size, .. } => *size,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }
}

struct Missing {
    hash: String,
    source: BlobSource,
    /// How many bytes the scheduler has already.
    offset: u64,
    /// The blob that holds those bytes. Empty if they are from an earlier upload.
    base: String,
}

/// A folder of many files is first asked for as a whole, which spares asking for each file.
pub async fn upload_snapshot(
    connection: &Connection,
    snapshot: &Snapshot,
    on_progress: OnProgress,
) -> anyhow::Result<()> {
    if snapshot.manifest.files.len() >= blob::MANY_FILES {
        let found = connection
            .blobs()
            .find_manifest(FindManifestRequest {
                hash: snapshot.hash.clone(),
            })
            .await;
        if found.is_ok_and(|found| found.get_ref().is_whole) {
            return Ok(());
        }
    }
    upload(connection, &snapshot.blobs(), false, on_progress).await
}

/// For content that the caller will not keep, so the scheduler checks the copies that it has already.
///
/// `blobs` is keyed by hash. A broken upload goes on where it was. A failure of the call itself can be downcast to
/// a `tonic::Status`.
pub async fn upload_blobs(
    connection: &Connection,
    blobs: &BTreeMap<String, BlobSource>,
    on_progress: OnProgress,
) -> anyhow::Result<()> {
    upload(connection, blobs, true, on_progress).await
}

async fn upload(
    connection: &Connection,
    blobs: &BTreeMap<String, BlobSource>,
    verify: bool,
    on_progress: OnProgress,
) -> anyhow::Result<()> {
    let mut missing = find_missing(connection, blobs, verify).await?;
    let mut retry_budget = RetryBudget::default();
    let total = missing.iter().map(|blob| blob.source.size()).sum::<u64>();
    while !missing.is_empty() {
        let remaining = missing
            .iter()
            .map(|blob| blob.source.size() - blob.offset)
            .sum();
        let done = total.saturating_sub(remaining);
        let is_resumed = missing.iter().any(|blob| blob.offset > 0);
        let (sender, receiver) = mpsc::channel(4);
        // `on_progress` outlives the call, so that a bar stays up while the scheduler makes the blobs durable.
        let report = on_progress.clone();
        let reading = tokio::task::spawn_blocking(move || {
            read_chunks(missing, &sender, |sent| report(done + sent, total))
        });
        let sent = connection
            .blobs()
            .upload_blobs(ReceiverStream::new(receiver))
            .await;

        // A file that could not be read is the cause of the broken upload, so it is reported first.
        let reached = done + reading.await??;
        let mut error = match sent {
            Ok(_) => break,
            // What had arrived earlier may have been the damaged part, and is gone now.
            Err(status) if status.code() == Code::DataLoss && is_resumed => {
                Status::unavailable(status.message()).into()
            }
            Err(status) => status.into(),
        };
        missing = loop {
            retry_budget.wait(error, reached).await?;
            match find_missing(connection, blobs, verify).await {
                Ok(missing) => break missing,
                Err(next) => error = next,
            }
        };
    }
    Ok(())
}

async fn find_missing(
    connection: &Connection,
    blobs: &BTreeMap<String, BlobSource>,
    verify: bool,
) -> anyhow::Result<Vec<Missing>> {
    let mut hashes = blobs.keys().peekable();
    let mut missing = Vec::new();
    while hashes.peek().is_some() {
        let request = FindMissingBlobsRequest {
            hashes: hashes.by_ref().take(MAX_HASHES_PER_CALL).cloned().collect(),
            verify,
        };
        let reply = connection
            .blobs()
            .find_missing_blobs(request)
            .await?
            .into_inner();
        for hash in reply.hashes {
            let Some(source) = blobs.get(&hash).cloned() else {
                continue;
            };
            let arrived = reply.partial.get(&hash).copied().unwrap_or(0);
            missing.push(Missing {
                offset: source.size().min(arrived),
                hash,
                source,
                base: String::new(),
            });
        }
    }
    use_bases(connection, &mut missing).await?;
    Ok(missing)
}

async fn use_bases(connection: &Connection, missing: &mut [Missing]) -> anyhow::Result<()> {
    let base_of = |blob: &Missing| match &blob.source {
        BlobSource::GrownFile { base, .. } if base.size > blob.offset => Some(base.clone()),
        _ => None,
    };
    let hashes: Vec<_> = missing
        .iter()
        .filter_map(base_of)
        .map(|base| base.hash)
        .collect();
    if hashes.is_empty() {
        return Ok(());
    }
    let lacking = connection
        .blobs()
        .find_missing_blobs(FindMissingBlobsRequest {
            hashes,
            verify: true,
        })
        .await?
        .into_inner()
        .hashes;
    for blob in missing {
        if let Some(base) = base_of(blob).filter(|base| !lacking.contains(&base.hash)) {
            blob.offset = base.size;
            blob.base = base.hash;
        }
    }
    Ok(())
}

/// Returns how many bytes it has passed on.
fn read_chunks(
    blobs: Vec<Missing>,
    sender: &mpsc::Sender<BlobChunk>,
    on_progress: impl Fn(u64),
) -> anyhow::Result<u64> {
    let mut sent = 0;
    for blob in blobs {
        let Missing {
            hash,
            source,
            mut offset,
            mut base,
        } = blob;
        let failed = || match &source {
            BlobSource::File { path, .. } | BlobSource::GrownFile { path, .. } => {
                format!("cannot read {}", path.display())
            }
            BlobSource::Memory(_) => "cannot read a manifest".into(),
        };
        let size = source.size();
        let mut reader: Box<dyn Read> = match &source {
            BlobSource::File { path, .. } | BlobSource::GrownFile { path, .. } => {
                let mut file = fs::File::open(path).with_context(failed)?;
                file.seek(SeekFrom::Start(offset)).with_context(failed)?;
                // A file that has only grown since it was hashed still gives the hashed bytes.
                Box::new(file.take(size - offset))
            }
            BlobSource::Memory(bytes) => Box::new(&bytes[offset as usize..]),
        };

        let mut last = false;
        while !last {
            let mut data = Vec::with_capacity(CHUNK_BYTES.min(size as usize));
            let length = reader
                .by_ref()
                .take(CHUNK_BYTES as u64)
                .read_to_end(&mut data)
                .with_context(failed)?;
            last = length < CHUNK_BYTES;
            let base = std::mem::take(&mut base);
            let chunk = BlobChunk {
                hash: hash.clone(),
                data: data.into(),
                last,
                offset,
                size,
                base,
            };
            if sender.blocking_send(chunk).is_err() {
                return Ok(sent);
            }
            offset += length as u64;
            sent += length as u64;
            on_progress(sent);
        }
    }
    Ok(sent)
}
