//! From a request at an endpoint's URL to a replica's answer.

mod relay;
mod score;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{Path, Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
    routing::any,
};
use http_body_util::BodyExt;
use runyard_proto::{OnlineSettings, unix_millis};
use runyard_text as text;
use serde_json::json;
use tokio::time::timeout;

use self::relay::Busy;
use crate::{
    budget::{self, BodyError, Budget, Permit},
    cluster::tunnels::{
        TunnelPool,
        http::{Sent, drop_hop_headers},
    },
    services::endpoints::{
        EndpointHandle, Endpoints,
        keys::EndpointKeys,
        replica_set::{Rejection, ReplicaSet, Slot, Ticket},
    },
    term::Term,
};

pub(crate) const DEPLOYMENT_HEADER: &str = "azureml-model-deployment";
const MAX_REQUEST_BYTES: usize = 32 << 20;
/// Replicas that a request may be offered to, if it reaches none of them.
const MAX_TRIES: usize = 5;

#[derive(Clone)]
pub(crate) struct Call {
    pub method: Method,
    /// Relative to the endpoint's own path.
    pub path: String,
    pub query: Option<String>,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub caller: String,
    /// Holds the body's bytes in the buffer budget.
    pub _permit: Option<Arc<Permit>>,
}

/// Passes requests on to replicas.
pub(crate) struct Gateway {
    pub term: Term,
    pub tunnel_pool: Arc<TunnelPool>,
    pub endpoints: Arc<Endpoints>,
    pub endpoint_keys: Arc<EndpointKeys>,
    /// For the bodies of requests and of their answers, by the key that is shown.
    pub endpoint_buffers: Budget,
}

impl Gateway {
    pub fn routes(self: Arc<Self>) -> Router {
        let mut router = Router::new();
        for rest in ["", "/", "/{*path}"] {
            let path = format!("/endpoints/{{workspace}}/{{name}}{rest}");
            router = router.route(&path, any(serve));
        }
        router.with_state(self)
    }

    pub async fn answer(
        self: &Arc<Self>,
        handle: &Arc<EndpointHandle>,
        mut call: Call,
    ) -> Response {
        let record = handle.now();
        let named = call
            .headers
            .get(DEPLOYMENT_HEADER)
            .map(|name| String::from_utf8_lossy(name.as_bytes()).into_owned());
        drop_hop_headers(&mut call.headers);
        for name in [
            header::AUTHORIZATION,
            header::COOKIE,
            header::EXPECT,
            header::CONTENT_LENGTH,
        ] {
            call.headers.remove(name);
        }
        call.headers
            .insert(header::HOST, HeaderValue::from_static("localhost"));

        let Some(name) = named
            .clone()
            .or_else(|| pick_deployment(&record.endpoint.traffic))
        else {
            let name = &record.endpoint.name;
            let hint = format!(
                "Give one some with `runyard online-endpoint update -n {name} --traffic NAME=100`."
            );
            return refusal(
                StatusCode::NOT_FOUND,
                format!("No deployment of {name} has traffic. {hint}"),
            );
        };
        if named.is_none()
            && let Some(mirror) = pick_deployment(&record.endpoint.mirror_traffic)
        {
            let mirroring = self.clone();
            let handle = handle.clone();
            let call = call.clone();
            self.term.spawn(async move {
                let mut body = mirroring
                    .answer_from_deployment(&handle, &mirror, call)
                    .await
                    .into_body();
                while let Some(Ok(_)) = body.frame().await {}
            });
        }
        self.answer_from_deployment(handle, &name, call).await
    }

    async fn answer_from_deployment(
        self: &Arc<Self>,
        handle: &EndpointHandle,
        name: &str,
        call: Call,
    ) -> Response {
        let began = Instant::now();
        let record = handle.now();
        let (Some(deployment), Some(replica_set)) =
            (record.deployments.get(name), handle.replica_set(name))
        else {
            return refusal(
                StatusCode::NOT_FOUND,
                format!("{} has no deployment named {name}.", record.endpoint.name),
            );
        };

        let hint = || {
            format!(
                "See `runyard online-deployment show -e {} -n {name}`.",
                record.endpoint.name
            )
        };
        let reject = |why| match why {
            Rejection::Busy => refusal(
                StatusCode::TOO_MANY_REQUESTS,
                "Every replica is busy. Try again, or raise `instance_count` or `max_queue_wait_ms`.",
            ),
            Rejection::NoneIsReady => refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("No replica is ready. {}", hint()),
            ),
        };

