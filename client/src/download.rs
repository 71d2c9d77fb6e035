//! Downloading blobs, each checked against its hash.

use std::{io::Write, path::Path};

use anyhow::{Context, ensure};
use prost::Message;
use runyard_proto::{BlobChunk, DownloadBlobsRequest, Manifest, blob};
use tempfile::NamedTempFile;
use tokio::sync::mpsc;

use crate::{Connection, OnProgress};

const HASHES_A_CALL: usize = 20_000;

/// Gets each blob's hash and a temporary file that holds it whole.
pub type BlobSink = Box<dyn FnMut(&str, NamedTempFile) -> anyhow::Result<()> + Send>;

/// `blobs` holds hashes and sizes. Temporary files are made in `staging`.
pub async fn download_blobs(
    connection: &Connection,
    blobs: &[(String, u64)],
    staging: &Path,
    sink: BlobSink,
    on_progress: OnProgress,
) -> anyhow::Result<()> {
    let (sender, receiver) = mpsc::channel(4);
    let staging = staging.to_owned();
    let writing = tokio::task::spawn_blocking(move || write_chunks(receiver, &staging, sink));
    let (mut done, total) = (0, blobs.iter().map(|(_, size)| size).sum());
    'calls: for blobs in blobs.chunks(HASHES_A_CALL) {
        let hashes = blobs.iter().map(|(hash, _)| hash.clone()).collect();
        let mut chunks = connection.blobs().download_blobs(DownloadBlobsRequest { hashes }).await?.into_inner();
        while let Some(chunk) = chunks.message().await? {
            done += chunk.data.len() as u64;
            if sender.send(chunk).await.is_err() {
                break 'calls;
            }
            on_progress(done, total);
        }
    }
    drop(sender);
    let received = writing.await??;
    ensure!(received == blobs.len(), "the scheduler sent {received} of {} files", blobs.len());
    Ok(())
}

fn write_chunks(mut chunks: mpsc::Receiver<BlobChunk>, staging: &Path, mut sink: BlobSink) -> anyhow::Result<usize> {
    let failed = || format!("cannot write in {}", staging.display());
    let (mut count, mut current) = (0, None);
    while let Some(chunk) = chunks.blocking_recv() {
        let (mut file, mut hasher) = match current.take() {
            Some(partial) => partial,
            None => (NamedTempFile::new_in(staging).with_context(failed)?, blake3::Hasher::new()),
        };
        hasher.update(&chunk.data);
        file.write_all(&chunk.data).with_context(failed)?;
        if chunk.last {
            ensure!(hasher.finalize().to_hex().as_str() == chunk.hash, "the stored blob {} is damaged", chunk.hash);
            sink(&chunk.hash, file)?;
            count += 1;
        } else {
            current = Some((file, hasher));
        }
    }
    Ok(count)
}

/// Its paths are safe to join to a folder.
pub async fn download_manifest(connection: &Connection, hash: &str) -> anyhow::Result<Manifest> {
    let mut chunks =
        connection.blobs().download_blobs(DownloadBlobsRequest { hashes: vec![hash.into()] }).await?.into_inner();
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.message().await? {
        bytes.extend_from_slice(&chunk.data);
    }
    ensure!(blob::hash(&bytes) == hash, "the stored manifest {hash} is damaged");
    let manifest = Manifest::decode(bytes.as_slice())?;
    manifest.check().map_err(anyhow::Error::msg)?;
    Ok(manifest)
}
