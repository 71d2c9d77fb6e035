//! What can change a step's result, and only a node can see: the image behind a name, and data that lies outside.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use runyard_proto::{Command, KeyValue, Outcome, OutcomeKind, blob, record::Record};
use walkdir::WalkDir;

use super::Attempt;
use crate::{environment::Ready, failure::Failure, files, runtime::Sandbox};

/// A compute's mount can be a whole file server, which no step should wait for.
const MOUNT_LISTING_TIMEOUT: Duration = Duration::from_secs(2);
const INPUT_LISTING_TIMEOUT: Duration = Duration::from_secs(600);

impl Attempt {
    /// For a run that only tells whether a step can be reused.
    pub(super) async fn only_observe(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
    ) -> Result<Outcome, Failure> {
        self.observe_data(command).await?;
        self.observe_image(None).await?;
        if self.folder.is_in_pod {
            // Kubernetes knows the image once it has started the container.
            sandbox.await_container(&self.reporter).await;
            self.record_environment(&Ready::default()).await?;
        }
        Ok(Outcome::new(
            OutcomeKind::Succeeded,
            "It has looked at the step's image and outside data.",
        ))
    }

    pub(super) async fn observe_data(&self, command: &Command) -> Result<(), Failure> {
        if !self.work.observes {
            return Ok(());
        }
        for input in &command.inputs {
            let version = match &input.external {
                None => continue,
                Some(place) if place.url.is_empty() => {
                    list(place.shown().into(), INPUT_LISTING_TIMEOUT).await
                }
                Some(_) => self.downloader().version(input).await,
            };
            self.observe(format!("the data of the input {}", input.name), version)?;
        }
        let compute_mounts = self.work.setting.iter().flat_map(|setting| &setting.mounts);
        let job_mounts = command.docker.iter().flat_map(|options| &options.mounts);
        for mount in compute_mounts.chain(job_mounts) {
            let version = list(mount.source.clone().into(), MOUNT_LISTING_TIMEOUT).await;
            self.observe(format!("the files in {}", mount.source), version)?;
        }
        Ok(())
    }

    /// `ready` is what the command is about to run in, if there is a command.
    pub(super) async fn observe_image(&self, ready: Option<&Ready>) -> Result<(), Failure> {
        if !self.work.observes || self.work.environment.is_none() || self.folder.is_in_pod {
            return Ok(());
        }
        let images = match ready {
            Some(ready) => ready.foundation.clone(),
            None => self.resolver().foundation().await?,
        };
        Ok(self.observe("its image".into(), Some(images))?)
    }

    fn observe(&self, what: String, state: Option<String>) -> std::io::Result<()> {
        let digest = state
            .map(|state| blob::hash(state.as_bytes()))
            .unwrap_or_default();
        self.spool.append(vec![Record::Observation(KeyValue {
            key: what,
            value: digest,
        })])
    }
}

async fn list(path: PathBuf, timeout: Duration) -> Option<String> {
    files::blocking(move || Ok(digest_of_listing(&path, Instant::now() + timeout)))
        .await
        .ok()?
}

/// Links are followed, as the command would. `None` if not all of it can be read in time.
fn digest_of_listing(top: &Path, deadline: Instant) -> Option<String> {
    let mut hasher = blake3::Hasher::new();
    for entry in WalkDir::new(top).follow_links(true).sort_by_file_name() {
        let entry = entry.ok()?;
        if Instant::now() >= deadline {
            return None;
        }
        let metadata = entry.metadata().ok()?;
        hasher.update(entry.path().as_os_str().as_encoded_bytes());
        // A folder's own time also moves for a file that has come and gone.
        let state = if metadata.is_dir() {
            (0, 0)
        } else {
            (metadata.len(), files::changed_at(&metadata))
        };
        hasher.update(format!("\0{state:?}\0").as_bytes());
    }
    Some(hasher.finalize().to_string())
}
