//! The service around the planner: gRPC, the store, blobs, logs and providers.

mod api;
mod auth;
mod berths;
mod blobs;
mod budget;
mod clock;
mod config;
mod courier;
mod credentials;
mod election;
mod engine;
mod error;
mod fleet;
mod janitor;
mod known_computes;
mod leader;
mod logs;
mod metrics;
mod net;
mod origin;
mod provider;
mod reflect;
mod reserve;
mod site;
mod store;
#[cfg(test)]
mod suites;
mod term;
pub mod transfer;
mod urls;
mod vault;
mod wakers;

use std::{path::PathBuf, sync::Arc};

use runyard_planner::Timestamp;
use runyard_proto::Capacity;
use tokio::{net::TcpListener, sync::watch};

pub use crate::{auth::new_secret, config::Config, origin::claim_home, site::check_home};
use crate::{election::Candidate, net::Listener, site::Site, term::Shared};

pub struct Options {
    /// An absolute path. The local nodes' folders go here, and by default the store and the blobs.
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

/// What commands on this machine need to know of a scheduler.
#[derive(Clone, Default, PartialEq)]
pub struct Standing {
    /// Why it does not lead, if it does not.
    pub waits_for: Option<String>,
    /// Its own URL, and then the other schedulers' addresses.
    pub addresses: Vec<String>,
    pub fingerprint: String,
    pub installation: String,
}

pub struct Scheduler {
    site: Arc<Site>,
    listener: Listener,
}

pub(crate) fn now() -> Timestamp {
    Timestamp(runyard_proto::unix_millis())
}

impl Scheduler {
    /// Opens the store and the blobs. Calls wait until [`Self::serve`].
    pub async fn open(options: Options, listener: TcpListener) -> anyhow::Result<Self> {
        net::allow_many_connections();
        let site = Site::open(options, listener.local_addr()?).await?;
        let listener = Listener::start(listener, site.tls.clone(), site.config.tls);
        Ok(Self {
            site: Arc::new(site),
            listener,
        })
    }

    /// That of the nodes on its own machine, if it may start any.
    pub fn local_cache(&self) -> Option<PathBuf> {
        self.site.runs_jobs_here.then(|| self.site.cache_folder())
    }

    /// It first changes once calls are answered.
    pub fn standing(&self) -> watch::Receiver<Standing> {
        self.site.standing.subscribe()
    }

    /// Stands by and leads in turn, until `stop`, a `StopServer` call, or a personal scheduler's quiet spell.
    /// Nodes and their runs are left as they are, for the next leader to take over.
    pub async fn serve(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let Self { site, mut listener } = self;
        tracing::info!(
            url = site.url,
            installation = site.installation,
            "the scheduler is listening"
        );
        let mut candidate = Candidate::new(site.clone());
        let terms = async {
            while let Some(term) = candidate.win(&mut listener).await? {
                candidate.note_end(term.serve(&mut listener).await);
            }
            anyhow::Ok(())
        };
        let stopping = async {
            stop.await;
            site.exit.cancel();
            std::future::pending().await
        };
        tokio::select! {
            ended = terms => ended?,
            () = stopping => {}
        }
        tracing::info!("the scheduler has stopped");
        Ok(())
    }
}
