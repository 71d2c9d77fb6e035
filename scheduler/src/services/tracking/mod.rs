//! MLflow's server. Jobs reach it through their agents, and notebooks over HTTP.

pub(crate) mod access;
pub(crate) mod artifacts;
pub(crate) mod experiments;
pub(crate) mod files;
pub(crate) mod logged_models;
pub(crate) mod registry;
pub(crate) mod run_search;
pub(crate) mod runs;
pub(crate) mod versions;

use std::sync::Arc;

use runyard_mlflow::{
    Arguments, Error, Route,
    search::{self, Fact, Key, Search},
};
use runyard_proto::{File, MlflowCall, MlflowReply};
use runyard_store::{Store, StoredRun, disk_reserve::DiskReserve, encryption::Keyring};
use serde_json::Value;

use crate::{
    auth::users::{Principal, Users},
    cluster::{notifications::Notifications, planner_handle::PlannerHandle},
    services::{
        assets::Assets,
        attempts::records::AttemptRecords,
        audit::AuditLog,
        references::{locate::Locator, manifests::Manifests},
        runs::reader::RunReader,
    },
};

pub(crate) type Result<T = Value> = std::result::Result<T, Error>;

struct Call<'a> {
    tracking: &'a Tracking,
    workspace: &'a str,
    user: &'a Principal,
    /// The run whose script makes the call, if one does.
    job: Option<&'a StoredRun>,
    method: &'a str,
    arguments: Arguments,
    /// The same for every try of one request.
    key: &'a str,
}

pub(crate) enum Answer {
    /// JSON.
    Text(String),
    File(File),
}

impl From<Value> for Answer {
    fn from(body: Value) -> Self {
        Self::Text(body.to_string())
    }
}

/// Answers MLflow's calls.
pub(crate) struct Tracking {
    pub reserve: Arc<DiskReserve>,
    pub store: Store,
    pub keyring: Keyring,
    pub planner: PlannerHandle,
    pub notifications: Arc<Notifications>,
    pub users: Arc<Users>,
    pub audit_log: Arc<AuditLog>,
    pub manifests: Arc<Manifests>,
    pub assets: Arc<Assets>,
    pub run_reader: Arc<RunReader>,
    pub locator: Arc<Locator>,
    pub records: Arc<AttemptRecords>,
    /// Held for a read-modify-write of experiments and models.
    pub tracking_lock: tokio::sync::Mutex<()>,
    /// Held to see that a parameter has no other value, and to store it.
    pub parameters_lock: tokio::sync::Mutex<()>,
}

impl Tracking {
    /// A transient error fails the gRPC call, so that the agent tries again and the script never
    /// sees it.
    pub async fn answer_job(
        &self,
        run: StoredRun,
        call: MlflowCall,
    ) -> std::result::Result<MlflowReply, crate::error::Error> {
        let json = |status: u16, text: String| MlflowReply {
            status: status.into(),
            json: text.into(),
            file: None,
        };
        let is_repeated_deletion =
            call.is_repeat && (call.method == "DELETE" || call.path.ends_with("/delete-tag"));
        let owner = self.users.principal(&run.owner).for_live_job();
        match self.answer(&run.workspace, &owner, Some(&run), call).await {
            Err(error) if is_repeated_deletion && error.0 == axum::http::StatusCode::NOT_FOUND => {
                Ok(json(200, done().to_string()))
            }
            Ok(Answer::Text(text)) => Ok(json(200, text)),
            Ok(Answer::File(file)) => Ok(MlflowReply {
                status: 200,
                file: Some(file),
                ..MlflowReply::default()
            }),
            Err(error) if error.is_retryable() => Err(crate::error::Error::unavailable(error.2)),
            Err(error) => Ok(json(error.0.as_u16(), error.json().to_string())),
        }
    }

    pub async fn answer(
        &self,
        workspace: &str,
        user: &Principal,
        job: Option<&StoredRun>,
        request: MlflowCall,
    ) -> Result<Answer> {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let route = Route::of(path)?;
        let arguments = Arguments::new(query, &request.body)?;
        let call = Call {
            tracking: self,
            workspace,
            user,
            job,
            method: &request.method,
            arguments,
            key: &request.idempotency_key,
        };
        user.require(runyard_proto::Role::Viewer, workspace)?;
        let (answer, route) = match route {
            Route::Artifact(path) => (
                call.artifact(&path, request.file).await,
                format!("artifacts/{path}"),
            ),
            Route::Api(route) => (call.dispatch(&route).await, route),
        };
        call.audit(&route, answer.as_ref().err()).await;
        answer
    }
}

impl Call<'_> {
    async fn dispatch(&self, route: &str) -> Result<Answer> {
        let (noun, verb) = route.split_once('/').unwrap_or((route, ""));
        let is_read = self.is_read(noun, verb);
        let is_named_as_read = verb.starts_with("get")
            || ["list", "search", "alias"].contains(&verb)
            || noun == "logged-models";
        if self.method == "GET" && !is_named_as_read {
            return Err(Error::unserved(&format!("GET {route}")));
        }
        if !is_read {
            self.require_member()?;
            self.tracking.reserve.require_room().stored()?;
        }
        let _guard = if is_read || noun == "runs" {
            None
        } else {
            Some(self.tracking.tracking_lock.lock().await)
        };
        let answer = match noun {
            "runs" if verb == "search" => Some(self.search_runs().await?),
            "runs" => self.runs(verb).await?,
            "metrics" if verb == "get-history" => {
                return self.metric_history().await.map(Answer::Text);
            }
            "artifacts" if verb == "list" => Some(self.list_run_artifacts().await?),
            "experiments" => self.experiments(verb).await?,
            "logged-models" => self.logged_models(verb).await?,
            "registered-models" => self.registered_models(verb).await?,
            "model-versions" => self.model_versions(verb).await?,
            _ => None,
        };
        if !is_read {
            self.tracking.notifications.anything_changed.wake(&());
        }
        answer
            .map(Answer::from)
            .ok_or_else(|| Error::unserved(&format!("{} {route}", self.method)))
    }

    /// Whether the view type in the argument `key` includes an entity that is, or is not, deleted.
    fn is_in_view(&self, key: &str, is_deleted: bool) -> bool {
        match self.arguments.text(key) {
            "ALL" => true,
            "DELETED_ONLY" => is_deleted,
            _ => !is_deleted,
        }
    }

    /// 32 hex digits that a repeat of the request gets too.
    fn new_id(&self) -> String {
        runyard_proto::blob::hash(self.key.as_bytes())[..32].into()
    }
}

/// Filters and orders entities that can be searched by their attributes and tags alone, and replies
/// with one page.
fn search_reply(
    key: &str,
    search: &Search,
    entities: impl Iterator<Item = Value>,
    arguments: &Arguments,
    page_size: i64,
) -> Result {
    let ranked = entities.filter_map(|entity| {
        let tags = |key: &Key| search::labelled(&entity["tags"], &key.name, Fact::of);
        let rank = search.rank(&entity, tags)?;
        Some((rank, entity))
    });
    let page = search.page(ranked.collect(), arguments, page_size)?;
    Ok(search::reply(key, page))
}

fn done() -> Value {
    serde_json::json!({})
}

/// Gives a failure of the store the form of MLflow's errors. `?` cannot, since both types belong to
/// other crates.
trait Stored<T> {
    fn stored(self) -> Result<T>;
}

impl<T, E: Into<crate::error::Error>> Stored<T> for std::result::Result<T, E> {
    fn stored(self) -> Result<T> {
        self.map_err(|error| error.into().into())
    }
}
