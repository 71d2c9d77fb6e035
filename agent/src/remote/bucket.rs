//! Files in S3 and in Azure's storage.

use std::{
    collections::{BTreeMap, HashSet},
    env,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use object_store::{
    ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig, aws::AmazonS3Builder,
    azure::MicrosoftAzureBuilder, path::Path as Key,
};
use percent_encoding::percent_decode_str;
use prost::Message;
use runyard_proto::{File, Manifest, Port, blob, tree};
use url::Url;

use super::{Refused, explain};
use crate::failure::Failure;

const FILES_AT_ONCE: usize = 8;
/// Beside an output's files: a Manifest without hashes, for its links, empty folders and modes.
pub(crate) const TREE_FILE: &str = ".runyard-tree";

/// With none of these on the node, and no credentials of a datastore's, a bucket is taken to be public. Left to
/// itself, the library would ask the machine's metadata service.
const AWS_SIGNS: [&str; 3] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
];
const AZURE_DOMAINS: [&str; 3] = [
    ".blob.core.windows.net",
    ".blob.core.usgovcloudapi.net",
    ".blob.core.chinacloudapi.cn",
];

pub(crate) struct Bucket {
    pub store: Arc<dyn ObjectStore>,
    pub key: Key,
    /// Tells this bucket from every other.
    identity: String,
}

impl Bucket {
    /// `None` for a plain web address.
    pub fn at(url: &Url, port: &Port) -> Result<Option<Self>, Failure> {
        let is_blob_folder = !port.is_file
            && url
                .host_str()
                .is_some_and(|host| host.ends_with(".blob.core.windows.net"));
        if url.scheme().starts_with("http") && !is_blob_folder {
            return Ok(None);
        }
        let unusable = |error: anyhow::Error| {
            let why = runyard_text::without_secrets(&error.to_string());
            explain(Refused(why).into(), "use", port)
        };
        Self::open(url, port).map(Some).map_err(unusable)
    }

    fn open(url: &Url, port: &Port) -> anyhow::Result<Self> {
        let mut settings = port.settings.clone();
        let host = url.host_str().unwrap_or_default();
        // A bucket's URL has its path as it is, with no escapes. Only Azure's can have a query.
        let written = port
            .external
            .as_ref()
            .and_then(|external| external.url.splitn(4, '/').nth(3))
            .unwrap_or_default();
        let mut path = if url.scheme() == "s3" {
            written
        } else {
            written.split('?').next().unwrap_or_default()
        }
        .to_owned();

        let store = if url.scheme() == "s3" {
            settings.insert("bucket".into(), host.into());
            // The node's own `AWS_ENDPOINT_URL_S3` would win over the plain key.
            if let Some(endpoint) = settings.get("endpoint").cloned() {
                settings.insert("aws_endpoint_url_s3".into(), endpoint);
            }
            let credentials = Credentials::choose(&settings, port, || AWS_SIGNS.iter().any(is_set));
            let mut builder = if credentials == Credentials::Given {
                AmazonS3Builder::new()
            } else {
                AmazonS3Builder::from_env()
            };
            for (key, value) in client_settings(&settings, credentials) {
                builder = builder.with_config(key.parse()?, value);
            }
            Arc::new(builder.with_retry(retry_config()).build()?) as Arc<dyn ObjectStore>
        } else {
            let mut container = url.username().to_owned();
            if container.is_empty() {
                let decoded = percent_decode_str(&path).decode_utf8()?.into_owned();
                let (top, rest) = decoded.split_once('/').unwrap_or((&decoded, ""));
                container = top.into();
                path = rest.into();
            }
            settings.extend(azure_settings(url, container));
            settings
                .entry("endpoint".into())
                .or_insert(format!("https://{}", host.replacen(".dfs.", ".blob.", 1)));
            let credentials = Credentials::choose(&settings, port, || node_has_key_for(&settings));
            let mut builder = if credentials == Credentials::Node {
                MicrosoftAzureBuilder::from_env()
            } else {
                MicrosoftAzureBuilder::new()
            };
            for (key, value) in client_settings(&settings, credentials) {
                builder = builder.with_config(key.parse()?, value);
            }
            Arc::new(builder.with_retry(retry_config()).build()?)
        };

        let identity = format!(
            "{host} {:?}",
            ["endpoint", "container_name"].map(|key| settings.get(key))
        );
        Ok(Self {
            store,
            key: Key::parse(path)?,
            identity,
        })
    }

