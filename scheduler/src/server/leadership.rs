//! One term as the leader.
//!
//! A term builds all that it knows from the store, and ends if a commit fails, since memory is then
//! ahead of the store. So recovery from a failure, a restart and a takeover are the same code.

use std::{sync::Arc, time::Duration};

use runyard_store::Store;
use tokio::{sync::mpsc, time::timeout};

use super::{
    election,
    observer::CommitObserver,
    process::ProcessState,
    wiring::{self, Controllers, Core, Services},
};
use crate::{
    cluster::planner_handle::Message,
    controllers::nodes::Driver,
    error::{Error, report},
    net::Listener,
};

/// For each step of winding down, so that an unreachable store cannot hold it up.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Leadership {
    process: Arc<ProcessState>,
    core: Core,
    services: Services,
    controllers: Controllers,
}

impl Leadership {
    /// Loads the state, and starts to act on it. `store` holds the lease.
    pub async fn begin(process: Arc<ProcessState>, store: Store) -> anyhow::Result<Self> {
        let (core, inbox) = Core::load(&process, store).await?;
        let (services, added) = Services::new(&core);
        let controllers = Controllers::new(&core, &services)?;
        let leadership = Self {
            process,
            core,
            services,
            controllers,
        };

        let term = &leadership.core.term;
        leadership.keep_lease();
        let loading = leadership.load(inbox);
        term.shutdown
            .run_until_cancelled(loading)
            .await
            .transpose()?;
        if let Some(why) = &term.inert_reason {
            tracing::warn!(why, "this scheduler is inert until `runyard server resume`");
            return Ok(leadership);
        }

        // The last term may have ended between a change of roles and what follows from it.
        let departures = leadership.services.departures.clone();
        term.spawn(async move {
            let _ = departures.reconcile().await;
        });
        leadership.controllers.spawn(term, added);
        Ok(leadership)
    }

    fn keep_lease(&self) {
        let process = self.process.clone();
        let store = self.core.store.clone();
        let term = self.core.term.clone();
        self.core.term.spawn(async move {
            let error = election::keep_lease(&process, &store).await;
            term.fail(report(error));
        });
    }

    async fn load(&self, inbox: mpsc::Receiver<Message>) -> anyhow::Result<()> {
        let Self {
            core,
            services,
            controllers,
            ..
        } = self;
        core.blobs.grant_what_is_referred_to().await?;

        let snapshot = core.load_snapshot().await?;
        let mut driver = Driver::new(controllers.node_controller.clone());
        let first_inputs = if core.term.is_inert() {
            Vec::new()
        } else {
            driver.take_over(&snapshot).await?
        };
        let observer = CommitObserver {
            authenticator: core.authenticator.clone(),
            parent_runs: controllers.parent_deps.clone(),
            driver,
        };
        core.start_planner(snapshot, first_inputs, observer, inbox)?;

        services.workspaces.refresh_folders().await?;
        services.computes.refresh().await?;
        services.endpoints.load().await?;
        services.instances.load().await
    }

    /// Returns the failure that ended the term, if one did.
    pub async fn serve(self, listener: &mut Listener) -> Option<Error> {
        let Self {
            process,
            core,
            services,
            controllers,
        } = &self;
        let term = &core.term;
        tracing::info!(epoch = core.store.epoch(), "leading");
        core.metrics.terms.inc();
        core.installation.publish_leader_status(None);
        if core.host.personal {
            term.spawn(self.exit_when_idle());
        }

        let health = wiring::health(process, Some(core));
        let api = wiring::api(health, core, services, controllers);
        term.spawn_unless_inert(api.app_proxies.clone().reopen_instance_pages());
        if let Err(error) = api.serve(listener, term.shutdown.clone()).await {
            term.fail(Error::internal(format!("{error:#}")));
        }

        // Followers have seen these bytes. Agents have them too, but an agent may never return.
        let _ = timeout(SHUTDOWN_TIMEOUT, core.logs.close_all()).await;
        if process.exit.is_cancelled() && process.location.is_postgres() {
            let _ = timeout(SHUTDOWN_TIMEOUT, core.store.give_up_lease()).await;
        }
        let _ = timeout(SHUTDOWN_TIMEOUT, core.store.close()).await;
        term.failure()
    }

    /// For a scheduler that a command has started, and that nobody may think of stopping.
    fn exit_when_idle(&self) -> impl Future<Output = ()> + use<> {
        let idle_timeout = Duration::from_secs(self.core.config.exit_after_quiet_seconds);
        let is_inert = self.core.term.is_inert();
        let authenticator = self.core.authenticator.clone();
        let planner = self.core.planner.clone();
        let schedules = self.services.schedules.clone();
        let endpoints = self.services.endpoints.clone();
        let instances = self.services.instances.clone();
        let exit = self.process.exit.clone();
        async move {
            loop {
                tokio::time::sleep(idle_timeout.saturating_sub(authenticator.quiet_for())).await;
                let is_unused = planner
                    .read(|planner| planner.node_count() + planner.live_run_count() == 0)
                    .await;
                let is_awaited = !schedules.is_empty()
                    || endpoints.any_is_online()
                    || instances.any_is_scheduled();
                let may_exit =
                    is_unused.is_ok_and(|is_unused| (is_unused && !is_awaited) || is_inert);
                if !may_exit {
                    authenticator.note_activity();
                } else if authenticator.quiet_for() >= idle_timeout {
                    break;
                }
            }
            tracing::info!("exiting after a quiet spell");
            exit.cancel();
        }
    }
}

impl Drop for Leadership {
    fn drop(&mut self) {
        self.core.term.shutdown.cancel();
    }
}
