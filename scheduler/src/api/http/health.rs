//! Plain HTTP, for load balancers, service managers and Prometheus.

use std::{collections::HashMap, sync::Arc};

use axum::{
    Router,
    extract::{Query, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use runyard_store::disk_reserve::DiskReserve;

use crate::{
    auth::{self, authenticator::Authenticator},
    installation::Installation,
    metrics::Metrics,
    services::gauges::Gauges,
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Clone)]
pub(crate) struct Health {
    pub installation: Arc<Installation>,
    pub metrics: Arc<Metrics>,
    pub reserve: Arc<DiskReserve>,
    /// Only the leader has these.
    pub leading: Option<(Arc<Authenticator>, Arc<Gauges>)>,
}

pub(crate) fn routes(health: Health) -> Router {
    Router::new()
        .route("/healthz", get(async || "alive\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .with_state(health)
}

/// This route needs no token, so it gives no details.
async fn readiness(
    State(health): State<Health>,
    Query(query): Query<HashMap<String, String>>,
) -> impl IntoResponse {
    match (query.get("installation"), &health.leading) {
        (Some(wanted), _) if !wanted.is_empty() && *wanted != health.installation.id => {
            (StatusCode::MISDIRECTED_REQUEST, "another installation\n")
        }
        (_, Some(_)) => (StatusCode::OK, "leading\n"),
        (_, None) => (StatusCode::SERVICE_UNAVAILABLE, "not leading\n"),
    }
}

async fn metrics(State(health): State<Health>, headers: HeaderMap) -> Response {
    // A standby knows only the tokens in the schedulers' homes.
    let is_user = match &health.leading {
        Some((authenticator, _)) => authenticator.http_user(&headers).await.is_ok(),
        None => auth::presented(&headers)
            .and_then(|token| health.installation.home_owner(&auth::hash_token(token)))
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
    let gauges = match &health.leading {
        Some((_, gauges)) => gauges.read().await,
        None => None,
    };
    let body = health.metrics.encode(gauges, health.reserve.tend());
    ([(header::CONTENT_TYPE, OPEN_METRICS)], body).into_response()
}
