//! The gRPC services. A method decodes its request, calls one service, and encodes the reply.

pub(crate) mod agents;
pub(crate) mod assets;
pub(crate) mod blobs;
mod caller;
pub(crate) mod computes;
pub(crate) mod endpoints;
pub(crate) mod guard;
pub(crate) mod instances;
#[cfg(test)]
mod manual;
pub(crate) mod people;
mod rules;
pub(crate) mod runs;
pub(crate) mod schedules;
pub(crate) mod secrets;
pub(crate) mod server;
mod status;
pub(crate) mod tunnels;
pub(crate) mod views;
pub(crate) mod webhooks;
pub(crate) mod workspaces;

use std::sync::Arc;

use futures::TryStreamExt;
use runyard_proto::{
    DESCRIPTORS, MAX_MESSAGE_BYTES, agents_server::AgentsServer, assets_server::AssetsServer,
    blobs_server::BlobsServer, computes_server::ComputesServer, endpoints_server::EndpointsServer,
    instances_server::InstancesServer, people_server::PeopleServer, runs_server::RunsServer,
    schedules_server::SchedulesServer, secrets_server::SecretsServer, server_server::ServerServer,
    tunnels_server::TunnelsServer, views_server::ViewsServer, webhooks_server::WebhooksServer,
    workspaces_server::WorkspacesServer,
};
use tonic::{Status, server::NamedService, service::Routes};
use tonic_health::ServingStatus;

use self::{
    agents::AgentsApi,
    assets::AssetsApi,
    blobs::BlobsApi,
    computes::ComputesApi,
    endpoints::EndpointsApi,
    guard::{Guard, Target},
    instances::InstancesApi,
    people::PeopleApi,
    runs::RunsApi,
    schedules::SchedulesApi,
    secrets::SecretsApi,
    server::ServerApi,
    tunnels::TunnelsApi,
    views::ViewsApi,
    webhooks::WebhooksApi,
    workspaces::WorkspacesApi,
};
use crate::error::Error;

type Reply<T> = Result<tonic::Response<T>, Status>;

type Stream<T> = futures::stream::BoxStream<'static, Result<T, Status>>;

fn reply<T>(result: Result<T, Error>) -> Reply<T> {
    Ok(tonic::Response::new(result?))
}

fn streamed<T>(
    items: impl futures::Stream<Item = Result<T, Error>> + Send + 'static,
) -> tonic::Response<Stream<T>> {
    tonic::Response::new(Box::pin(items.err_into()))
}

/// Names for the audit list what the call has made.
fn with_target<T>(reply: T, target: String) -> tonic::Response<T> {
    let mut response = tonic::Response::new(reply);
    response.extensions_mut().insert(Target(target));
    response
}

pub(crate) struct GrpcServices {
    pub agents: AgentsApi,
    pub assets: AssetsApi,
    pub blobs: BlobsApi,
    pub computes: ComputesApi,
    pub endpoints: EndpointsApi,
    pub instances: InstancesApi,
    pub people: PeopleApi,
    pub runs: RunsApi,
    pub schedules: SchedulesApi,
    pub secrets: SecretsApi,
    pub server: ServerApi,
    pub tunnels: TunnelsApi,
    pub views: ViewsApi,
    pub webhooks: WebhooksApi,
    pub workspaces: WorkspacesApi,
}

/// The gRPC services, with health and reflection, behind the guard that authorises each call.
pub(crate) async fn routes(
    services: GrpcServices,
    guard: Arc<Guard>,
) -> anyhow::Result<axum::Router> {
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
        ($($server:ident($api:expr)),*) => {$(
            let server = $server::new($api).max_decoding_message_size(MAX_MESSAGE_BYTES);
            routes = routes.add_service(server);
            let name = <$server<()> as NamedService>::NAME;
            health.set_service_status(name, ServingStatus::Serving).await;
        )*};
    }
    add!(
        AgentsServer(services.agents),
        AssetsServer(services.assets),
        BlobsServer(services.blobs),
        ComputesServer(services.computes),
        EndpointsServer(services.endpoints),
        InstancesServer(services.instances),
        PeopleServer(services.people),
        RunsServer(services.runs),
        SchedulesServer(services.schedules),
        SecretsServer(services.secrets),
        ServerServer(services.server),
        TunnelsServer(services.tunnels),
        ViewsServer(services.views),
        WebhooksServer(services.webhooks),
        WorkspacesServer(services.workspaces)
    );

    let guard = axum::middleware::from_fn_with_state(guard, guard::require_token);
    Ok(routes.into_axum_router().layer(guard))
}
