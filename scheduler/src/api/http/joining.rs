//! What a machine fetches to become a node: a script, and the program itself.

use std::{io, sync::Arc};

use axum::{
    Router,
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use tokio_util::io::ReaderStream;

use crate::{
    auth::{self, Caller, authenticator::Authenticator},
    error::{Error, ErrorKind},
    installation::Installation,
    providers::join_script::join_script,
};

/// Serves the join script and the program.
pub(crate) struct JoinRoutes {
    pub installation: Arc<Installation>,
    pub authenticator: Arc<Authenticator>,
}

pub(crate) fn routes(routes: Arc<JoinRoutes>) -> Router {
    Router::new()
        .route("/join.sh", get(script))
        .route("/runyard", get(program))
        .with_state(routes)
}

fn refusal(error: Error) -> (StatusCode, String) {
    let code = match error.kind() {
        ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorKind::PermissionDenied => StatusCode::FORBIDDEN,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (code, format!("{}\n", error.message()))
}

async fn script(
    State(routes): State<Arc<JoinRoutes>>,
    headers: HeaderMap,
) -> Result<String, (StatusCode, String)> {
    let caller = routes
        .authenticator
        .identify(&headers)
        .await
        .map_err(refusal)?;
    let (Caller::Joining(_), Some(secret)) = (caller, auth::presented(&headers)) else {
        return Err(refusal(Error::permission_denied(
            "this needs a compute's join token",
        )));
    };
    let token = routes.installation.token_for(secret.into(), String::new());
    Ok(join_script(&routes.installation, &token))
}

/// Serves the binary that is running, even if its file has been replaced since: an agent must not
/// be newer than its scheduler.
async fn program(
    State(routes): State<Arc<JoinRoutes>>,
    headers: HeaderMap,
) -> Result<Response, (StatusCode, String)> {
    routes
        .authenticator
        .identify(&headers)
        .await
        .map_err(refusal)?;
    let unreadable = |error: io::Error| refusal(error.into());
    let file = tokio::fs::File::open("/proc/self/exe")
        .await
        .map_err(unreadable)?;
    let size = file.metadata().await.map_err(unreadable)?.len();
    let body = Body::from_stream(ReaderStream::with_capacity(file, 256 << 10));
    Ok(([(header::CONTENT_LENGTH, size)], body).into_response())
}
