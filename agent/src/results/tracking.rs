//! The MLflow server that one attempt's command talks to. What training logs to its own run is answered from the spool,
//! with no scheduler. The rest is forwarded.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    fs,
    future::ready,
    io::{self, Write},
    os::{fd::AsRawFd, unix::fs::FileExt},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Json, Router,
    body::Body,
    extract::{Request, State},
    http::Method,
    response::{IntoResponse, Response},
};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use runyard_mlflow::{Arguments, Batch, Error, NAME_TAG, Route, experiment_id};
use runyard_proto::{
    File, FileRecord, LogStream, MAX_MESSAGE_BYTES, MlflowCall, MlflowReply, Work, blob,
    record::Record, unix_millis,
};
use runyard_shim_protocol::protocol::TRACKING_SOCKET;
use runyard_text as text;
use serde_json::{Value, json};
use tempfile::TempPath;
use tokio::net::UnixListener;

use super::{Forwarder, Spool, experiment::AskedExperiment, node_count};
use crate::{attempt_folder::Folder, files};

const FULL_DISK_PAUSE: Duration = Duration::from_millis(500);
/// How long to wait for the scheduler's view of the run, before the spool's will do.
const SCHEDULER_TIMEOUT: Duration = Duration::from_secs(2);
/// What is left of a message beside the rest of a forwarded call.
const MAX_BODY_BYTES: usize = MAX_MESSAGE_BYTES - (1 << 20);

pub(crate) struct Tracking {
    forwarder: Forwarder,
    work: Work,
    folder: Folder,
    token: blake3::Hash,
    started_at: i64,
    spool: Arc<Spool>,
    asked: Mutex<AskedExperiment>,
    /// The client has tied datasets or models to the run, which the spool does not know of.
    has_linked: AtomicBool,
    /// Processes on other nodes log to the same run.
    has_peers: bool,
    /// The scheduler has let a call wait in vain, and has not caught up since.
    is_scheduler_away: AtomicBool,
    /// Held while a parameter is checked for another value and stored.
    parameter_lock: tokio::sync::Mutex<()>,
}

impl Tracking {
    pub fn new(
        work: &Work,
        folder: &Folder,
        spool: &Arc<Spool>,
        forwarder: Forwarder,
    ) -> io::Result<Self> {
        Ok(Self {
            forwarder,
            work: work.clone(),
            folder: folder.clone(),
            token: blake3::hash(format!("Bearer {}", folder.token()?).as_bytes()),
            started_at: unix_millis(),
            spool: spool.clone(),
            asked: AskedExperiment::load(folder.root.join("experiment")).into(),
            has_linked: false.into(),
            has_peers: node_count(work) > 1,
            is_scheduler_away: false.into(),
            parameter_lock: Default::default(),
        })
    }

    fn listen(&self) -> io::Result<UnixListener> {
        // A socket's path may have only 107 bytes, so it is reached through the open folder.
        let control = fs::File::open(self.folder.control())?;
        let socket = format!("/proc/self/fd/{}/{TRACKING_SOCKET}", control.as_raw_fd());
        let _ = fs::remove_file(&socket);
        UnixListener::bind(socket)
    }

    /// Until the server listens, the shim holds the command's calls.
    pub async fn serve(self) -> Infallible {
        let listener = loop {
            match self.listen() {
                Ok(listener) => break listener,
                Err(error) => tracing::warn!(%error, "cannot serve MLflow calls yet"),
            }
            tokio::time::sleep(FULL_DISK_PAUSE * 4).await;
        };
        let handle = async |State(tracking): State<Arc<Self>>, request: Request| {
            tracking.handle(request).await
        };
        let _ = axum::serve(
            listener,
            Router::new().fallback(handle).with_state(Arc::new(self)),
        )
        .await;
        std::future::pending().await
    }

    async fn handle(&self, request: Request) -> Result<Response, Error> {
        let (head, body) = request.into_parts();
        // Comparing these hashes takes constant time.
        let authorization = head.headers.get("authorization");
        if authorization.map(|header| blake3::hash(header.as_bytes())) != Some(self.token) {
            return Err(Error::unauthenticated(
                "send the job's MLFLOW_TRACKING_TOKEN as a bearer token",
            ));
        }

        let path = head
            .uri
            .path_and_query()
            .map(ToString::to_string)
            .unwrap_or_default();
        let mut call = MlflowCall {
            id: Some(self.folder.id),
            method: head.method.to_string(),
            path,
            ..MlflowCall::default()
        };
        let route = match Route::of(head.uri.path())? {
            Route::Artifact(path) if head.method == Method::PUT => {
                return self.put_artifact(&path, call, body).await;
            }
            Route::Artifact(_) => String::new(),
            Route::Api(route) => route,
        };

        let too_large = |_| {
            Error::invalid(format!(
                "a request has at most {}",
                text::bytes(MAX_BODY_BYTES as u64)
            ))
        };
        call.body = axum::body::to_bytes(body, MAX_BODY_BYTES)
            .await
            .map_err(too_large)?;
        let arguments = Arguments::new(head.uri.query().unwrap_or_default(), &call.body)?;
        let is_own = arguments
            .run_id()
            .is_ok_and(|run| run == self.work.run_name);
        let answer = if !is_own {
            self.own_experiment(&route, &arguments)
        } else if route == "runs/get" {
            Some(self.get_run(&call).await)
        } else {
            self.answer_for_run(&route, &arguments).await?
        };
        if let Some(answer) = answer {
            return Ok(Json(answer).into_response());
        }

        let reply = self.forwarder.forward(&self.spool, call, None).await?;
        self.note_forwarded(&route, is_own, &reply);
        self.forwarder.respond(reply).await
    }

