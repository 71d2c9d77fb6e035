//! Making an environment an image that pods can pull.

use std::io;

use runyard_proto::{Image, PodImage, RecordBuildRequest};

use super::{Plan, conda, mirrors, packages, sharing};
use crate::{attempt::Attempt, docker::RequestError, failure::Failure, retry::retry_forever};

/// Returns a sentence on how it went.
pub(crate) async fn publish(attempt: &Attempt) -> Result<&'static str, Failure> {
    let node = &attempt.node;
    let work = &attempt.work;
    let spec = work
        .environment
        .as_ref()
        .ok_or_else(|| anyhow::anyhow!("the build has no environment"))?;
    let Some(docker) = &node.docker else {
        return Err(Failure::User(format!(
            "An image for Kubernetes needs Docker, and node {} has none. Give the Kubernetes compute a `build_compute` that has.",
            node.identity.token.node
        )));
    };
    if spec.needs_build() {
        super::build(attempt).await?;
    }
    let ready = super::find(attempt)
        .await?
        .ok_or_else(|| anyhow::anyhow!("the environment has been removed"))?;

    let (own, name) = if spec.needs_build() {
        let own = docker.own_image("environment", &ready.key);
        let _lock = node.cache.lock(&ready.key).await?;
        if docker.image_id(&own).await?.is_none() {
            let base = Plan::new(attempt, spec)
                .await?
                .base_of_packages(attempt, docker);
            conda::make_image(attempt, docker, &ready.key, &base).await?;
        }

        let shared = sharing::hand_on(attempt, docker, &ready.key)
            .await
            .map_err(push_failure)?;
        (own, shared.reference)
    } else {
        (ready.image, mirrors::image(&spec.image, work))
    };

    let (command, folder) = docker.image_command(&own).await?;
    let published = Some(PodImage {
        image: Some(Image {
            name,
            ..Image::default()
        }),
        packages: packages::kept(&node.cache, &ready.key),
        prefix: ready.prefix,
        command,
        folder,
    });
    let request = RecordBuildRequest {
        id: Some(attempt.folder.id),
        published,
        ..RecordBuildRequest::default()
    };
    retry_forever(|| async { node.connection.agents().record_build(request.clone()).await })
        .await?;
    Ok("The image is ready for Kubernetes.")
}

fn push_failure(error: anyhow::Error) -> Failure {
    let is_disk_full = match error.downcast_ref::<RequestError>() {
        Some(request) => request.is_disk_full,
        None => error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::StorageFull),
    };
    let reason =
        format!("{error:#}. Check `registry` in config.toml, and `docker login` on the node.");
    Failure::of_tool(reason, is_disk_full)
}
