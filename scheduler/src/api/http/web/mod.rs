//! The web page: its files, and its way to the API.
//!
//! It uses no cookie. Every call carries its token, so another site has nothing to ride on.

mod bridge;
mod download;
mod origin;
mod sign_in;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, Path},
    http::{StatusCode, header},
    middleware,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use runyard_proto::refusal;
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::{
    auth::{authenticator::Authenticator, tickets::Tickets, users::Users},
    error::Error,
    installation::Installation,
    services::tokens::Tokens,
};

/// A debug build reads these from the checkout, so that an edit of the page compiles nothing.
#[derive(rust_embed::Embed)]
#[folder = "../web"]
struct Files;

const MAX_FORM_BYTES: usize = 16 << 10;

/// Signs the web page in.
pub(crate) struct WebRoutes {
    pub users: Arc<Users>,
    pub authenticator: Arc<Authenticator>,
    pub tickets: Arc<Tickets>,
    pub tokens: Arc<Tokens>,
}

#[derive(Clone)]
struct Page {
    web: Arc<WebRoutes>,
    /// The gRPC services behind their guard, so that the page has the same rules and the same audit
    /// list.
    services: Router,
}

struct Refusal(Status);

/// A scheduler that does not lead serves the page so that it can say so.
pub(crate) fn routes(
    installation: Arc<Installation>,
    web: Option<(Arc<WebRoutes>, Router)>,
) -> Router {
    let calls = match web {
        Some((web, services)) => Router::new()
            .route("/ui/call/{service}/{method}", post(bridge::call))
            .route("/ui/download", post(download::send))
            .route("/ui/sign-in", post(sign_in::sign_in))
            .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
            .with_state(Page { web, services }),
        None => Router::new().route(
            "/ui/{*call}",
            post(async || Refusal(Status::unavailable("it does not lead"))),
        ),
    };
    calls
        .route("/", get(async || file("index.html")))
        .route(
            "/page/{*path}",
            get(async |Path(path): Path<String>| file(&path)),
        )
        .route_layer(middleware::from_fn_with_state(installation, origin::guard))
}

fn file(path: &str) -> Response {
    let kind = match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        Some("js") => "text/javascript; charset=utf-8",
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    match Files::get(path) {
        Some(file) => ([(header::CONTENT_TYPE, kind)], file.data).into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error.into())
    }
}

impl Refusal {
    fn json(&self) -> Value {
        let code = format!("{:?}", self.0.code());
        let message = self.0.message();
        json!({"error": {"code": code, "message": message, "hint": refusal::hint(&self.0)}})
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self.0.code() {
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound | Code::Unimplemented => StatusCode::NOT_FOUND,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::Internal | Code::Unknown | Code::DataLoss => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        (status, Json(self.json())).into_response()
    }
}
