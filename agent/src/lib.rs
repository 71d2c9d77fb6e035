//! The node daemon. It compares the scheduler's desired set with what exists, and closes the difference.
//!
//! Nothing that it holds in memory is precious: started again on the same folder, it adopts what is running.

mod attempt;
mod cache;
mod docker;
pub mod docker_last_seen;
pub mod doctor;
mod environment;
mod failure;
mod files;
// The shim compiles the `#[path]` files too, and each side uses a part of them.
#[allow(dead_code)]
#[path = "../shim/src/firewall.rs"]
mod firewall;

mod host_network;
mod housekeeping;
mod identity;
mod joining;
#[path = "../shim/src/listeners.rs"]
mod listeners;
mod machine;
#[path = "../shim/src/mask.rs"]
#[allow(dead_code)]
mod mask;
mod power;
#[allow(dead_code)]
#[path = "../shim/src/protocol.rs"]
mod protocol;
mod remote;
mod results;
mod retry;
mod runtime;
pub mod service;
mod session;
mod supervisor;
mod tunnels;
#[allow(dead_code)]
#[path = "../shim/src/usage.rs"]
mod usage;
mod watcher;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, bail};
use runyard_client::Connection;
use runyard_proto::{Capacity, JoinToken};
use tokio::sync::{OnceCell, watch};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    cache::Cache,
    docker::Docker,
    host_network::HostNetworkConfig,
    housekeeping::{Condition, OwnContainers},
    identity::Identity,
    machine::{Monitor, mounts::Mounts},
    supervisor::Supervisor,
    tunnels::Tunnels,
    watcher::Watcher,
};
pub use crate::{power::PowerOff, runtime::init_pod};

/// In place of `--gpus`. The agents that a scheduler starts inherit it.
pub const GPUS_VARIABLE: &str = "RUNYARD_GPUS";

pub struct Options {
    /// An absolute path. The same folder is the same node.
    pub folder: PathBuf,
    /// An absolute path, shared by the installation's nodes on this machine.
    pub cache: PathBuf,
    /// Overrides the scheduler's budget.
    pub cache_budget: Option<u64>,
    /// Both are needed the first time only. The name is by default the host's.
    pub join_token: Option<String>,
    pub name: Option<String>,
    pub power_off: Option<PowerOff>,
    /// The GPUs to offer, by number or UUID. Empty means all.
    pub gpus: Vec<String>,
    /// For `sh -c`. While it succeeds, the machine is about to be taken away.
    pub evicted_when: Option<String>,
    /// The agent is the sidecar of a pod, whose other container runs the command.
    pub is_in_pod: bool,
}

/// What every attempt on the node can reach.
pub(crate) struct Node {
    identity: Identity,
    folder: PathBuf,
    /// For everything but the session, so that bulk data cannot delay a heartbeat.
    connection: Connection,
    /// `None` on a node that runs plain processes.
    docker: Option<Docker>,
    cache: Cache,
    machine: Monitor,
    mounts: Mounts,
    host_network: HostNetworkConfig,
    watcher: Watcher,
    condition: watch::Sender<Condition>,
    /// The GPUs of the attempts that it holds.
    assigned_gpus: Mutex<Vec<String>>,
    /// Marked as changed on each message from the scheduler.
    heard: watch::Sender<()>,
    can_mount_overlays: OnceCell<bool>,
    container_network: OnceCell<Option<(firewall::Network, std::net::IpAddr)>>,
    own_containers: OwnContainers,
    tunnels: Tunnels,
    /// Cancels the node's background tasks before its folder is cleared.
    leaving: CancellationToken,
}

/// What an agent started here would report.
pub fn machine_capacity() -> anyhow::Result<Capacity> {
    let gpus = std::env::var(GPUS_VARIABLE).unwrap_or_default();
    let gpus: Vec<_> = gpus.split_terminator(',').map(Into::into).collect();
    Ok(Monitor::discover(&gpus)?.capacity())
}

