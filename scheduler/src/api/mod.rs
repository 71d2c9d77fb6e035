//! The scheduler's interfaces: gRPC, MLflow, the web page and health checks.

pub(crate) mod grpc;
pub(crate) mod http;

use std::{sync::Arc, time::Duration};

use runyard_proto::{FRAME_BYTES, STREAM_WINDOW_BYTES};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::{Status, transport::Server};

use self::{
    grpc::{GrpcServices, guard::Guard},
    http::{
        app_proxy::AppProxies, health::Health, inference::Gateway, joining::JoinRoutes,
        mlflow::MlflowRoutes, web::WebRoutes,
    },
};
use crate::{error::Error, net::Listener};

/// For calls that are under way when serving ends. A client that has stopped reading must not hold
/// it up.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Every interface of a scheduler that leads.
pub(crate) struct Api {
    pub grpc: GrpcServices,
    pub guard: Arc<Guard>,
    pub web: Arc<WebRoutes>,
    pub health: Health,
    pub gateway: Arc<Gateway>,
    pub joining: Arc<JoinRoutes>,
    pub mlflow: Arc<MlflowRoutes>,
    pub app_proxies: Arc<AppProxies>,
}

impl Api {
    pub async fn serve(
        self,
        listener: &mut Listener,
        shutdown: CancellationToken,
    ) -> anyhow::Result<()> {
        let services = grpc::routes(self.grpc, self.guard).await?;
        let installation = self.health.installation.clone();
        let router = http::web::routes(installation, Some((self.web, services.clone())))
            .merge(services)
            .merge(http::health::routes(self.health))
            .merge(self.gateway.routes())
            .merge(http::joining::routes(self.joining))
            .merge(http::mlflow::routes(self.mlflow));
        serve(Server::builder(), router, listener, shutdown).await
    }
}

/// Answers health checks, and refuses every call, until `shutdown`.
pub(crate) async fn stand_by(
    health: Health,
    refusal: watch::Receiver<Option<Error>>,
    listener: &mut Listener,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let refuse = async move || {
        let error = refusal.borrow().clone().unwrap_or(Error::unavailable(""));
        Status::from(error).into_http::<axum::body::Body>()
    };
    // Only a client that connects again looks for the leader again.
    let server = Server::builder().max_connection_age(Duration::from_secs(1));
    let router = http::web::routes(health.installation.clone(), None)
        .merge(http::health::routes(health))
        .fallback(refuse);
    serve(server, router, listener, shutdown).await
}

async fn serve(
    server: Server,
    router: axum::Router,
    listener: &mut Listener,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    let disconnect = CancellationToken::new();
    let _disconnect_on_return = disconnect.clone().drop_guard();
    let serving = server
        .accept_http1(true)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(2 * STREAM_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        // A peer that has vanished must let go of its uploads, for the next try to resume them.
        .http2_keepalive_interval(Some(Duration::from_secs(10)))
        .http2_keepalive_timeout(Some(Duration::from_secs(30)))
        .add_routes(router.into())
        .serve_with_incoming_shutdown(listener.connections(disconnect), shutdown.cancelled());
    let drain_deadline = async {
        shutdown.cancelled().await;
        tokio::time::sleep(DRAIN_TIMEOUT).await;
    };
    tokio::select! {
        served = serving => Ok(served?),
        () = drain_deadline => Ok(()),
    }
}
