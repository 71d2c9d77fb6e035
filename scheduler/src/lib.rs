//! The service around the planner: gRPC, the store, blobs, logs and providers.

mod agents;
mod api;
mod auth;
pub mod backup;
mod blobs;
mod budget;
mod clock;
mod compute_cache;
mod config;
mod credentials;
mod disk_reserve;
mod election;
mod encryption;
mod error;
mod gc;
mod leader;
mod leadership;
mod logs;
mod metrics;
mod net;
mod notify;
mod origin;
mod planner_task;
mod process;
mod provider;
mod reflect;
mod store;
#[cfg(test)]
mod suites;
mod tunnel_pool;
mod urls;
mod webhooks;

use std::{path::PathBuf, sync::Arc};

use runyard_planner::Timestamp;
use runyard_proto::Capacity;
use tokio::{net::TcpListener, sync::watch};

use crate::{election::Candidate, leadership::Shared, net::Listener, process::ProcessState};

pub use crate::{auth::new_secret, config::Config, origin::claim_home, process::check_home};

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
pub struct LeaderStatus {
    /// Why it does not lead, if it does not.
    pub waits_for: Option<String>,
    /// Its own URL, and then the other schedulers' addresses.
    pub addresses: Vec<String>,
    pub fingerprint: String,
    pub installation: String,
}

pub struct Scheduler {
    process: Arc<ProcessState>,
    listener: Listener,
}

pub(crate) fn now() -> Timestamp {
    Timestamp(runyard_proto::unix_millis())
}

impl Scheduler {
    /// Opens the store and the blobs. Calls wait until [`Self::serve`].
    pub async fn open(options: Options, listener: TcpListener) -> anyhow::Result<Self> {
        net::allow_many_connections();
        let process = ProcessState::open(options, listener.local_addr()?).await?;
        let listener = Listener::start(listener, process.tls.clone(), process.config.tls);
        Ok(Self {
            process: Arc::new(process),
            listener,
        })
    }

    /// The cache folder of the nodes on the scheduler's own machine, if it may start any.
    pub fn local_cache(&self) -> Option<PathBuf> {
        self.process
            .runs_jobs_here
            .then(|| self.process.cache_folder())
    }

    /// The status first changes once calls are answered.
    pub fn leader_status(&self) -> watch::Receiver<LeaderStatus> {
        self.process.leader_status.subscribe()
    }

    /// Stands by and leads in turn, until `stop`, a `StopServer` call, or a personal scheduler's idle timeout.
    /// Nodes and their runs are left as they are, for the next leader to take over.
    pub async fn serve(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let Self {
            process,
            mut listener,
        } = self;
        tracing::info!(
            url = process.url,
            installation = process.installation,
            "the scheduler is listening"
        );
        let mut candidate = Candidate::new(process.clone());
        let terms = async {
            while let Some(term) = candidate.win(&mut listener).await? {
                let failure = term.serve(&mut listener).await;
                candidate.note_end(failure);
            }
            anyhow::Ok(())
        };
        let stopping = async {
            stop.await;
            process.exit.cancel();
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
