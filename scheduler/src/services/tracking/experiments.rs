//! `experiments/…`. An experiment's id follows from its name, so it cannot be renamed.

use runyard_mlflow::{
    DEFAULT_EXPERIMENT, Error, edit_labels, experiment_id, labels_json, new_experiment,
    search::{Attributes, Search},
};
use runyard_proto::{MAX_KEY_BYTES, unix_millis};
use runyard_store::MlflowEntity;
use serde_json::{Value, json};

use super::{Call, Result, done, search_reply};
use crate::services::tracking::Stored;

const ATTRIBUTES: Attributes = &[
    ("name", "/name"),
    ("experiment_id", "/experiment_id"),
    ("creation_time", "/creation_time"),
    ("last_update_time", "/last_update_time"),
];

impl Call<'_> {
    pub(super) async fn experiments(&self, verb: &str) -> Result<Option<Value>> {
        let arguments = &self.arguments;
        let mut experiment = match verb {
            "create" => return self.create_experiment().await.map(Some),
            "search" | "list" => return self.search_experiments().await.map(Some),
            "get-by-name" => {
                let name = arguments.required("experiment_name")?;
                let found = self.find_experiment(&experiment_id(name)).await?;
                found.ok_or_else(|| {
                    Error::not_found(format!("there is no experiment named {name:?}"))
                })?
            }
            _ => {
                self.experiment(arguments.required("experiment_id")?)
                    .await?
            }
        };
        match verb {
            "get" | "get-by-name" => return Ok(Some(json!({"experiment": experiment}))),
            "set-experiment-tag" => {
                let key = arguments.required("key")?.into();
                let value = arguments.text("value").into();
                edit_labels(&mut experiment["tags"], |tags| {
                    tags.insert(key, value);
                });
            }
            "delete-experiment-tag" => edit_labels(&mut experiment["tags"], |tags| {
                tags.remove(arguments.text("key"));
            }),
            "delete" | "restore" => {
                let is_deleted = verb == "delete";
                self.archive_experiment(is_deleted).await?;
                let stage = if is_deleted { "deleted" } else { "active" };
                experiment["lifecycle_stage"] = stage.into();
            }
            "update" => {
                return Err(Error::invalid(
                    "an experiment cannot be renamed, since jobs name it in their files",
                ));
            }
            _ => return Ok(None),
        }
        experiment["last_update_time"] = unix_millis().into();
        self.put_experiment(&experiment).await?;
        Ok(Some(done()))
    }

    /// Deleting an experiment hides everybody's runs in it, so the caller must be allowed to change
    /// them all.
    async fn archive_experiment(&self, is_archived: bool) -> Result<()> {
        if let Some(job) = self.job {
            let message = format!(
                "the job {} cannot delete or restore a whole experiment",
                job.state.name
            );
            return Err(crate::error::Error::permission_denied(message).into());
        }

        let store = &self.tracking.store;
        let id = self.arguments.text("experiment_id");
        for owner in store.run_owners(self.workspace, id).await.stored()? {
            self.require_own(&owner, "a run in the experiment")?;
        }
        store
            .archive_experiment(self.workspace, id, is_archived)
            .await
            .stored()
    }

    pub(super) async fn experiment(&self, id: &str) -> Result {
        self.find_experiment(id)
            .await?
            .ok_or_else(|| Error::not_found(format!("there is no experiment with the id {id}")))
    }

    /// The request's experiment, if it can take new runs and models.
    pub(super) async fn active_experiment(&self) -> Result {
        let id = match self.arguments.text("experiment_id") {
            "" => "0",
            id => id,
        };
        let experiment = self.experiment(id).await?;
        if experiment["lifecycle_stage"] != "active" {
            return Err(Error::invalid(format!(
                "the experiment {} is deleted; restore it first",
                experiment["name"]
            )));
        }
        Ok(experiment)
    }

    /// The default experiment exists before anything is stored of it.
    async fn find_experiment(&self, id: &str) -> Result<Option<Value>> {
        if id.parse::<u64>().is_err() {
            return Ok(None);
        }
        let stored = self
            .tracking
            .store
            .tracked(self.workspace, MlflowEntity::Experiment, id)
            .await
            .stored()?;
        if stored.is_none() && id == "0" {
            return Ok(Some(new_experiment(DEFAULT_EXPERIMENT)));
        }
        Ok(stored)
    }

    async fn put_experiment(&self, experiment: &Value) -> Result<()> {
        let id = experiment["experiment_id"].as_str().unwrap_or_default();
        self.tracking
            .store
            .put_tracked(
                self.workspace,
                MlflowEntity::Experiment,
                id,
                None,
                experiment,
            )
            .await
            .stored()
    }

    async fn create_experiment(&self) -> Result {
        let name = self.arguments.required("name")?;
        if name.len() > MAX_KEY_BYTES {
            return Err(Error::invalid(format!(
                "an experiment's name has at most {MAX_KEY_BYTES} bytes"
            )));
        }
        let mut experiment = new_experiment(name);
        experiment["tags"] = labels_json(&self.arguments.labels("tags"));
        experiment["created_by"] = self.new_id().into();
        match self.find_experiment(&experiment_id(name)).await? {
            Some(existing) if existing["created_by"] == experiment["created_by"] => {}
            Some(_) => return Err(Error::exists(format!("the experiment {name:?} exists"))),
            None => self.put_experiment(&experiment).await?,
        }
        Ok(json!({"experiment_id": experiment["experiment_id"]}))
    }

    async fn search_experiments(&self) -> Result {
        let order = self
            .arguments
            .texts("order_by")
            .into_iter()
            .chain(["creation_time DESC", "experiment_id"]);
        let search = Search::new(ATTRIBUTES, self.arguments.text("filter"), order)?;
        let mut all = self
            .tracking
            .store
            .all_tracked(self.workspace, MlflowEntity::Experiment, "")
            .await
            .stored()?;
        if all
            .iter()
            .all(|experiment| experiment["experiment_id"] != "0")
        {
            all.push(new_experiment(DEFAULT_EXPERIMENT));
        }
        all.retain(|experiment| {
            self.is_in_view("view_type", experiment["lifecycle_stage"] == "deleted")
        });
        search_reply(
            "experiments",
            &search,
            all.into_iter(),
            &self.arguments,
            1000,
        )
    }
}