    /// Remembers what a call that the scheduler has answered means for later calls.
    fn note_forwarded(&self, route: &str, is_own_run: bool, reply: &MlflowReply) {
        match route {
            "runs/log-inputs" | "runs/outputs" | "runs/log-model" if is_own_run => {
                self.has_linked.store(true, Relaxed)
            }
            "runs/search" | "runs/create" | "logged-models/search" => {
                self.asked.lock().forget_lookups()
            }
            "experiments/get" | "experiments/get-by-name" if reply.status == 200 => {
                let answer: Value = serde_json::from_slice(&reply.json).unwrap_or_default();
                self.asked.lock().note_lookup(&answer["experiment"]);
            }
            _ => {}
        }
    }

    async fn get_run(&self, call: &MlflowCall) -> Value {
        let mut from_scheduler = None;
        // A later attempt may have gone on from an earlier one's metrics.
        if self.has_linked.load(Relaxed) || self.has_peers || self.folder.id.number > 1 {
            let reply = self
                .ask(call.clone())
                .await
                .filter(|reply| reply.status == 200);
            from_scheduler = reply.and_then(|reply| serde_json::from_slice(&reply.json).ok());
        }
        let mut answer = from_scheduler.unwrap_or_else(|| {
            let info = self.info();
            let tags = self.tags();
            let summary = self.spool.summary();
            let data =
                runyard_mlflow::run_data(&summary.latest_metrics, &summary.parameters, &tags);
            json!({"run": {"info": info, "data": data, "inputs": {}}})
        });
        if let Some(id) = self.asked.lock().for_check() {
            answer["run"]["info"]["experiment_id"] = id;
        }
        answer
    }

    /// `None` while the scheduler is away, since training must not wait for it.
    async fn unless_away<T>(&self, answer: impl Future<Output = T>) -> Option<T> {
        if self.is_scheduler_away.load(Relaxed) && self.spool.drained().now_or_never().is_none() {
            return None;
        }
        let answer = tokio::time::timeout(SCHEDULER_TIMEOUT, answer).await.ok();
        self.is_scheduler_away.store(answer.is_none(), Relaxed);
        answer
    }

    async fn ask(&self, call: MlflowCall) -> Option<MlflowReply> {
        self.unless_away(self.forwarder.forward(&self.spool, call, None))
            .await?
            .ok()
    }

    /// Only the scheduler knows whether another node has given a parameter another value.
    async fn claim_parameters(&self, batch: &Batch) -> Result<(), Error> {
        if !self.has_peers {
            return Ok(());
        }
        let Some(body) = batch.parameters_call(&self.work.run_name) else {
            return Ok(());
        };
        let call = MlflowCall {
            id: Some(self.folder.id),
            method: Method::POST.to_string(),
            path: "/api/2.0/mlflow/runs/log-batch".into(),
            body: body.into(),
            ..MlflowCall::default()
        };
        let Some(refusal) = self.ask(call).await.filter(|reply| reply.status == 400) else {
            return Ok(());
        };
        let refusal: Value = serde_json::from_slice(&refusal.json).unwrap_or_default();
        Err(Error::invalid(
            refusal["message"].as_str().unwrap_or_default(),
        ))
    }

    /// `None` if the spool cannot answer.
    async fn answer_for_run(
        &self,
        route: &str,
        arguments: &Arguments,
    ) -> Result<Option<Value>, Error> {
        match route {
            // The status is not taken: clients report FINISHED even after an uncaught exception. The exit code decides.
            "runs/update" => {
                self.note_start()?;
                let name_tag = arguments
                    .required("run_name")
                    .map(|name| (NAME_TAG.into(), name.into()));
                self.log(Batch::of_tags(name_tag)).await?;
                return Ok(Some(json!({"run_info": self.info()})));
            }
            "runs/delete-tag" if self.tags().contains_key(arguments.text("key")) => {
                self.append(vec![Record::RemovedTag(arguments.text("key").into())])
                    .await?;
            }
            _ => match Batch::of(route, arguments)? {
                Some(batch) => self.log(batch).await?,
                None => return Ok(None),
            },
        }
        Ok(Some(json!({})))
    }

