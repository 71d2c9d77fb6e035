//! The MLflow server that one attempt's command talks to. It answers from the spool, with no scheduler.

use std::{convert::Infallible, fs, io, os::fd::AsRawFd, sync::Arc};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, Path, Query, Request, State},
    http::{StatusCode, Uri},
    middleware::{self, Next},
    response::Response,
    routing::{get, post, put},
};
use futures::StreamExt;
use runyard_proto::{File, FileRecord, LogStream, MAX_MESSAGE_BYTES, Work, blob, record::Record, unix_millis};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::UnixListener};

use super::{
    Spool,
    mlflow::{Batch, Error, RunId, labels_json, metric_json, parse},
};
use crate::{
    attempt::{Attempt, Folder},
    handoff::TRACKING_SOCKET,
};

type Reply = Result<Json<Value>, Error>;
type Shared = State<Arc<Run>>;

pub(crate) struct Tracking {
    listener: UnixListener,
    run: Arc<Run>,
}

struct Run {
    work: Work,
    folder: Folder,
    token: blake3::Hash,
    started_at: i64,
    spool: Arc<Spool>,
}

/// Clients expect digits.
pub(crate) fn experiment_id(name: &str) -> String {
    u64::from_str_radix(&blob::hash(name.as_bytes())[..12], 16).unwrap_or_default().to_string()
}

impl Tracking {
    pub fn listen(attempt: &Attempt) -> io::Result<Self> {
        // A socket's path may have only 107 bytes, so it is reached through the open folder.
        let control = fs::File::open(attempt.folder.control())?;
        let socket = format!("/proc/self/fd/{}/{TRACKING_SOCKET}", control.as_raw_fd());
        let _ = fs::remove_file(&socket);
        let token = blake3::hash(format!("Bearer {}", attempt.folder.token()?).as_bytes());
        let run = Run {
            work: attempt.work.clone(),
            folder: attempt.folder.clone(),
            token,
            started_at: unix_millis(),
            spool: attempt.spool.clone(),
        };
        Ok(Self { listener: UnixListener::bind(socket)?, run: Arc::new(run) })
    }

    pub async fn serve(self) -> Infallible {
        let log_one = |wrap: fn(&[u8]) -> Result<Batch, Error>| {
            post(async move |State(run): Shared, body: Bytes| run.log(&body, wrap(&body)?))
        };
        let tracking = Router::new()
            .route("/runs/get", get(get_run))
            .route("/runs/update", post(update_run))
            .route("/runs/log-batch", log_one(parse))
            .route("/runs/log-metric", log_one(|body| Ok(Batch { metrics: vec![parse(body)?], ..Batch::default() })))
            .route("/runs/log-parameter", log_one(|body| Ok(Batch { params: vec![parse(body)?], ..Batch::default() })))
            .route("/runs/set-tag", log_one(|body| Ok(Batch { tags: vec![parse(body)?], ..Batch::default() })))
            .route("/experiments/get", get(get_experiment))
            .route("/experiments/get-by-name", get(get_experiment));
        let routes = Router::new()
            .nest("/api/2.0/mlflow", tracking)
            .route("/api/2.0/mlflow-artifacts/artifacts/{*path}", put(put_artifact))
            .fallback(unserved)
            .method_not_allowed_fallback(unserved)
            .layer(DefaultBodyLimit::max(MAX_MESSAGE_BYTES))
            .layer(middleware::from_fn_with_state(self.run.clone(), require_token))
            .with_state(self.run);
        let _ = axum::serve(self.listener, routes).await;
        std::future::pending().await
    }
}

async fn require_token(State(run): Shared, request: Request, next: Next) -> Result<Response, Error> {
    // Comparing these hashes takes constant time.
    match request.headers().get("authorization").map(|header| blake3::hash(header.as_bytes())) {
        Some(token) if token == run.token => Ok(next.run(request).await),
        _ => Err(Error(
            StatusCode::UNAUTHORIZED,
            "UNAUTHENTICATED",
            "send the job's MLFLOW_TRACKING_TOKEN as a bearer token".into(),
        )),
    }
}

async fn unserved(uri: Uri) -> Error {
    let message = format!(
        "Runyard does not serve {} yet. A job can log metrics, parameters, tags and artifacts to its own run.",
        uri.path()
    );
    Error(StatusCode::NOT_FOUND, "ENDPOINT_NOT_FOUND", message)
}

