//! The process: it opens the store, stands by or leads, and builds and connects all other parts.

pub mod backup;
mod election;
mod leadership;
mod observer;
pub(crate) mod process;
pub(crate) mod wiring;

use std::{path::PathBuf, sync::Arc};

use futures::future::BoxFuture;
use runyard_proto::Capacity;
use tokio::{net::TcpListener, sync::watch};

use self::{election::Candidate, process::ProcessState};
use crate::{
    config::Config,
    installation::LeaderStatus,
    net::{self, Listener},
};

pub struct Options {
    /// An absolute path. The local nodes' folders go here, and by default the store and the blobs.
    pub home: PathBuf,
    pub config: Config,
    /// Who `token` belongs to.
    pub user: String,
    pub token: String,
    /// Started by a command, for one person: `environment: host` is allowed, and it exits when long
    /// unused.
    pub personal: bool,
    /// What this machine has, for the local provider.
    pub machine: Capacity,
}

pub struct Scheduler {
    process: Arc<ProcessState>,
    listener: Listener,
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
            .host
            .runs_jobs_here
            .then(|| self.process.host.cache_folder.clone())
    }

    /// The status first changes once calls are answered.
    pub fn leader_status(&self) -> watch::Receiver<LeaderStatus> {
        self.process.installation.leader_status.subscribe()
    }

    /// Stands by and leads in turn, until `stop`, a `StopServer` call, or a personal scheduler's
    /// idle timeout. Nodes and their runs are left as they are, for the next leader to take over.
    ///
    /// The future is boxed so that the scheduler is compiled once, here, and not in the caller's crate.
    pub fn serve(self, stop: BoxFuture<'static, ()>) -> BoxFuture<'static, anyhow::Result<()>> {
        Box::pin(self.serve_until(stop))
    }

    async fn serve_until(self, stop: BoxFuture<'static, ()>) -> anyhow::Result<()> {
        let Self {
            process,
            mut listener,
        } = self;
        tracing::info!(
            url = process.installation.url,
            installation = process.installation.id,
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