    pub fn path_of<'a>(&self, object: &'a ObjectMeta) -> &'a str {
        let below = blob::below(self.key.as_ref(), object.location.as_ref())
            .filter(|rest| !rest.is_empty());
        below.or(object.location.filename()).unwrap_or_default()
    }

    pub fn version_of(&self, object: &ObjectMeta) -> String {
        format!(
            "{} {} {:?} {}",
            self.identity, object.location, object.e_tag, object.last_modified
        )
    }

    /// A text that changes whenever any of the files does.
    pub async fn version(&self, is_file: bool) -> anyhow::Result<String> {
        let mut versions: Vec<_> = self
            .list(is_file)
            .await?
            .iter()
            .map(|object| self.version_of(object))
            .collect();
        versions.sort();
        Ok(versions.join("\n"))
    }

    /// Takes the [`TREE_FILE`] out of the objects, and returns its entries.
    pub async fn take_tree(&self, objects: &mut Vec<ObjectMeta>) -> anyhow::Result<Vec<File>> {
        let Some(place) = objects
            .iter()
            .position(|object| self.path_of(object) == TREE_FILE)
        else {
            return Ok(Vec::new());
        };
        let tree_file = objects.remove(place);
        let encoded = self.store.get(&tree_file.location).await?.bytes().await?;
        let damaged = |_| {
            Refused(format!(
                "its {TREE_FILE} is damaged; delete that to get the files alone"
            ))
        };
        let mut entries = Manifest::decode(encoded).map_err(damaged)?.into_entries();
        // What has been written since, by a merge or by hand, is no longer a link's copy.
        let newer = objects
            .iter()
            .filter(|object| object.last_modified > tree_file.last_modified);
        let newer = newer.map(|object| self.path_of(object));
        let outdated: HashSet<_> = newer
            .flat_map(|path| tree::parents(path).chain([path]))
            .collect();
        entries.retain(|entry| entry.is_regular() || !outdated.contains(entry.path.as_str()));
        Ok(entries)
    }

    /// What is below the key, or else the one object at it.
    pub async fn list(&self, is_file: bool) -> anyhow::Result<Vec<ObjectMeta>> {
        let mut objects = Vec::new();
        if !is_file {
            objects = self
                .store
                .list(Some(&self.key))
                .take(blob::MAX_FILES + 1)
                .try_collect()
                .await?;
            anyhow::ensure!(
                objects.len() <= blob::MAX_FILES,
                Refused(format!(
                    "it has more than {} files; mount it, or pack them",
                    blob::MAX_FILES
                ))
            );
            objects = self.without_folder_marks(objects).await?;
        }
        if objects.is_empty() {
            objects.push(self.store.head(&self.key).await?);
        }
        Ok(objects)
    }

    /// Some tools mark a folder with an empty object. One whose key ends in `/` is listed without that, and so is not
    /// found under its listed key.
    async fn without_folder_marks(
        &self,
        objects: Vec<ObjectMeta>,
    ) -> anyhow::Result<Vec<ObjectMeta>> {
        let keys = objects.iter().map(|object| object.location.as_ref());
        let folders: HashSet<_> = keys
            .flat_map(|key| key.match_indices('/').map(|(end, _)| key[..end].to_owned()))
            .collect();
        let folders = &folders;
        let keep = |object: ObjectMeta| async move {
            match object.size {
                1.. => Ok(Some(object)),
                _ if folders.contains(object.location.as_ref()) => Ok(None),
                _ => match self.store.head(&object.location).await {
                    Err(object_store::Error::NotFound { .. }) => Ok(None),
                    found => found.map(|_| Some(object)),
                },
            }
        };
        let kept: Vec<_> = stream::iter(objects)
            .map(keep)
            .buffered(FILES_AT_ONCE)
            .try_collect()
            .await?;
        Ok(kept.into_iter().flatten().collect())
    }
}

/// Whose credentials a bucket is reached with.
#[derive(Clone, Copy, PartialEq)]
enum Credentials {
    /// The datastore's, or a token in the URL.
    Given,
    Node,
    /// The bucket is taken to be public.
    Anonymous,
}

