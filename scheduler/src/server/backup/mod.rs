//! Copying an installation from one place to another: backup, restore and migration.

mod archive;
mod homes;
mod migrate;

use std::io;

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use runyard_client::{IncomingBlob, OnProgress};
use runyard_store::{
    IndexedBlob, Store, StoreLocation,
    blobs::{Backend, Staged},
};

use crate::installation::INSTALLATION_SETTING;

pub(crate) use self::archive::MARKER as BACKUP_MARKER;
pub use self::{
    archive::{back_up, restore},
    migrate::migrate,
};

const PIECE_BYTES: u64 = 4 << 20;
const BLOBS_AT_ONCE: usize = 8;
const KEEP_EVERY_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub struct Copied {
    pub runs: u64,
    /// The blobs that the target did not have yet.
    pub blobs: u64,
    pub bytes: u64,
    /// The hashes of blobs that the source has lost, or holds damaged.
    pub lost: Vec<String>,
    /// Messages for the user.
    pub notes: Vec<String>,
}

async fn installation_of(store: &Store) -> anyhow::Result<String> {
    store
        .setting(INSTALLATION_SETTING)
        .await?
        .context("the store has never been used")
}

/// A store to copy into.
async fn open_empty(location: &StoreLocation) -> anyhow::Result<Store> {
    let store = Store::open(location).await?;
    if store.setting(INSTALLATION_SETTING).await?.is_some() {
        store.close().await;
        anyhow::bail!(
            "{location} already holds an installation, and is untouched; use an empty one"
        );
    }
    Ok(store.take_lease_at_once().await?)
}

/// Copies every blob in `index` that the target lacks, and checks each against its hash. It resumes
/// after an interruption.
async fn copy_blobs(
    index: &Store,
    from: &dyn Backend,
    to: &dyn Backend,
    on_progress: &OnProgress,
) -> anyhow::Result<Copied> {
    let (runs, total) = index.totals().await?;
    let mut copied = Copied {
        runs,
        ..Copied::default()
    };
    let mut done = 0;
    let mut last = String::new();
    loop {
        let page = index.blobs_after(&last).await?;
        let Some(end) = page.last() else { break };
        last = end.hash.clone();

        let mut fetches = stream::iter(page)
            .map(|blob| fetch(blob, from, to))
            .buffer_unordered(BLOBS_AT_ONCE);
        let mut batch = Vec::<Staged>::new();
        while let Some((blob, fetched)) = fetches.try_next().await? {
            match fetched {
                Fetched::Staged(staged) => {
                    copied.blobs += 1;
                    copied.bytes += blob.size;
                    batch.push(staged);
                }
                Fetched::Lost => copied.lost.push(blob.hash),
                Fetched::AlreadyThere => {}
            }
            if batch.iter().map(|blob| blob.size).sum::<u64>() >= KEEP_EVERY_BYTES {
                to.keep(std::mem::take(&mut batch)).await?;
            }
            done += blob.size;
            on_progress(done, total);
        }
        to.keep(batch).await?;
    }
    Ok(copied)
}

enum Fetched {
    AlreadyThere,
    Staged(Staged),
    Lost,
}

async fn fetch(
    blob: IndexedBlob,
    from: &dyn Backend,
    to: &dyn Backend,
) -> anyhow::Result<(IndexedBlob, Fetched)> {
    if to.has(&blob.hash).await? {
        return Ok((blob, Fetched::AlreadyThere));
    }
    match stage(&blob, from, to).await? {
        Some(staged) => Ok((blob, Fetched::Staged(staged))),
        None => Ok((blob, Fetched::Lost)),
    }
}

/// `None` if the source's blob is missing or damaged.
async fn stage(
    blob: &IndexedBlob,
    from: &dyn Backend,
    to: &dyn Backend,
) -> anyhow::Result<Option<Staged>> {
    let cannot_write = || format!("cannot write in {}", to.staging().display());
    let mut incoming = IncomingBlob::begin(to.staging(), &blob.hash, blob.size, blob.size)
        .with_context(cannot_write)?;
    while incoming.length() < blob.size {
        let start = incoming.length();
        let end = blob.size.min(start + PIECE_BYTES);
        let piece = match from.read(&blob.hash, start..end).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => break,
            read => read?,
        };
        if piece.is_empty() {
            break;
        }
        incoming.write(&piece).with_context(cannot_write)?;
    }
    Ok(Staged::new(incoming)?)
}
