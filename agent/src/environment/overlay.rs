//! A built folder of packages, mounted into containers under a writable layer of their own.
//!
//! Making an image of it takes longer than installing it did, so that is left for where this cannot be done.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{bytecode, mounted_prefix};
use crate::{
    Node,
    attempt::{Attempt, Folder},
    docker::{ContainerEnd, ContainerSpec, Docker, Mount, Overlay},
    failure::Failure,
    runtime::SHIM_MOUNT,
};

pub(super) fn of_environment(node: &Node, folder: &Folder, key: &str) -> std::io::Result<Overlay> {
    let compiled = Some(bytecode::layer(&node.cache, key)).filter(|layer| layer.exists());
    let lower = compiled
        .into_iter()
        .chain([node.cache.environment(key)])
        .collect();
    over(lower, &folder.overlay(), mounted_prefix(key).into())
}

fn over(lower: Vec<PathBuf>, own: &Path, target: PathBuf) -> std::io::Result<Overlay> {
    let (upper, work) = (own.join("upper"), own.join("work"));
    fs::create_dir_all(&upper).and(fs::create_dir_all(&work))?;
    // It gives the mount its mode, whatever the agent's umask.
    fs::set_permissions(&upper, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    Ok(Overlay {
        lower,
        upper,
        work,
        target,
    })
}

/// It depends on the engine's rights and on the file systems, so the node tries it once, with any image.
pub(super) async fn is_possible(
    attempt: &Attempt,
    engine: &Docker,
    image: &str,
) -> Result<bool, Failure> {
    let (node, folder) = (&attempt.node, &attempt.folder);
    let try_out = async || {
        let overlay = over(
            vec![node.cache.path("bin")],
            &folder.overlay().join("trial"),
            "/trial".into(),
        )?;
        if !overlay.can_be_written_down() {
            return Ok(false);
        }
        let spec = ContainerSpec {
            image: image.into(),
            command: [SHIM_MOUNT, "create", "/trial/folder"]
                .map(Into::into)
                .into(),
            mounts: vec![Mount {
                source: node.cache.shim()?,
                target: SHIM_MOUNT.into(),
                writable: false,
            }],
            overlay: Some(overlay),
            ..ContainerSpec::default()
        };
        folder.note_image(image)?;
        let run = async {
            engine.create_container(&folder.name, spec).await?;
            engine.start_container(&folder.name).await?;
            anyhow::Ok(matches!(
                engine.wait_for_container(&folder.name).await,
                ContainerEnd::Exited { code: 0, .. }
            ))
        };
        let ran = run
            .await
            .inspect_err(|error| tracing::info!(%error, "environments will be images here"));
        // If this fails too, the engine is away, and has said nothing about overlays.
        engine.remove_container(&folder.name).await?;
        Ok::<_, Failure>(ran.unwrap_or(false))
    };
    node.can_mount_overlays
        .get_or_try_init(try_out)
        .await
        .copied()
}