        let mut response = match deployment.in_force() {
            Some(_) => self
                .forward(&replica_set, &deployment.settings(), call)
                .await
                .unwrap_or_else(reject),
            None => reject(Rejection::NoneIsReady),
        };
        replica_set
            .counts
            .lock()
            .add(unix_millis(), response.status().as_u16(), began.elapsed());
        if let Ok(name) = name.parse() {
            response.headers_mut().insert(DEPLOYMENT_HEADER, name);
        }
        response
    }

    async fn forward(
        self: &Arc<Self>,
        replica_set: &Arc<ReplicaSet>,
        settings: &OnlineSettings,
        call: Call,
    ) -> Result<Response, Rejection> {
        let request_timeout = Duration::from_millis(settings.request_timeout_milliseconds.into());
        let ticket = Arc::new(replica_set.admit(settings)?);
        let call = Arc::new(call);
        for _ in 0..MAX_TRIES {
            let slot = ticket.slot(settings).await?;
            // On a task of its own, since the replica goes on working although the caller hangs up.
            let sending = tokio::spawn(self.clone().send(
                ticket.clone(),
                slot,
                call.clone(),
                request_timeout,
            ));
            if let Ok(Some(response)) = sending.await {
                return Ok(response);
            }
        }
        Err(Rejection::NoneIsReady)
    }

    /// `None` if the replica has seen nothing of the request.
    async fn send(
        self: Arc<Self>,
        ticket: Arc<Ticket>,
        slot: Slot,
        call: Arc<Call>,
        request_timeout: Duration,
    ) -> Option<Response> {
        let path = slot.replica.path_for(&call.path);
        let path_and_query = match &call.query {
            Some(query) => format!("{path}?{query}"),
            None => path.into(),
        };
        let Ok(uri) = path_and_query.parse::<Uri>() else {
            return Some(refusal(StatusCode::BAD_REQUEST, "The path is not valid."));
        };
        let request = || {
            let mut request = Request::new(Body::from(call.body.clone()));
            *request.method_mut() = call.method.clone();
            *request.uri_mut() = uri.clone();
            request.headers_mut().clone_from(&call.headers);
            request
        };

        match timeout(
            request_timeout,
            slot.replica.send(&self.tunnel_pool, &slot.address, request),
        )
        .await
        {
            Ok(Sent::Answered(answer, channel)) => {
                let busy = Busy {
                    _ticket: ticket,
                    slot,
                    channel,
                };
                let budget = self.endpoint_buffers.clone();
                let caller = call.caller.clone();
                Some(relay::pass_back(
                    answer,
                    busy,
                    request_timeout,
                    budget,
                    caller,
                ))
            }
            Ok(Sent::Unreached(_)) => None,
            // The request may have had an effect, or may have killed the replica, so it is sent to
            // no other replica.
            Ok(Sent::BrokeOff(why)) => Some(refusal(
                StatusCode::BAD_GATEWAY,
                format!("The replica {} did not answer: {why}.", slot.replica.name),
            )),
            Err(_) => {
                let message = format!(
                    "The model took more than {} ms, its `request_timeout_ms`.",
                    request_timeout.as_millis()
                );
                Some(refusal(StatusCode::REQUEST_TIMEOUT, message))
            }
        }
    }
}

fn refusal(status: StatusCode, message: impl AsRef<str>) -> Response {
    let mut response = (status, Json(json!({"message": message.as_ref()}))).into_response();
    if matches!(
        status,
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
    ) {
        response.headers_mut().insert(header::RETRY_AFTER, 1.into());
    }
    response
}

fn unauthorized() -> Response {
    let message = "There is no such endpoint, or this is not its key or token. Send `Authorization: Bearer KEY` \
                   with what `runyard online-endpoint get-credentials` prints.";
    let response = refusal(StatusCode::UNAUTHORIZED, message);
    ([(header::WWW_AUTHENTICATE, "Bearer")], response).into_response()
}

fn body_refusal(error: BodyError) -> Response {
    match error {
        BodyError::TooLarge => {
            let message = format!(
                "A request has at most {}. Use a batch endpoint.",
                text::bytes(MAX_REQUEST_BYTES as u64)
            );
            refusal(StatusCode::PAYLOAD_TOO_LARGE, message)
        }
        BodyError::OverBudget => {
            let message = "Too many large requests are under way. Try again, or raise the scheduler's `endpoint_buffer_size`.";
            refusal(StatusCode::TOO_MANY_REQUESTS, message)
        }
        BodyError::BrokeOff => refusal(
            StatusCode::REQUEST_TIMEOUT,
            "The request did not arrive whole.",
        ),
    }
}

async fn serve(
    State(gateway): State<Arc<Gateway>>,
    Path(parts): Path<BTreeMap<String, String>>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    // An unauthenticated caller is not told which endpoints exist.
    let found = gateway.endpoints.find(&parts["workspace"], &parts["name"]);
    let Some(handle) = found.filter(|handle| !handle.now().endpoint.is_batch) else {
        return unauthorized();
    };
    let Some(caller) = gateway.endpoint_keys.admit(&handle, &head.headers) else {
        return unauthorized();
    };

    let read = budget::read_body(body, MAX_REQUEST_BYTES, &gateway.endpoint_buffers, &caller).await;
    let (body, permit) = match read {
        Ok(read) => read,
        Err(error) => return body_refusal(error),
    };

    let path = format!(
        "/{}",
        head.uri.path().splitn(5, '/').nth(4).unwrap_or_default()
    );
    let query = head.uri.query().map(Into::into);
    let call = Call {
        method: head.method,
        path,
        query,
        headers: head.headers,
        body,
        caller,
        _permit: Some(permit.into()),
    };
    gateway.answer(&handle, call).await
}

/// Picks a deployment at random by its percentage. `None` if the draw falls beyond their sum.
fn pick_deployment(shares: &BTreeMap<String, u32>) -> Option<String> {
    let drawn = rand::random_range(0..100);
    let mut passed = 0;
    for (name, share) in shares {
        passed += *share;
        if drawn < passed {
            return Some(name.clone());
        }
    }
    None
}
