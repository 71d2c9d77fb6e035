//! The service around the planner: gRPC, the store, blobs, logs and providers.

mod api;
mod auth;
mod blobs;
mod config;
mod engine;
mod error;
mod fleet;
mod logs;
mod provider;
mod store;
mod wakers;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use runyard_planner::{ComputeName, RunId, Timestamp};
use runyard_proto::Capacity;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{
    auth::Gate,
    blobs::Blobs,
    engine::{Engine, EngineHandle},
    fleet::Fleet,
    logs::Logs,
    provider::{LocalProvider, Providers},
    store::Store,
    wakers::Wakers,
};
pub use crate::{auth::new_secret, config::Config};

pub struct Options {
    /// An absolute path. The store, the blobs and the local nodes' folders go here.
    pub home: PathBuf,
    pub config: Config,
    /// Who `token` belongs to.
    pub user: String,
    pub token: String,
    /// Started by a command, for one person: `environment: host` is allowed, and it exits when long unused.
    pub personal: bool,
    /// What this machine has, for the local provider.
    pub machine: Capacity,
}

/// What every part of the scheduler can reach.
pub(crate) struct Shared {
    config: Config,
    personal: bool,
    url: String,
    installation: String,
    store: Store,
    blobs: Blobs,
    logs: Logs,
    engine: EngineHandle,
    fleet: Fleet,
    gate: Gate,
    providers: Providers,
    run_changed: Wakers<RunId>,
    compute_changed: Wakers<ComputeName>,
    shutdown: CancellationToken,
}

pub struct Scheduler {
    shared: Arc<Shared>,
    listener: TcpListener,
}

pub(crate) fn now() -> Timestamp {
    Timestamp(runyard_proto::unix_millis())
}

impl Scheduler {
    /// Loads the home's state and starts to act on it. Calls wait until [`Self::serve`].
    pub async fn start(options: Options, listener: TcpListener) -> anyhow::Result<Self> {
        let Options { home, config, user, token, personal, machine } = options;
        let store = Store::open(&home.join("runyard.db")).await?;
        store.set_local_token(&user, &auth::hash_token(&token)).await?;
        let blobs = Blobs::open(home.join("blobs")).context("cannot open the blob folder")?;
        let (engine, inbox) = EngineHandle::new();
        let shutdown = CancellationToken::new();
        let cache = config.cache_dir.as_ref().map_or(home.join("cache"), |folder| home.join(folder));
        let local = LocalProvider::new(&home, cache, machine, engine.clone(), shutdown.clone())?;
        let shared = Arc::new(Shared {
            url: format!("http://{}", listener.local_addr()?),
            installation: store.installation().await?,
            logs: Logs::new(store.clone(), blobs.clone()),
            providers: Providers::new(local),
            fleet: Fleet::default(),
            gate: Gate::default(),
            run_changed: Wakers::default(),
            compute_changed: Wakers::default(),
            config,
            personal,
            store,
            blobs,
            engine,
            shutdown,
        });
        Engine::start(shared.clone(), inbox).await?;
        api::refresh_computes(&shared).await?;
        Ok(Self { shared, listener })
    }

    pub fn url(&self) -> &str {
        &self.shared.url
    }

    /// Returns after `stop`, a `StopServer` call, or a personal scheduler's quiet spell.
    /// Nodes and their runs are left as they are, for the next start to take over.
    pub async fn serve(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let Self { shared, listener } = self;
        tracing::info!(url = shared.url, installation = shared.installation, "the scheduler is listening");
        let ending = async {
            tokio::select! {
                () = stop => {}
                () = shared.shutdown.cancelled() => {}
                () = quiet_spell(&shared), if shared.personal => tracing::info!("exiting after a quiet spell"),
            }
            shared.shutdown.cancel();
            // A client that has stopped reading must not keep the process alive.
            tokio::time::sleep(Duration::from_secs(2)).await;
        };
        tokio::select! {
            served = api::serve(shared.clone(), listener) => served?,
            () = ending => {}
        }
        shared.store.close().await;
        tracing::info!("the scheduler has stopped");
        Ok(())
    }
}

async fn quiet_spell(shared: &Shared) {
    let spell = Duration::from_secs(shared.config.exit_after_quiet_seconds);
    loop {
        tokio::time::sleep(spell.saturating_sub(shared.gate.quiet_for())).await;
        let is_unused = shared.engine.read(|planner| planner.node_count() + planner.live_run_count() == 0).await;
        match is_unused {
            Ok(true) if shared.gate.quiet_for() >= spell => return,
            Ok(true) => {}
            _ => shared.gate.note_activity(),
        }
    }
}
