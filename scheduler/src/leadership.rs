//! One term as the leader.
//!
//! A term builds all that it knows from the store, and ends if a commit fails, since memory is then ahead of the
//! store. So recovery from a failure, a restart and a takeover are the same code.

use std::{
    collections::HashMap,
    ops::Deref,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use runyard_planner::{ComputeName, NodeName, RunId};
use runyard_proto::AttemptId;
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    ProcessState,
    agents::AgentRegistry,
    api,
    auth::{Gate, Tickets, Users},
    blobs::Blobs,
    budget::Budget,
    compute_cache::ComputeCache,
    election,
    error::{Error, unavailable},
    gc::{self, Gc},
    leader::{
        Leader,
        computes::refresh_computes,
        endpoints::{EndpointRegistry, keep_endpoints},
        instances::{InstanceRegistry, keep_instances},
        parent_runs::ParentRegistry,
        schedules::{ScheduleRegistry, keep_schedules},
        tunnels::AppProxies,
        workspaces::refresh_folders,
    },
    logs::Logs,
    net::Listener,
    notify::KeyedNotify,
    origin,
    planner_task::{PlannerHandle, PlannerTask},
    provider::{LocalProvider, Providers},
    store::Store,
    tunnel_pool::TunnelPool,
};

/// For each step of winding down, so that an unreachable store cannot hold it up.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

/// What every part of a leading scheduler can reach.
pub(crate) struct Shared {
    pub process: Arc<ProcessState>,
    pub store: Store,
    /// Why the scheduler is inert, if it is: it then acts on nothing outside itself.
    pub inertia: Option<String>,
    pub blobs: Blobs,
    pub logs: Logs,
    pub planner: PlannerHandle,
    pub computes: ComputeCache,
    pub agents: AgentRegistry,
    pub tunnel_pool: TunnelPool,
    pub endpoints: EndpointRegistry,
    pub instances: InstanceRegistry,
    pub pages: AppProxies,
    pub gate: Gate,
    /// For the bodies of requests to endpoints and of their answers, by the key that is shown.
    pub endpoint_buffers: Budget,
    pub people: Users,
    pub tickets: Tickets,
    /// Wakes the webhook dispatcher, since there may be events to deliver.
    pub event_happened: tokio::sync::Notify,
    /// Held for a read-modify-write of secrets, endpoints, instances or an attached compute's hosts.
    pub settings_lock: tokio::sync::Mutex<()>,
    pub gc: Gc,
    pub parents: ParentRegistry,
    pub schedules: ScheduleRegistry,
    pub providers: Providers,
    pub run_changed: KeyedNotify<RunId>,
    pub compute_changed: KeyedNotify<ComputeName>,
    /// Woken when a run's metrics, parameters, tags or files change.
    pub results_changed: KeyedNotify<RunId>,
    /// Held to see that a parameter has no other value, and to store it.
    pub parameters_lock: tokio::sync::Mutex<()>,
    /// Woken when anything that a list shows changes.
    pub anything_changed: KeyedNotify<()>,
    /// The folders that datastores name, for agents to look for.
    pub folders: watch::Sender<Vec<String>>,
    /// Who is building each environment, by the agents' key.
    pub builders: Mutex<HashMap<String, (NodeName, AttemptId)>>,
    /// Held while it is decided whether an image for pods needs a build.
    pub publishing_lock: tokio::sync::Mutex<()>,
    /// Held for a read-modify-write of MLflow's experiments and models.
    pub tracking_lock: tokio::sync::Mutex<()>,
    /// Ends the term.
    pub shutdown: CancellationToken,
    failure: OnceLock<Error>,
}

impl Deref for Shared {
    type Target = ProcessState;

    fn deref(&self) -> &ProcessState {
        &self.process
    }
}

impl Shared {
    async fn load(
        process: Arc<ProcessState>,
        store: Store,
        planner: PlannerHandle,
    ) -> anyhow::Result<Self> {
        let shutdown = process.exit.child_token();
        let blobs = Blobs::new(
            process.backend.clone(),
            store.clone(),
            process.config.upload_grace(),
        );
        let local = LocalProvider::new(&process, planner.clone(), shutdown.clone())?;
        let buffer_size = process.config.endpoint_buffer_size as usize;
        Ok(Self {
            inertia: origin::inertia(&process.home, &store).await?,
            logs: Logs::new(store.clone(), blobs.clone()),
            providers: Providers::new(&process, local),
            computes: ComputeCache::default(),
            agents: AgentRegistry::default(),
            tunnel_pool: TunnelPool::default(),
            endpoints: EndpointRegistry::default(),
            instances: InstanceRegistry::default(),
            pages: AppProxies::default(),
            gate: Gate::default(),
            endpoint_buffers: Budget::new(buffer_size.saturating_mul(4), buffer_size),
            people: Users::load(&store).await?,
            event_happened: tokio::sync::Notify::new(),
            settings_lock: tokio::sync::Mutex::default(),
            gc: Gc::default(),
            parents: ParentRegistry::default(),
            schedules: ScheduleRegistry::default(),
            run_changed: KeyedNotify::default(),
            compute_changed: KeyedNotify::default(),
            results_changed: KeyedNotify::default(),
            parameters_lock: tokio::sync::Mutex::default(),
            anything_changed: KeyedNotify::default(),
            tickets: Tickets::default(),
            folders: watch::Sender::default(),
            builders: Mutex::default(),
            publishing_lock: tokio::sync::Mutex::default(),
            tracking_lock: tokio::sync::Mutex::default(),
            failure: OnceLock::new(),
            process,
            store,
            blobs,
            planner,
            shutdown,
        })
    }

