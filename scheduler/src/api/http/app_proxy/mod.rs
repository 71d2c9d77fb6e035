//! A port for each page that a command serves.
//!
//! Such a page is its owner's code. On the scheduler's own port it could read the token of the scheduler's page.

pub(crate) mod proxy;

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
use runyard_store::StoredRun;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{
    auth::{
        tickets::Tickets,
        users::{Principal, Users, require_owner},
    },
    cluster::{notifications::Notifications, planner_handle::PlannerHandle, tunnels::TunnelPool},
    config::Config,
    error::Error,
    host::Host,
    net::Listener,
    services::{app_keys::AppKeys, instances::Instances},
    term::Term,
};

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
    pub fn of_job(run: &StoredRun, rank: u32, service: String) -> Result<Self, Error> {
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
    pub fn admit(&self, instances: &Instances, principal: &Principal) -> Result<String, Error> {
        match self {
            Self::Instance(name) => instances.workspace_of_own_instance(principal, name),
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

/// The open ports of served apps.
pub(crate) struct AppProxies {
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub tls: TlsAcceptor,
    pub term: Term,
    pub planner: PlannerHandle,
    pub tunnel_pool: Arc<TunnelPool>,
    pub notifications: Arc<Notifications>,
    pub users: Arc<Users>,
    pub instances: Arc<Instances>,
    pub app_keys: Arc<AppKeys>,
    pub page_tickets: Tickets,
    pub open: Mutex<HashMap<ServedPage, (u16, CancellationToken)>>,
}

impl AppProxies {
    /// An instance keeps its port from term to term, so that a browser's open tab goes on working.
    pub async fn reopen_instance_pages(self: Arc<Self>) {
        for name in self.instances.names() {
            if self.instances.page_port(&name).is_some() {
                let _ = self.serve_page(ServedPage::Instance(name)).await;
            }
        }
    }

    pub fn close(&self, page: &ServedPage) {
        if let Some((_, closing)) = lock(&self.open).remove(page) {
            closing.cancel();
        }
    }

    /// Starts the page's proxy unless it is running, and returns its port.
    pub async fn serve_page(self: &Arc<Self>, page: ServedPage) -> Result<u16, Error> {
        if let Some((port, _)) = lock(&self.open).get(&page) {
            return Ok(*port);
        }

        let previous_port = if let ServedPage::Instance(name) = &page {
            self.instances.page_port(name)
        } else {
            None
        };
        let socket = self.bind_page(previous_port).await?;
        let bound_port = socket.local_addr()?.port();
        let closing = self.term.shutdown.child_token();

        let port = lock(&self.open)
            .entry(page.clone())
            .or_insert((bound_port, closing.clone()))
            .0;
        if port == bound_port {
            self.term
                .spawn(serve(self.clone(), page.clone(), socket, closing));
            match page {
                ServedPage::Instance(name) if previous_port != Some(port) => {
                    self.instances.note_page_port(&name, port).await?
                }
                ServedPage::Instance(_) => {}
                ServedPage::Job { run, .. } => {
                    self.term.spawn(close_at_end(self.clone(), run, page));
                }
            }
        }
        Ok(port)
    }

    async fn bind_page(&self, previous_port: Option<u16>) -> Result<TcpListener, Error> {
        let [first, last] = self.config.page_ports.unwrap_or_default();
        let preferred = previous_port.filter(|port| last == 0 || (first..=last).contains(port));
        for port in preferred.into_iter().chain(first..=last) {
            if let Ok(socket) =
                TcpListener::bind(SocketAddr::new(self.host.listening.ip(), port)).await
            {
                return Ok(socket);
            }
        }
        Err(Error::failed_precondition("no port is free for the page")
            .with_hint("widen `page_ports` in config.toml"))
    }
}

async fn close_at_end(proxies: Arc<AppProxies>, run: RunId, page: ServedPage) {
    let mut changes = proxies.notifications.run_changed.subscribe(run);
    let is_live = move |planner: &Planner| planner.run(run).is_some();
    while proxies.planner.read(is_live).await.unwrap_or(false) {
        changes.woken().await;
    }
    proxies.close(&page);
}

async fn serve(
    proxies: Arc<AppProxies>,
    page: ServedPage,
    socket: TcpListener,
    closing: CancellationToken,
) {
    // WebSockets need HTTP/1.
    let mut tls = rustls::ServerConfig::clone(proxies.tls.config());
    tls.alpn_protocols = vec![b"http/1.1".into()];

    let port = socket.local_addr().map_or(0, |address| address.port());
    let page = Arc::new(page);
    let mut listener = Listener::start(socket, Arc::new(tls).into(), proxies.config.tls);
    let mut connections = std::pin::pin!(
        listener
            .connections(closing.clone())
            .take_until(closing.cancelled())
    );
    while let Some(Ok(connection)) = connections.next().await {
        let proxies = proxies.clone();
        let page = page.clone();
        let service =
            service_fn(move |request| proxy::answer(proxies.clone(), page.clone(), port, request));
        let serving = http1::Builder::new()
            .timer(TokioTimer::new())
            .serve_connection(TokioIo::new(connection), service);
        tokio::spawn(serving.with_upgrades());
    }
}
