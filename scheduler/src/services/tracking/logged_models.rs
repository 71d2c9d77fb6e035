//! `logged-models/…`, where MLflow 3 keeps a model until it is registered.

use runyard_mlflow::{
    Batch, Error, edit_labels, labels_json,
    search::{self, Attributes, Fact, Key, Scope, Search},
};
use runyard_proto::{blob, unix_millis};
use runyard_store::{MlflowEntity, Tree};
use serde_json::{Value, json};

use super::{Call, Result, done};
use crate::services::{runs::naming::generate_name, tracking::Stored};

const ATTRIBUTES: Attributes = &[
    ("name", "/info/name"),
    ("model_id", "/info/model_id"),
    ("model_type", "/info/model_type"),
    ("status", "/info/status"),
    ("source_run_id", "/info/source_run_id"),
    (
        "creation_time creation_timestamp creation_timestamp_ms",
        "/info/creation_timestamp_ms",
    ),
    (
        "last_updated_time last_updated_timestamp last_updated_timestamp_ms",
        "/info/last_updated_timestamp_ms",
    ),
];

impl Call<'_> {
    pub(super) async fn logged_models(&self, rest: &str) -> Result<Option<Value>> {
        let store = &self.tracking.store;
        let arguments = &self.arguments;
        let (id, part) = match (self.method, rest) {
            ("POST", "") => return self.create_logged_model().await.map(Some),
            ("POST", "search") => return self.search_logged_models().await.map(Some),
            _ => rest.split_once('/').unwrap_or((rest, "")),
        };
        let mut model = self.logged_model(id).await?;
        if self.method != "GET" {
            self.require_own_record(&model, "the logged model")?;
        }
        match (self.method, part) {
            ("GET", "") => return Ok(Some(json!({"model": self.with_metrics(model).await?}))),
            ("GET", "artifacts/directories") => {
                let path = arguments.text("artifact_directory_path");
                let folder = blob::join(&format!("0/models/{id}/artifacts"), path);
                return self.list_artifacts(&folder, path).await.map(Some);
            }
            ("DELETE", "") => {
                let workspace = self.workspace;
                store
                    .remove_files(Tree::LoggedModel { workspace, id }, "")
                    .await
                    .stored()?;
                store
                    .remove_tracked(workspace, MlflowEntity::LoggedModel, id)
                    .await
                    .stored()?;
                return Ok(Some(done()));
            }
            ("PATCH", "") => model["info"]["status"] = arguments.required("status")?.into(),
            ("PATCH", "tags") => edit_labels(&mut model["info"]["tags"], |tags| {
                tags.extend(arguments.labels("tags"))
            }),
            ("POST", "params") => {
                let known = runyard_mlflow::labels_of(&model["data"]["params"]);
                arguments.parse::<Batch>()?.into_records(&known, 0)?;
                edit_labels(&mut model["data"]["params"], |params| {
                    params.extend(arguments.labels("params"))
                })
            }
            ("DELETE", _) if let Some(key) = part.strip_prefix("tags/") => {
                edit_labels(&mut model["info"]["tags"], |tags| {
                    tags.remove(key);
                })
            }
            _ => return Ok(None),
        }
        model["info"]["last_updated_timestamp_ms"] = unix_millis().into();
        store
            .put_tracked(self.workspace, MlflowEntity::LoggedModel, id, None, &model)
            .await
            .stored()?;
        Ok(Some(json!({"model": self.with_metrics(model).await?})))
    }

    pub(super) async fn logged_model(&self, id: &str) -> Result {
        let missing = || Error::not_found(format!("there is no logged model with the id {id}"));
        runyard_spec::names::asset(id).map_err(|_| missing())?;
        self.tracking
            .store
            .tracked(self.workspace, MlflowEntity::LoggedModel, id)
            .await
            .stored()?
            .ok_or_else(missing)
    }

    async fn with_metrics(&self, mut model: Value) -> Result {
        let start = format!(
            "{}/",
            model["info"]["model_id"].as_str().unwrap_or_default()
        );
        let mut metrics = self
            .tracking
            .store
            .all_tracked(self.workspace, MlflowEntity::ModelMetric, &start)
            .await
            .stored()?;
        // A search uses each metric's last point.
        let time = |metric: &Value| (metric["step"].as_i64(), metric["timestamp"].as_i64());
        let value = |metric: &Value| metric["value"].as_f64().unwrap_or(0.0);
        metrics.sort_by(|a, b| time(a).cmp(&time(b)).then(value(a).total_cmp(&value(b))));
        model["data"]["metrics"] = metrics.into();
        Ok(without_own_fields(model))
    }

    async fn create_logged_model(&self) -> Result {
        let arguments = &self.arguments;
        let id = format!("m-{}", self.new_id());
        let now = unix_millis();
        let experiment = self.active_experiment().await?["experiment_id"].take();
        let mut attempt = 0;
        let run = match arguments.text("source_run_id") {
            "" => None,
            name => {
                // The model's files appear among the source run's.
                let run = self.tracking.run_reader.find(self.workspace, name).await?;
                attempt = run.last_attempt().number;
                self.require_writable(&run)?;
                Some(run.state.id)
            }
        };

        let name = arguments
            .required("name")
            .map_or_else(|_| generate_name(), String::from);
        let experiment_id = experiment.as_str().unwrap_or_default();
        let info = json!({
            "model_id": id,
            "experiment_id": experiment,
            "name": name,
            "creation_timestamp_ms": now,
            "last_updated_timestamp_ms": now,
            "artifact_uri": format!("mlflow-artifacts:/{experiment_id}/models/{id}/artifacts"),
            "status": "LOGGED_MODEL_PENDING",
            "model_type": arguments.text("model_type"),
            "source_run_id": arguments.text("source_run_id"),
            "tags": labels_json(&arguments.labels("tags")),
        });
        let model = json!({
            "info": info,
            "data": {"params": labels_json(&arguments.labels("params"))},
            "owner": self.user.name,
            "attempt": attempt,
        });
        self.tracking
            .store
            .put_tracked(self.workspace, MlflowEntity::LoggedModel, &id, run, &model)
            .await
            .stored()?;
        Ok(json!({"model": without_own_fields(model)}))
    }

    async fn search_logged_models(&self) -> Result {
        let order: Vec<_> = self
            .arguments
            .list("order_by")
            .iter()
            .map(order_clause)
            .collect();
        let order = order
            .iter()
            .map(String::as_str)
            .chain(["creation_time DESC", "model_id"]);
        let search = Search::new(ATTRIBUTES, self.arguments.text("filter"), order)?;

        let experiments = self.arguments.list("experiment_ids");
        let models = self
            .tracking
            .store
            .all_tracked(self.workspace, MlflowEntity::LoggedModel, "")
            .await
            .stored()?;
        let mut found = Vec::new();
        for model in models {
            if !experiments.contains(&model["info"]["experiment_id"]) {
                continue;
            }
            let model = self.with_metrics(model).await?;
            let is_wanted = self.arguments.list("datasets").is_empty()
                || self.wanted_metrics(&model).count() > 0;
            if is_wanted
                && let Some(rank) = search.rank(&model, |key| self.model_facts(&model, key))
            {
                found.push((rank, model));
            }
        }
        Ok(search::reply(
            "models",
            search.page(found, &self.arguments, 100)?,
        ))
    }

    /// The model's metrics that were measured on one of the search's datasets, if it names any.
    fn wanted_metrics<'a>(
        &'a self,
        model: &'a Value,
    ) -> impl DoubleEndedIterator<Item = &'a Value> {
        let datasets = self.arguments.list("datasets");
        let metrics = model["data"]["metrics"].as_array().into_iter().flatten();
        metrics.filter(move |metric| {
            datasets.is_empty()
                || datasets
                    .iter()
                    .any(|dataset| is_measured_on(metric, dataset))
        })
    }

    fn model_facts(&self, model: &Value, key: &Key) -> Vec<Fact> {
        match key.scope {
            Scope::Metric => {
                let ordering = key
                    .ordering
                    .and_then(|number| self.arguments.list("order_by").get(number));
                let counts = |metric: &&Value| {
                    metric["key"] == *key.name
                        && ordering.is_none_or(|dataset| is_measured_on(metric, dataset))
                };
                let latest = self.wanted_metrics(model).rfind(counts);
                latest
                    .and_then(|metric| Fact::number(&metric["value"]))
                    .into_iter()
                    .collect()
            }
            Scope::Parameter => search::labelled(&model["data"]["params"], &key.name, Fact::of),
            _ => search::labelled(&model["info"]["tags"], &key.name, Fact::of),
        }
    }
}

/// Turns an entry of `order_by` into the text that the other searches take, such as
/// ``metrics.`loss` DESC``.
fn order_clause(order: &Value) -> String {
    let field = order["field_name"].as_str().unwrap_or_default();
    let key = match field.split_once('.') {
        Some((scope, name)) => format!("{scope}.`{}`", name.trim_matches('`').replace('`', "``")),
        None => field.into(),
    };
    let direction = if order["ascending"] == false {
        "DESC"
    } else {
        "ASC"
    };
    format!("{key} {direction}")
}

fn without_own_fields(mut model: Value) -> Value {
    if let Some(fields) = model.as_object_mut() {
        fields.retain(|key, _| key != "owner" && key != "attempt");
    }
    model
}

/// `dataset` may leave out the digest, or the name too.
fn is_measured_on(metric: &Value, dataset: &Value) -> bool {
    let is_same = |key: &&str| {
        dataset[key]
            .as_str()
            .is_none_or(|wanted| wanted.is_empty() || metric[key] == wanted)
    };
    ["dataset_name", "dataset_digest"].iter().all(is_same)
}
