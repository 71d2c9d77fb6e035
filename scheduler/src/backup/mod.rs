//! Copying an installation from one place to another: backup, restore and migration.

mod archive;
mod homes;
mod migrate;

use std::io;

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use runyard_client::{IncomingBlob, OnProgress};

pub(crate) use self::archive::MARKER as BACKUP_MARKER;
pub use self::{
    archive::{back_up, restore},
    migrate::migrate,
};
use crate::{
    blobs::{Backend, Staged},
    process::INSTALLATION_SETTING,
    store::{IndexedBlob, Store, StoreLocation},
};

const PIECE_BYTES: u64 = 4 << 20;
const BLOBS_AT_ONCE: usize = 8;
const KEEP_EVERY_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub struct Copied {
    pub runs: u64,
    /// Those that the target did not have yet.
    pub blobs: u64,
    pub bytes: u64,
    /// The hashes of blobs that the source has lost, or holds damaged.
    pub lost: Vec<String>,
    /// For the person who asked for it.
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
    store.take_lease_at_once().await
}

/// Every blob in `index` that the target lacks, each checked against its hash. After a break, it goes on.
async fn copy_blobs(
    index: &Store,
    from: &dyn Backend,
    to: &dyn Backend,
    on_progress: &OnProgress,
) -> anyhow::Result<Copied> {
    let (runs, total) = index.totals().await?;
    let (mut copied, mut done, mut last) = (
        Copied {
            runs,
            ..Copied::default()
        },
        0,
        String::new(),
    );
    while let page = index.blobs_after(&last).await?
        && let Some(end) = page.last()
    {
        last = end.hash.clone();
        let fetch = async |blob: IndexedBlob| match to.has(&blob.hash).await? {
            true => anyhow::Ok((blob, None)),
            false => stage(&blob, from, to)
                .await
                .map(|staged| (blob, Some(staged))),
        };
        let (mut fetched, mut batch) = (
            stream::iter(page)
                .map(fetch)
                .buffer_unordered(BLOBS_AT_ONCE),
            Vec::<Staged>::new(),
        );
        while let Some((blob, staged)) = fetched.try_next().await? {
            match staged {
                Some(Some(staged)) => {
                    (copied.blobs, copied.bytes) = (copied.blobs + 1, copied.bytes + blob.size);
                    batch.push(staged);
                }
                Some(None) => copied.lost.push(blob.hash),
                None => {}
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

/// `None` if the source does not have it whole.
async fn stage(
    blob: &IndexedBlob,
    from: &dyn Backend,
    to: &dyn Backend,
) -> anyhow::Result<Option<Staged>> {
    let cannot_write = || format!("cannot write in {}", to.staging().display());
    let mut incoming = IncomingBlob::begin(to.staging(), &blob.hash, blob.size, blob.size)
        .with_context(cannot_write)?;
    while incoming.length() < blob.size {
        let piece = match from
            .read(
                &blob.hash,
                incoming.length()..blob.size.min(incoming.length() + PIECE_BYTES),
            )
            .await
        {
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
