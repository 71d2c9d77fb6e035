//! A port for each page that a command serves.
//!
//! Such a page is its owner's code. On the scheduler's own port it could read the token of the
//! scheduler's page.

mod proxy;

use std::{collections::HashMap, net::SocketAddr, sync::Arc};

use futures::StreamExt;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use runyard_planner::RunId;
use runyard_proto::OpenPageResponse;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{
    auth::{tickets::Tickets, users::Users},
    cluster::tunnels::TunnelPool,
    config::Config,
    error::Error,
    host::Host,
    net::Listener,
    services::{
        app_keys::AppKeys,
        instances::Instances,
        tunnels::{Tunnels, pages::ServedPage},
    },
    term::Term,
};

/// The open ports of served apps.
pub(crate) struct AppProxies {
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub tls: TlsAcceptor,
    pub term: Term,
    pub tunnel_pool: Arc<TunnelPool>,
    pub users: Arc<Users>,
    pub instances: Arc<Instances>,
    pub tunnels: Arc<Tunnels>,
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

    /// A link that signs a browser in to the page, as the owner of `token`.
    pub async fn link_to(
        self: &Arc<Self>,
        page: ServedPage,
        token: &str,
    ) -> Result<OpenPageResponse, Error> {
        let port = self.serve_page(page).await?.into();
        let ticket = self.page_tickets.issue(token)?;
        Ok(OpenPageResponse {
            port,
            path: format!("/?{}={ticket}", proxy::TICKET),
        })
    }

    pub fn close(&self, page: &ServedPage) {
        if let Some((_, closing)) = self.open.lock().remove(page) {
            closing.cancel();
        }
    }

    /// Starts the page's proxy unless it is running, and returns its port.
    async fn serve_page(self: &Arc<Self>, page: ServedPage) -> Result<u16, Error> {
        if let Some((port, _)) = self.open.lock().get(&page) {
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

        let port = self
            .open
            .lock()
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
    proxies.tunnels.wait_for_end(run).await;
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
