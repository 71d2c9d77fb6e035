//! The scheduler's interfaces: gRPC, MLflow, the web page and health checks.

mod agents;
mod assets;
mod blobs;
mod computes;
mod endpoints;
mod health;
mod instances;
mod mlflow;
mod page;
mod people;
mod runs;
mod schedules;
mod secrets;
mod server;
mod status;
mod tunnels;
mod views;
mod webhooks;
mod workspaces;

use std::{sync::Arc, time::Duration};

use runyard_proto::{
    DESCRIPTORS, FRAME_BYTES, MAX_MESSAGE_BYTES, STREAM_WINDOW_BYTES, agents_server::AgentsServer,
    assets_server::AssetsServer, blobs_server::BlobsServer, computes_server::ComputesServer,
    endpoints_server::EndpointsServer, instances_server::InstancesServer,
    people_server::PeopleServer, runs_server::RunsServer, schedules_server::SchedulesServer,
    secrets_server::SecretsServer, server_server::ServerServer, tunnels_server::TunnelsServer,
    views_server::ViewsServer, webhooks_server::WebhooksServer,
    workspaces_server::WorkspacesServer,
};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::{Status, service::Routes, transport::Server};

use crate::{
    ProcessState, Shared, auth,
    error::Error,
    leader::{self, Leader},
    net::Listener,
};

/// For calls that are under way when serving ends. A client that has stopped reading must not hold it up.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

type Reply<T> = Result<tonic::Response<T>, Status>;
type Stream<T> = futures::stream::BoxStream<'static, Result<T, Status>>;

/// Names for the audit list what the call has made.
fn with_target<T>(reply: T, target: String) -> tonic::Response<T> {
    let mut response = tonic::Response::new(reply);
    response.extensions_mut().insert(auth::Target(target));
    response
}

/// Serves every interface until the term ends.
pub(crate) async fn lead(shared: Arc<Shared>, listener: &mut Listener) -> anyhow::Result<()> {
    let leader = Leader(shared.clone());
    let services = grpc_services(&leader).await?;
    let router = page::routes(
        shared.process.clone(),
        Some((leader.clone(), services.clone())),
    )
    .merge(services)
    .merge(health::routes(shared.process.clone(), Some(shared.clone())))
    .merge(leader::endpoints::routes(leader.clone()))
    .merge(computes::joining::routes(leader.clone()))
    .merge(mlflow::routes(leader));
    serve(Server::builder(), router, listener, shared.shutdown.clone()).await
}

/// The gRPC services, with health and reflection, behind the guard that authorises each call.
async fn grpc_services(leader: &Leader) -> anyhow::Result<axum::Router> {
    let (health, health_service) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let mut routes = Routes::new(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    macro_rules! add {
        ($($service:ident),*) => {$(
            routes = routes.add_service($service::new(leader.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES));
            health.set_serving::<$service<Leader>>().await;
        )*};
    }
    add!(
        AgentsServer,
        AssetsServer,
        BlobsServer,
        ComputesServer,
        EndpointsServer,
        InstancesServer,
        TunnelsServer,
        PeopleServer,
        RunsServer,
        SecretsServer,
        WebhooksServer,
        SchedulesServer,
        ServerServer,
        ViewsServer,
        WorkspacesServer
    );

    let guard = axum::middleware::from_fn_with_state(leader.0.clone(), auth::require_token);
    Ok(routes.into_axum_router().layer(guard))
}

/// Answers health checks, and refuses every call, until `shutdown`.
pub(crate) async fn stand_by(
    process: Arc<ProcessState>,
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
    let router = page::routes(process.clone(), None)
        .merge(health::routes(process, None))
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
