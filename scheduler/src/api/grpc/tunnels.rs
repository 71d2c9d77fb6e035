//! The `Tunnels` service.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use runyard_client::tunnel;
use runyard_proto::*;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Reply, Stream, caller, reply};
use crate::{
    api::http::app_proxy::AppProxies,
    auth,
    cluster::tunnels::Tunnel,
    services::tunnels::{Opened, Tunnels},
};

/// How long a tunnel that closed without any data waits for the agent to say why.
const ENDING_TIMEOUT: Duration = Duration::from_millis(200);

pub(crate) struct TunnelsApi {
    pub tunnels: Arc<Tunnels>,
    pub app_proxies: Arc<AppProxies>,
}

#[tonic::async_trait]
impl tunnels_server::Tunnels for TunnelsApi {
    type OpenTunnelStream = Stream<TunnelFrame>;

    async fn open_page(&self, request: Request<OpenPageRequest>) -> Reply<OpenPageResponse> {
        let principal = caller::user(&request)?;
        let token = caller::token(&request).unwrap_or_default().to_owned();
        let page = self
            .tunnels
            .find_page(&principal, request.into_inner())
            .await?;
        reply(self.app_proxies.link_to(page, &token).await)
    }

    async fn open_tunnel(
        &self,
        request: Request<Streaming<TunnelFrame>>,
    ) -> Reply<Self::OpenTunnelStream> {
        let principal = caller::user(&request)?;
        let token_hash = caller::token(&request)
            .map(auth::hash_token)
            .unwrap_or_default();
        let mut incoming = request.into_inner();
        let first = incoming.message().await?;
        let opening = first.and_then(|frame| frame.open).unwrap_or_default();
        let Opened {
            tunnel: Tunnel { stream, ending },
            workspace,
            instance,
        } = self.tunnels.open(&principal, opening).await?;

        let tunnels = self.tunnels.clone();
        let incoming = incoming.inspect_ok(move |_| tunnels.note_use(&instance));
        let (outgoing, answer) = tunnel::frames();
        self.tunnels.spawn_relay(token_hash, workspace, async move {
            let _ = tunnel::splice(stream, None, incoming, &outgoing).await;
        });
        Ok(Response::new(with_ending(answer, ending)))
    }
}

/// Holds back the end of the data until it is known that something was reached at all.
fn with_ending(
    mut answer: ReceiverStream<TunnelFrame>,
    ending: JoinHandle<Result<(), Status>>,
) -> Stream<TunnelFrame> {
    Box::pin(async_stream::try_stream! {
        let mut ending = Some(ending);
        let mut has_data = false;
        while let Some(frame) = answer.next().await {
            has_data |= !frame.data.is_empty();
            if frame.end
                && !has_data
                && let Some(ending) = ending.take()
                && let Ok(Ok(ended)) = tokio::time::timeout(ENDING_TIMEOUT, ending).await
            {
                ended?;
            }
            yield frame;
        }
    })
}
