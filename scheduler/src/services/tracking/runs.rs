//! `runs/…`. A job's run is one of MLflow's, and a run that a client makes is one of Runyard's.

use std::collections::BTreeMap;

use runyard_mlflow::{Batch, Error, NAME_TAG, PARENT_TAG, history_text, search};
use runyard_planner::{End, RunKind, Timestamp};
use runyard_proto::{JobSpec, MAX_VALUE_BYTES, Record, RunStatus, record, unix_millis};
use runyard_store::{AttemptMetadata, Labels, NewRun, RunNotes, StoredRun, outside_sequence};
use serde_json::{Value, json};

use super::{Call, Result, Tracking, done, run_search::tags_of};
use crate::services::{runs::naming::generate_name, tracking::Stored};

const MODEL_HISTORY_TAG: &str = "mlflow.log-model.history";

impl Call<'_> {
    pub(super) async fn runs(&self, verb: &str) -> Result<Option<Value>> {
        if verb == "create" {
            return self.create_run().await.map(Some);
        }
        let store = &self.tracking.store;
        let arguments = &self.arguments;
        let mut run = self.run().await?;
        if verb != "get" {
            self.require_writable(&run)?;
        }
        if run.archived && !["get", "delete", "restore"].contains(&verb) {
            return Err(Error::invalid(format!(
                "the run {} is deleted; restore it first",
                run.state.name
            )));
        }
        match verb {
            "get" => return Ok(Some(json!({"run": self.show_run(&run).await?}))),
            "update" => return self.update_run(&mut run).await.map(Some),
            "delete" | "restore" => store
                .archive_run(run.state.id, verb == "delete")
                .await
                .stored()?,
            "delete-tag" => {
                let key = arguments.required("key")?;
                if !tags_of(&run, &self.labels(&run).await?).contains_key(key) {
                    return Err(Error::not_found(format!(
                        "the run has no tag named {key:?}"
                    )));
                }
                self.add_records(&run, vec![record::Record::RemovedTag(key.into())])
                    .await?;
            }
            "log-model" => self.note_model(&run).await?,
            "log-inputs" => {
                let keys = [
                    ("datasets", AttemptMetadata::DatasetInput),
                    ("models", AttemptMetadata::ModelInput),
                ];
                self.link(&run, &keys).await?
            }
            "outputs" => {
                self.link(&run, &[("models", AttemptMetadata::ModelOutput)])
                    .await?
            }
            _ => match Batch::of(&format!("runs/{verb}"), arguments)? {
                Some(batch) => self.log(&run, batch).await?,
                None => return Ok(None),
            },
        }
        Ok(Some(done()))
    }

    pub(super) async fn run(&self) -> Result<StoredRun> {
        Ok(self
            .tracking
            .run_reader
            .find(self.workspace, self.arguments.run_id()?)
            .await?)
    }

    async fn labels(&self, run: &StoredRun) -> Result<Labels> {
        self.tracking
            .store
            .labels(run.last_attempt())
            .await
            .stored()
    }

    async fn create_run(&self) -> Result {
        let experiment = self.active_experiment().await?;
        let mut tags = self.arguments.labels("tags");
        let tagged_name = tags.remove(NAME_TAG);
        let display_name = match self.arguments.text("run_name") {
            "" => tagged_name.unwrap_or_else(generate_name),
            given => given.to_owned(),
        };
        let job = JobSpec {
            display_name,
            experiment_name: experiment["name"].as_str().unwrap_or_default().into(),
            ..JobSpec::default()
        };
        let parent = tags
            .get(PARENT_TAG)
            .filter(|parent| runyard_spec::names::run(parent).is_ok())
            .cloned();
        let records = Batch::of_tags(tags).into_records(&BTreeMap::new(), 0)?;
        let run = NewRun {
            workspace: self.workspace.into(),
            owner: self.user.name.clone(),
            name: self.new_id(),
            job,
            notes: RunNotes::default(),
            idempotency_key: Some(self.new_id()),
            warnings: Vec::new(),
            parent: parent.unwrap_or_default(),
            created_at: self
                .arguments
                .number("start_time")
                .unwrap_or_else(unix_millis),
        };

        let id = self.tracking.planner.submit(run, None).await?;
        let run = self.tracking.store.run(id).await.stored()?;
        self.add_records(&run, records).await?;
        Ok(json!({"run": self.show_run(&run).await?}))
    }

    /// A job's status is not taken: clients report FINISHED even after an uncaught exception. Its
    /// exit code decides.
    async fn update_run(&self, run: &mut StoredRun) -> Result {
        if let Ok(name) = self.arguments.required("run_name") {
            self.log(run, Batch::of_tags([(NAME_TAG.into(), name.into())]))
                .await?;
        }
        let status = match self.arguments.text("status") {
            "RUNNING" | "SCHEDULED" => Some(RunStatus::Running),
            "FINISHED" => Some(RunStatus::Completed),
            "FAILED" => Some(RunStatus::Failed),
            "KILLED" => Some(RunStatus::Canceled),
            _ => None,
        };
        if let Some(status) = status
            && run.state.kind == RunKind::Mlflow
        {
            let earlier_end = run.state.end.as_ref().map(|end| end.at.0);
            let ended_at = self
                .arguments
                .number("end_time")
                .or(earlier_end)
                .unwrap_or_else(unix_millis);
            self.tracking
                .set_mlflow_status(run, status, ended_at)
                .await?;
        }
        Ok(json!({"run_info": self.show_run(run).await?["info"]}))
    }

    async fn log(&self, run: &StoredRun, batch: Batch) -> Result<()> {
        let _guard = if batch.has_parameters() {
            Some(self.tracking.parameters_lock.lock().await)
        } else {
            None
        };
        let labels = if batch.has_labels() {
            self.labels(run).await?
        } else {
            Labels::default()
        };
        let bytes = labels
            .parameters
            .iter()
            .chain(&labels.tags)
            .map(|(key, value)| key.len() + value.len())
            .sum();
        self.add_records(run, batch.into_records(&labels.parameters, bytes)?)
            .await
    }

    /// A point that the run has is not added again, so that a client may repeat a call.
    async fn add_records(&self, run: &StoredRun, records: Vec<record::Record>) -> Result<()> {
        let id = run.last_attempt();
        let sequences = outside_sequence(records.len())..;
        let mut records: Vec<_> = records
            .into_iter()
            .zip(sequences)
            .map(|(record, sequence)| Record {
                sequence,
                record: Some(record),
            })
            .collect();
        self.tracking
            .records
            .link_metrics_to_models(id, &records)
            .await?;
        self.tracking
            .records
            .drop_known_points(id, &mut records)
            .await?;
        self.tracking
            .store
            .add_records(id, &records)
            .await
            .stored()?;
        self.tracking
            .notifications
            .results_changed
            .wake(&run.state.id);
        Ok(())
    }

    /// MLflow 1 and 2 record a run's models in a tag. The oldest models are dropped when the tag is
    /// full.
    async fn note_model(&self, run: &StoredRun) -> Result<()> {
        let model: Value = serde_json::from_str(self.arguments.required("model_json")?)
            .map_err(|_| Error::invalid("`model_json` is not JSON"))?;
        let model = [
            "run_id",
            "artifact_path",
            "utc_time_created",
            "model_uuid",
            "flavors",
        ]
        .map(|key| (key, model[key].clone()));
        let history = self.labels(run).await?.tags.remove(MODEL_HISTORY_TAG);
        let mut history: Vec<Value> = history
            .and_then(|text| serde_json::from_str(&text).ok())
            .unwrap_or_default();
        history.push(model.into_iter().collect());
        history.dedup();
        let mut texts = (0..history.len()).map(|start| json!(history[start..]).to_string());
        let fitting = texts.find(|text| text.len() <= MAX_VALUE_BYTES);
        let tag = fitting.map(|text| (MODEL_HISTORY_TAG.into(), text));
        self.log(run, Batch::of_tags(tag)).await
    }

    /// Notes the datasets and logged models under each key, once each.
    async fn link(&self, run: &StoredRun, keys: &[(&str, AttemptMetadata)]) -> Result<()> {
        let notes = keys.iter().flat_map(|(key, kind)| {
            self.arguments.list(key).iter().map(|item| {
                let identity = json!([
                    item["dataset"]["name"],
                    item["dataset"]["digest"],
                    item["model_id"],
                    item["step"]
                ]);
                let hash = runyard_proto::blob::hash(identity.to_string().as_bytes());
                (*kind, hash, item.to_string().into_bytes())
            })
        });
        self.tracking
            .store
            .put_notes(run.last_attempt(), notes.collect())
            .await
            .stored()
    }

    pub(super) async fn metric_history(&self) -> Result<String> {
        let id = self.run().await?.last_attempt();
        let key = self.arguments.required("metric_key")?;
        // MLflow 1 asks for no page, and would not ask for a second.
        let (start, size) = search::page_bounds(&self.arguments, i64::MAX)?;
        let points = self
            .tracking
            .store
            .metric_points(id, key, i64::MIN..=i64::MAX, (start as i64, size as i64))
            .await
            .stored()?;
        let token = (points.len() == size).then(|| (start + size).to_string());
        history_text(key, &points, token).map_err(|error| Error::internal(error.to_string()))
    }
}

impl Tracking {
    pub async fn set_mlflow_status(
        &self,
        run: &mut StoredRun,
        status: RunStatus,
        at: i64,
    ) -> std::result::Result<(), crate::error::Error> {
        run.state.end = status.is_final().then(|| {
            End::new(
                Timestamp(at),
                status,
                "It was made by an MLflow client, and has been ended.",
            )
        });
        self.store.put_mlflow_state(&run.state).await?;
        self.notifications.run_changed.wake(&run.state.id);
        Ok(())
    }
}
