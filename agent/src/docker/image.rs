//! Finding and pulling images.

use std::{collections::HashMap, time::Duration};

use bollard::{
    errors::Error,
    query_parameters::{CreateImageOptionsBuilder, RemoveImageOptions},
};
use futures::StreamExt;
use runyard_client::OnProgress;
use runyard_proto::Image;

use super::{
    Docker, EVERY_WORKSPACE, INSTALLATION_LABEL, WORKSPACE_LABEL, engine_message, failed,
    has_status, login,
};
use crate::failure::{Failure, says_disk_is_full};

/// bollard's own timeout ends with the response's headers, and a stream can hang for ever.
const MAX_SILENCE: Duration = Duration::from_secs(600);

/// In bytes.
#[derive(Default)]
struct LayerProgress {
    done: u64,
    total: u64,
}

impl Docker {
    /// `None` if the engine does not have it.
    pub async fn image_id(&self, name: &str) -> Result<Option<String>, Failure> {
        Ok(self.image_id_and_size(name).await?.map(|(id, _)| id))
    }

    /// The size counts the layers that it shares with other images too.
    pub async fn image_id_and_size(&self, name: &str) -> Result<Option<(String, u64)>, Failure> {
        // bollard puts the name into the request's path as it is.
        if !name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./:@".contains(c))
            || name.contains("..")
        {
            return Err(Failure::User(format!("`{name}` is not an image's name.")));
        }
        match async { self.client()?.inspect_image(name).await }.await {
            Ok(image) => Ok(image
                .id
                .map(|id| (id, image.size.unwrap_or(0).max(0) as u64))),
            // A name that the engine finds malformed is left for the pull to explain.
            Err(error) if has_status(&error, 404) || has_status(&error, 400) => Ok(None),
            Err(error) => Err(failed("look for an image")(error).into()),
        }
    }

    /// Whether the workspace may use the image. It may, unless Runyard has built the image for another.
    pub async fn is_image_open_to(&self, name: &str, workspace: &str) -> Result<bool, Failure> {
        let Some(id) = self.image_id(name).await? else {
            return Ok(true);
        };
        let image = async { self.client()?.inspect_image(&id).await }
            .await
            .map_err(failed("look at an image"))?;
        let labels = image
            .config
            .and_then(|config| config.labels)
            .unwrap_or_default();
        let Some(installation) = labels.get(INSTALLATION_LABEL) else {
            return Ok(true);
        };
        let built_for = labels.get(WORKSPACE_LABEL).map_or("", String::as_str);
        Ok(built_for == EVERY_WORKSPACE
            || (built_for == workspace && *installation == self.installation))
    }

    /// What the registry has under the tag now, as `repository@sha256:…`.
    pub async fn newest_digest(&self, name: &str) -> anyhow::Result<String> {
        let login = login::for_image(name).await;
        let found = async { self.client()?.inspect_registry_image(name, login).await }.await;
        let digest = found
            .map_err(failed(&format!("ask for {name}")))?
            .descriptor
            .digest
            .unwrap_or_default();
        Ok(format!("{}@{digest}", split_reference(name).0))
    }

    /// `name` is what it is known by, and `reference` that or its id.
    pub async fn describe_image(&self, name: &str, reference: &str) -> Option<Image> {
        let image = self.client().ok()?.inspect_image(reference).await.ok()?;
        let digests = image.repo_digests.unwrap_or_default();
        // Docker shortens the names of its own registry's images.
        let is_for_name = |digest: &&String| {
            split_reference(name).0.ends_with(split_reference(digest).0) && !self.is_own_image(name)
        };
        Some(Image {
            name: name.into(),
            id: image.id?,
            digest: digests
                .iter()
                .find(is_for_name)
                .cloned()
                .unwrap_or_default(),
        })
    }

    /// The image's ENTRYPOINT and CMD, and its WORKDIR.
    pub async fn image_command(&self, id: &str) -> anyhow::Result<(Vec<String>, String)> {
        let image = async { self.client()?.inspect_image(id).await }
            .await
            .map_err(failed("look at an image"))?;
        let config = image.config.unwrap_or_default();
        let folder = config
            .working_dir
            .filter(|folder| !folder.is_empty())
            .unwrap_or("/".into());
        let mut command = config.entrypoint.unwrap_or_default();
        command.extend(config.cmd.unwrap_or_default());
        Ok((command, folder))
    }

    /// Returns whether the name is gone. The engine keeps an image that any container uses.
    pub async fn remove_image(&self, name: &str) -> anyhow::Result<bool> {
        let removal = async {
            self.client()?
                .remove_image(name, None::<RemoveImageOptions>, None)
                .await
        };
        match removal.await {
            Err(error) if has_status(&error, 409) => Ok(false),
            Err(error) if !has_status(&error, 404) => Err(failed("remove an image")(error)),
            _ => Ok(true),
        }
    }

