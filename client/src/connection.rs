//! One HTTP/2 connection that puts the token on every call.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use hyper_util::rt::TokioIo;
use runyard_proto::{
    FRAME_BYTES, MAX_MESSAGE_BYTES, STREAM_WINDOW_BYTES, agents_client::AgentsClient,
    assets_client::AssetsClient, blobs_client::BlobsClient, computes_client::ComputesClient,
    endpoints_client::EndpointsClient, instances_client::InstancesClient,
    people_client::PeopleClient, runs_client::RunsClient, schedules_client::SchedulesClient,
    secrets_client::SecretsClient, server_client::ServerClient, tunnels_client::TunnelsClient,
    views_client::ViewsClient, webhooks_client::WebhooksClient,
    workspaces_client::WorkspacesClient,
};
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

use crate::dial::Dialer;

/// Where an installation's schedulers are.
#[derive(Clone, Default)]
pub struct Target {
    pub addresses: Vec<String>,
    /// The fingerprint of the certificate that `https` addresses must show. If empty, the system's roots decide.
    pub fingerprint: String,
    /// If given, a scheduler of another installation is passed over.
    pub installation: String,
}

#[derive(Clone)]
pub struct Connection {
    channel: Channel,
    dialer: Arc<Dialer>,
    bearer: Bearer,
}

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request
            .metadata_mut()
            .insert("authorization", self.0.clone());
        Ok(request)
    }
}

macro_rules! services {
    ($($method:ident: $client:ident),*) => {$(
        pub fn $method(&self) -> $client<InterceptedService<Channel, Bearer>> {
            $client::with_interceptor(self.channel.clone(), self.bearer.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
        }
    )*};
}

impl Connection {
    /// Connects on first use, and again after a break.
    pub fn new(target: &Target, token: &str) -> anyhow::Result<Self> {
        let dialer = Arc::new(Dialer::new(target)?);
        let connector = dialer.clone();
        // The dialer chooses the address and does TLS. This URL only names the host, for a proxy in front.
        let host = target.addresses[0]
            .split_once("://")
            .map_or("", |(_, host)| host);
        let channel = Endpoint::from_shared(format!("http://{host}"))?
            // Without pings, a peer that vanished would leave a stream waiting for ever.
            .http2_keep_alive_interval(Duration::from_secs(4))
            .keep_alive_timeout(Duration::from_secs(10))
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(2 * STREAM_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .connect_with_connector_lazy(tower::service_fn(move |_| {
                let dialer = connector.clone();
                async move { dialer.connect().await.map(TokioIo::new) }
            }));
        let mut header: AsciiMetadataValue = format!("Bearer {}", token.trim())
            .parse()
            .ok()
            .context("the token holds characters that no token has")?;
        header.set_sensitive(true);
        Ok(Self {
            channel,
            dialer,
            bearer: Bearer(header),
        })
    }

    pub fn with_token(token: &runyard_proto::JoinToken) -> anyhow::Result<Self> {
        let target = Target {
            addresses: token.addresses.clone(),
            fingerprint: token.fingerprint.clone(),
            installation: token.installation.clone(),
        };
        Self::new(&target, &token.secret)
    }

    /// Takes effect at the next reconnection.
    pub fn set_addresses(&self, addresses: &[String]) -> anyhow::Result<()> {
        self.dialer.set_addresses(addresses)
    }

    services!(
        agents: AgentsClient,
        assets: AssetsClient,
        blobs: BlobsClient,
        computes: ComputesClient,
        endpoints: EndpointsClient,
        instances: InstancesClient,
        people: PeopleClient,
        runs: RunsClient,
        schedules: SchedulesClient,
        secrets: SecretsClient,
        server: ServerClient,
        tunnels: TunnelsClient,
        views: ViewsClient,
        webhooks: WebhooksClient,
        workspaces: WorkspacesClient
    );
}
