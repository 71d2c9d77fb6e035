//! HTTP through a tunnel.

use std::time::Duration;

use axum::{
    body::Body,
    http::{HeaderMap, Request, Response, header},
};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use runyard_proto::tunnel_opening::Target;
use tonic::Code;

use super::{RankAddress, Tunnel, TunnelPool};

/// How long to wait for a tunnel to say why it has closed.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

/// A connection to a server in a command.
pub(crate) struct Channel(http1::SendRequest<Body>);

pub(crate) enum Sent {
    Answered(Response<Incoming>, Channel),
    /// The server has seen nothing of the request.
    Unreached(String),
    BrokeOff(String),
}

impl Channel {
    /// Sends the request on a new connection.
    pub async fn send_once(
        tunnel_pool: &TunnelPool,
        address: &RankAddress,
        target: Target,
        request: Request<Body>,
    ) -> Sent {
        let Tunnel { stream, ending } = match tunnel_pool.open(address, target).await {
            Ok(tunnel) => tunnel,
            Err(error) => return Sent::Unreached(error.message().into()),
        };
        let sent = match http1::handshake(TokioIo::new(stream)).await {
            Ok((sender, connection)) => {
                tokio::spawn(connection.with_upgrades());
                Self(sender).send(request).await
            }
            Err(error) => Sent::BrokeOff(error.to_string()),
        };
        if let Sent::BrokeOff(_) | Sent::Unreached(_) = sent
            && let Ok(Ok(Err(error))) = tokio::time::timeout(DRAIN_TIMEOUT, ending).await
            && error.code() == Code::NotFound
        {
            return Sent::Unreached(error.message().into());
        }
        sent
    }

    pub async fn send(mut self, request: Request<Body>) -> Sent {
        if let Err(error) = self.0.ready().await {
            return Sent::Unreached(error.to_string());
        }
        match self.0.try_send_request(request).await {
            Ok(response) => Sent::Answered(response, self),
            Err(mut failed) => match failed.take_message() {
                Some(_unsent) => Sent::Unreached(failed.into_error().to_string()),
                None => Sent::BrokeOff(failed.into_error().to_string()),
            },
        }
    }

    pub fn is_open(&self) -> bool {
        !self.0.is_closed()
    }
}

/// Removes the headers that describe one connection, and not the message.
pub(crate) fn drop_hop_headers(headers: &mut HeaderMap) {
    let named = headers
        .get_all(header::CONNECTION)
        .iter()
        .flat_map(|value| value.to_str())
        .flat_map(|list| list.split(','));
    let named: Vec<_> = named.map(|name| name.trim().to_owned()).collect();
    let always = [
        "connection",
        "keep-alive",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ];
    for name in named.iter().map(String::as_str).chain(always) {
        headers.remove(name);
    }
}