async fn get_run(State(run): Shared, Query(id): Query<RunId>) -> Reply {
    run.require_own(&id)?;
    let summary = run.spool.summary();
    let mut tags = run.work.tags.clone();
    tags.extend(summary.tags.clone());
    let metrics: Value = summary.latest_metrics.iter().map(metric_json).collect();
    let data = json!({"metrics": metrics, "params": labels_json(&summary.parameters), "tags": labels_json(&tags)});
    Ok(Json(json!({"run": {"info": run.info(), "data": data, "inputs": {}}})))
}

/// The status is not taken: clients report FINISHED even after an uncaught exception. The exit code decides.
async fn update_run(State(run): Shared, body: Bytes) -> Reply {
    run.require_own(&parse(&body)?)?;
    Ok(Json(json!({"run_info": run.info()})))
}

#[derive(Deserialize)]
struct ExperimentQuery {
    experiment_name: Option<String>,
}

/// Any name gives the job's own experiment, so that a script's `set_experiment` does not end its run.
async fn get_experiment(State(run): Shared, Query(query): Query<ExperimentQuery>) -> Reply {
    let (name, id) = (&run.work.experiment_name, experiment_id(&run.work.experiment_name));
    if let Some(other) = query.experiment_name.filter(|other| other != name) {
        let notice = format!(
            "The script asked for the experiment {other:?}, but the run stays in {name:?}. `experiment_name` in the job's file sets that.\n"
        );
        io::Write::write_all(&mut run.folder.open_log(LogStream::System)?, notice.as_bytes())?;
    }
    let location = format!("mlflow-artifacts:/{id}");
    Ok(Json(
        json!({"experiment": {"experiment_id": id, "name": name, "artifact_location": location, "lifecycle_stage": "active"}}),
    ))
}

async fn put_artifact(State(run): Shared, Path(path): Path<String>, body: Body) -> Reply {
    let within = path.strip_prefix(&run.artifact_root()).and_then(|path| path.strip_prefix('/'));
    let path = within
        .filter(|path| blob::is_contained_path(path))
        .ok_or_else(|| Error::invalid(format!("{path} is not within this run's artifacts")))?;
    let (file, staged) = run.spool.temporary_file()?.into_parts();
    let (mut file, mut hasher, mut chunks) = (
        tokio::io::BufWriter::with_capacity(blob::CHUNK_BYTES, tokio::fs::File::from_std(file)),
        blake3::Hasher::new(),
        body.into_data_stream(),
    );
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| Error::invalid(format!("the upload broke off: {error}")))?;
        hasher.update(&chunk);
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    let file = File {
        path: path.into(),
        size: hasher.count(),
        hash: hasher.finalize().to_hex().to_string(),
        executable: false,
    };
    staged.persist(run.spool.staged(&file.hash)).map_err(io::Error::from)?;
    run.spool.append(vec![Record::File(FileRecord { output: String::new(), file: Some(file) })])?;
    Ok(Json(json!({})))
}

impl Run {
    fn require_own(&self, id: &RunId) -> Result<(), Error> {
        let own = &self.work.run_name;
        if id.get() == own {
            Ok(())
        } else {
            Err(Error::not_found(format!("this job can reach only its own run, {own}, and not {:?}", id.get())))
        }
    }

    fn artifact_root(&self) -> String {
        format!("{}/{}/artifacts", experiment_id(&self.work.experiment_name), self.work.run_name)
    }

    fn info(&self) -> Value {
        let Work { run_name, display_name, experiment_name, .. } = &self.work;
        json!({
            "run_id": run_name,
            "run_uuid": run_name,
            "run_name": if display_name.is_empty() { run_name } else { display_name },
            "experiment_id": experiment_id(experiment_name),
            "status": "RUNNING",
            "start_time": self.started_at,
            "artifact_uri": format!("mlflow-artifacts:/{}", self.artifact_root()),
            "lifecycle_stage": "active",
        })
    }

    fn log(&self, body: &[u8], batch: Batch) -> Reply {
        self.require_own(&parse(body)?)?;
        for parameter in &batch.params {
            if let Some(old) =
                self.spool.summary().parameters.get(&parameter.key).filter(|old| **old != parameter.value)
            {
                let (key, new) = (&parameter.key, &parameter.value);
                return Err(Error::invalid(format!(
                    "the parameter {key:?} is already {old:?}, and cannot become {new:?}; use a tag or a metric for what changes"
                )));
            }
        }
        self.spool.append(batch.into_records()?)?;
        Ok(Json(json!({})))
    }
}
