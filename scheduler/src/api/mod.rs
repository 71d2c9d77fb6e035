//! The gRPC services.

mod agents;
mod assets;
mod blobs;
mod computes;
mod follow;
mod runs;
mod server;
mod submit;
mod view;

use std::{ops::Deref, sync::Arc, time::Duration};

use runyard_proto::{
    DESCRIPTORS, MAX_MESSAGE_BYTES, agents_server::AgentsServer, assets_server::AssetsServer,
    blobs_server::BlobsServer, computes_server::ComputesServer, refusal::refuse, runs_server::RunsServer,
    server_server::ServerServer,
};
use tokio::net::TcpListener;
use tonic::{Code, Status, service::Routes, transport::server::TcpIncoming};

pub(crate) use self::computes::refresh_computes;
use crate::{Shared, auth, error::OrUnavailable};

const DEFAULT_WORKSPACE: &str = "default";

type Reply<T> = Result<tonic::Response<T>, Status>;
type Stream<T> = futures::stream::BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
struct Api(Arc<Shared>);

impl Deref for Api {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

pub(crate) async fn serve(shared: Arc<Shared>, listener: TcpListener) -> anyhow::Result<()> {
    let api = Api(shared.clone());
    let (health, health_service) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let mut routes =
        Routes::new(health_service).add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?);
    macro_rules! add {
        ($($service:ident),*) => {$(
            routes = routes.add_service($service::new(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES));
            health.set_serving::<$service<Api>>().await;
        )*};
    }
    add!(AgentsServer, AssetsServer, BlobsServer, ComputesServer, RunsServer, ServerServer);
    let router =
        routes.into_axum_router().layer(axum::middleware::from_fn_with_state(shared.clone(), auth::require_token));
    tonic::transport::Server::builder()
        .tcp_keepalive(Some(Duration::from_secs(60)))
        .add_routes(router.into())
        .serve_with_incoming_shutdown(TcpIncoming::from(listener).with_nodelay(Some(true)), shared.shutdown.cancelled())
        .await?;
    Ok(())
}

impl Api {
    /// The name of the workspace that a request means.
    async fn workspace(&self, requested: &str) -> Result<String, Status> {
        if matches!(requested, "" | DEFAULT_WORKSPACE) {
            return Ok(DEFAULT_WORKSPACE.into());
        }
        if !self.store.has_workspace(requested).await.or_unavailable()? {
            let hint = "leave `-w` out: this version has only the default workspace";
            return Err(refuse(Code::NotFound, format!("there is no workspace named {requested}"), hint));
        }
        Ok(requested.into())
    }
}
