//! Python's bytecode for a folder of packages. Without it, every container would compile all that it imports.
//!
//! Compiling takes longer than installing, so the first runs start without bytecode. The bytecode is a layer of its
//! own, since a folder that lies under a mounted overlay may not be changed.

use std::{fs, path::PathBuf, sync::Arc};

use anyhow::ensure;
use tokio_util::sync::CancellationToken;

use super::mounted_prefix;
use crate::{
    cache::Cache,
    docker::{ContainerEnd, ContainerSpec, Docker, Mount},
    files,
    runtime::SHIM_MOUNT,
};

const LAYER_MOUNT: &str = "/runyard/bytecode";

pub(super) fn layer(cache: &Cache, key: &str) -> PathBuf {
    cache.path("conda/bytecode").join(key)
}

/// Compiles in the background, with a job's share of the CPUs, or a busy node would never finish. If the node goes
/// first, the environment's next run starts again.
pub(super) fn start(
    docker: &Arc<Docker>,
    cache: &Cache,
    key: &str,
    base: &str,
    leaving: &CancellationToken,
) {
    if layer(cache, key).exists() {
        return;
    }
    let docker = docker.clone();
    let cache = cache.clone();
    let key = key.to_owned();
    let base = base.to_owned();
    tokio::spawn(leaving.clone().run_until_cancelled_owned(async move {
        let Some(_lock) = cache.try_lock(lock_name(&key)) else {
            return;
        };
        if let Err(error) = compile(&docker, &cache, &key, &base).await {
            tracing::warn!(
                error = format!("{error:#}"),
                "cannot compile an environment's bytecode"
            );
        }
    }));
}

pub(super) async fn ensure(
    docker: &Docker,
    cache: &Cache,
    key: &str,
    base: &str,
) -> anyhow::Result<PathBuf> {
    let _lock = cache.lock(&lock_name(key)).await?;
    compile(docker, cache, key, base).await?;
    Ok(layer(cache, key))
}

/// Also the name of the scratch folder, so that a sweep spares that folder while the lock is held.
fn lock_name(key: &str) -> String {
    format!("{key}-bytecode")
}

async fn compile(docker: &Docker, cache: &Cache, key: &str, base: &str) -> anyhow::Result<()> {
    let layer = layer(cache, key);
    let packages = cache.environment(key);
    if layer.exists() {
        return Ok(());
    }
    let scratch = cache.path("conda/builds").join(lock_name(key));
    let prefix = mounted_prefix(key);
    let stale = scratch.clone();
    files::blocking(move || files::remove_tree(&stale).and(fs::create_dir_all(stale))).await?;
    fs::create_dir_all(cache.path("conda/bytecode"))?;
    if packages.join("bin/python").symlink_metadata().is_err() {
        return Ok(fs::rename(scratch, layer)?);
    }

    let python = format!("{prefix}/bin/python");
    let command = [
        SHIM_MOUNT,
        "as-owner-of",
        LAYER_MOUNT,
        &python,
        "-BEs",
        "-c",
        include_str!("scripts/bytecode.py"),
    ];
    let spec = ContainerSpec {
        image: base.into(),
        command: command
            .into_iter()
            .chain([&prefix, LAYER_MOUNT])
            .map(Into::into)
            .collect(),
        mounts: vec![
            Mount::read_only(cache.shim()?, SHIM_MOUNT),
            Mount::read_only(packages, &prefix),
            Mount::writable(scratch.clone(), LAYER_MOUNT),
        ],
        ..ContainerSpec::default()
    };

    let name = format!("runyard-{}-{}", docker.owner, lock_name(key));
    let name = docker.own_containers.register(name);
    docker.create_container(name.as_str(), spec).await?;
    docker.start_container(name.as_str()).await?;
    let end = docker.wait_for_container(name.as_str()).await;

    // A Python that fails by itself would fail again, and what it has written is whole.
    let has_finished = matches!(end, ContainerEnd::Exited { code: ..128, .. });
    if has_finished {
        fs::rename(scratch, layer)?
    } else {
        files::blocking(move || files::remove_tree(&scratch)).await?
    }
    docker.remove_container(name.as_str()).await?;
    ensure!(has_finished, "its container was stopped");
    Ok(())
}
