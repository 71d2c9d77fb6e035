//! A request that comes over gRPC, and not to the endpoint's URL.

use std::sync::Arc;

use axum::http::{HeaderMap, HeaderValue, Method, header};
use runyard_proto::{MAX_MESSAGE_BYTES, ScoreRequest, ScoreResponse};

use super::{Call, DEPLOYMENT_HEADER, Gateway};
use crate::{
    error::Error,
    services::endpoints::{EndpointHandle, unknown_deployment},
};

impl Gateway {
    pub async fn score(
        self: &Arc<Self>,
        handle: &Arc<EndpointHandle>,
        caller: String,
        request: ScoreRequest,
    ) -> Result<ScoreResponse, Error> {
        let ScoreRequest {
            deployment, body, ..
        } = request;
        let mut headers = HeaderMap::from_iter([(
            header::CONTENT_TYPE,
            HeaderValue::from_static("application/json"),
        )]);
        if !deployment.is_empty() {
            let name = deployment
                .parse()
                .map_err(|_| unknown_deployment(&handle.now(), &deployment))?;
            headers.insert(DEPLOYMENT_HEADER, name);
        }
        let call = Call {
            method: Method::POST,
            path: "/score".into(),
            query: None,
            headers,
            body,
            caller,
            _permit: None,
        };

        let (head, body) = self.answer(handle, call).await.into_parts();
        let lost = |_| {
            Error::aborted("the answer broke off, or is too large")
                .with_hint("call its `scoring_uri` instead")
        };
        let body = axum::body::to_bytes(body, MAX_MESSAGE_BYTES - 1024)
            .await
            .map_err(lost)?;
        Ok(ScoreResponse {
            status: head.status.as_u16().into(),
            body,
        })
    }
}
