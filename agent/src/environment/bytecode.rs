//! Python's bytecode for a folder of packages. Without it, every container would compile all that it imports.
//!
//! It takes longer than the packages do, so the first runs start without it. It is a layer of its own, since a folder
//! that lies under a mounted overlay may not be changed.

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

/// It has a job's share of the CPUs, or a busy node would never finish it. If the node goes first, the environment's next
/// run starts it again.
pub(super) fn start(node: &Arc<Node>, key: &str, base: &str) {
    if layer(&node.cache, key).exists() {
        return;
    }
    let (node, key, base) = (node.clone(), key.to_owned(), base.to_owned());
    tokio::spawn(node.leaving.clone().run_until_cancelled_owned(async move {
        let lock = node.cache.try_lock(lock_name(&key));
        if let (Some(engine), Some(_lock)) = (&node.docker, lock)
            && let Err(error) = compile(&node, engine, &key, &base).await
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
    engine: &Docker,
    key: &str,
    base: &str,
) -> anyhow::Result<PathBuf> {
    let _lock = node.cache.lock(&lock_name(key)).await?;
    compile(node, engine, key, base)
        .await
        .map(|()| layer(&node.cache, key))
}

/// Also the name of the folder in which it is made, so that a sweep spares that.
fn lock_name(key: &str) -> String {
    format!("{key}-bytecode")
}

async fn compile(node: &Node, engine: &Docker, key: &str, base: &str) -> anyhow::Result<()> {
    let (layer, packages) = (layer(&node.cache, key), node.cache.environment(key));
    if layer.exists() {
        return Ok(());
    }
    let (scratch, prefix) = (
        node.cache.path("conda/builds").join(lock_name(key)),
        mounted_prefix(key),
    );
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
            Mount {
                source: node.cache.shim()?,
                target: SHIM_MOUNT.into(),
                writable: false,
            },
            Mount {
                source: packages,
                target: (&prefix).into(),
                writable: false,
            },
            Mount {
                source: scratch.clone(),
                target: LAYER_MOUNT.into(),
                writable: true,
            },
        ],
        ..ContainerSpec::default()
    };
    let name = node.own_containers.enter(format!(
        "runyard-{}-{}",
        identity::owner_id(&node.identity.token),
        lock_name(key)
    ));
    engine.create_container(&name, spec).await?;
    engine.start_container(&name).await?;
    let end = engine.wait_for_container(&name).await;
    // A Python that fails by itself would fail again, and what it has written is whole.
    let has_finished = matches!(end, ContainerEnd::Exited { code: ..128, .. });
    if has_finished {
        fs::rename(scratch, layer)?
    } else {
        files::blocking(move || files::remove_tree(&scratch)).await?
    }
    engine.remove_container(&name).await?;
    ensure!(has_finished, "its container was stopped");
    Ok(())
}
