//! Getting an image from one engine to another: as an archive, or through a registry.

use std::{path::Path, time::Duration};

use bollard::query_parameters::{
    ImportImageOptions, PushImageOptionsBuilder, TagImageOptionsBuilder,
};
use futures::TryStreamExt;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::{Docker, failed, image::split_reference, login};

/// The engine answers only once it has done most of the work. The scheduler's time limit ends a build before this.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

impl Docker {
    pub(super) fn client_for_long_calls(&self, action: &str) -> anyhow::Result<bollard::Docker> {
        Ok(self
            .client()
            .map_err(failed(action))?
            .clone()
            .with_timeout(RESPONSE_TIMEOUT))
    }

    pub async fn save(&self, name: &str, archive: &Path) -> anyhow::Result<()> {
        let mut file = tokio::fs::File::create(archive).await?;
        let mut chunks = std::pin::pin!(self.client_for_long_calls("save")?.export_image(name));
        while let Some(chunk) = chunks.try_next().await.map_err(failed("save the image"))? {
            file.write_all(&chunk).await?;
        }
        Ok(file.flush().await?)
    }

    pub async fn load(&self, archive: &Path) -> anyhow::Result<()> {
        let content = ReaderStream::with_capacity(tokio::fs::File::open(archive).await?, 1 << 20);
        let events = self.client_for_long_calls("load")?.import_image_stream(
            ImportImageOptions::default(),
            content,
            None,
        );
        events
            .map_ok(drop)
            .try_collect()
            .await
            .map_err(failed("load the image"))
    }

    pub async fn tag(&self, name: &str, new: &str) -> anyhow::Result<()> {
        let (repository, tag) = split_reference(new);
        let options = TagImageOptionsBuilder::new()
            .repo(repository)
            .tag(tag)
            .build();
        async { self.client()?.tag_image(name, Some(options)).await }
            .await
            .map_err(failed("tag the image"))
    }

    /// Pushes the image as `reference`. Docker then keeps it under `name` alone.
    pub async fn push(&self, name: &str, reference: &str) -> anyhow::Result<()> {
        self.tag(name, reference).await?;
        let (repository, tag) = split_reference(reference);
        let client = self.client_for_long_calls("push")?;
        let events = client.push_image(
            repository,
            Some(PushImageOptionsBuilder::new().tag(tag).build()),
            login::for_image(reference).await,
        );
        let pushed = events
            .map_ok(drop)
            .try_collect()
            .await
            .map_err(failed(&format!("push {reference}")));
        self.remove_image(reference).await.and(pushed)
    }
}
