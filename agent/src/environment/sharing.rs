//! Building an environment once for all machines, and handing it on through a registry or the scheduler's blobs.

use std::{collections::BTreeMap, fs};

use runyard_client::{BlobSource, upload_blobs};
use runyard_proto::{
    BuildClaim, BuiltEnvironment, ClaimBuildRequest, File, RecordBuildRequest, SharedImage,
};

use crate::{attempt::Attempt, docker::Docker, files, retry::retry_forever};

/// Waits while another machine builds the environment. An empty `image_key` asks for no image.
pub(super) async fn claim(
    attempt: &Attempt,
    key: &str,
    image_key: &str,
) -> anyhow::Result<BuildClaim> {
    let request = ClaimBuildRequest {
        id: Some(attempt.folder.id),
        key: key.into(),
        image_key: image_key.into(),
    };
    let mut waiting = None;
    loop {
        let claim = retry_forever(|| async {
            attempt
                .node
                .connection
                .agents()
                .claim_build(request.clone())
                .await
        })
        .await?
        .into_inner();
        if claim.builder.is_empty() {
            return Ok(claim);
        }
        if waiting.is_none() {
            let builder = claim.builder;
            attempt.log_system(format!(
                "==> Waiting for {builder}, which builds the same environment"
            ));
            let activity = attempt.reporter.activity(format!("waiting for {builder}"));
            waiting = Some(activity.shown());
        }
    }
}

pub(super) async fn record(
    attempt: &Attempt,
    key: &str,
    built: BuiltEnvironment,
) -> anyhow::Result<()> {
    let request = RecordBuildRequest {
        id: Some(attempt.folder.id),
        key: key.into(),
        built: Some(built),
        published: None,
    };
    retry_forever(|| async {
        attempt
            .node
            .connection
            .agents()
            .record_build(request.clone())
            .await
    })
    .await?;
    Ok(())
}

pub(super) async fn hand_on(
    attempt: &Attempt,
    docker: &Docker,
    key: &str,
) -> anyhow::Result<SharedImage> {
    let name = docker.own_image("environment", key);
    let shared = SharedImage {
        key: key.into(),
        ..SharedImage::default()
    };
    let activity = attempt
        .reporter
        .activity("handing the image on to other machines")
        .shown();
    if !attempt.work.registry.is_empty() {
        let reference = format!("{}:{key}", attempt.work.registry);
        attempt.log_system(format!("==> Pushing {reference}, for other machines"));
        docker.push(&name, &reference).await?;
        return Ok(SharedImage {
            reference,
            ..shared
        });
    }

    attempt.log_system("==> Storing the image with the scheduler, for other machines");
    let archive = tempfile::NamedTempFile::new_in(&attempt.folder.root)?.into_temp_path();
    docker.save(&name, &archive).await?;
    let opened = fs::File::open(&archive)?;
    let (hash, size) = files::blocking(move || runyard_client::hash_file(opened)).await?;
    let source = BlobSource::File {
        path: archive.to_path_buf(),
        size,
    };
    let blobs = BTreeMap::from([(hash.clone(), source)]);
    upload_blobs(&attempt.node.connection, &blobs, activity.on_progress()).await?;
    Ok(SharedImage {
        archive: Some(File {
            hash,
            size,
            ..File::default()
        }),
        ..shared
    })
}

pub(super) async fn take(
    attempt: &Attempt,
    docker: &Docker,
    image: &SharedImage,
) -> anyhow::Result<()> {
    attempt.log_system("==> Taking the image that was built earlier");
    let node = &attempt.node;
    let activity = attempt
        .reporter
        .activity("fetching the built image")
        .shown();
    let Some(archive) = &image.archive else {
        docker
            .pull(&image.reference, activity.on_progress())
            .await?;
        docker
            .tag(
                &image.reference,
                &docker.own_image("environment", &image.key),
            )
            .await?;
        docker.remove_image(&image.reference).await?;
        return Ok(());
    };
    node.cache
        .fetch(
            &node.connection,
            std::slice::from_ref(archive),
            activity.on_progress(),
        )
        .await?;
    let loaded = docker.load(&node.cache.blob(archive)).await;
    let _ = fs::remove_file(node.cache.blob(archive));
    loaded
}
