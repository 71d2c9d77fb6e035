//! MLflow over HTTP, for clients outside any job: `/api/…` for the default workspace, and `/workspaces/NAME/api/…`.

use std::io::Write;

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

use super::{Answer, Result, Stored};
use crate::{auth, blobs::Staged, error::ErrorKind, leader::Leader};

pub(in crate::api) fn routes(leader: Leader) -> Router {
    Router::new()
        .route("/api/{*rest}", any(serve))
        .route("/workspaces/{name}/api/{*rest}", any(serve))
        .with_state(leader)
}

async fn serve(State(leader): State<Leader>, request: Request) -> Result<Response> {
    tokio::select! {
        biased;
        response = respond(&leader, request) => response,
        failure = leader.failed() => Err(failure.into()),
    }
}

async fn respond(leader: &Leader, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    let user = auth::http_user(leader, &head.headers).await?;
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
        crate::store::DEFAULT_WORKSPACE
    } else {
        workspace
    };
    user.require(needed, named_workspace)?;
    let only_reads = head.method == Method::GET
        || ["/search", "/get-latest-versions"]
            .iter()
            .any(|end| path.ends_with(end));
    if let Some(why) = &leader.inertia
        && !only_reads
    {
        return Err(crate::origin::refusal(ErrorKind::FailedPrecondition, why).into());
    }

    let workspace = leader.workspace(workspace).await?;
    let mut call = MlflowCall {
        method: head.method.to_string(),
        path: path.into(),
        idempotency_key: auth::new_secret(),
        ..MlflowCall::default()
    };
    let mut _permit = None;
    let without_query = path.split('?').next().unwrap_or_default();
    if head.method == Method::PUT && matches!(Route::of(without_query)?, Route::Artifact(_)) {
        call.file = Some(receive(leader, &workspace, body).await?);
    } else {
        let (bytes, permit) = leader.gate.read_body(&user.name, body).await?;
        call.body = bytes;
        _permit = Some(permit);
    }

    Ok(match leader.answer(&workspace, &user, None, call).await? {
        Answer::Text(text) => ([(header::CONTENT_TYPE, "application/json")], text).into_response(),
        Answer::File(file) => send(leader.clone(), file),
    })
}

async fn receive(leader: &Leader, workspace: &str, body: Body) -> Result<File> {
    let mut staged = tempfile::NamedTempFile::new_in(leader.blobs.staging())?;
    let mut hasher = blake3::Hasher::new();
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks
        .try_next()
        .await
        .map_err(|error| Error::invalid(format!("the upload broke off: {error}")))?
    {
        leader.reserve.require_room_for(chunk.len())?;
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
    leader.blobs.keep(vec![staged], workspace).await.stored()?;
    Ok(file)
}

/// The headers keep a browser from rendering the file as a page of the scheduler's origin.
fn send(leader: Leader, File { hash, size, .. }: File) -> Response {
    let read = move |start: u64| {
        let leader = leader.clone();
        let hash = hash.clone();
        let end = size.min(start + blob::CHUNK_BYTES as u64);
        async move { leader.blobs.read(&hash, start..end).await }
    };
    let starts = (0..size).step_by(blob::CHUNK_BYTES);
    let body = Body::from_stream(stream::iter(starts).map(read).buffered(4));
    let kind = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (kind, [(header::CONTENT_LENGTH, size)], body).into_response()
}
