//! From a request at an endpoint's URL to a replica's answer.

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
use runyard_proto::{OnlineSettings, lock, text, unix_millis};
use serde_json::json;
use tokio::time::timeout;

use super::{
    EndpointHandle,
    relay::{self, Busy},
    replica_set::{Rejection, ReplicaSet, Slot, Ticket},
};
use crate::{
    budget::{self, BodyError, Permit},
    leader::{
        Leader,
        tunnels::http::{Sent, drop_hop_headers},
    },
};

pub(crate) const DEPLOYMENT_HEADER: &str = "azureml-model-deployment";
const MAX_REQUEST_BYTES: usize = 32 << 20;
/// Replicas that a request may be offered to, if it reaches none of them.
const MAX_TRIES: usize = 5;

#[derive(Clone)]
pub(crate) struct Call {
    pub method: Method,
    /// Below the endpoint's own.
    pub path: String,
    pub query: Option<String>,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub caller: String,
    /// For the body's bytes.
    pub _permit: Option<Arc<Permit>>,
}

pub(crate) fn routes(leader: Leader) -> Router {
    ["", "/", "/{*path}"]
        .iter()
        .fold(Router::new(), |router, rest| {
            router.route(
                &format!("/endpoints/{{workspace}}/{{name}}{rest}"),
                any(serve),
            )
        })
        .with_state(leader)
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

async fn serve(
    State(leader): State<Leader>,
    Path(parts): Path<BTreeMap<String, String>>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    // A stranger is not told which endpoints there are.
    let kept = leader
        .endpoints
        .find(&parts["workspace"], &parts["name"])
        .filter(|it| !it.now().endpoint.is_batch);
    let Some((caller, kept)) =
        kept.and_then(|kept| Some((leader.admit(&kept, &head.headers)?, kept)))
    else {
        let message = "There is no such endpoint, or this is not its key or token. Send `Authorization: Bearer KEY` \
                       with what `runyard online-endpoint get-credentials` prints.";
        return (
            [(header::WWW_AUTHENTICATE, "Bearer")],
            refusal(StatusCode::UNAUTHORIZED, message),
        )
            .into_response();
    };
    let (body, permit) = match budget::read_body(
        body,
        MAX_REQUEST_BYTES,
        &leader.endpoint_buffers,
        &caller,
    )
    .await
    {
        Ok(read) => read,
        Err(BodyError::TooLarge) => {
            let message = format!(
                "A request has at most {}. Use a batch endpoint.",
                text::bytes(MAX_REQUEST_BYTES as u64)
            );
            return refusal(StatusCode::PAYLOAD_TOO_LARGE, message);
        }
        Err(BodyError::OverBudget) => {
            let message = "Too many large requests are under way. Try again, or raise the scheduler's `endpoint_buffer_size`.";
            return refusal(StatusCode::TOO_MANY_REQUESTS, message);
        }
        Err(BodyError::BrokeOff) => {
            return refusal(
                StatusCode::REQUEST_TIMEOUT,
                "The request did not arrive whole.",
            );
        }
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
    answer(&leader, &kept, call).await
}

pub(crate) async fn answer(
    leader: &Leader,
    kept: &Arc<EndpointHandle>,
    mut call: Call,
) -> Response {
    let record = kept.now();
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
    let Some(name) = named.clone().or_else(|| draw(&record.endpoint.traffic)) else {
        let name = &record.endpoint.name;
        let hint = format!(
            "Give one some with `runyard online-endpoint update -n {name} --traffic NAME=100`."
        );
        return refusal(
            StatusCode::NOT_FOUND,
            format!("No deployment of {name} has traffic. {hint}"),
        );
    };
    if let Some(mirror) = draw(&record.endpoint.mirror_traffic).filter(|_| named.is_none()) {
        let (owned, kept, call) = (leader.clone(), kept.clone(), call.clone());
        leader.spawn(async move {
            let mut body = answer_by(&owned, &kept, &mirror, call).await.into_body();
            while let Some(Ok(_)) = body.frame().await {}
        });
    }
    answer_by(leader, kept, &name, call).await
}

/// By percentages.
fn draw(shares: &BTreeMap<String, u32>) -> Option<String> {
    let (drawn, mut passed) = (rand::random_range(0..100), 0);
    let found = shares.iter().find(|(_, share)| {
        passed += **share;
        drawn < passed
    });
    found.map(|(name, _)| name.clone())
}

async fn answer_by(leader: &Leader, kept: &EndpointHandle, name: &str, call: Call) -> Response {
    let (began, record) = (Instant::now(), kept.now());
    let Some((deployment, pool)) = record.deployments.get(name).zip(kept.pool(name)) else {
        return refusal(
            StatusCode::NOT_FOUND,
            format!("{} has no deployment named {name}.", record.endpoint.name),
        );
    };
    let see = || {
        format!(
            "See `runyard online-deployment show -e {} -n {name}`.",
            record.endpoint.name
        )
    };
    let turned_away = |why| match why {
        Rejection::Busy => refusal(
            StatusCode::TOO_MANY_REQUESTS,
            "Every replica is busy. Try again, or raise `instance_count` or `max_queue_wait_ms`.",
        ),
        Rejection::NoneIsReady => refusal(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("No replica is ready. {}", see()),
        ),
    };
    let mut response = match deployment.in_force() {
        Some(_) => forward(leader, &pool, &deployment.settings(), call)
            .await
            .unwrap_or_else(turned_away),
        None => turned_away(Rejection::NoneIsReady),
    };
    lock(&pool.counts).add(unix_millis(), response.status().as_u16(), began.elapsed());
    if let Ok(name) = name.parse() {
        response.headers_mut().insert(DEPLOYMENT_HEADER, name);
    }
    response
}

async fn forward(
    leader: &Leader,
    pool: &Arc<ReplicaSet>,
    settings: &OnlineSettings,
    call: Call,
) -> Result<Response, Rejection> {
    let limit = Duration::from_millis(settings.request_timeout_milliseconds.into());
    let (ticket, call) = (Arc::new(pool.admit(settings)?), Arc::new(call));
    for _ in 0..MAX_TRIES {
        let slot = ticket.slot(settings).await?;
        // On a task of its own, since the replica goes on working although the caller hangs up.
        let sending = tokio::spawn(send(
            leader.clone(),
            (ticket.clone(), slot),
            call.clone(),
            limit,
        ));
        if let Ok(Some(response)) = sending.await {
            return Ok(response);
        }
    }
    Err(Rejection::NoneIsReady)
}

/// `None` if the replica has seen nothing of it.
async fn send(
    leader: Leader,
    (ticket, slot): (Arc<Ticket>, Slot),
    call: Arc<Call>,
    limit: Duration,
) -> Option<Response> {
    let (path, query) = (slot.replica.path_for(&call.path), call.query.as_ref());
    let Ok(uri) = query
        .map_or(path.into(), |query| format!("{path}?{query}"))
        .parse::<Uri>()
    else {
        return Some(refusal(StatusCode::BAD_REQUEST, "The path is not valid."));
    };
    let request = || {
        let mut request = Request::new(Body::from(call.body.clone()));
        (*request.method_mut(), *request.uri_mut()) = (call.method.clone(), uri.clone());
        request.headers_mut().clone_from(&call.headers);
        request
    };
    match timeout(limit, slot.replica.send(&leader, &slot.address, request)).await {
        Ok(Sent::Answered(answer, channel)) => {
            let busy = Busy {
                _ticket: ticket,
                slot,
                channel,
            };
            Some(relay::pass_back(
                answer,
                busy,
                limit,
                (leader.endpoint_buffers.clone(), call.caller.clone()),
            ))
        }
        Ok(Sent::Unreached(_)) => None,
        // It may have had an effect, or be what killed the replica, so it goes to no other.
        Ok(Sent::BrokeOff(why)) => Some(refusal(
            StatusCode::BAD_GATEWAY,
            format!("The replica {} did not answer: {why}.", slot.replica.name),
        )),
        Err(_) => {
            let message = format!(
                "The model took more than {} ms, its `request_timeout_ms`.",
                limit.as_millis()
            );
            Some(refusal(StatusCode::REQUEST_TIMEOUT, message))
        }
    }
}