/// Returns once the node has been removed and cleared, or powers off, or has no attempt left after `winding_down`.
/// Dropping the future leaves the node's runs going.
pub async fn run(options: Options, winding_down: CancellationToken) -> anyhow::Result<()> {
    let token = options.join_token.as_deref().and_then(JoinToken::from_text);
    let was_connected = serve(&options, &winding_down).await?;
    // The node was removed while its agent was not running, and the token lets it join anew.
    if !was_connected && token.is_some_and(|token| token.node.is_empty()) {
        serve(&options, &winding_down).await?;
    }
    match &options.power_off {
        Some(power_off) => power_off.now().await,
        None => Ok(()),
    }
}

/// Returns whether the scheduler ever accepted the node.
async fn serve(options: &Options, winding_down: &CancellationToken) -> anyhow::Result<bool> {
    let lock = identity::lock_folder(&options.folder)?;
    let cache = Cache::open(options.cache.clone(), options.cache_budget)
        .with_context(|| format!("cannot use the cache folder {}", options.cache.display()))?;
    let machine = Monitor::discover(&options.gpus)?;
    let identity = joining::become_node(options, &machine).await?;
    let span = tracing::info_span!("node", node = identity.token.node);
    let node = Arc::new(Node {
        connection: identity.connect()?,
        docker: identity.docker(),
        mounts: Mounts::default(),
        host_network: HostNetworkConfig::from_environment(),
        watcher: Watcher::start(),
        condition: watch::Sender::default(),
        assigned_gpus: Mutex::default(),
        heard: watch::Sender::default(),
        can_mount_overlays: OnceCell::new(),
        container_network: OnceCell::new(),
        own_containers: OwnContainers::default(),
        tunnels: Tunnels::default(),
        leaving: CancellationToken::new(),
        folder: options.folder.clone(),
        cache,
        machine,
        identity,
    });

    let serve = async {
        let mut supervisor = Supervisor::adopt(node.clone())?;
        housekeeping::check_readiness(&node).await;
        let scheduler_lost = power::scheduler_lost(
            options.power_off.as_ref(),
            node.heard.subscribe(),
            supervisor.reports(),
        );
        let mut reports = supervisor.reports();
        let has_wound_down = async {
            winding_down.cancelled().await;
            let _ = reports.wait_for(|reports| reports.is_empty()).await;
        };
        let was_connected = tokio::select! {
            () = scheduler_lost => return Ok(true),
            () = has_wound_down => return Ok(true),
            // An agent that is started in the new place adopts its runs.
            () = identity::folder_gone(&node.folder, &lock) => bail!("{} is gone", node.folder.display()),
            was_connected = session::stay_connected(&node, &mut supervisor) => was_connected,
            never = tunnels::keep_offering(&node) => match never {},
            never = housekeeping::run(&node) => match never {},
            never = power::watch_for_eviction(options.evicted_when.as_deref(), &node.condition) => match never {},
        };

        tracing::warn!(
            "the scheduler has removed this node; ending its runs and clearing its folder"
        );
        node.leaving.cancel();
        supervisor.abandon().await;
        clear(&node.folder, Some(&node.identity), &node.cache).await?;
        Ok(was_connected)
    };
    serve.instrument(span).await
}

/// Removes every container, process and file of a node whose agent is not running.
pub async fn purge(options: Options) -> anyhow::Result<()> {
    let _lock = identity::lock_folder(&options.folder)?;
    let identity = Identity::load(&options.folder)?;
    let cache = Cache::open(options.cache, None)?;
    clear(&options.folder, identity.as_ref(), &cache).await
}

/// Anything else in the folder stays, since it may not be Runyard's.
async fn clear(folder: &Path, identity: Option<&Identity>, cache: &Cache) -> anyhow::Result<()> {
    if let Some(identity) = identity {
        let docker = identity.docker();
        for id in attempt::Folder::list(folder)? {
            attempt::Folder::new(folder, identity, id)
                .remove(docker.as_ref(), cache)
                .await?;
        }
        // An engine that is away would otherwise keep the node from ever being released.
        if let Some(docker) = docker
            && let Err(error) = housekeeping::remove_stray_containers(
                &docker,
                folder,
                identity,
                &OwnContainers::default(),
            )
            .await
        {
            tracing::warn!(%error, "cannot look for stray containers");
        }
        environment::sweep(cache).await?;
        attempt::Folder::remove_parent(folder)?;
    }
    identity::leave(folder).with_context(|| format!("cannot clear {}", folder.display()))
}
