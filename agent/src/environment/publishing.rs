//! Making an environment an image that pods can pull.

use std::io;

use runyard_proto::{Image, PodImage};

use super::{EnvironmentBuilder, mirrors, packages};
use crate::{docker::RequestError, failure::Failure};

impl EnvironmentBuilder<'_> {
    /// Returns a sentence on how it went.
    pub async fn publish(&self) -> Result<&'static str, Failure> {
        let work = self.work;
        let spec = work
            .environment
            .as_ref()
            .ok_or_else(|| anyhow::anyhow!("the build has no environment"))?;
        let Some(docker) = self.docker else {
            return Err(Failure::User(format!(
                "An image for Kubernetes needs Docker, and node {} has none. Give the Kubernetes compute a `build_compute` that has.",
                self.resolver.node_name
            )));
        };
        if spec.needs_build() {
            self.build().await?;
        }
        let ready = self
            .resolver
            .find()
            .await?
            .ok_or_else(|| anyhow::anyhow!("the environment has been removed"))?;

        let (own, name) = if spec.needs_build() {
            let own = docker.own_image("environment", &ready.key);
            let _lock = self.cache.lock(&ready.key).await?;
            if docker.image_id(&own).await?.is_none() {
                let plan = self.resolver.plan(spec).await?;
                let base = plan.base_of_packages(work, docker);
                self.conda.make_image(docker, &ready.key, &base).await?;
            }

            let shared = self
                .sharing
                .hand_on(docker, &ready.key)
                .await
                .map_err(push_failure)?;
            (own, shared.reference)
        } else {
            (ready.image, mirrors::image(&spec.image, work))
        };

        let (command, folder) = docker.image_command(&own).await?;
        let published = PodImage {
            image: Some(Image {
                name,
                ..Image::default()
            }),
            packages: packages::kept(self.cache, &ready.key),
            prefix: ready.prefix,
            command,
            folder,
        };
        self.sharing.record_published(published).await?;
        Ok("The image is ready for Kubernetes.")
    }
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
