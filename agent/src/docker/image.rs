//! Finding and pulling images.

use std::{collections::HashMap, time::Duration};

use bollard::query_parameters::CreateImageOptionsBuilder;
use futures::StreamExt;
use runyard_client::OnProgress;

use super::{Engine, engine_message, failed, has_status};
use crate::failure::Failure;

/// bollard's own timeout ends with the response's headers, and a stream can hang for ever.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);

impl Engine {
    /// `None` if the engine does not have it.
    pub async fn image_id(&self, name: &str) -> Result<Option<String>, Failure> {
        // bollard puts the name into the request's path as it is.
        if !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@".contains(c)) || name.contains("..") {
            return Err(Failure::User(format!("`{name}` is not an image's name.")));
        }
        match async { self.client()?.inspect_image(name).await }.await {
            Ok(image) => Ok(image.id),
            // A name that the engine finds malformed is left for the pull to explain.
            Err(error) if has_status(&error, 404) || has_status(&error, 400) => Ok(None),
            Err(error) => Err(failed("look for an image")(error).into()),
        }
    }

    /// Returns the image's id.
    pub async fn pull(&self, name: &str, on_progress: OnProgress) -> Result<String, Failure> {
        let (repository, tag) = split_reference(name);
        let options = CreateImageOptionsBuilder::new().from_image(repository).tag(tag).build();
        let mut events = std::pin::pin!(self.client().map_err(failed("pull"))?.create_image(Some(options), None, None));
        let (mut layers, mut broken) = (HashMap::new(), None);
        let stalled = |_| anyhow::anyhow!("the pull of {name} made no progress for {} s", LONGEST_SILENCE.as_secs());
        while let Some(event) = tokio::time::timeout(LONGEST_SILENCE, events.next()).await.map_err(stalled)? {
            let event = match event {
                Ok(event) => event,
                Err(error) => {
                    broken = Some(error);
                    break;
                }
            };
            let detail = event.progress_detail.unwrap_or_default();
            let layer: &mut (u64, u64) = layers.entry(event.id).or_default();
            match event.status.as_deref() {
                Some("Downloading") => {
                    *layer = (detail.current.unwrap_or(0) as u64, detail.total.unwrap_or(0).max(0) as u64)
                }
                Some("Download complete") => layer.0 = layer.1,
                _ => continue,
            }
            on_progress(layers.values().map(|layer| layer.0).sum(), layers.values().map(|layer| layer.1).sum());
        }
        // A complete stream can end in an error of bollard's own, so the image has the last word.
        match (self.image_id(name).await?, broken) {
            (Some(id), _) => Ok(id),
            (None, Some(ref error)) if let Some(answer) = engine_message(error).filter(|answer| !may_pass(answer)) => {
                Err(Failure::User(format!(
                    "The image {name} could not be pulled: {answer}. Check its name and tag, or map it to a mirror under [images] in config.toml."
                )))
            }
            (None, Some(error)) => Err(failed(&format!("pull {name}"))(error).into()),
            (None, None) => Err(anyhow::anyhow!("Docker pulled {name} but does not have it").into()),
        }
    }
}

/// Whether the fault is the network's, the registry's or the disk's, and not the name's.
fn may_pass(answer: &str) -> bool {
    const SIGNS: [&str; 5] =
        ["connection reset", "unexpected EOF", "TLS handshake timeout", "HTTP status: 5", "no space left"];
    SIGNS.iter().any(|sign| answer.contains(sign))
}

/// Without a tag or a digest, the engine would pull every tag.
fn split_reference(name: &str) -> (&str, &str) {
    let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    name.split_once('@').or(tagged).unwrap_or((name, "latest"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_port_is_not_a_tag() {
        assert_eq!(super::split_reference("host:5000/a/b"), ("host:5000/a/b", "latest"));
        assert_eq!(super::split_reference("host:5000/a:1"), ("host:5000/a", "1"));
        assert_eq!(super::split_reference("a@sha256:00"), ("a", "sha256:00"));
    }

    #[test]
    fn only_a_fault_that_may_pass_is_retried() {
        assert!(super::may_pass("received unexpected HTTP status: 503 Service Unavailable"));
        assert!(!super::may_pass("manifest for a:1 not found: manifest unknown"));
    }
}
