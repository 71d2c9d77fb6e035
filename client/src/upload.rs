//! Uploading only what the scheduler lacks.

use std::{collections::BTreeMap, fs, io::Read, path::PathBuf};

use anyhow::Context;
use bytes::Bytes;
use runyard_proto::{BlobChunk, FindMissingBlobsRequest, blob::CHUNK_BYTES};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::{Connection, OnProgress};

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

/// `blobs` is keyed by hash. A failure of the call itself can be downcast to a `tonic::Status`.
pub async fn upload_blobs(
    connection: &Connection,
    blobs: &BTreeMap<String, BlobSource>,
    on_progress: OnProgress,
) -> anyhow::Result<()> {
    let hashes: Vec<_> = blobs.keys().cloned().collect();
    let mut missing = Vec::new();
    for hashes in hashes.chunks(HASHES_A_CALL) {
        let reply = connection.blobs().find_missing_blobs(FindMissingBlobsRequest { hashes: hashes.to_vec() }).await?;
        missing
            .extend(reply.into_inner().hashes.into_iter().filter_map(|hash| Some((blobs.get(&hash)?.clone(), hash))));
    }
    if missing.is_empty() {
        return Ok(());
    }
    let (sender, receiver) = mpsc::channel(4);
    // The original outlives the call, so that a bar stays up while the scheduler makes the blobs durable.
    let report = on_progress.clone();
    let reading = tokio::task::spawn_blocking(move || read_chunks(missing, &sender, &report));
    let sent = connection.blobs().upload_blobs(ReceiverStream::new(receiver)).await;
    // A file that could not be read is the cause of the broken upload, so it is reported first.
    reading.await??;
    sent?;
    Ok(())
}

fn read_chunks(
    blobs: Vec<(BlobSource, String)>,
    sender: &mpsc::Sender<BlobChunk>,
    on_progress: &OnProgress,
) -> anyhow::Result<()> {
    let (mut done, total) = (0, blobs.iter().map(|(source, _)| source.size()).sum());
    for (source, hash) in blobs {
        let failed = || match &source {
            BlobSource::File { path, .. } => format!("cannot read {}", path.display()),
            BlobSource::Memory(_) => "cannot read a manifest".into(),
        };
        let mut reader: Box<dyn Read> = match &source {
            // A file that has only grown since it was hashed still gives the hashed bytes.
            BlobSource::File { path, size } => Box::new(fs::File::open(path).with_context(failed)?.take(*size)),
            BlobSource::Memory(bytes) => Box::new(&bytes[..]),
        };
        let mut last = false;
        while !last {
            let mut data = Vec::with_capacity(CHUNK_BYTES.min(source.size() as usize));
            done += reader.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut data).with_context(failed)? as u64;
            last = data.len() < CHUNK_BYTES;
            if sender.blocking_send(BlobChunk { hash: hash.clone(), data: data.into(), last }).is_err() {
                return Ok(());
            }
            on_progress(done, total);
        }
    }
    Ok(())
}
