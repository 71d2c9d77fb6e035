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
    BlobChunk, FindManifestRequest, FindMissingBlobsRequest,
    blob::{self, CHUNK_BYTES},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use crate::{Connection, OnProgress, Patience, Snapshot};

const HASHES_A_CALL: usize = 20_000;

#[derive(Clone)]
pub enum BlobSource {
    File { path: PathBuf, size: u64 },
    Memory(Bytes),
}

impl BlobSource {
    fn size(&self) -> u64 {
        match self {
            Self::File { size, .. } => *size,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }
}

struct Missing {
    hash: String,
    source: BlobSource,
    /// How much of it the scheduler has already.
    offset: u64,
}

/// A folder of many files is first asked for as a whole, which spares a question for each.
pub async fn upload_snapshot(
    connection: &Connection,
    snapshot: &Snapshot,
    on_progress: OnProgress,
) -> anyhow::Result<()> {
    if snapshot.manifest.files.len() >= blob::MANY_FILES {
        let found = connection.blobs().find_manifest(FindManifestRequest { hash: snapshot.hash.clone() }).await;
        if found.is_ok_and(|found| found.get_ref().is_whole) {
            return Ok(());
        }
    }
    upload_blobs(connection, &snapshot.blobs(), on_progress).await
}

/// `blobs` is keyed by hash. A broken upload goes on where it was. A failure of the call itself can be downcast to
/// a `tonic::Status`.
pub async fn upload_blobs(
    connection: &Connection,
    blobs: &BTreeMap<String, BlobSource>,
    on_progress: OnProgress,
) -> anyhow::Result<()> {
    let (mut missing, mut patience) = (find_missing(connection, blobs).await?, Patience::default());
    let total = missing.iter().map(|blob| blob.source.size()).sum::<u64>();
    while !missing.is_empty() {
        let done = total.saturating_sub(missing.iter().map(|blob| blob.source.size() - blob.offset).sum());
        let is_resumed = missing.iter().any(|blob| blob.offset > 0);
        let (sender, receiver) = mpsc::channel(4);
        // The original outlives the call, so that a bar stays up while the scheduler makes the blobs durable.
        let report = on_progress.clone();
        let reading =
            tokio::task::spawn_blocking(move || read_chunks(missing, &sender, |sent| report(done + sent, total)));
        let sent = connection.blobs().upload_blobs(ReceiverStream::new(receiver)).await;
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
            patience.bear(error, reached).await?;
            match find_missing(connection, blobs).await {
                Ok(missing) => break missing,
                Err(next) => error = next,
            }
        };
    }
    Ok(())
}

async fn find_missing(connection: &Connection, blobs: &BTreeMap<String, BlobSource>) -> anyhow::Result<Vec<Missing>> {
    let (mut hashes, mut missing) = (blobs.keys().peekable(), Vec::new());
    while hashes.peek().is_some() {
        let request = FindMissingBlobsRequest { hashes: hashes.by_ref().take(HASHES_A_CALL).cloned().collect() };
        let reply = connection.blobs().find_missing_blobs(request).await?.into_inner();
        missing.extend(reply.hashes.into_iter().filter_map(|hash| {
            let source = blobs.get(&hash)?.clone();
            let offset = reply.partial.get(&hash).map_or(0, |arrived| source.size().min(*arrived));
            Some(Missing { hash, source, offset })
        }));
    }
    Ok(missing)
}

/// Returns how many bytes it has passed on.
fn read_chunks(
    blobs: Vec<Missing>,
    sender: &mpsc::Sender<BlobChunk>,
    on_progress: impl Fn(u64),
) -> anyhow::Result<u64> {
    let mut sent = 0;
    for Missing { hash, source, mut offset } in blobs {
        let failed = || match &source {
            BlobSource::File { path, .. } => format!("cannot read {}", path.display()),
            BlobSource::Memory(_) => "cannot read a manifest".into(),
        };
        let size = source.size();
        let mut reader: Box<dyn Read> = match &source {
            BlobSource::File { path, .. } => {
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
            let length = reader.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut data).with_context(failed)?;
            last = length < CHUNK_BYTES;
            if sender.blocking_send(BlobChunk { hash: hash.clone(), data: data.into(), last, offset, size }).is_err() {
                return Ok(sent);
            }
            (offset, sent) = (offset + length as u64, sent + length as u64);
            on_progress(sent);
        }
    }
    Ok(sent)
}
