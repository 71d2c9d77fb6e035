//! The agent's process: it joins, keeps its session with the scheduler, supervises attempts, and clears its folder.

mod housekeeping;
pub(crate) mod joining;
mod power;
mod session;
mod supervisor;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail};
use futures::future::LocalBoxFuture;
use runyard_proto::JoinToken;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

pub use self::power::PowerOff;
use self::supervisor::Supervisor;
use crate::{
    attempt,
    attempt_folder::Folder,
    cache::Cache,
    environment,
    machine::Monitor,
    node::{
        Node,
        identity::{self, Identity},
        tunnels,
    },
};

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

/// Returns once the node has been removed and cleared, or powers off, or has no attempt left after `winding_down`.
/// Dropping the future leaves the node's runs going.
///
/// The future is boxed so that the agent is compiled once, here, and not in the caller's crate.
pub fn run(
    options: Options,
    winding_down: CancellationToken,
) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve_and_power_off(options, winding_down))
}

async fn serve_and_power_off(
    options: Options,
    winding_down: CancellationToken,
) -> anyhow::Result<()> {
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
    let node = Arc::new(Node::new(identity, options.folder.clone(), cache, machine)?);

    let serve = async {
        let mut supervisor = Supervisor::adopt(node.clone())?;
        node.check_readiness().await;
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
pub(crate) async fn clear(
    folder: &Path,
    identity: Option<&Identity>,
    cache: &Cache,
) -> anyhow::Result<()> {
    if let Some(identity) = identity {
        let docker = identity.docker();
        for id in Folder::list(folder)? {
            attempt::remove(&identity.attempt_folder(folder, id), docker.as_ref(), cache).await?;
        }
        // An engine that is away would otherwise keep the node from ever being released.
        if let Some(docker) = docker
            && let Err(error) =
                housekeeping::remove_stray_containers(&docker, folder, identity).await
        {
            tracing::warn!(%error, "cannot look for stray containers");
        }
        environment::sweep(cache).await?;
        Folder::remove_parent(folder)?;
    }
    identity::leave(folder).with_context(|| format!("cannot clear {}", folder.display()))
}
