//! Blobs in S3, Azure Blob Storage or Google Cloud Storage.

use std::{
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use object_store::{
    ClientConfigKey, ObjectStore, ObjectStoreExt, RetryConfig, WriteMultipart,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    azure::MicrosoftAzureBuilder,
    gcp::GoogleCloudStorageBuilder,
    path::Path as Key,
};
use runyard_text as text;
use tokio::io::AsyncReadExt;
use url::Url;

use super::{
    backend::{Backend, MARKER, Staged, hash_at, path_of},
    folder::if_found,
};
use crate::{Cause, error::root_cause};

const PART_BYTES: u64 = 8 << 20;
/// S3 allows 10,000.
const MAX_PARTS: u64 = 9000;
const PARTS_AT_ONCE: usize = 3;
const SMALL_BLOBS_AT_ONCE: usize = 16;

pub(super) struct Bucket {
    store: Arc<dyn ObjectStore>,
    prefix: Key,
    staging: PathBuf,
}

impl Bucket {
    /// Settings come from the cloud's usual variables, and from the URL's query. It makes no
    /// request, so any failure is in those settings.
    pub fn new(url: &Url, staging: PathBuf) -> Result<Self, Cause> {
        runyard_client::tls::install_provider();
        // Agents and clients try again themselves, and can say why they wait.
        let retry = RetryConfig {
            max_retries: 3,
            retry_timeout: Duration::from_secs(180),
            ..RetryConfig::default()
        };
        macro_rules! configured {
            ($builder:ty) => {{
                let mut builder = <$builder>::from_env()
                    .with_url(&url[..url::Position::AfterPath])
                    .with_retry(retry);
                // Long enough for a whole part, while other uploads share the bandwidth.
                builder = builder.with_config("timeout".parse()?, "2m");
                for (key, value) in url.query_pairs() {
                    let unknown = |_| {
                        let key = text::shorten(&key, 40);
                        format!("`{key}` is not a setting of this store")
                    };
                    builder = builder.with_config(key.parse().map_err(unknown)?, value);
                }
                builder
            }};
        }
        let store: Arc<dyn ObjectStore> = match url.scheme() {
            "az" => Arc::new(configured!(MicrosoftAzureBuilder).build()?),
            "gs" => Arc::new(configured!(GoogleCloudStorageBuilder).build()?),
            _ => Arc::new(apply_aws_conventions(configured!(AmazonS3Builder))?.build()?),
        };
        Ok(Self {
            store,
            prefix: Key::from_url_path(url.path())?,
            staging,
        })
    }

    fn key(&self, relative: &str) -> Key {
        self.prefix
            .parts()
            .chain(relative.split('/').map(Into::into))
            .collect()
    }

    async fn upload(&self, blob: Staged) -> io::Result<()> {
        if blob.size <= PART_BYTES {
            let data = tokio::fs::read(&blob.path).await?;
            self.put(&blob.hash, data.into()).await?;
        } else {
            let key = self.key(&path_of(&blob.hash)?);
            let upload = self.store.put_multipart(&key).await.map_err(to_io_error)?;
            let part_bytes = PART_BYTES.max(blob.size.div_ceil(MAX_PARTS));
            let mut parts = WriteMultipart::new_with_chunk_size(upload, part_bytes as usize);
            if let Err(error) = send_parts(&blob.path, &mut parts).await {
                // Parts of an upload that is never ended are paid for.
                let _ = parts.abort().await;
                return Err(error);
            }
            parts.finish().await.map_err(to_io_error)?;
        }
        blob.path.close()
    }
}

/// Like AWS's own tools, allows an `http` endpoint, and can be told not to use the instance's
/// metadata.
fn apply_aws_conventions(builder: AmazonS3Builder) -> Result<AmazonS3Builder, Cause> {
    use AmazonS3ConfigKey::*;
    let value = |key| builder.get_config_value(&key);
    let sources = [
        AccessKeyId,
        WebIdentityTokenFile,
        ContainerCredentialsRelativeUri,
        ContainerCredentialsFullUri,
    ];
    let may_ask_instance = !std::env::var("AWS_EC2_METADATA_DISABLED")
        .is_ok_and(|value| value.eq_ignore_ascii_case("true"));
    let endpoint = value(S3Endpoint).or(value(Endpoint));
    let is_aws = endpoint
        .as_ref()
        .is_none_or(|endpoint| endpoint.contains(".amazonaws.com"));
    let has_credentials =
        sources.into_iter().any(|key| value(key).is_some()) || (may_ask_instance && is_aws);
    if !has_credentials {
        return Err(
            "there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".into(),
        );
    }
    Ok(match endpoint {
        Some(endpoint) if endpoint.starts_with("http://") => {
            builder.with_config(Client(ClientConfigKey::AllowHttp), "true")
        }
        _ => builder,
    })
}

async fn send_parts(path: &Path, parts: &mut WriteMultipart) -> io::Result<()> {
    let mut file = tokio::fs::File::open(path).await?;
    let mut buffer = vec![0; 1 << 20];
    loop {
        let length = file.read(&mut buffer).await?;
        if length == 0 {
            return Ok(());
        }
        parts
            .wait_for_capacity(PARTS_AT_ONCE)
            .await
            .map_err(to_io_error)?;
        parts.write(&buffer[..length]);
    }
}

/// Removes secrets, since the error's text quotes the request's URL, which may hold a signature.
fn to_io_error(error: object_store::Error) -> io::Error {
    let is_not_found = matches!(error, object_store::Error::NotFound { .. });
    let description = error.to_string();
    let cause = root_cause(&error).to_string();
    let element = |name| xml_element(&description, name);
    let shown = if let Some(code) = element("Code")
        && let Some(message) = element("Message")
    {
        // Google gives its reason in a separate element.
        let details = element("Details").unwrap_or_default();
        format!("{code}: {message} {details}").trim().into()
    } else if description.contains(&cause) {
        description.clone()
    } else {
        format!("{description}: {cause}")
    };

    // A missing bucket says nothing of any blob.
    let is_missing =
        is_not_found && !matches!(element("Code"), Some("NoSuchBucket" | "ContainerNotFound"));
    let kind = if is_missing {
        io::ErrorKind::NotFound
    } else {
        io::ErrorKind::Other
    };
    let shown = text::without_secrets(&shown.replace('\n', " "));
    io::Error::new(kind, text::shorten(&shown, 600))
}

/// The text of the first element with this name.
fn xml_element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = xml.split_once(&format!("<{name}>"))?;
    let (content, _) = rest.split_once('<')?;
    Some(content)
}

