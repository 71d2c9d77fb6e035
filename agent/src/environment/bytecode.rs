//! Python's bytecode for a folder of packages. Without it, every container would compile all that it imports.
//!
//! Compiling takes longer than installing, so the first runs start without bytecode. The bytecode is a layer of its
//! own, since a folder that lies under a mounted overlay may not be changed.

use std::{fs, path::PathBuf, sync::Arc};

use anyhow::ensure;

use super::mounted_prefix;
use crate::{
    Node,
    cache::Cache,
    docker::{ContainerEnd, ContainerSpec, Docker, Mount},
    files, identity,
    runtime::SHIM_MOUNT,
};

const LAYER_MOUNT: &str = "/runyard/bytecode";

pub(super) fn layer(cache: &Cache, key: &str) -> PathBuf {
    cache.path("conda/bytecode").join(key)
}

/// Compiles in the background, with a job's share of the CPUs, or a busy node would never finish. If the node goes
/// first, the environment's next run starts again.
pub(super) fn start(node: &Arc<Node>, key: &str, base: &str) {
    if layer(&node.cache, key).exists() {
        return;
    }
    let node = node.clone();
    let key = key.to_owned();
    let base = base.to_owned();
    tokio::spawn(node.leaving.clone().run_until_cancelled_owned(async move {
        let lock = node.cache.try_lock(lock_name(&key));
        if let (Some(docker), Some(_lock)) = (&node.docker, lock)
            && let Err(error) = compile(&node, docker, &key, &base).await
        {
            tracing::warn!(
                error = format!("{error:#}"),
                "cannot compile an environment's bytecode"
            );
        }
    }));
}

pub(super) async fn ensure(
    node: &Node,
    docker: &Docker,
    key: &str,
    base: &str,
) -> anyhow::Result<PathBuf> {
    let _lock = node.cache.lock(&lock_name(key)).await?;
    compile(node, docker, key, base).await?;
    Ok(layer(&node.cache, key))
}

/// Also the name of the scratch folder, so that a sweep spares that folder while the lock is held.
fn lock_name(key: &str) -> String {
    format!("{key}-bytecode")
}

async fn compile(node: &Node, docker: &Docker, key: &str, base: &str) -> anyhow::Result<()> {
    let layer = layer(&node.cache, key);
    let packages = node.cache.environment(key);
    if layer.exists() {
        return Ok(());
    }
    let scratch = node.cache.path("conda/builds").join(lock_name(key));
    let prefix = mounted_prefix(key);
    let stale = scratch.clone();
    files::blocking(move || files::remove_tree(&stale).and(fs::create_dir_all(stale))).await?;
    fs::create_dir_all(node.cache.path("conda/bytecode"))?;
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
            Mount::read_only(node.cache.shim()?, SHIM_MOUNT),
            Mount::read_only(packages, &prefix),
            Mount::writable(scratch.clone(), LAYER_MOUNT),
        ],
        ..ContainerSpec::default()
    };

    let name = node.own_containers.register(format!(
        "runyard-{}-{}",
        identity::owner_id(&node.identity.token),
        lock_name(key)
    ));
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
