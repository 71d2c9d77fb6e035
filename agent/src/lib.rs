//! The node daemon. It compares the scheduler's desired set with what exists, and closes the difference.
//!
//! Nothing that it holds in memory is precious: started again on the same folder, it adopts what is running.

mod attempt;
mod cache;
mod docker;
mod environment;
mod failure;
mod files;
// The shim compiles this file too, and each side uses half of it.
#[allow(dead_code)]
#[path = "../shim/src/handoff.rs"]
mod handoff;
mod identity;
mod machine;
mod results;
mod retry;
mod runtime;
mod session;
mod site;
mod supervisor;
mod watcher;

use std::{path::PathBuf, sync::Arc};

use anyhow::Context;
use runyard_client::Connection;
use runyard_proto::Capacity;
use tracing::Instrument;

use crate::{
    cache::Cache, docker::Engine, identity::Identity, machine::Monitor, site::Site, supervisor::Supervisor,
    watcher::Watcher,
};

pub struct Options {
    /// An absolute path. The same folder is the same node.
    pub folder: PathBuf,
    /// An absolute path, shared by the installation's nodes on this machine.
    pub cache: PathBuf,
    /// Needed the first time only.
    pub join_token: Option<String>,
}

/// What every attempt on the node can reach.
pub(crate) struct Node {
    identity: Identity,
    folder: PathBuf,
    /// For everything but the session, so that bulk data cannot delay a heartbeat.
    connection: Connection,
    /// `None` on a node that runs plain processes.
    docker: Option<Engine>,
    cache: Cache,
    machine: Monitor,
    site: Site,
    watcher: Watcher,
}

/// What an agent started here would report.
pub fn machine_capacity() -> anyhow::Result<Capacity> {
    Ok(Monitor::discover()?.capacity())
}

/// Returns if the scheduler no longer knows the node. Dropping the future leaves the node's runs going.
pub async fn run(options: Options) -> anyhow::Result<()> {
    let Options { folder, cache, join_token } = options;
    let _lock = identity::lock_folder(&folder)?;
    let identity = Identity::load_or_join(&folder, join_token.as_deref()).await?;
    let span = tracing::info_span!("node", node = identity.token.node);
    let node = Arc::new(Node {
        connection: identity.connect()?,
        docker: identity.engine(),
        cache: Cache::open(cache.clone())
            .with_context(|| format!("cannot use the cache folder {}", cache.display()))?,
        machine: Monitor::discover()?,
        site: Site::from_environment(),
        watcher: Watcher::start(),
        identity,
        folder,
    });
    let serve = async {
        let mut supervisor = Supervisor::adopt(node.clone())?;
        session::stay_connected(&node, &mut supervisor).await?;
        tracing::info!("the node has been released");
        supervisor.remove_all().await;
        anyhow::bail!(
            "the scheduler no longer knows node {}; join again with a new token and folder",
            node.identity.token.node
        )
    };
    serve.instrument(span).await
}

/// Removes every container, process and file of a node whose agent is not running.
/// Anything else in the folder stays, since it may not be Runyard's.
pub async fn purge(options: Options) -> anyhow::Result<()> {
    let Options { folder, cache, .. } = options;
    let _lock = identity::lock_folder(&folder)?;
    if let Some(identity) = Identity::load(&folder)? {
        let (engine, cache) = (identity.engine(), Cache::open(cache)?);
        for id in attempt::Folder::list(&folder)? {
            attempt::Folder::new(&folder, &identity, id).remove(engine.as_ref(), &cache).await?;
        }
        attempt::Folder::remove_parent(&folder)?;
        // An engine that is away would otherwise keep the node from ever being released.
        if let Some(engine) = engine
            && let Err(error) = engine.remove_containers_of_node().await
        {
            tracing::warn!(%error, "cannot look for stray containers");
        }
    }
    identity::leave(&folder).with_context(|| format!("cannot clear {}", folder.display()))
}
