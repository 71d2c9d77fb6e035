//! Downloading blobs, each checked against its hash.

use std::path::Path;

use anyhow::{Context, ensure};
use prost::Message;
use runyard_proto::{BlobChunk, DownloadBlobsRequest, FindMissingBlobsRequest, Manifest, blob};
use tempfile::NamedTempFile;
use tokio::sync::mpsc;
use tonic::Status;

use crate::{Connection, IncomingBlob, OnProgress, RESUMABLE_BYTES, RetryBudget};

const MAX_HASHES_PER_CALL: usize = 20_000;

/// Gets each blob's hash and a temporary file that holds it whole.
pub type BlobSink = Box<dyn FnMut(&str, NamedTempFile) -> anyhow::Result<()> + Send>;

/// `blobs` holds hashes and sizes. Unfinished files are kept in `staging`. A broken download goes on where it was.
pub async fn download_blobs(
    connection: &Connection,
    blobs: &[(String, u64)],
    staging: &Path,
    sink: BlobSink,
    on_progress: OnProgress,
) -> anyhow::Result<()> {
    let (sender, receiver) = mpsc::channel(4);
    let folder = staging.to_owned();
    let writing = tokio::task::spawn_blocking(move || write_pieces(receiver, &folder, sink));
    let total = blobs.iter().map(|(_, size)| size).sum();
    let mut download = Download {
        connection,
        staging,
        sender,
        remaining: blobs,
        offset: None,
        done: 0,
    };
    let mut retry_budget = RetryBudget::default();
    let fetched = async {
        while !download.remaining.is_empty() {
            if let Err(error) = download.call(|done| on_progress(done, total)).await {
                retry_budget.wait(error, download.done).await?;
            }
        }
        Ok(())
    };
    let fetched = fetched.await;
    drop(download);

    // A file that could not be written is the cause of the broken download, so it is reported first.
    let written = writing.await?;
    if let Some(Damaged(hash)) = written.as_ref().err().and_then(anyhow::Error::downcast_ref) {
        report_damage(connection, hash).await;
    }
    written.and(fetched)
}

#[derive(Debug, thiserror::Error)]
#[error("the stored blob {0} is damaged; submitting or writing the same file again mends it")]
struct Damaged(String);

/// Has the scheduler verify its copy, so that it accepts the next upload of that content.
async fn report_damage(connection: &Connection, hash: &str) {
    let _ = connection
        .blobs()
        .find_missing_blobs(FindMissingBlobsRequest {
            hashes: vec![hash.into()],
            verify: true,
        })
        .await;
}

enum Piece {
    Resumed(Box<IncomingBlob>),
    Chunk(BlobChunk),
}

struct Download<'a> {
    connection: &'a Connection,
    staging: &'a Path,
    sender: mpsc::Sender<Piece>,
    remaining: &'a [(String, u64)],
    /// How much of `remaining[0]` has gone to the writer. `None` until that blob is begun.
    offset: Option<u64>,
    done: u64,
}

impl Download<'_> {
    /// Fetches the next blobs of `remaining`, in one call.
    async fn call(&mut self, on_progress: impl Fn(u64)) -> anyhow::Result<()> {
        let (hash, size) = self.remaining[0].clone();
        if self.offset.is_none() && size >= RESUMABLE_BYTES {
            let staging = self.staging.to_owned();
            let begun = tokio::task::spawn_blocking(move || {
                IncomingBlob::begin(&staging, &hash, size, size)
            })
            .await?;
            let begun = begun.with_context(|| cannot_write(self.staging))?;
            self.offset = Some(begun.length());
            self.done += begun.length();
            self.send_to_writer(Piece::Resumed(begun.into())).await?;
        }

        // Only a call's first blob can be resumed, so each large one starts a call.
        let small = self.remaining[1..]
            .iter()
            .take(MAX_HASHES_PER_CALL)
            .take_while(|(_, size)| *size < RESUMABLE_BYTES)
            .count();
        let hashes = self.remaining[..=small]
            .iter()
            .map(|(hash, _)| hash.clone())
            .collect();
        let request = DownloadBlobsRequest {
            hashes,
            offset: self.offset.unwrap_or(0),
        };
        let mut chunks = self
            .connection
            .blobs()
            .download_blobs(request)
            .await?
            .into_inner();

        for _ in 0..=small {
            let mut is_whole = false;
            while !is_whole {
                let chunk = chunks
                    .message()
                    .await?
                    .ok_or_else(|| Status::unavailable("the download broke off"))?;
                ensure!(
                    chunk.hash == self.remaining[0].0,
                    "the scheduler sent a file that was not asked for"
                );
                self.done += chunk.data.len() as u64;
                *self.offset.get_or_insert(0) += chunk.data.len() as u64;
                is_whole = chunk.last;
                self.send_to_writer(Piece::Chunk(chunk)).await?;
                on_progress(self.done);
            }
            self.remaining = &self.remaining[1..];
            self.offset = None;
        }
        // Read to its end, a stream need not be reset, and many resets look like an attack.
        let _ = chunks.message().await;
        Ok(())
    }

    async fn send_to_writer(&self, piece: Piece) -> anyhow::Result<()> {
        self.sender
            .send(piece)
            .await
            .ok()
            .context("the download cannot be written")
    }
}

fn cannot_write(folder: &Path) -> String {
    format!("cannot write in {}", folder.display())
}

fn write_pieces(
    mut pieces: mpsc::Receiver<Piece>,
    staging: &Path,
    mut sink: BlobSink,
) -> anyhow::Result<()> {
    let mut current = None;
    while let Some(piece) = pieces.blocking_recv() {
        let chunk = match piece {
            Piece::Chunk(chunk) => chunk,
            Piece::Resumed(begun) => {
                current = Some(*begun);
                continue;
            }
        };
        let begun = match current.take() {
            Some(blob) => Ok(blob),
            None => IncomingBlob::begin(staging, &chunk.hash, 0, 0),
        };
        let mut blob = begun.with_context(|| cannot_write(staging))?;
        blob.write(&chunk.data)
            .with_context(|| cannot_write(staging))?;
        if chunk.last {
            let file = blob.finish()?.ok_or_else(|| Damaged(chunk.hash.clone()))?;
            sink(&chunk.hash, file)?;
        } else {
            current = Some(blob);
        }
    }
    Ok(())
}

/// The manifest's paths are checked, and so are safe to join to a folder.
pub async fn download_manifest(connection: &Connection, hash: &str) -> anyhow::Result<Manifest> {
    let mut chunks = connection
        .blobs()
        .download_blobs(DownloadBlobsRequest {
            hashes: vec![hash.into()],
            offset: 0,
        })
        .await?
        .into_inner();
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.message().await? {
        bytes.extend_from_slice(&chunk.data);
    }
    if blob::hash(&bytes) != hash {
        report_damage(connection, hash).await;
        return Err(Damaged(hash.into()).into());
    }
    let manifest = Manifest::decode(bytes.as_slice())?;
    manifest.check().map_err(anyhow::Error::msg)?;
    Ok(manifest)
}
