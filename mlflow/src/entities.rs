//! The parts of MLflow's entities that the agent and the scheduler must write alike.

use std::collections::BTreeMap;

use runyard_proto::{MetricPoint, MetricRecord, blob, unix_millis};
use runyard_text as text;
use serde::Serialize;
use serde_json::{Value, json};

pub const DEFAULT_EXPERIMENT: &str = "Default";
pub const NAME_TAG: &str = "mlflow.runName";
pub const PARENT_TAG: &str = "mlflow.parentRunId";
pub const ROOT_TAG: &str = "mlflow.rootRunId";

/// The id follows from the name, so that an agent knows it with no scheduler. Clients expect digits, and 0 for the default.
pub fn experiment_id(name: &str) -> String {
    let hashed = u64::from_str_radix(&blob::hash(name.as_bytes())[..12], 16).unwrap_or_default();
    let id = if name == DEFAULT_EXPERIMENT {
        0
    } else {
        hashed
    };
    id.to_string()
}

pub fn new_experiment(name: &str) -> Value {
    let id = experiment_id(name);
    let now = unix_millis();
    json!({
        "artifact_location": format!("mlflow-artifacts:/{id}"),
        "experiment_id": id,
        "name": name,
        "lifecycle_stage": "active",
        "creation_time": now,
        "last_update_time": now,
    })
}

/// The path of a run's artifacts, among all artifacts.
pub fn artifact_root(experiment: &str, run: &str) -> String {
    format!("{}/{run}/artifacts", experiment_id(experiment))
}

/// The `info` of a run that is still running. `tags` holds its name.
pub fn run_info(
    run: &str,
    experiment: &str,
    tags: &BTreeMap<String, String>,
    start_time: i64,
) -> Value {
    json!({
        "run_id": run,
        "run_uuid": run,
        "run_name": tags.get(NAME_TAG),
        "experiment_id": experiment_id(experiment),
        "user_id": tags.get("mlflow.user").map_or("", String::as_str),
        "status": "RUNNING",
        "start_time": start_time,
        "artifact_uri": format!("mlflow-artifacts:/{}", artifact_root(experiment, run)),
        "lifecycle_stage": "active",
    })
}

pub fn run_data(
    metrics: &BTreeMap<String, MetricPoint>,
    parameters: &BTreeMap<String, String>,
    tags: &BTreeMap<String, String>,
) -> Value {
    let metrics: Value = metrics
        .iter()
        .map(|(key, point)| metric_json(key, point))
        .collect();
    json!({"metrics": metrics, "params": labels_json(parameters), "tags": labels_json(tags)})
}

/// Whether `point` takes the place of `other` as a metric's latest.
pub fn is_later(point: &MetricPoint, other: &MetricPoint) -> bool {
    (point.step, point.timestamp) >= (other.step, other.timestamp)
}

pub fn labels_json(labels: &BTreeMap<String, String>) -> Value {
    labels
        .iter()
        .map(|(key, value)| json!({"key": key, "value": value}))
        .collect()
}

pub fn labels_of(list: &Value) -> BTreeMap<String, String> {
    let pair = |label: &Value| {
        let key = label["key"].as_str()?;
        let value = label["value"].as_str().unwrap_or_default();
        Some((key.into(), value.into()))
    };
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(pair)
        .collect()
}

/// Changes a list of keys and values in place.
pub fn edit_labels(list: &mut Value, edit: impl FnOnce(&mut BTreeMap<String, String>)) {
    let mut labels = labels_of(list);
    edit(&mut labels);
    *list = labels_json(&labels);
}

#[derive(Serialize)]
struct Metric<'a> {
    key: &'a str,
    value: Value,
    timestamp: i64,
    step: i64,
}

impl<'a> Metric<'a> {
    fn new(key: &'a str, point: &MetricPoint) -> Self {
        let value = match text::non_finite(point.value) {
            Some(name) => name.into(),
            None => point.value.into(),
        };
        Self {
            key,
            value,
            timestamp: point.timestamp,
            step: point.step,
        }
    }
}

fn metric_json(key: &str, point: &MetricPoint) -> Value {
    json!(Metric::new(key, point))
}

/// The reply to `metrics/get-history`. It can be long, so it is written with no tree of values in between.
pub fn history_text(
    key: &str,
    points: &[MetricPoint],
    next_page_token: Option<String>,
) -> serde_json::Result<String> {
    #[derive(Serialize)]
    struct History<'a> {
        metrics: Vec<Metric<'a>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        next_page_token: Option<String>,
    }
    let metrics = points.iter().map(|point| Metric::new(key, point)).collect();
    serde_json::to_string(&History {
        metrics,
        next_page_token,
    })
}

pub fn model_metric_json(metric: &MetricRecord, run: &str) -> Value {
    let mut shown = metric_json(&metric.name, &metric.point.unwrap_or_default());
    let more = [
        ("model_id", &*metric.model_id),
        ("run_id", run),
        ("dataset_name", &metric.dataset_name),
        ("dataset_digest", &metric.dataset_digest),
    ];
    for (key, value) in more.into_iter().filter(|(_, value)| !value.is_empty()) {
        shown[key] = value.into();
    }
    shown
}
