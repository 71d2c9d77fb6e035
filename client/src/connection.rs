//! One HTTP/2 connection that puts the token on every call.

use std::time::Duration;

use anyhow::Context;
use runyard_proto::{
    MAX_MESSAGE_BYTES, agents_client::AgentsClient, assets_client::AssetsClient, blobs_client::BlobsClient,
    computes_client::ComputesClient, runs_client::RunsClient, server_client::ServerClient,
};
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

#[derive(Clone)]
pub struct Connection {
    channel: Channel,
    bearer: Bearer,
}

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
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
    pub fn new(url: &str, token: &str) -> anyhow::Result<Self> {
        let channel = Endpoint::from_shared(url.to_owned())
            .with_context(|| format!("`{url}` is not a URL such as http://127.0.0.1:7070"))?
            .connect_timeout(Duration::from_secs(10))
            // Without pings, a peer that vanished would leave a stream waiting for ever.
            .http2_keep_alive_interval(Duration::from_secs(15))
            .keep_alive_timeout(Duration::from_secs(30))
            .connect_lazy();
        let mut header: AsciiMetadataValue =
            format!("Bearer {}", token.trim()).parse().ok().context("the token holds characters that no token has")?;
        header.set_sensitive(true);
        Ok(Self { channel, bearer: Bearer(header) })
    }

    services!(
        agents: AgentsClient,
        assets: AssetsClient,
        blobs: BlobsClient,
        computes: ComputesClient,
        runs: RunsClient,
        server: ServerClient
    );
}

/// Whether the same call may succeed later. A broken connection shows as any of these.
pub fn is_transient(status: &Status) -> bool {
    matches!(
        status.code(),
        Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal | Code::DeadlineExceeded
    )
}
