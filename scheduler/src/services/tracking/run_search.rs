//! Runs as MLflow shows them, and `runs/search`.

use std::collections::{BTreeMap, BTreeSet};

use runyard_mlflow::{
    NAME_TAG, run_data, run_info,
    search::{self, Attributes, Fact, Key, Scope, Search},
};
use runyard_planner::RunId;
use runyard_proto::{MAX_MESSAGE_BYTES, RunStatus};
use runyard_store::{AttemptMetadata, Labels, StoredRun};
use serde_json::{Value, json};

use super::{Call, Result};
use crate::services::tracking::Stored;

const ATTRIBUTES: Attributes = &[
    ("run_id run_uuid", "/info/run_id"),
    ("run_name", "/info/run_name"),
    ("status", "/info/status"),
    ("start_time created", "/info/start_time"),
    ("end_time", "/info/end_time"),
    ("user_id", "/info/user_id"),
    ("artifact_uri", "/info/artifact_uri"),
];

/// The job's tags and its `mlflow.*` properties, overridden by the tags that were logged.
pub(crate) fn tags_of(run: &StoredRun, labels: &Labels) -> BTreeMap<String, String> {
    let mut tags = run.job.tags.clone();
    tags.extend(
        run.job
            .properties
            .clone()
            .into_iter()
            .filter(|(key, _)| key.starts_with("mlflow.")),
    );
    let name = if run.job.display_name.is_empty() {
        run.state.name.to_string()
    } else {
        run.job.display_name.clone()
    };
    tags.insert(NAME_TAG.into(), name);
    tags.retain(|key, _| key == NAME_TAG || !labels.is_removed(key));
    tags.extend(labels.tags.clone());
    tags
}

impl Call<'_> {
    pub(super) async fn show_run(&self, run: &StoredRun) -> Result {
        Ok(self.show_runs(std::slice::from_ref(run)).await?.remove(0))
    }

    async fn show_runs(&self, runs: &[StoredRun]) -> Result<Vec<Value>> {
        let ids = runs.iter().map(StoredRun::last_attempt).collect::<Vec<_>>();
        let mut labels = self.tracking.store.labels_of(&ids).await.stored()?;
        let mut metrics = self.tracking.store.latest_metrics(&ids).await.stored()?;
        let show = |(run, id): (&StoredRun, _)| {
            let labels = labels.remove(id).unwrap_or_default();
            let tags = tags_of(run, &labels);
            let linked = |kind| {
                labels
                    .notes(kind)
                    .filter_map(|(_, body)| serde_json::from_slice::<Value>(body).ok())
                    .collect::<Value>()
            };
            let metrics = metrics.remove(id).unwrap_or_default();
            json!({
                "info": info(run, &tags),
                "data": run_data(&metrics, &labels.parameters, &tags),
                "inputs": {
                    "dataset_inputs": linked(AttemptMetadata::DatasetInput),
                    "model_inputs": linked(AttemptMetadata::ModelInput),
                },
                "outputs": {"model_outputs": linked(AttemptMetadata::ModelOutput)},
            })
        };
        Ok(runs.iter().zip(&ids).map(show).collect())
    }

    /// Only the sort key and the id of each match are held in memory. The runs of the page are then
    /// read again.
    pub(super) async fn search_runs(&self) -> Result {
        let store = &self.tracking.store;
        let arguments = &self.arguments;
        let order = arguments
            .texts("order_by")
            .into_iter()
            .chain(["start_time DESC", "run_id"]);
        let search = Search::new(ATTRIBUTES, arguments.text("filter"), order)?;

        let mut found = Vec::new();
        let experiments: BTreeSet<_> = arguments
            .texts("experiment_ids")
            .into_iter()
            .filter(|id| id.parse::<u64>().is_ok())
            .collect();
        for experiment in experiments {
            let mut after = RunId(0);
            loop {
                let mut runs = store
                    .runs_in_experiment(self.workspace, experiment, after)
                    .await
                    .stored()?;
                let Some(last) = runs.last() else {
                    break;
                };
                after = last.state.id;
                runs.retain(|run| self.is_in_view("run_view_type", run.archived));
                for (run, shown) in runs.iter().zip(self.show_runs(&runs).await?) {
                    if let Some(rank) = search.rank(&shown, |key| facts(&shown, key)) {
                        found.push((rank, run.state.id));
                    }
                }
            }
        }

        let (ids, mut token) = search.page(found, arguments, 1000)?;
        let mut page = Vec::new();
        let mut bytes = 0;
        for ids in ids.chunks(64) {
            // A job's reply passes through its agent, as one message.
            if self.job.is_some() && bytes > MAX_MESSAGE_BYTES / 4 {
                let (start, _) = search::page_bounds(arguments, 1)?;
                token = Some((start + page.len()).to_string());
                break;
            }
            let runs = futures::future::try_join_all(ids.iter().map(|id| store.run(*id)))
                .await
                .stored()?;
            let shown = self.show_runs(&runs).await?;
            bytes += shown.iter().map(|run| run.to_string().len()).sum::<usize>();
            page.extend(shown);
        }
        Ok(search::reply("runs", (page, token)))
    }
}

fn info(run: &StoredRun, tags: &BTreeMap<String, String>) -> Value {
    let mut info = run_info(
        run.state.name.as_str(),
        &run.job.experiment_name,
        tags,
        run.created_at,
    );
    info["status"] = match run.state.status() {
        RunStatus::Unspecified | RunStatus::Queued | RunStatus::Preparing => "SCHEDULED",
        RunStatus::Running | RunStatus::Finalizing | RunStatus::CancelRequested => "RUNNING",
        RunStatus::Completed => "FINISHED",
        RunStatus::Failed => "FAILED",
        RunStatus::Canceled => "KILLED",
    }
    .into();
    if let Some(end) = &run.state.end {
        info["end_time"] = end.at.0.into();
    }
    if info["user_id"] == "" {
        info["user_id"] = run.owner.as_str().into();
    }
    if run.archived {
        info["lifecycle_stage"] = "deleted".into();
    }
    info
}

fn facts(run: &Value, key: &Key) -> Vec<Fact> {
    let inputs = || {
        run["inputs"]["dataset_inputs"]
            .as_array()
            .into_iter()
            .flatten()
    };
    match (key.scope, key.name.as_str()) {
        (Scope::Metric, name) => search::labelled(&run["data"]["metrics"], name, Fact::number),
        (Scope::Parameter, name) => search::labelled(&run["data"]["params"], name, Fact::of),
        (Scope::Dataset, "context") => inputs()
            .flat_map(|input| search::labelled(&input["tags"], "mlflow.data.context", Fact::of))
            .collect(),
        (Scope::Dataset, name) => inputs()
            .filter_map(|input| Fact::of(&input["dataset"][name]))
            .collect(),
        (_, name) => search::labelled(&run["data"]["tags"], name, Fact::of),
    }
}
