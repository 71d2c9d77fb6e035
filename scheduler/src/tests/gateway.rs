//! The inference gateway.

use axum::{
    Router,
    body::{Body, to_bytes},
    http::{Request, StatusCode, header, request::Builder},
};
use runyard_proto::Endpoint;
use runyard_store::EndpointRecord;
use tower::ServiceExt;

use super::*;
use crate::{
    api::http::inference::{DEPLOYMENT_HEADER, Gateway},
    budget::{Budget, SMALL_BODY_BYTES},
};

/// An online endpoint with no deployment.
const ENDPOINT: &str = "scorer";
const KEY: &str = "the-primary-key";
const BUDGET_BYTES: usize = 1000;

async fn gateway(fixture: &Fixture) -> Router {
    let Fixture { core, services, .. } = fixture;
    let endpoint = Endpoint {
        name: ENDPOINT.into(),
        ..Endpoint::default()
    };
    let mut record = EndpointRecord {
        endpoint,
        ..EndpointRecord::default()
    };
    let keys = [KEY.into(), new_secret()];
    services
        .endpoint_keys
        .set_keys(DEFAULT_WORKSPACE, &mut record, keys)
        .await
        .unwrap();
    services.endpoints.add(DEFAULT_WORKSPACE, record);

    let gateway = Gateway {
        term: core.term.clone(),
        tunnel_pool: core.tunnel_pool.clone(),
        endpoints: services.endpoints.clone(),
        endpoint_keys: services.endpoint_keys.clone(),
        endpoint_buffers: Budget::new(BUDGET_BYTES, BUDGET_BYTES),
    };
    Arc::new(gateway).routes()
}

fn post(endpoint: &str, key: &str) -> Builder {
    Request::post(format!("/endpoints/{DEFAULT_WORKSPACE}/{endpoint}/score"))
        .header(header::AUTHORIZATION, format!("Bearer {key}"))
}

/// Returns the response's status and body.
async fn send(gateway: &Router, request: Builder, body_bytes: usize) -> (StatusCode, String) {
    let request = request.body(Body::from(vec![b' '; body_bytes])).unwrap();
    let response = gateway.clone().oneshot(request).await.unwrap();
    let status = response.status();
    let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
    (status, String::from_utf8(body.into()).unwrap())
}

#[tokio::test]
async fn an_unknown_endpoint_and_a_wrong_key_get_the_same_answer() {
    let (fixture, _) = Fixture::new().await;
    let gateway = gateway(&fixture).await;

    let unknown_endpoint = send(&gateway, post("absent", KEY), 0).await;
    let wrong_key = send(&gateway, post(ENDPOINT, "another-key"), 0).await;
    assert_eq!(wrong_key.0, StatusCode::UNAUTHORIZED);
    assert_eq!(unknown_endpoint, wrong_key);
}

#[tokio::test]
async fn the_right_key_is_told_that_no_deployment_has_traffic() {
    let (fixture, _) = Fixture::new().await;
    let gateway = gateway(&fixture).await;

    let (status, body) = send(&gateway, post(ENDPOINT, KEY), 0).await;
    assert_eq!(status, StatusCode::NOT_FOUND);
    assert!(
        body.contains("No deployment of scorer has traffic."),
        "{body}"
    );
}

#[tokio::test]
async fn a_body_over_the_budget_is_refused() {
    let (fixture, _) = Fixture::new().await;
    let gateway = gateway(&fixture).await;
    let largest = SMALL_BODY_BYTES + BUDGET_BYTES;

    let (status, body) = send(&gateway, post(ENDPOINT, KEY), largest + 1).await;
    assert_eq!(status, StatusCode::TOO_MANY_REQUESTS);
    assert!(body.contains("`endpoint_buffer_size`"), "{body}");

    // A body that fits gets as far as the choice of a deployment, and gives its share back.
    for _ in 0..2 {
        let (status, _) = send(&gateway, post(ENDPOINT, KEY), largest).await;
        assert_eq!(status, StatusCode::NOT_FOUND);
    }
}

#[tokio::test]
async fn a_deployment_that_the_header_names_must_exist() {
    let (fixture, _) = Fixture::new().await;
    let gateway = gateway(&fixture).await;

    let request = post(ENDPOINT, KEY).header(DEPLOYMENT_HEADER, "green");
    let (status, body) = send(&gateway, request, 0).await;
    assert_eq!(status, StatusCode::NOT_FOUND);
    assert!(
        body.contains("scorer has no deployment named green."),
        "{body}"
    );
}
