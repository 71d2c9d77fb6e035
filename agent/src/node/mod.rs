//! What a node's attempts and its session share.

pub(crate) mod identity;
mod readiness;
pub(crate) mod tunnels;

use std::{path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use runyard_client::Connection;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::{identity::Identity, tunnels::Tunnels};
use crate::{
    cache::Cache,
    docker::Docker,
    machine::{Monitor, host_network::HostNetworkConfig, mounts::Mounts},
    runtime::Runtimes,
    watcher::Watcher,
};

pub(crate) use self::readiness::Condition;

pub(crate) struct Node {
    pub identity: Identity,
    pub folder: PathBuf,
    /// For everything but the session, so that bulk data cannot delay a heartbeat.
    pub connection: Connection,
    /// `None` unless the node runs Docker's containers.
    pub docker: Option<Arc<Docker>>,
    pub runtimes: Runtimes,
    pub cache: Cache,
    pub machine: Arc<Monitor>,
    pub mounts: Mounts,
    pub host_network: HostNetworkConfig,
    pub watcher: Watcher,
    pub condition: watch::Sender<Condition>,
    /// The GPUs of the attempts that the node holds.
    pub assigned_gpus: Mutex<Vec<String>>,
    /// Marked as changed on each message from the scheduler.
    pub heard: watch::Sender<()>,
    pub tunnels: Tunnels,
    /// Cancels the node's background tasks before its folder is cleared.
    pub leaving: CancellationToken,
}

impl Node {
    pub fn new(
        identity: Identity,
        folder: PathBuf,
        cache: Cache,
        machine: Monitor,
    ) -> anyhow::Result<Self> {
        let connection = identity.connect()?;
        let docker = identity.docker().map(Arc::new);
        let machine = Arc::new(machine);
        let watcher = Watcher::start();
        let runtimes = Runtimes::new(
            &identity.runtime,
            docker.as_ref(),
            &cache,
            &machine,
            watcher.clone(),
        );
        Ok(Self {
            identity,
            folder,
            connection,
            docker,
            runtimes,
            cache,
            machine,
            mounts: Mounts::default(),
            host_network: HostNetworkConfig::from_environment(),
            watcher,
            condition: watch::Sender::default(),
            assigned_gpus: Mutex::default(),
            heard: watch::Sender::default(),
            tunnels: Tunnels::default(),
            leaving: CancellationToken::new(),
        })
    }
}
