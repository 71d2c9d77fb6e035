//! Plain HTTP, for load balancers, service managers and Prometheus.

use std::{collections::HashMap, sync::Arc};

use axum::{
    Router,
    extract::{Query, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};

use crate::{ProcessState, Shared, auth, metrics::GaugeSnapshot};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type HealthState = State<(Arc<ProcessState>, Option<Arc<Shared>>)>;

/// Only the leader has a term.
pub(super) fn routes(process: Arc<ProcessState>, term: Option<Arc<Shared>>) -> Router {
    Router::new()
        .route("/healthz", get(async || "alive\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .with_state((process, term))
}

/// This route needs no token, so it gives no details.
async fn readiness(
    State((process, term)): HealthState,
    Query(query): Query<HashMap<String, String>>,
) -> impl IntoResponse {
    match (query.get("installation"), term) {
        (Some(wanted), _) if !wanted.is_empty() && *wanted != process.installation => {
            (StatusCode::MISDIRECTED_REQUEST, "another installation\n")
        }
        (_, Some(_)) => (StatusCode::OK, "leading\n"),
        (_, None) => (StatusCode::SERVICE_UNAVAILABLE, "not leading\n"),
    }
}

async fn metrics(State((process, term)): HealthState, headers: HeaderMap) -> Response {
    // A standby knows only the tokens in the schedulers' homes.
    let is_user = match &term {
        Some(shared) => auth::http_user(shared, &headers).await.is_ok(),
        None => auth::presented(&headers)
            .and_then(|token| auth::home_owner(&process, &auth::hash_token(token)))
            .is_some(),
    };
    if !is_user {
        let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
        return (
            StatusCode::UNAUTHORIZED,
            challenge,
            format!("{}\n", auth::TOKEN_HINT),
        )
            .into_response();
    }
    let gauges = match term {
        Some(shared) => shared.planner.read(GaugeSnapshot::take).await.ok(),
        None => None,
    };
    let body = process.metrics.encode(gauges, process.reserve.tend());
    ([(header::CONTENT_TYPE, OPEN_METRICS)], body).into_response()
}