impl Credentials {
    fn choose(
        settings: &BTreeMap<String, String>,
        port: &Port,
        node_has_any: impl FnOnce() -> bool,
    ) -> Self {
        let secrets = ["access_key_id", "account_key", "sas_token", "client_secret"];
        if secrets.iter().any(|key| settings.contains_key(*key)) {
            Self::Given
        } else if port.may_use_node_credentials && node_has_any() {
            Self::Node
        } else {
            Self::Anonymous
        }
    }
}

/// The datastore's settings, and then Runyard's own, which win.
fn client_settings(
    settings: &BTreeMap<String, String>,
    credentials: Credentials,
) -> impl Iterator<Item = (&str, String)> {
    let is_public = credentials == Credentials::Anonymous;
    // A whole large file takes longer than any limit on a request.
    let fixed = [
        ("allow_http", "true".into()),
        ("timeout", "24h".into()),
        ("read_timeout", "2m".into()),
        ("skip_signature", is_public.to_string()),
    ];
    settings
        .iter()
        .map(|(key, value)| (key.as_str(), value.clone()))
        .chain(fixed)
}

/// The timeout counts from a request's start, and a download is resumed only within it. The number of tries is the limit.
fn retry_config() -> RetryConfig {
    RetryConfig {
        retry_timeout: Duration::from_secs(24 * 3600),
        ..RetryConfig::default()
    }
}

fn is_set(name: &&str) -> bool {
    env::var_os(name).is_some()
}

/// The node's own secrets go only to Azure, and an account's only to that account.
fn node_has_key_for(settings: &BTreeMap<String, String>) -> bool {
    let is_own_account =
        env::var("AZURE_STORAGE_ACCOUNT_NAME").ok().as_ref() == settings.get("account_name");
    let is_azure = |endpoint: Url| {
        AZURE_DOMAINS.iter().any(|domain| {
            endpoint
                .host_str()
                .is_some_and(|host| host.ends_with(domain))
        })
    };
    let has_key = ["AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_KEY"]
        .iter()
        .any(is_set);
    let has_principal = ["AZURE_CLIENT_ID", "AZURE_TENANT_ID"].iter().all(is_set)
        && ["AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE"]
            .iter()
            .any(is_set);
    let endpoint = settings
        .get("endpoint")
        .and_then(|endpoint| endpoint.parse().ok());
    if !endpoint.is_some_and(is_azure) {
        return false;
    }
    if has_key {
        is_own_account
    } else {
        has_principal
    }
}

fn azure_settings(url: &Url, container: String) -> BTreeMap<String, String> {
    let account = url
        .host_str()
        .and_then(|host| host.split('.').next())
        .unwrap_or_default();
    let mut settings = BTreeMap::from([
        ("account_name".into(), account.into()),
        ("container_name".into(), container),
    ]);
    if let Some(token) = url.query() {
        settings.insert("sas_token".into(), token.into());
    }
    settings
}

/// A bucket's answer that trying again would not change.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum PermanentError {
    #[error(
        "access is denied. Check the credentials of its datastore, or add one with `runyard datastore create`. \
        The node's own credentials serve only datastores that an admin of the server has made"
    )]
    Denied,
    #[error("it does not exist")]
    NotFound,
    #[error("its server does not offer that")]
    NotImplemented,
    #[error("the bucket is in another region. Name that in a datastore")]
    OtherRegion,
}

impl PermanentError {
    /// For errors that object_store has a variant for.
    pub fn from_variant(error: &anyhow::Error) -> Option<Self> {
        use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
        match error.downcast_ref()? {
            PermissionDenied { .. } | Unauthenticated { .. } => Some(Self::Denied),
            NotFound { .. } => Some(Self::NotFound),
            _ => None,
        }
    }

    /// object_store tells of a refused listing only in words.
    pub fn from_text(error: &anyhow::Error) -> Option<Self> {
        let signs = [
            ("403 Forbidden", Self::Denied),
            ("401 Unauthorized", Self::Denied),
            ("404 Not Found", Self::NotFound),
            ("501 Not Implemented", Self::NotImplemented),
            ("redirect without LOCATION", Self::OtherRegion),
        ];
        let text = format!("{error:#}");
        let (_, found) = signs.into_iter().find(|(sign, _)| text.contains(sign))?;
        Some(found)
    }
}
