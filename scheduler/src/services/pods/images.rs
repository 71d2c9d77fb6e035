//! The image that a run's pods start from. An image that must be built is made by a run on a
//! compute that has Docker.

use std::{sync::Arc, time::Duration};

use prost::Message;
use runyard_planner::RunId;
use runyard_proto::{images::mirrored, *};
use runyard_spec::check::MIN_CPUS;
use runyard_store::{AttemptMetadata, EnvironmentRecord, Store, StoredRun};

use crate::{
    cluster::notifications::Notifications,
    config::Config,
    error::Error,
    services::{
        computes::kubernetes::{build_compute, needs_docker},
        runs::{naming::name_suffix, view::RunViews},
        submit::{
            Submissions,
            request::{Job, RunRequest},
        },
    },
};

pub(crate) enum ImageState {
    Ready(PodImage),
    /// The texts of `Building` and `Failed` are whole sentences.
    Building(String),
    Failed(String),
}

/// Finds the images of pods, and has them built.
pub(crate) struct PodImages {
    pub config: Arc<Config>,
    pub store: Store,
    pub notifications: Arc<Notifications>,
    pub run_views: Arc<RunViews>,
    pub submissions: Arc<Submissions>,
    /// Held while it is decided whether an image needs a build.
    pub publishing_lock: tokio::sync::Mutex<()>,
}

impl PodImages {
    fn published_key(&self, run: &StoredRun) -> String {
        let recipe = run
            .job
            .environment()
            .map(|spec| spec.build_key(&run.workspace))
            .unwrap_or_default();
        let text = format!(
            "{:?} {:?} {recipe}",
            self.config.registry, self.config.images
        );
        blob::hash(text.as_bytes())
    }

    pub async fn pinned_image(&self, attempt: AttemptId) -> Result<Option<PodImage>, Error> {
        let note = self
            .store
            .note(attempt, AttemptMetadata::PodImage, "")
            .await?;
        Ok(note.map(|bytes| PodImage::decode(&*bytes)).transpose()?)
    }

    /// `None` until the image has been built.
    async fn pod_image(&self, run: &StoredRun) -> Result<Option<PodImage>, Error> {
        if run.job.command().is_some_and(needs_docker) {
            let known: Option<PodImage> = self
                .store
                .fact(EnvironmentRecord::Published, &self.published_key(run))
                .await?;
            return Ok(known.filter(|known| known.image.is_some()));
        }
        let named = |spec: &EnvironmentSpec| {
            let pinned = spec
                .pinned_image
                .as_ref()
                .map(|image| image.digest.clone())
                .filter(|digest| !digest.is_empty());
            let name = pinned.unwrap_or_else(|| mirrored(&spec.image, &self.config.images));
            PodImage {
                image: Some(Image {
                    name,
                    ..Image::default()
                }),
                ..PodImage::default()
            }
        };
        Ok(run.job.environment().map(named))
    }

    pub async fn note_published(&self, run: &StoredRun, image: &PodImage) -> Result<(), Error> {
        let key = self.published_key(run);
        Ok(self
            .store
            .put_fact(EnvironmentRecord::Published, &key, image)
            .await?)
    }

    /// The build that the run shares with all that wait for the same image, and whether it has just
    /// been submitted. A build that failed before the run was submitted is not held against the
    /// run.
    async fn build_for(
        &self,
        run: &StoredRun,
        settings: &KubernetesSpec,
    ) -> Result<(RunId, bool), Error> {
        let key = self.published_key(run);
        let _guard = self.publishing_lock.lock().await;
        if let Some(id) = self
            .store
            .fact::<u64>(EnvironmentRecord::Publisher, &key)
            .await?
            && let Ok(last) = self.store.run(RunId(id)).await
        {
            let is_published = self.pod_image(run).await?.is_some();
            let failed_since_submit = |end: runyard_planner::End| {
                end.status != RunStatus::Completed && end.at.0 >= run.created_at
            };
            if is_published || last.state.end.is_none_or(failed_since_submit) {
                return Ok((RunId(id), false));
            }
        }

        let command = CommandJob {
            command: "true".into(),
            publishes: true,
            environment: run.job.command().and_then(|job| job.environment.clone()),
            resources: Some(JobResources {
                cpus: MIN_CPUS * 10.0,
                ..JobResources::default()
            }),
            timeout_seconds: self.config.build_timeout_seconds,
            ..CommandJob::default()
        };
        let job = JobSpec {
            name: format!("build_{key:.8}_{}", name_suffix()),
            experiment_name: run.job.experiment_name.clone(),
            compute: build_compute(settings).into(),
            r#type: Some(job_spec::Type::Command(command)),
            ..JobSpec::default()
        };
        let request = RunRequest::new(&run.workspace, &run.owner, Job::resolved(job));

        let id = self.submissions.submit(request, None).await?.id;
        self.store
            .put_fact(EnvironmentRecord::Publisher, &key, &id.0)
            .await?;
        Ok((id, true))
    }

    /// Starts the image's build if the run needs one, and waits up to `timeout` for that build to
    /// change.
    pub async fn await_image(
        &self,
        run: &StoredRun,
        settings: &KubernetesSpec,
        timeout: Duration,
    ) -> Result<ImageState, Error> {
        if let Some(image) = self.pod_image(run).await? {
            return Ok(ImageState::Ready(image));
        }

        let (build, is_new) = match self.build_for(run, settings).await {
            Err(error) if !error.is_transient() => {
                return Ok(ImageState::Failed(format!(
                    "Its environment cannot be built: {}.",
                    error.message_and_hint()
                )));
            }
            started => started?,
        };

        let mut changed = self.notifications.run_changed.subscribe(build);
        if !is_new {
            let stored = self.store.run(build).await?;
            if stored.state.end.is_none() {
                let _ = tokio::time::timeout(timeout, changed.woken()).await;
            }
        }

        let mut stored = self.store.run(build).await?;
        let Run {
            name,
            reason,
            compute,
            status,
            ..
        } = self.run_views.view_run(&mut stored).await?;
        if let Some(image) = self.pod_image(run).await? {
            return Ok(ImageState::Ready(image));
        }
        Ok(match RunStatus::try_from(status).unwrap_or_default() {
            RunStatus::Failed | RunStatus::Canceled => ImageState::Failed(format!(
                "Its environment was not built (see `runyard job logs -n {name}`). {reason}"
            )),
            RunStatus::Queued => ImageState::Building(format!(
                "Its environment's build, {name}, is queued. {reason}"
            )),
            _ => ImageState::Building(format!(
                "Waiting for {name} to build its environment on {compute}."
            )),
        })
    }

    /// All of an attempt's pods start from the first image that is given, although that may be
    /// built again meanwhile.
    pub async fn pin_image(&self, attempt: AttemptId, image: &PodImage) -> Result<PodImage, Error> {
        let note = (
            AttemptMetadata::PodImage,
            String::new(),
            image.encode_to_vec(),
        );
        self.store.put_notes(attempt, vec![note]).await?;
        let pinned = self.pinned_image(attempt).await?;
        Ok(pinned.unwrap_or_default())
    }

    /// The registry may have dropped the image, so the next run that needs it has it pushed again.
    pub async fn forget_published(&self, run: RunId) -> Result<(), Error> {
        let run = self.store.run(run).await?;
        if run.job.command().is_some_and(needs_docker) {
            self.note_published(&run, &PodImage::default()).await?;
        }
        Ok(())
    }
}
