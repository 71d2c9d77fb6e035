//! MLflow over HTTP, for clients outside any job: `/api/…` for the default workspace, and
//! `/workspaces/NAME/api/…`.

use std::sync::Arc;

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    http::{Method, header},
    response::{IntoResponse, Response},
    routing::any,
};
use runyard_mlflow::Route;
use runyard_proto::{File, MlflowCall, Role};
use runyard_store::new_secret;

use crate::{
    auth::authenticator::Authenticator,
    error::ErrorKind,
    services::{
        tracking::{Answer, Result, Tracking, files::ArtifactFiles},
        workspaces::Workspaces,
    },
    term::Term,
};

/// Serves MLflow over HTTP.
pub(crate) struct MlflowRoutes {
    pub term: Term,
    pub authenticator: Arc<Authenticator>,
    pub workspaces: Arc<Workspaces>,
    pub tracking: Arc<Tracking>,
    pub files: Arc<ArtifactFiles>,
}

pub(crate) fn routes(routes: Arc<MlflowRoutes>) -> Router {
    Router::new()
        .route("/api/{*rest}", any(serve))
        .route("/workspaces/{name}/api/{*rest}", any(serve))
        .with_state(routes)
}

async fn serve(State(routes): State<Arc<MlflowRoutes>>, request: Request) -> Result<Response> {
    tokio::select! {
        biased;
        response = respond(&routes, request) => response,
        failure = routes.term.failed() => Err(failure.into()),
    }
}

async fn respond(routes: &MlflowRoutes, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    let user = routes.authenticator.http_user(&head.headers).await?;
    let sent = head.uri.path_and_query().map_or("", |sent| sent.as_str());
    let (workspace, path) = match sent.strip_prefix("/workspaces/") {
        Some(rest) => rest.split_at(rest.find('/').unwrap_or(0)),
        None => ("", sent),
    };

    // Authorise before reading the body, and before revealing whether the workspace exists.
    let needed = if head.method == Method::PUT {
        Role::Member
    } else {
        Role::Viewer
    };
    let named_workspace = if workspace.is_empty() {
        runyard_store::DEFAULT_WORKSPACE
    } else {
        workspace
    };
    user.require(needed, named_workspace)?;
    let only_reads = head.method == Method::GET
        || ["/search", "/get-latest-versions"]
            .iter()
            .any(|end| path.ends_with(end));
    if let Some(why) = &routes.term.inert_reason
        && !only_reads
    {
        return Err(crate::origin::refusal(ErrorKind::FailedPrecondition, why).into());
    }

    let workspace = routes.workspaces.resolve(workspace).await?;
    let mut call = MlflowCall {
        method: head.method.to_string(),
        path: path.into(),
        idempotency_key: new_secret(),
        ..MlflowCall::default()
    };
    let mut _permit = None;
    let without_query = path.split('?').next().unwrap_or_default();
    if head.method == Method::PUT && matches!(Route::of(without_query)?, Route::Artifact(_)) {
        call.file = Some(
            routes
                .files
                .receive(&workspace, body.into_data_stream())
                .await?,
        );
    } else {
        let (bytes, permit) = routes.authenticator.read_body(&user.name, body).await?;
        call.body = bytes;
        _permit = Some(permit);
    }

    let answer = routes
        .tracking
        .answer(&workspace, &user, None, call)
        .await?;
    Ok(match answer {
        Answer::Text(text) => ([(header::CONTENT_TYPE, "application/json")], text).into_response(),
        Answer::File(file) => send(&routes.files, file),
    })
}

/// The headers keep a browser from rendering the file as a page of the scheduler's origin.
fn send(files: &Arc<ArtifactFiles>, file: File) -> Response {
    let size = file.size;
    let body = Body::from_stream(files.read(file));
    let kind = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (kind, [(header::CONTENT_LENGTH, size)], body).into_response()
}
