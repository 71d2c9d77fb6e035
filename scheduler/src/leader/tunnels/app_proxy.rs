//! A port for each page that a command serves.
//!
//! Such a page is its owner's code. On the scheduler's own port it could read the token of the scheduler's page.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use futures::StreamExt;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use runyard_planner::{Planner, RunId};
use runyard_proto::*;
use tokio::{net::TcpListener, sync::OnceCell};
use tokio_util::sync::CancellationToken;

use super::{proxy, require_owner};
use crate::{
    auth::{Principal, Tickets, new_secret},
    error::{Error, OrUnavailable},
    leader::Leader,
    net::Listener,
    store::StoredRun,
};

#[derive(Default)]
pub(crate) struct AppProxies {
    pub tickets: Tickets,
    open: Mutex<HashMap<ServedPage, (u16, CancellationToken)>>,
    secret: OnceCell<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ServedPage {
    Instance(String),
    Job {
        workspace: String,
        owner: String,
        run: RunId,
        rank: u32,
        service: String,
        of: ServiceType,
    },
}

impl ServedPage {
    pub(crate) fn of_job(run: &StoredRun, rank: u32, service: String) -> Result<Self, Error> {
        let command = run.job.command().filter(|command| command.keeper.is_none());
        let found = command
            .and_then(|command| command.services.get(&service))
            .filter(|found| found.r#type().is_page() && (rank == 0 || found.on_all_nodes));
        let Some(found) = found else {
            let message = format!(
                "{} has no service {service} on its node {rank}",
                run.state.name
            );
            return Err(
                Error::not_found(message).with_hint("a job's file lists them under `services`")
            );
        };
        Ok(Self::Job {
            workspace: run.workspace.clone(),
            owner: run.owner.clone(),
            run: run.state.id,
            rank,
            service,
            of: found.r#type(),
        })
    }

    /// Checks that the principal may open the page, and returns the page's workspace.
    pub(crate) fn admit(&self, leader: &Leader, principal: &Principal) -> Result<String, Error> {
        match self {
            Self::Instance(name) => leader.workspace_of_own_instance(principal, name),
            Self::Job {
                workspace,
                of: ServiceType::TensorBoard,
                ..
            } => {
                principal.require(Role::Viewer, workspace)?;
                Ok(workspace.clone())
            }
            Self::Job {
                workspace, owner, ..
            } => {
                require_owner(principal, workspace, owner, "the job")?;
                Ok(workspace.clone())
            }
        }
    }
}

impl AppProxies {
    pub(crate) fn close(&self, page: &ServedPage) {
        if let Some((_, closing)) = lock(&self.open).remove(page) {
            closing.cancel();
        }
    }
}

impl Leader {
    /// The signature cannot be forged without access to the store.
    pub(crate) async fn signature(&self, text: &str) -> Result<String, Error> {
        let secret = self
            .pages
            .secret
            .get_or_try_init(|| async { self.store.setting_or("page_key", &new_secret()).await });
        let key = blake3::derive_key("runyard pages", secret.await.or_unavailable()?.as_bytes());
        Ok(blake3::keyed_hash(&key, text.as_bytes()).to_string())
    }

    pub(crate) async fn service_key(&self, run: RunId) -> Result<String, Error> {
        self.signature(&format!("the services of {}", run.0)).await
    }

    /// Starts the page's proxy unless it is running, and returns its port.
    pub(crate) async fn serve_page(&self, page: ServedPage) -> Result<u16, Error> {
        if let Some((port, _)) = lock(&self.pages.open).get(&page) {
            return Ok(*port);
        }

        let previous_port = if let ServedPage::Instance(name) = &page {
            self.instances.page_port(name)
        } else {
            None
        };
        let socket = self.bind_page(previous_port).await?;
        let bound_port = socket.local_addr().or_unavailable()?.port();
        let closing = self.shutdown.child_token();

        let port = lock(&self.pages.open)
            .entry(page.clone())
            .or_insert((bound_port, closing.clone()))
            .0;
        if port == bound_port {
            self.spawn(serve(self.clone(), page.clone(), socket, closing));
            match page {
                ServedPage::Instance(name) if previous_port != Some(port) => {
                    self.note_page_port(&name, port).await?
                }
                ServedPage::Instance(_) => {}
                ServedPage::Job { run, .. } => {
                    self.spawn(close_at_end(self.clone(), run, page));
                }
            }
        }
        Ok(port)
    }

    async fn bind_page(&self, previous_port: Option<u16>) -> Result<TcpListener, Error> {
        let [first, last] = self.config.page_ports.unwrap_or_default();
        let preferred = previous_port.filter(|port| last == 0 || (first..=last).contains(port));
        for port in preferred.into_iter().chain(first..=last) {
            if let Ok(socket) = TcpListener::bind(SocketAddr::new(self.listening.ip(), port)).await
            {
                return Ok(socket);
            }
        }
        Err(Error::failed_precondition("no port is free for the page")
            .with_hint("widen `page_ports` in config.toml"))
    }
}

async fn close_at_end(leader: Leader, run: RunId, page: ServedPage) {
    let mut changes = leader.run_changed.subscribe(run);
    let is_live = move |planner: &Planner| planner.run(run).is_some();
    while leader.planner.read(is_live).await.unwrap_or(false) {
        changes.woken().await;
    }
    leader.pages.close(&page);
}

async fn serve(leader: Leader, page: ServedPage, socket: TcpListener, closing: CancellationToken) {
    // WebSockets need HTTP/1.
    let mut tls = rustls::ServerConfig::clone(leader.tls.config());
    tls.alpn_protocols = vec![b"http/1.1".into()];

    let port = socket.local_addr().map_or(0, |address| address.port());
    let page = Arc::new(page);
    let mut listener = Listener::start(socket, Arc::new(tls).into(), leader.config.tls);
    let mut connections = std::pin::pin!(
        listener
            .connections(closing.clone())
            .take_until(closing.cancelled())
    );
    while let Some(Ok(connection)) = connections.next().await {
        let leader = leader.clone();
        let page = page.clone();
        let service =
            service_fn(move |request| proxy::answer(leader.clone(), page.clone(), port, request));
        let serving = http1::Builder::new()
            .timer(TokioTimer::new())
            .serve_connection(TokioIo::new(connection), service);
        tokio::spawn(serving.with_upgrades());
    }
}
