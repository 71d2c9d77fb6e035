//! The base for environments that name no image. It is assembled from conda packages, so it needs no registry.

use std::path::Path;

use runyard_proto::blob;

use super::{conda::image_from_folder, mirrors, package_cache, step::Step};
use crate::{
    attempt::Attempt,
    docker::{Docker, EVERY_WORKSPACE},
    failure::Failure,
};

const SCRIPT: &str = include_str!("scripts/base.sh");
const VARIABLES: &str =
    "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8";

fn channel(attempt: &Attempt) -> String {
    mirrors::channel(mirrors::DEFAULT_CHANNEL, &attempt.work)
}

pub(super) fn key(attempt: &Attempt) -> String {
    blob::hash([SCRIPT, VARIABLES, &channel(attempt)].concat().as_bytes())[..16].into()
}

pub(super) fn name(attempt: &Attempt, docker: &Docker) -> String {
    docker.own_image("base", &key(attempt))
}

/// Returns the image's name.
pub(super) async fn ensure(
    attempt: &Attempt,
    docker: &Docker,
    micromamba: &Path,
) -> Result<String, Failure> {
    let key = key(attempt);
    let name = name(attempt, docker);
    let _lock = attempt.node.cache.lock(&key).await?;
    if attempt.node.cache.use_image(docker, &name).await?.is_none() {
        let step = Step {
            script: SCRIPT,
            variables: vec![("TOOLS_CHANNEL", channel(attempt))],
            micromamba: Some(micromamba.into()),
            root: attempt
                .node
                .cache
                .use_packages(package_cache::OF_BASE)
                .await?,
            key: key.clone(),
            ..Step::default()
        };
        let root = step.root.join("builds").join(&key).join("root");
        step.run(attempt).await?;
        let dockerfile = docker.own_dockerfile("scratch", VARIABLES, "/", EVERY_WORKSPACE);
        image_from_folder(attempt, docker, &name, dockerfile, vec![root]).await?;
        attempt.node.cache.own_image(docker, &name).await?;
    }
    Ok(name)
}
