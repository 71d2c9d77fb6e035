//! `registered-models/…`. A registered model is the name of a model asset, and its aliases are that
//! asset's labels.

use std::collections::BTreeMap;

use runyard_mlflow::{
    Error, edit_labels, labels_json,
    search::{Attributes, Search},
};
use runyard_proto::{Asset, unix_millis};
use runyard_spec::names;
use runyard_store::MlflowEntity;
use serde_json::{Value, json};

use super::{
    Call, Result, done, search_reply,
    versions::{show_version, stage_named, stage_of},
};
use crate::services::tracking::Stored;

const ATTRIBUTES: Attributes = &[
    ("name", "/name"),
    ("creation_timestamp", "/creation_timestamp"),
    (
        "last_updated_timestamp timestamp",
        "/last_updated_timestamp",
    ),
];

pub(super) struct Registered {
    /// What is stored of the model apart from its versions.
    record: Value,
    /// Newest first.
    pub versions: Vec<Asset>,
}

impl Registered {
    /// A model that was made as an asset has no record of its own.
    fn new(record: Option<Value>, versions: Vec<Asset>) -> Option<Self> {
        let implied = versions
            .last()
            .map(|first| json!({"name": first.name, "creation_timestamp": first.created_at}));
        Some(Self {
            record: record.or(implied)?,
            versions,
        })
    }

    /// The newest version of each stage.
    fn latest(&self) -> Vec<&Asset> {
        self.versions
            .iter()
            .rev()
            .map(|version| (stage_of(version), version))
            .collect::<BTreeMap<_, _>>()
            .into_values()
            .collect()
    }

    fn show(&self) -> Value {
        let mut shown = self.record.clone();
        let aliases = self.versions.iter().flat_map(|version| {
            version
                .labels
                .iter()
                .map(|alias| json!({"alias": alias, "version": version.version}))
        });
        let changes = self
            .versions
            .iter()
            .map(|version| version.updated_at.max(version.created_at));
        shown["last_updated_timestamp"] = changes
            .chain(shown["last_updated_timestamp"].as_i64())
            .max()
            .into();
        shown["latest_versions"] = self.latest().into_iter().map(show_version).collect();
        shown["aliases"] = aliases.collect();
        if let Some(fields) = shown.as_object_mut() {
            fields.shift_remove("owner");
        }
        shown
    }
}