#[async_trait]
impl Backend for Bucket {
    fn staging(&self) -> &Path {
        &self.staging
    }

    async fn keep(&self, blobs: Vec<Staged>) -> io::Result<()> {
        let (small, large): (Vec<_>, Vec<_>) =
            blobs.into_iter().partition(|blob| blob.size <= 1 << 20);
        for (blobs, at_once) in [(small, SMALL_BLOBS_AT_ONCE), (large, 2)] {
            stream::iter(blobs)
                .map(Ok)
                .try_for_each_concurrent(at_once, |blob| self.upload(blob))
                .await?;
        }
        Ok(())
    }

    async fn put(&self, hash: &str, data: Bytes) -> io::Result<()> {
        let key = self.key(&path_of(hash)?);
        self.store
            .put(&key, data.into())
            .await
            .map_err(to_io_error)?;
        Ok(())
    }

    async fn read(&self, hash: &str, range: Range<u64>) -> io::Result<Bytes> {
        self.store
            .get_range(&self.key(&path_of(hash)?), range)
            .await
            .map_err(to_io_error)
    }

    async fn has(&self, hash: &str) -> io::Result<bool> {
        let key = self.key(&path_of(hash)?);
        let head = self.store.head(&key).await.map_err(to_io_error);
        Ok(if_found(head)?.is_some())
    }

    async fn delete(&self, hashes: Vec<String>) -> io::Result<()> {
        let keys = hashes
            .iter()
            .map(|hash| Ok(self.key(&path_of(hash)?)))
            .collect::<io::Result<Vec<_>>>()?;
        let mut deleted = self.store.delete_stream(stream::iter(keys).map(Ok).boxed());
        while let Some(result) = deleted.next().await {
            if_found(result.map_err(to_io_error))?;
        }
        Ok(())
    }

    fn list(&self) -> BoxStream<'static, io::Result<(String, i64)>> {
        let prefix = self.prefix.clone();
        let describe = move |object: object_store::ObjectMeta| {
            let relative: Key = object.location.prefix_match(&prefix)?.collect();
            Some((
                hash_at(relative.as_ref())?,
                object.last_modified.timestamp_millis(),
            ))
        };
        let objects = self.store.list(Some(&self.prefix)).map_err(to_io_error);
        objects
            .try_filter_map(move |object| std::future::ready(Ok(describe(object))))
            .boxed()
    }

    async fn marker(&self) -> io::Result<Option<String>> {
        let read = async { self.store.get(&self.key(MARKER)).await?.bytes().await };
        let bytes = if_found(read.await.map_err(to_io_error))?;
        Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    async fn set_marker(&self, text: &str) -> io::Result<()> {
        self.store
            .put(&self.key(MARKER), text.to_owned().into())
            .await
            .map_err(to_io_error)?;
        Ok(())
    }
}
