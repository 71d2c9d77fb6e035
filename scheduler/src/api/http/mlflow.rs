//! MLflow over HTTP, for clients outside any job: `/api/…` for the default workspace, and `/workspaces/NAME/api/…`.

use std::{io::Write, sync::Arc};

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    http::{Method, header},
    response::{IntoResponse, Response},
    routing::any,
};
use futures::{StreamExt, TryStreamExt, stream};
use runyard_mlflow::{Error, Route};
use runyard_proto::{File, MlflowCall, Role, blob, text};
use runyard_store::{
    blobs::{Blobs, Staged},
    disk_reserve::DiskReserve,
    new_secret,
};

use crate::{
    auth::authenticator::Authenticator,
    error::{ErrorKind, OrUnavailable},
    services::{
        tracking::{Answer, Result, Stored, Tracking},
        workspaces::Workspaces,
    },
    term::Term,
};

/// Serves MLflow over HTTP.
pub(crate) struct MlflowRoutes {
    pub reserve: Arc<DiskReserve>,
    pub term: Term,
    pub blobs: Blobs,
    pub authenticator: Arc<Authenticator>,
    pub workspaces: Arc<Workspaces>,
    pub tracking: Arc<Tracking>,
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

async fn respond(routes: &Arc<MlflowRoutes>, request: Request) -> Result<Response> {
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
        call.file = Some(receive(routes, &workspace, body).await?);
    } else {
        let (bytes, permit) = routes.authenticator.read_body(&user.name, body).await?;
        call.body = bytes;
        _permit = Some(permit);
    }

    Ok(
        match routes
            .tracking
            .answer(&workspace, &user, None, call)
            .await?
        {
            Answer::Text(text) => {
                ([(header::CONTENT_TYPE, "application/json")], text).into_response()
            }
            Answer::File(file) => send(routes.clone(), file),
        },
    )
}

async fn receive(routes: &MlflowRoutes, workspace: &str, body: Body) -> Result<File> {
    let mut staged = tempfile::NamedTempFile::new_in(routes.blobs.staging())?;
    let mut hasher = blake3::Hasher::new();
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks
        .try_next()
        .await
        .map_err(|error| Error::invalid(format!("the upload broke off: {error}")))?
    {
        routes
            .reserve
            .require_room_for(chunk.len())
            .or_unavailable()?;
        hasher.update(&chunk);
        if hasher.count() > blob::MAX_FILE_BYTES {
            return Err(Error::invalid(format!(
                "a file may be at most {}",
                text::bytes(blob::MAX_FILE_BYTES)
            )));
        }
        let write = move || staged.write_all(&chunk).map(|()| staged);
        staged = tokio::task::spawn_blocking(write)
            .await
            .map_err(std::io::Error::from)??;
    }
    let file = File {
        hash: hasher.finalize().to_hex().to_string(),
        size: hasher.count(),
        ..File::default()
    };
    let staged = Staged::hashed(staged.into_temp_path(), file.hash.clone(), file.size);
    routes.blobs.keep(vec![staged], workspace).await.stored()?;
    Ok(file)
}

/// The headers keep a browser from rendering the file as a page of the scheduler's origin.
pub(crate) fn send(routes: Arc<MlflowRoutes>, File { hash, size, .. }: File) -> Response {
    let read = move |start: u64| {
        let routes = routes.clone();
        let hash = hash.clone();
        let end = size.min(start + blob::CHUNK_BYTES as u64);
        async move { routes.blobs.read(&hash, start..end).await }
    };
    let starts = (0..size).step_by(blob::CHUNK_BYTES);
    let body = Body::from_stream(stream::iter(starts).map(read).buffered(4));
    let kind = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (kind, [(header::CONTENT_LENGTH, size)], body).into_response()
}