impl Call<'_> {
    pub(super) async fn registered_models(&self, verb: &str) -> Result<Option<Value>> {
        let store = &self.tracking.store;
        let arguments = &self.arguments;
        let mut model = match verb {
            "search" | "list" => return self.search_registered_models().await.map(Some),
            "create" => self.new_registered_model().await?,
            _ => self.registered().await?,
        };
        let name = arguments.text("name");
        if ["delete", "update", "set-tag", "delete-tag"].contains(&verb) {
            if model.record["owner"].is_string() {
                self.require_own_record(&model.record, &format!("the model {name}"))?;
            }
            if verb == "delete" || model.record["owner"].is_null() {
                self.require_own_versions(name, "").await?;
            }
        }
        match verb {
            "get" => return Ok(Some(json!({"registered_model": model.show()}))),
            "get-latest-versions" => return self.latest_versions(&model).map(Some),
            "alias" => return self.alias(&model).await.map(Some),
            "delete" => {
                store.retire_model(self.workspace, name).await.stored()?;
                store
                    .remove_tracked(self.workspace, MlflowEntity::RegisteredModel, name)
                    .await
                    .stored()?;
                return Ok(Some(done()));
            }
            "create" => {}
            "update" => model.record["description"] = arguments.text("description").into(),
            "set-tag" => {
                let key = arguments.required("key")?.into();
                let value = arguments.text("value").into();
                edit_labels(&mut model.record["tags"], |tags| {
                    tags.insert(key, value);
                });
            }
            "delete-tag" => edit_labels(&mut model.record["tags"], |tags| {
                tags.remove(arguments.text("key"));
            }),
            "rename" => {
                return Err(Error::invalid(
                    "a model cannot be renamed, since jobs name it; use `copy_model_version`",
                ));
            }
            _ => return Ok(None),
        }
        model.record["last_updated_timestamp"] = unix_millis().into();
        store
            .put_tracked(
                self.workspace,
                MlflowEntity::RegisteredModel,
                name,
                None,
                &model.record,
            )
            .await
            .stored()?;
        Ok(Some(json!({"registered_model": model.show()})))
    }

    fn latest_versions(&self, model: &Registered) -> Result {
        let stages = self
            .arguments
            .texts("stages")
            .into_iter()
            .map(stage_named)
            .collect::<Result<Vec<_>>>()?;
        let versions: Value = model
            .latest()
            .into_iter()
            .filter(|version| stages.is_empty() || stages.contains(&stage_of(version)))
            .map(show_version)
            .collect();
        Ok(json!({"model_versions": versions}))
    }

    pub(super) async fn registered(&self) -> Result<Registered> {
        let name = self.arguments.required("name")?;
        let found = if names::asset(name).is_ok() {
            self.find_registered(name).await?
        } else {
            None
        };
        found
            .ok_or_else(|| Error::not_found(format!("there is no registered model named {name:?}")))
    }

    async fn find_registered(&self, name: &str) -> Result<Option<Registered>> {
        let record = self
            .tracking
            .store
            .tracked(self.workspace, MlflowEntity::RegisteredModel, name)
            .await
            .stored()?;
        let versions = self
            .tracking
            .store
            .model_versions(self.workspace, name)
            .await
            .stored()?;
        Ok(Registered::new(record, versions))
    }

    async fn new_registered_model(&self) -> Result<Registered> {
        let name = self.arguments.required("name")?;
        names::asset(name).map_err(Error::invalid)?;
        if self
            .find_registered(name)
            .await?
            .is_some_and(|existing| existing.record["created_by"] != self.new_id())
        {
            return Err(Error::exists(format!("the registered model {name} exists")));
        }
        let record = json!({
            "name": name,
            "creation_timestamp": unix_millis(),
            "description": self.arguments.text("description"),
            "tags": labels_json(&self.arguments.labels("tags")),
            "created_by": self.new_id(),
            "owner": self.user.name,
        });
        Ok(Registered {
            record,
            versions: Vec::new(),
        })
    }

    async fn alias(&self, model: &Registered) -> Result {
        let alias = self.arguments.required("alias")?.to_owned();
        let holder = model
            .versions
            .iter()
            .find(|version| version.labels.contains(&alias));
        match self.method {
            "GET" => {
                let found = if alias.eq_ignore_ascii_case("latest") {
                    holder.or(model.versions.first())
                } else {
                    holder
                };
                let found = found.ok_or_else(|| {
                    Error::invalid(format!("no version of the model has the alias {alias:?}"))
                })?;
                return Ok(json!({"model_version": show_version(found)}));
            }
            "DELETE" => {
                if let Some(holder) = holder {
                    let remove_alias =
                        |version: &mut Asset| version.labels.retain(|label| *label != alias);
                    self.change_version(holder, remove_alias).await?;
                }
            }
            _ => {
                names::label(&alias).map_err(Error::invalid)?;
                let name = self.arguments.text("name");
                self.tracking
                    .assets
                    .require_movable_label(
                        self.user,
                        self.workspace,
                        runyard_proto::AssetKind::Model,
                        name,
                        &alias,
                    )
                    .await?;
                self.change_version(self.version_in(model)?, |version| {
                    version.labels.push(alias)
                })
                .await?;
            }
        }
        Ok(done())
    }

    async fn search_registered_models(&self) -> Result {
        let search = Search::new(
            ATTRIBUTES,
            self.arguments.text("filter"),
            self.arguments.texts("order_by").into_iter().chain(["name"]),
        )?;
        let mut all = BTreeMap::<String, (Option<Value>, Vec<Asset>)>::new();
        let records = self
            .tracking
            .store
            .all_tracked(self.workspace, MlflowEntity::RegisteredModel, "")
            .await
            .stored()?;
        for record in records {
            let name = record["name"].as_str().unwrap_or_default().to_owned();
            all.insert(name, (Some(record), Vec::new()));
        }
        let versions = self
            .tracking
            .store
            .model_versions(self.workspace, "")
            .await
            .stored()?;
        for version in versions {
            let (_, of_model) = all.entry(version.name.clone()).or_default();
            of_model.push(version);
        }

        let shown = all
            .into_values()
            .filter_map(|(record, versions)| Some(Registered::new(record, versions)?.show()));
        search_reply("registered_models", &search, shown, &self.arguments, 100)
    }
}
