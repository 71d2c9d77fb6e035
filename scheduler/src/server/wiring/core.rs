//! The store, the cluster's live state and authentication.

use std::sync::Arc;

use runyard_planner::{Input, Planner, Snapshot};
use runyard_store::{
    Store, blobs::Blobs, disk_reserve::DiskReserve, encryption::Keyring, logs::Logs,
};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{
    auth::{authenticator::Authenticator, tickets::Tickets, users::Users},
    clock::{ClockWatch, now},
    cluster::{
        agents::AgentRegistry,
        compute_cache::ComputeCache,
        folders::Folders,
        gc_trigger::GcTrigger,
        notifications::Notifications,
        parents::ParentRegistry,
        planner_handle::{Message, PlannerHandle},
        planner_task::{Observer, PlannerTask},
        tunnels::TunnelPool,
    },
    config::Config,
    host::Host,
    installation::Installation,
    metrics::Metrics,
    origin,
    providers::kubernetes::Clusters,
    server::process::ProcessState,
    services::SettingsLock,
    term::Term,
};

/// What services and controllers are built from.
pub(crate) struct Core {
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub installation: Arc<Installation>,
    pub metrics: Arc<Metrics>,
    pub reserve: Arc<DiskReserve>,
    pub tls: TlsAcceptor,
    pub exit: CancellationToken,
    pub term: Term,
    pub store: Store,
    pub blobs: Blobs,
    pub logs: Arc<Logs>,
    pub keyring: Keyring,
    pub planner: PlannerHandle,
    pub agents: Arc<AgentRegistry>,
    pub tunnel_pool: Arc<TunnelPool>,
    pub compute_cache: Arc<ComputeCache>,
    pub notifications: Arc<Notifications>,
    pub folders: Arc<Folders>,
    pub parents: Arc<ParentRegistry>,
    pub gc_trigger: Arc<GcTrigger>,
    pub users: Arc<Users>,
    pub authenticator: Arc<Authenticator>,
    pub tickets: Arc<Tickets>,
    pub settings_lock: Arc<SettingsLock>,
    pub clusters: Arc<Clusters>,
}

impl Core {
    /// `store` holds the lease. The receiver is for [`Self::start_planner`].
    pub async fn load(
        process: &ProcessState,
        store: Store,
    ) -> anyhow::Result<(Self, mpsc::Receiver<Message>)> {
        let ProcessState {
            config,
            host,
            installation,
            ..
        } = process;
        let inert_reason = origin::inert_reason(&host.home, &store).await?;
        let term = Term::new(process.exit.child_token(), inert_reason);
        let blobs = Blobs::new(
            process.backend.clone(),
            store.clone(),
            config.upload_grace(),
        );
        let users = Arc::new(Users::load(store.clone(), installation.clone(), term.clone()).await?);
        let authenticator = Authenticator::new(
            users.clone(),
            store.clone(),
            installation.clone(),
            config.max_calls_per_second,
        );
        let (planner, inbox) = PlannerHandle::new();

        let core = Self {
            config: config.clone(),
            host: host.clone(),
            installation: installation.clone(),
            metrics: process.metrics.clone(),
            reserve: process.reserve.clone(),
            tls: process.tls.clone(),
            exit: process.exit.clone(),
            logs: Arc::new(Logs::new(store.clone(), blobs.clone())),
            keyring: Keyring::new(&host.home, store.clone()),
            authenticator: authenticator.into(),
            agents: Arc::default(),
            tunnel_pool: Arc::default(),
            compute_cache: Arc::default(),
            notifications: Arc::default(),
            folders: Arc::default(),
            parents: Arc::default(),
            gc_trigger: Arc::default(),
            tickets: Arc::default(),
            settings_lock: Arc::default(),
            clusters: Arc::default(),
            term,
            store,
            blobs,
            planner,
            users,
        };
        Ok((core, inbox))
    }

    /// The planner's stored records. The cache of computes is filled on the way.
    pub async fn load_snapshot(&self) -> anyhow::Result<Snapshot> {
        let snapshot = self.store.load_snapshot().await?;
        self.compute_cache
            .update(self.store.compute_specs().await?, &[]);
        Ok(snapshot)
    }

    /// `first_inputs` are applied before the planner's first decision.
    pub fn start_planner(
        &self,
        snapshot: Snapshot,
        first_inputs: Vec<Input>,
        observer: impl Observer,
        inbox: mpsc::Receiver<Message>,
    ) -> anyhow::Result<()> {
        let mut planner = Planner::restore(now(), self.config.planner_settings(), snapshot);
        for input in first_inputs {
            planner.apply(now(), input)?;
        }
        let task = PlannerTask {
            planner,
            clock: ClockWatch::start(),
            observer: Box::new(observer),
            term: self.term.clone(),
            store: self.store.clone(),
            logs: self.logs.clone(),
            reserve: self.reserve.clone(),
            metrics: self.metrics.clone(),
            agents: self.agents.clone(),
            tunnel_pool: self.tunnel_pool.clone(),
            compute_cache: self.compute_cache.clone(),
            notifications: self.notifications.clone(),
        };
        task.spawn(inbox);
        Ok(())
    }
}
