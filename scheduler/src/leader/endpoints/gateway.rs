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
    Kept,
    pool::{Pool, Slot, Ticket, Turned},
};
use crate::leader::{
    Leader,
    tunnels::http::{Channel, Sent, drop_hop_headers},
};

pub(crate) const DEPLOYMENT_HEADER: &str = "azureml-model-deployment";
const LARGEST_REQUEST: usize = 32 << 20;
/// Replicas that a request may be offered to, if it reaches none of them.
const MOST_TRIES: usize = 5;

#[derive(Clone)]
pub(crate) struct Call {
    pub method: Method,
    /// Below the endpoint's own.
    pub path: String,
    pub query: Option<String>,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub(crate) fn routes(leader: Leader) -> Router {
    ["", "/", "/{*path}"]
        .iter()
        .fold(Router::new(), |router, rest| {
            router.route(&format!("/endpoints/{{workspace}}/{{name}}{rest}"), any(serve))
        })
        .with_state(leader)
}

fn refusal(status: StatusCode, message: impl AsRef<str>) -> Response {
    let mut response = (status, Json(json!({"message": message.as_ref()}))).into_response();
    if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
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
    let kept = leader.endpoints.find(&parts["workspace"], &parts["name"]).filter(|it| !it.now().endpoint.is_batch);
    let Some(kept) = kept.filter(|kept| leader.admits(kept, &head.headers)) else {
        let message = "There is no such endpoint, or this is not its key or token. Send `Authorization: Bearer KEY` \
                       with what `runyard online-endpoint get-credentials` prints.";
        return ([(header::WWW_AUTHENTICATE, "Bearer")], refusal(StatusCode::UNAUTHORIZED, message)).into_response();
    };
    let fits = axum::body::HttpBody::size_hint(&body).lower() <= LARGEST_REQUEST as u64;
    let Some(Ok(body)) =
        futures::future::OptionFuture::from(fits.then(|| axum::body::to_bytes(body, LARGEST_REQUEST))).await
    else {
        let limit = text::bytes(LARGEST_REQUEST as u64);
        return refusal(StatusCode::PAYLOAD_TOO_LARGE, format!("A request has at most {limit}. Use a batch endpoint."));
    };
    let path = format!("/{}", head.uri.path().splitn(5, '/').nth(4).unwrap_or_default());
    let query = head.uri.query().map(Into::into);
    answer(&leader, &kept, Call { method: head.method, path, query, headers: head.headers, body }).await
}

pub(crate) async fn answer(leader: &Leader, kept: &Arc<Kept>, mut call: Call) -> Response {
    let record = kept.now();
    let named = call.headers.get(DEPLOYMENT_HEADER).map(|name| String::from_utf8_lossy(name.as_bytes()).into_owned());
    drop_hop_headers(&mut call.headers);
    for name in [header::AUTHORIZATION, header::COOKIE, header::EXPECT, header::CONTENT_LENGTH] {
        call.headers.remove(name);
    }
    call.headers.insert(header::HOST, HeaderValue::from_static("localhost"));
    let Some(name) = named.clone().or_else(|| draw(&record.endpoint.traffic)) else {
        let name = &record.endpoint.name;
        let hint = format!("Give one some with `runyard online-endpoint update -n {name} --traffic NAME=100`.");
        return refusal(StatusCode::NOT_FOUND, format!("No deployment of {name} has traffic. {hint}"));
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

async fn answer_by(leader: &Leader, kept: &Kept, name: &str, call: Call) -> Response {
    let (began, record) = (Instant::now(), kept.now());
    let Some((deployment, pool)) = record.deployments.get(name).zip(kept.pool(name)) else {
        return refusal(StatusCode::NOT_FOUND, format!("{} has no deployment named {name}.", record.endpoint.name));
    };
    let see = || format!("See `runyard online-deployment show -e {} -n {name}`.", record.endpoint.name);
    let turned_away = |why| match why {
        Turned::Busy => refusal(
            StatusCode::TOO_MANY_REQUESTS,
            "Every replica is busy. Try again, or raise `instance_count` or `max_queue_wait_ms`.",
        ),
        Turned::NoneIsReady => refusal(StatusCode::SERVICE_UNAVAILABLE, format!("No replica is ready. {}", see())),
    };
    let mut response = match deployment.in_force() {
        Some(_) => forward(leader, &pool, &deployment.settings(), &call).await.unwrap_or_else(turned_away),
        None => turned_away(Turned::NoneIsReady),
    };
    lock(&pool.counts).add(unix_millis(), response.status().as_u16(), began.elapsed());
    if let Ok(name) = name.parse() {
        response.headers_mut().insert(DEPLOYMENT_HEADER, name);
    }
    response
}

async fn forward(
    leader: &Leader,
    pool: &Arc<Pool>,
    settings: &OnlineSettings,
    call: &Call,
) -> Result<Response, Turned> {
    let (ticket, limit) = (pool.admit(settings)?, Duration::from_millis(settings.request_timeout_milliseconds.into()));
    for _ in 0..MOST_TRIES {
        let slot = ticket.slot(settings).await?;
        let (path, query) = (slot.replica.path_for(&call.path), call.query.as_ref());
        let Ok(uri) = query.map_or(path.into(), |query| format!("{path}?{query}")).parse::<Uri>() else {
            return Ok(refusal(StatusCode::BAD_REQUEST, "The path is not valid."));
        };
        let request = || {
            let mut request = Request::new(Body::from(call.body.clone()));
            (*request.method_mut(), *request.uri_mut()) = (call.method.clone(), uri.clone());
            request.headers_mut().clone_from(&call.headers);
            request
        };
        match timeout(limit, slot.replica.send(leader, &slot.address, request)).await {
            Ok(Sent::Answered(answer, channel)) => return Ok(pass_back(answer, channel, (ticket, slot), limit)),
            Ok(Sent::Unreached(_)) => {}
            // It may have had an effect, or be what killed the replica, so it goes to no other.
            Ok(Sent::BrokeOff(why)) => {
                let message = format!("The replica {} did not answer: {why}.", slot.replica.name);
                return Ok(refusal(StatusCode::BAD_GATEWAY, message));
            }
            Err(_) => {
                let message = format!("The model took more than {} ms, its `request_timeout_ms`.", limit.as_millis());
                return Ok(refusal(StatusCode::REQUEST_TIMEOUT, message));
            }
        }
    }
    Err(Turned::NoneIsReady)
}

/// The replica counts as busy until its answer has been passed on, or has paused for `limit`.
fn pass_back(
    answer: Response<hyper::body::Incoming>,
    channel: Channel,
    held: (Ticket, Slot),
    limit: Duration,
) -> Response {
    let (mut head, mut body) = answer.into_parts();
    let stays_open =
        !head.headers.get(header::CONNECTION).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"close"))
            && head.version == axum::http::Version::HTTP_11;
    drop_hop_headers(&mut head.headers);
    // It has the origin of the scheduler's page.
    head.headers.remove(header::SET_COOKIE);
    head.headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
    if head.status.is_server_error() {
        head.headers.insert("ms-azureml-model-error-statuscode", head.status.as_u16().into());
        head.status = StatusCode::FAILED_DEPENDENCY;
    }
    let mut held = Some((held, channel));
    let chunks = async_stream::try_stream! {
        while let Some(frame) = timeout(limit, body.frame()).await? {
            let data = frame.map_err(std::io::Error::other)?.into_data().unwrap_or_default();
            // Before the last bytes, so that the caller's next request finds the replica free.
            if axum::body::HttpBody::is_end_stream(&body) {
                release(held.take(), stays_open);
            }
            yield data;
        }
        release(held.take(), stays_open);
    };
    let chunks: futures::stream::BoxStream<'static, std::io::Result<Bytes>> = Box::pin(chunks);
    (head.status, head.headers, Body::from_stream(chunks)).into_response()
}

fn release(held: Option<((Ticket, Slot), Channel)>, stays_open: bool) {
    if let Some(((_, slot), channel)) = held.filter(|_| stays_open) {
        slot.replica.keep_open(channel);
    }
}
