//! Building an environment once for all machines, and handing it on through a registry or the scheduler's blobs.

use std::{collections::BTreeMap, fs};

use runyard_client::{BlobSource, upload_blobs};
use runyard_proto::{
    BuildClaim, BuiltEnvironment, ClaimBuildRequest, File, RecordBuildRequest, SharedImage,
};

use crate::{attempt::Attempt, docker::Docker, files, retry::retry_forever};

/// Waits while another machine builds it. An empty `image_key` asks for no image.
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
        waiting.get_or_insert_with(|| {
            attempt.log_system(format!(
                "==> Waiting for {}, which builds the same environment",
                claim.builder
            ));
            attempt
                .reporter
                .activity(format!("waiting for {}", claim.builder))
                .shown()
        });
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
    .await
    .map(drop)
}

pub(super) async fn hand_on(
    attempt: &Attempt,
    engine: &Docker,
    key: &str,
) -> anyhow::Result<SharedImage> {
    let (name, shared) = (
        engine.own_image("environment", key),
        SharedImage {
            key: key.into(),
            ..SharedImage::default()
        },
    );
    let activity = attempt
        .reporter
        .activity("handing the image on to other machines")
        .shown();
    if !attempt.work.registry.is_empty() {
        let reference = format!("{}:{key}", attempt.work.registry);
        attempt.log_system(format!("==> Pushing {reference}, for other machines"));
        return engine.push(&name, &reference).await.map(|()| SharedImage {
            reference,
            ..shared
        });
    }
    attempt.log_system("==> Storing the image with the scheduler, for other machines");
    let archive = tempfile::NamedTempFile::new_in(&attempt.folder.root)?.into_temp_path();
    engine.save(&name, &archive).await?;
    let opened = fs::File::open(&archive)?;
    let (hash, size) = files::blocking(move || runyard_client::hash_file(opened)).await?;
    let blobs = BTreeMap::from([(
        hash.clone(),
        BlobSource::File {
            path: archive.to_path_buf(),
            size,
        },
    )]);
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
    engine: &Docker,
    image: &SharedImage,
) -> anyhow::Result<()> {
    attempt.log_system("==> Taking the image that was built earlier");
    let (node, activity) = (
        &attempt.node,
        attempt
            .reporter
            .activity("fetching the built image")
            .shown(),
    );
    let Some(archive) = &image.archive else {
        engine
            .pull(&image.reference, activity.on_progress())
            .await?;
        engine
            .tag(
                &image.reference,
                &engine.own_image("environment", &image.key),
            )
            .await?;
        return engine.remove_image(&image.reference).await.map(drop);
    };
    node.cache
        .fetch(
            &node.connection,
            std::slice::from_ref(archive),
            activity.on_progress(),
        )
        .await?;
    let loaded = engine.load(&node.cache.blob(archive)).await;
    let _ = fs::remove_file(node.cache.blob(archive));
    loaded
}
