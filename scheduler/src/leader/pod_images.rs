//! The image that a run's pods start from. An image that must be built is made by a run on a compute that has Docker.

use std::{sync::Arc, time::Duration};

use prost::Message;
use runyard_planner::RunId;
use runyard_proto::{images::mirrored, *};
use runyard_spec::check::MIN_CPUS;

use super::{
    Leader, computes::serverless::LOCAL_COMPUTE, runs::naming::name_suffix, submit::Origin,
};
use crate::{
    Shared,
    error::{Error, OrUnavailable},
    store::{AttemptMetadata, EnvironmentRecord, StoredRun},
};

pub(crate) enum ImageState {
    Ready(PodImage),
    /// The texts of `Building` and `Failed` are whole sentences.
    Building(String),
    Failed(String),
}

fn needs_build(job: &CommandJob) -> bool {
    job.environment
        .iter()
        .flat_map(|environment| &environment.spec)
        .any(EnvironmentSpec::needs_build)
}

/// Only a Docker engine can tell the command of a custom container.
fn needs_docker(job: &CommandJob) -> bool {
    needs_build(job) || job.keeper.as_ref().is_some_and(|keeper| keeper.runs_image)
}

fn build_compute(settings: &KubernetesSpec) -> &str {
    if settings.build_compute.is_empty() {
        LOCAL_COMPUTE
    } else {
        &settings.build_compute
    }
}

/// Starts the image's build if the run needs one, and waits up to `timeout` for that build to change.
pub(crate) async fn await_image(
    shared: &Arc<Shared>,
    run: &StoredRun,
    settings: &KubernetesSpec,
    timeout: Duration,
) -> Result<ImageState, Error> {
    let leader = Leader(shared.clone());
    if let Some(image) = leader.pod_image(run).await? {
        return Ok(ImageState::Ready(image));
    }

    let (build, is_new) = match leader.build_for(run, settings).await {
        Err(error) if !error.is_transient() => {
            return Ok(ImageState::Failed(format!(
                "Its environment cannot be built: {}.",
                error.message_and_hint()
            )));
        }
        started => started?,
    };

    let mut changed = leader.run_changed.subscribe(build);
    if !is_new {
        let stored = leader.store.run(build).await.or_unavailable()?;
        if stored.state.end.is_none() {
            let _ = tokio::time::timeout(timeout, changed.woken()).await;
        }
    }

    let mut stored = leader.store.run(build).await.or_unavailable()?;
    let Run {
        name,
        reason,
        compute,
        status,
        ..
    } = leader.view_run(&mut stored).await?;
    if let Some(image) = leader.pod_image(run).await? {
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

/// All of an attempt's pods start from the first image that is given, although that may be built again meanwhile.
pub(crate) async fn pin_image(
    shared: &Arc<Shared>,
    attempt: AttemptId,
    image: &PodImage,
) -> Result<PodImage, Error> {
    let note = (
        AttemptMetadata::PodImage,
        String::new(),
        image.encode_to_vec(),
    );
    shared
        .store
        .put_notes(attempt, vec![note])
        .await
        .or_unavailable()?;
    let pinned = Leader(shared.clone()).pinned_image(attempt).await?;
    Ok(pinned.unwrap_or_default())
}

/// The registry may have dropped the image, so the next run that needs it has it pushed again.
pub(crate) async fn forget_published(shared: &Arc<Shared>, run: RunId) -> Result<(), Error> {
    let leader = Leader(shared.clone());
    let run = leader.store.run(run).await.or_unavailable()?;
    if run.job.command().is_some_and(needs_docker) {
        leader.note_published(&run, &PodImage::default()).await?;
    }
    Ok(())
}

impl Leader {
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

    pub(crate) async fn pinned_image(&self, attempt: AttemptId) -> Result<Option<PodImage>, Error> {
        let note = self
            .store
            .note(attempt, AttemptMetadata::PodImage, "")
            .await
            .or_unavailable()?;
        note.map(|bytes| PodImage::decode(&*bytes))
            .transpose()
            .or_unavailable()
    }

    /// `None` until the image has been built.
    async fn pod_image(&self, run: &StoredRun) -> Result<Option<PodImage>, Error> {
        if run.job.command().is_some_and(needs_docker) {
            let known: Option<PodImage> = self
                .store
                .fact(EnvironmentRecord::Published, &self.published_key(run))
                .await
                .or_unavailable()?;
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

    pub(crate) async fn note_published(
        &self,
        run: &StoredRun,
        image: &PodImage,
    ) -> Result<(), Error> {
        self.store
            .put_fact(
                EnvironmentRecord::Published,
                &self.published_key(run),
                image,
            )
            .await
            .or_unavailable()
    }

    /// The build that the run shares with all that wait for the same image, and whether it has just been submitted.
    /// A build that failed before the run was submitted is not held against the run.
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
            .await
            .or_unavailable()?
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
        let request = SubmitRunRequest {
            workspace: run.workspace.clone(),
            job: Some(job),
            ..SubmitRunRequest::default()
        };

        let id = self
            .submit(run.owner.clone(), request, Origin::Scheduler, None)
            .await?
            .id;
        self.store
            .put_fact(EnvironmentRecord::Publisher, &key, &id.0)
            .await
            .or_unavailable()?;
        Ok((id, true))
    }

    /// Whether the job's image could be had on the compute.
    pub(crate) fn check_image_source(
        &self,
        compute: &str,
        settings: &KubernetesSpec,
        job: &CommandJob,
    ) -> Result<(), Error> {
        if !needs_docker(job) {
            return Ok(());
        }
        let builder = build_compute(settings);
        let can_build = match self.computes.get(builder) {
            _ if builder == LOCAL_COMPUTE => self.runs_jobs_here,
            Some(spec) => spec.kubernetes.is_none() && !spec.is_instance(),
            None => self.is_built_in(builder),
        };
        let is_pushed = needs_build(job);

        let mut missing = Vec::new();
        if !can_build {
            missing.push(format!(
                "name a compute that has Docker with `runyard compute update -n {compute} --set build_compute=NAME` \
                 (`local` needs `run_jobs_here = true` in config.toml)"
            ));
        }
        if is_pushed && self.config.registry.is_none() {
            let hint = "set `registry` in the scheduler's config.toml to a repository that the cluster can pull from";
            missing.push(hint.into());
        }
        if missing.is_empty() {
            return Ok(());
        }

        let need = if is_pushed {
            "must be built"
        } else {
            "is a custom container, whose command must be looked up"
        };
        let message =
            format!("the environment {need}, and the pods of {compute} cannot do that themselves");
        Err(Error::failed_precondition(message).with_hint(missing.join(", and ")))
    }
}