    /// Returns the error that broke the stream off, if any.
    async fn stream_pull(
        &self,
        name: &str,
        on_progress: OnProgress,
    ) -> anyhow::Result<Option<Error>> {
        let (repository, tag) = split_reference(name);
        let options = CreateImageOptionsBuilder::new()
            .from_image(repository)
            .tag(tag)
            .build();
        let login = login::for_image(name).await;
        let client = self.client().map_err(failed("pull"))?;
        let mut events = std::pin::pin!(client.create_image(Some(options), None, login));
        let mut layers: HashMap<_, LayerProgress> = HashMap::new();
        let stalled = |_| {
            anyhow::anyhow!(
                "the pull of {name} made no progress for {} s",
                MAX_SILENCE.as_secs()
            )
        };
        while let Some(event) = tokio::time::timeout(MAX_SILENCE, events.next())
            .await
            .map_err(stalled)?
        {
            let event = match event {
                Ok(event) => event,
                Err(error) => return Ok(Some(error)),
            };
            let detail = event.progress_detail.unwrap_or_default();
            let layer = layers.entry(event.id).or_default();
            match event.status.as_deref() {
                Some("Downloading") => {
                    layer.done = detail.current.unwrap_or(0) as u64;
                    layer.total = detail.total.unwrap_or(0).max(0) as u64;
                }
                Some("Download complete") => layer.done = layer.total,
                _ => continue,
            }
            on_progress(
                layers.values().map(|layer| layer.done).sum(),
                layers.values().map(|layer| layer.total).sum(),
            );
        }
        Ok(None)
    }

    /// Returns the image's id.
    pub async fn pull(&self, name: &str, on_progress: OnProgress) -> Result<String, Failure> {
        let broken = self.stream_pull(name, on_progress).await?;
        // A complete stream can end in an error of bollard's own, so what counts is whether the image is there.
        match (self.image_id(name).await?, broken) {
            (Some(id), broken) if broken.as_ref().and_then(engine_message).is_none() => Ok(id),
            (_, Some(ref error))
                if let Some(answer) = engine_message(error)
                    .filter(|answer| PullFault::of(answer) == PullFault::Permanent) =>
            {
                let reason = format!(
                    "The image {name} could not be pulled: {answer}. Check its name and tag, run `docker login` on the node if it is private, or map it to a mirror under [images] in config.toml."
                );
                Err(Failure::of_tool(reason, says_disk_is_full(answer)))
            }
            (_, Some(error)) => Err(failed(&format!("pull {name}"))(error).into()),
            (_, None) => Err(anyhow::anyhow!("Docker pulled {name} but does not have it").into()),
        }
    }
}

/// Without a tag or a digest, the engine would pull every tag.
pub(super) fn split_reference(name: &str) -> (&str, &str) {
    let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    name.split_once('@').or(tagged).unwrap_or((name, "latest"))
}

#[derive(Debug, PartialEq)]
enum PullFault {
    /// Of the network, the registry or the disk.
    Transient,
    /// Of the image's name, or of the login.
    Permanent,
}

impl PullFault {
    /// Docker tells them apart only in words.
    fn of(answer: &str) -> Self {
        const SIGNS: [&str; 12] = [
            "connection reset",
            "unexpected EOF",
            "TLS handshake timeout",
            "i/o timeout",
            "Client.Timeout",
            "network is unreachable",
            "HTTP status: 5",
            // As containerd's image store says the same.
            "500 Internal Server Error",
            "502 Bad Gateway",
            "503 Service Unavailable",
            "504 Gateway Time",
            "no space left",
        ];
        if SIGNS.iter().any(|sign| answer.contains(sign)) {
            Self::Transient
        } else {
            Self::Permanent
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    #[test]
    fn a_port_is_not_a_tag() {
        assert_eq!(
            split_reference("host:5000/a/b"),
            ("host:5000/a/b", "latest")
        );
        assert_eq!(split_reference("host:5000/a:1"), ("host:5000/a", "1"));
        assert_eq!(split_reference("a@sha256:00"), ("a", "sha256:00"));
    }

    #[test]
    fn only_a_fault_that_may_pass_is_retried() {
        assert_eq!(
            PullFault::of("received unexpected HTTP status: 503 Service Unavailable"),
            PullFault::Transient
        );
        assert_eq!(
            PullFault::of(
                "unexpected status from HEAD request to https://r/v2/a/manifests/1: 502 Bad Gateway"
            ),
            PullFault::Transient
        );
        assert_eq!(
            PullFault::of("manifest for a:1 not found: manifest unknown"),
            PullFault::Permanent
        );
    }
}
