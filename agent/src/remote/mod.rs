//! Inputs and outputs at URLs. A download is cached under the version that its server gives, so that an unchanged
//! file is fetched once.

mod bucket;
mod upload;
mod web;

use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use runyard_client::OnProgress;
use runyard_proto::{File, Manifest, Port, blob, text};
use tokio::io::AsyncWriteExt;
use url::Url;

use self::bucket::PermanentError;
pub(crate) use self::upload::{Earlier, Plan, Upload};
use crate::{
    attempt::Attempt,
    cache::{Access, Cache},
    failure::Failure,
};

/// Brings the input's files into the cache, and returns its tree.
pub(crate) async fn download(
    attempt: &Attempt,
    port: &Port,
    access: Access,
    on_progress: OnProgress,
) -> Result<Manifest, Failure> {
    let url = url_of(port)?;
    let cache = &attempt.node.cache;
    let workspace = attempt.work.workspace.as_str();
    let transfer = Transfer {
        cache,
        workspace,
        access,
        on_progress,
        done: 0.into(),
        total: 0.into(),
    };
    let fetched = match bucket::Bucket::at(&url, port)? {
        Some(bucket) => bucket.download(&transfer, port.is_file).await,
        None => web::download(&transfer, &url, attempt.firewall().await?)
            .await
            .map(|file| vec![file]),
    };
    cache.request_eviction();
    let manifest = Manifest::from_entries(fetched.map_err(|error| explain(error, "read", port))?);
    manifest.check().map_err(|why| {
        Failure::User(format!(
            "The input {} cannot be laid out: {why}.",
            port.name
        ))
    })?;
    Ok(manifest)
}

/// A text that changes whenever the input does. `None` if its server does not tell.
pub(crate) async fn version(attempt: &Attempt, port: &Port) -> Option<String> {
    let url = url_of(port).ok()?;
    match bucket::Bucket::at(&url, port).ok()? {
        Some(bucket) => bucket.version(port.is_file).await.ok(),
        None => web::version(&url, attempt.firewall().await.ok()?).await,
    }
}

fn url_of(port: &Port) -> Result<Url, Failure> {
    runyard_client::tls::install_provider();
    let external = port.external.clone().unwrap_or_default();
    Url::parse(&external.url)
        .map_err(|why| Failure::User(format!("{} is not a URL: {why}.", external.shown())))
}

/// Trying again would not help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refused(String);

fn explain(error: anyhow::Error, verb: &str, port: &Port) -> Failure {
    let place = port.external.clone().unwrap_or_default().shown();
    let cause = match error.downcast_ref::<Refused>() {
        Some(refused) => Some(refused.to_string()),
        None => PermanentError::from_variant(&error)
            .or_else(|| PermanentError::from_text(&error))
            .map(|cause| cause.to_string()),
    };
    match cause {
        Some(cause) => Failure::User(format!(
            "Cannot {verb} {place}, for {}: {cause}.",
            port.name
        )),
        None => anyhow::anyhow!(
            "cannot {verb} {place}: {}",
            text::without_secrets(&error.root_cause().to_string())
        )
        .into(),
    }
}

struct Transfer<'a> {
    cache: &'a Cache,
    workspace: &'a str,
    access: Access,
    on_progress: OnProgress,
    done: AtomicU64,
    total: AtomicU64,
}

impl Transfer<'_> {
    /// `version` tells one state of a remote file from another, and from every other file. Who can learn it may still lack the
    /// right to read the file, so workspaces share no download.
    fn file(&self, path: String, size: u64, version: &str) -> File {
        let hash = blob::hash(format!("remote {} {size} {version}", self.workspace).as_bytes());
        File {
            path,
            size,
            hash,
            ..File::default()
        }
    }

    async fn expect(&self, files: &[&File]) -> anyhow::Result<()> {
        self.total
            .store(files.iter().map(|file| file.size).sum(), Ordering::Relaxed);
        let blobs: Vec<_> = files
            .iter()
            .map(|file| (file.hash.clone(), file.size))
            .collect();
        self.cache.make_room(&blobs).await
    }

    /// Returns its size.
    async fn keep<E: Into<anyhow::Error>>(
        &self,
        wanted: &File,
        chunks: impl Stream<Item = Result<Bytes, E>>,
    ) -> anyhow::Result<u64> {
        let staged = tempfile::NamedTempFile::new_in(self.cache.path("blobs"))?;
        let mut file = tokio::fs::File::from_std(staged.reopen()?);
        let mut chunks = std::pin::pin!(chunks);
        let mut size = 0;
        while let Some(chunk) = chunks.next().await.transpose().map_err(Into::into)? {
            file.write_all(&chunk).await?;
            let length = chunk.len() as u64;
            size += length;
            let done = self.done.fetch_add(length, Ordering::Relaxed) + length;
            (self.on_progress)(done, self.total.load(Ordering::Relaxed));
        }
        file.flush().await?;
        self.cache.admit(wanted, staged)?;
        Ok(size)
    }
}