    /// The home and the store, which are needed to encrypt a credential.
    pub fn keys(&self) -> (&std::path::Path, &Store) {
        (&self.home, &self.store)
    }

    pub fn end_term(&self, why: Error) {
        let _ = self.failure.set(why);
        self.shutdown.cancel();
    }

    /// Never returns if the term ends in good order.
    pub async fn failed(&self) -> Error {
        self.shutdown.cancelled().await;
        match self.failure.get() {
            Some(failure) => failure.clone(),
            None => std::future::pending().await,
        }
    }

    /// The task ends with the term.
    pub fn spawn(
        &self,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> tokio::task::JoinHandle<Option<()>> {
        tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(task))
    }

    /// For a task that starts, ends, sends or deletes things. An inert scheduler does without it.
    pub fn spawn_unless_inert(&self, task: impl Future<Output = ()> + Send + 'static) {
        if self.inertia.is_none() {
            self.spawn(task);
        }
    }
}

pub(crate) struct Term(Arc<Shared>);

impl Term {
    /// Loads the state, and starts to act on it. `store` holds the lease.
    pub async fn begin(process: Arc<ProcessState>, store: Store) -> anyhow::Result<Self> {
        let (planner, inbox) = PlannerHandle::new();
        let term = Self(Arc::new(Shared::load(process, store, planner).await?));
        let shared = &term.0;

        let lease_holder = shared.clone();
        shared.spawn(async move {
            let error = election::keep_lease(&lease_holder, &lease_holder.store).await;
            lease_holder.end_term(unavailable(&error));
        });

        let start = async {
            shared.blobs.grant_what_is_referred_to().await?;
            PlannerTask::start(shared.clone(), inbox).await?;
            refresh_folders(shared).await?;
            refresh_computes(shared).await?;
            keep_endpoints(shared).await?;
            keep_instances(shared).await
        };
        shared
            .shutdown
            .run_until_cancelled(start)
            .await
            .transpose()?;
        if let Some(why) = &shared.inertia {
            tracing::warn!(why, "this scheduler is inert until `runyard server resume`");
            return Ok(term);
        }

        // The last term may have ended between a change of roles and what follows from it.
        let leader = Leader(shared.clone());
        shared.spawn(async move {
            let _ = leader.settle_departures().await;
        });
        shared.spawn(gc::run_periodically(shared.clone()));
        shared.spawn(keep_schedules(shared.clone()));
        shared.spawn(crate::webhooks::keep_delivering(shared.clone()));
        crate::provider::spawn_reconcilers(shared);
        Ok(term)
    }

    /// Returns the failure that ended the term, if one did.
    pub async fn serve(self, listener: &mut Listener) -> Option<Error> {
        let shared = &self.0;
        tracing::info!(epoch = shared.store.epoch(), "leading");
        shared.metrics.terms.inc();
        shared.publish_leader_status(None);
        if shared.personal {
            shared.spawn(exit_when_idle(shared.clone()));
        }
        if let Err(error) = api::lead(shared.clone(), listener).await {
            shared.end_term(Error::internal(format!("{error:#}")));
        }
        // Followers have seen these bytes. Agents have them too, but an agent may never return.
        let _ = timeout(SHUTDOWN_TIMEOUT, shared.logs.close_all()).await;
        if shared.exit.is_cancelled() && shared.location.is_postgres() {
            let _ = timeout(SHUTDOWN_TIMEOUT, shared.store.give_up_lease()).await;
        }
        let _ = timeout(SHUTDOWN_TIMEOUT, shared.store.close()).await;
        shared.failure.get().cloned()
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.0.shutdown.cancel();
    }
}

async fn exit_when_idle(shared: Arc<Shared>) {
    let idle_timeout = Duration::from_secs(shared.config.exit_after_quiet_seconds);
    loop {
        tokio::time::sleep(idle_timeout.saturating_sub(shared.gate.quiet_for())).await;
        let is_unused = shared
            .planner
            .read(|planner| planner.node_count() + planner.live_run_count() == 0)
            .await;
        let is_awaited = !shared.schedules.is_empty()
            || shared.endpoints.any_is_online()
            || shared.instances.any_is_scheduled();
        let may_exit =
            is_unused.is_ok_and(|is_unused| (is_unused && !is_awaited) || shared.inertia.is_some());
        if !may_exit {
            shared.gate.note_activity();
        } else if shared.gate.quiet_for() >= idle_timeout {
            break;
        }
    }
    tracing::info!("exiting after a quiet spell");
    shared.exit.cancel();
}