    /// Clients look the run's experiment up before they log anything.
    fn own_experiment(&self, route: &str, arguments: &Arguments) -> Option<Value> {
        let name = &self.work.experiment_name;
        let is_own = arguments.text("experiment_name") == name
            || arguments.text("experiment_id") == experiment_id(name);
        (is_own && route.starts_with("experiments/get"))
            .then(|| json!({"experiment": runyard_mlflow::new_experiment(name)}))
    }

    fn tags(&self) -> BTreeMap<String, String> {
        let summary = self.spool.summary();
        let mut tags = self.work.tags.clone();
        tags.retain(|key, _| !summary.removed_tags.contains(key));
        tags.extend(summary.tags.clone());
        let name = if self.work.display_name.is_empty() {
            &self.work.run_name
        } else {
            &self.work.display_name
        };
        tags.entry(NAME_TAG.into()).or_insert(name.clone());
        tags
    }

    fn info(&self) -> Value {
        runyard_mlflow::run_info(
            &self.work.run_name,
            &self.work.experiment_name,
            &self.tags(),
            self.started_at,
        )
    }

    fn note_start(&self) -> io::Result<()> {
        let Some(other) = self.asked.lock().note_start() else {
            return Ok(());
        };
        let own = &self.work.experiment_name;
        let notice = format!(
            "The script asked for the experiment {other}, but the run stays in {own:?}. `experiment_name` in the job's file sets that.\n"
        );
        self.folder
            .open_log(LogStream::System)?
            .write_all(notice.as_bytes())
    }

    async fn log(&self, batch: Batch) -> Result<(), Error> {
        let _lock = if batch.has_parameters() {
            Some(self.parameter_lock.lock().await)
        } else {
            None
        };
        self.claim_parameters(&batch).await?;
        let is_read_by_peers = self.has_peers && batch.has_labels();
        let records = {
            let summary = self.spool.summary();
            batch.into_records(&summary.parameters, summary.label_bytes)?
        };
        self.append(records).await?;
        if is_read_by_peers {
            self.unless_away(self.spool.drained()).await;
        }
        Ok(())
    }

    async fn append(&self, records: Vec<Record>) -> Result<(), Error> {
        Ok(retry(|| ready(self.spool.append(records.clone()))).await?)
    }

    async fn put_artifact(
        &self,
        path: &str,
        call: MlflowCall,
        body: Body,
    ) -> Result<Response, Error> {
        let within = blob::below(
            &runyard_mlflow::artifact_root(&self.work.experiment_name, &self.work.run_name),
            path,
        );
        let within = within.map(|path| {
            path.split('/')
                .filter(|part| !matches!(*part, "" | "."))
                .collect::<Vec<_>>()
                .join("/")
        });
        if within
            .as_ref()
            .is_some_and(|path| !blob::is_contained_path(path))
        {
            return Err(Error::invalid(format!(
                "{path} is not within this run's artifacts"
            )));
        }

        let (file, staged) = self.receive(body).await?;
        let Some(path) = within else {
            let call = MlflowCall {
                file: Some(file),
                ..call
            };
            let reply = self
                .forwarder
                .forward(&self.spool, call, Some(&staged))
                .await?;
            return self.forwarder.respond(reply).await;
        };
        self.spool.keep_staged(&file.hash, staged)?;
        let record = FileRecord {
            file: Some(File { path, ..file }),
            ..FileRecord::default()
        };
        self.append(vec![Record::File(record)]).await?;
        Ok(Json(json!({})).into_response())
    }

    async fn receive(&self, body: Body) -> Result<(File, TempPath), Error> {
        let (file, staged) = retry(|| ready(self.spool.temporary_file()))
            .await?
            .into_parts();
        let file = Arc::new(file);
        let mut hasher = blake3::Hasher::new();
        let mut chunks = body.into_data_stream();
        while let Some(chunk) = chunks.next().await {
            let chunk =
                chunk.map_err(|error| Error::invalid(format!("the upload broke off: {error}")))?;
            let offset = hasher.count();
            let write = || {
                let file = file.clone();
                let chunk = chunk.clone();
                files::blocking(move || file.write_all_at(&chunk, offset))
            };
            retry(write).await?;
            hasher.update(&chunk);
        }
        let file = File {
            size: hasher.count(),
            hash: hasher.finalize().to_hex().to_string(),
            ..File::default()
        };
        Ok((file, staged))
    }
}

/// On a full disk a call waits, as the command's output does.
async fn retry<T, F: Future<Output = io::Result<T>>>(write: impl Fn() -> F) -> io::Result<T> {
    loop {
        match write().await {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {}
            written => return written,
        }
        tokio::time::sleep(FULL_DISK_PAUSE).await;
    }
}
