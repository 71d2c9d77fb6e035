//! `model-versions/…`. Each is a version of a model asset, and a version that MLflow deletes is
//! archived.

use runyard_mlflow::{
    Error, labels_json,
    search::{Attributes, Search},
};
use runyard_proto::{Asset, AssetKind, AssetRef, DataSpec, DataType, asset, blob, unix_millis};
use runyard_spec::uri;
use runyard_store::{AssetCreation, OnRepeat};
use runyard_text as text;
use serde_json::{Value, json};

use super::{Call, Result, artifacts::REGISTRY, done, registry::Registered, search_reply};
use crate::{
    credentials,
    services::{assets::require_same_workspace, references::manifests::Located, tracking::Stored},
};

const ATTRIBUTES: Attributes = &[
    ("name", "/name"),
    ("version_number", "/version"),
    ("run_id", "/run_id"),
    ("source_path source", "/source"),
    ("creation_timestamp", "/creation_timestamp"),
    ("last_updated_timestamp", "/last_updated_timestamp"),
];
const STAGES: [&str; 4] = ["None", "Staging", "Production", "Archived"];
/// In the asset's properties.
const RUN_LINK: &str = "mlflow.run_link";

pub(super) fn stage_named(name: &str) -> Result<&'static str> {
    let known = STAGES
        .into_iter()
        .find(|stage| stage.eq_ignore_ascii_case(name));
    known.ok_or_else(|| {
        Error::invalid(format!(
            "{name:?} is none of the stages {}",
            STAGES.join(", ")
        ))
    })
}

pub(super) fn stage_of(version: &Asset) -> &'static str {
    stage_named(&version.stage).unwrap_or(STAGES[0])
}

fn files_uri(version: &Asset) -> String {
    format!(
        "mlflow-artifacts:/{REGISTRY}/{}/{}",
        version.name, version.version
    )
}

pub(super) fn show_version(version: &Asset) -> Value {
    let is_for_mlflow = ["runs:", "models:", "mlflow-artifacts:"]
        .iter()
        .any(|scheme| version.source.starts_with(scheme));
    json!({
        "name": version.name,
        "version": version.version,
        "creation_timestamp": version.created_at,
        "last_updated_timestamp": version.updated_at,
        "current_stage": stage_of(version),
        "description": version.description,
        "source": if is_for_mlflow { version.source.clone() } else { files_uri(version) },
        "run_id": version.run,
        "run_link": version.properties.get(RUN_LINK).map_or("", String::as_str),
        "status": "READY",
        "tags": labels_json(&version.tags),
        "aliases": version.labels,
    })
}

impl Call<'_> {
    pub(super) async fn model_versions(&self, verb: &str) -> Result<Option<Value>> {
        if verb == "search" {
            return self.search_versions().await.map(Some);
        }
        let model = self.registered().await?;
        let arguments = &self.arguments;
        if verb == "create" {
            let existing = model
                .versions
                .into_iter()
                .find(|version| version.idempotency_key == self.new_id());
            let version = match existing {
                Some(made_by_an_earlier_try) => made_by_an_earlier_try,
                None => self.create_version().await?,
            };
            return Ok(Some(json!({"model_version": show_version(&version)})));
        }
        let version = self.version_in(&model)?;
        let changed = match verb {
            "get" => version.clone(),
            "get-download-uri" => {
                let uri = self.download_uri(version).await?;
                return Ok(Some(json!({"artifact_uri": uri})));
            }
            "update" => {
                self.change_version(version, |asset| {
                    asset.description = arguments.text("description").into();
                })
                .await?
            }
            "set-tag" => {
                let key = arguments.required("key")?.into();
                let value = arguments.text("value").into();
                self.change_version(version, |asset| {
                    asset.tags.insert(key, value);
                })
                .await?
            }
            "delete-tag" => {
                self.change_version(version, |asset| {
                    asset.tags.remove(arguments.text("key"));
                })
                .await?
            }
            "delete" => {
                self.change_version(version, |asset| {
                    asset.archived = true;
                    asset.labels.clear();
                })
                .await?;
                return Ok(Some(done()));
            }
            "transition-stage" => self.transition_stage(&model, version).await?,
            _ => return Ok(None),
        };
        Ok(Some(json!({"model_version": show_version(&changed)})))
    }

    async fn transition_stage(&self, model: &Registered, version: &Asset) -> Result<Asset> {
        self.require_own_versions(&version.name, &version.version)
            .await?;
        let stage = stage_named(self.arguments.required("stage")?)?;
        let archives_others =
            self.arguments.0["archive_existing_versions"] == true && STAGES[1..3].contains(&stage);
        if archives_others {
            for other in &model.versions {
                if stage_of(other) == stage && other.version != version.version {
                    self.change_version(other, |asset| asset.stage = STAGES[3].into())
                        .await?;
                }
            }
        }
        self.change_version(version, |asset| asset.stage = stage.into())
            .await
    }

    pub(super) fn version_in<'a>(&self, model: &'a Registered) -> Result<&'a Asset> {
        let wanted = self.arguments.required("version")?;
        let missing = || {
            Error::not_found(format!(
                "the model {} has no version {wanted}",
                self.arguments.text("name")
            ))
        };
        model
            .versions
            .iter()
            .find(|version| version.version == wanted)
            .ok_or_else(missing)
    }

    pub(super) async fn change_version(
        &self,
        version: &Asset,
        change: impl FnOnce(&mut Asset),
    ) -> Result<Asset> {
        self.require_own_versions(&version.name, &version.version)
            .await?;
        let reference = AssetRef::new(&version.name, &version.version);
        let change = |asset: &mut Asset| {
            change(asset);
            asset.updated_at = unix_millis();
        };
        let changed = self
            .tracking
            .store
            .change_asset(self.workspace, AssetKind::Model, &reference, change)
            .await
            .stored()?;
        changed.ok_or_else(|| Error::not_found(format!("there is no model {reference}")))
    }

    /// A model that is one file is that file, and not a folder with it.
    async fn download_uri(&self, version: &Asset) -> Result<String> {
        let content = version
            .data()
            .and_then(|data| data.content.clone())
            .unwrap_or_default();
        let located = self.tracking.manifests.stored(content).await?;
        let uri = match (located.content.external(), &located.manifest.files[..]) {
            (Some(external), _) => external.shown(),
            (None, [file]) if !file.path.contains('/') && file.path != "MLmodel" => {
                blob::join(&files_uri(version), &file.path)
            }
            (None, _) => files_uri(version),
        };
        Ok(uri)
    }

    /// The files that a new version's `source` holds now.
    async fn locate_source(&self, source: &str) -> Result<Located> {
        let shown = text::without_secrets(source);
        require_same_workspace(self.workspace, uri::workspace_named(source))?;
        let located = match (source.strip_prefix("mlflow-artifacts:"), uri::parse(source)) {
            (Some(path), _) => self.snapshot_artifacts(path).await?,
            (None, Ok(uri)) => {
                self.tracking
                    .locator
                    .follow_uri(self.workspace, uri)
                    .await?
            }
            (None, Err(_)) => {
                let remedy =
                    "log it with `log_model` or `log_artifacts`, and register `runs:/RUN_ID/PATH`";
                return Err(Error::invalid(format!(
                    "the server cannot read {shown}: {remedy}"
                )));
            }
        };
        located.ok_or_else(|| Error::not_found(format!("there are no files at {shown}")))
    }

    /// The version keeps a snapshot of the source's files, which outlives the run that made them.
    async fn create_version(&self) -> Result<Asset> {
        let arguments = &self.arguments;
        let source = arguments.required("source")?;
        let located = self.locate_source(source).await?;

        let is_mlflow_model = located
            .manifest
            .files
            .iter()
            .any(|file| file.path == "MLmodel");
        let data_type = if is_mlflow_model {
            DataType::MlflowModel
        } else {
            DataType::CustomModel
        };
        let mut asset = Asset {
            name: arguments.text("name").into(),
            description: arguments.text("description").into(),
            tags: arguments.labels("tags"),
            spec: Some(asset::Spec::Model(DataSpec {
                r#type: data_type.into(),
                content: Some(located.content),
            })),
            source: text::without_secrets(source),
            run: arguments.required("run_id").map_or(located.run, Into::into),
            idempotency_key: self.new_id(),
            ..Asset::default()
        };
        if let Ok(link) = arguments.required("run_link") {
            asset.properties.insert(RUN_LINK.into(), link.into());
        }

        let holder = (self.workspace, credentials::SHARED);
        credentials::seal_urls_of(&self.tracking.keyring, holder, "Asset", &mut asset)
            .await
            .stored()?;
        let creation = self
            .tracking
            .store
            .create_asset(self.workspace, &self.user.name, asset, OnRepeat::AddVersion)
            .await
            .stored()?;
        match creation {
            AssetCreation::Created(asset) | AssetCreation::Unchanged(asset) => Ok(asset),
            AssetCreation::Conflict => Err(Error::exists("that version exists")),
        }
    }

    async fn search_versions(&self) -> Result {
        let given = self.arguments.texts("order_by");
        let first = if given.is_empty() {
            vec!["last_updated_timestamp DESC"]
        } else {
            given
        };
        let search = Search::new(
            ATTRIBUTES,
            self.arguments.text("filter"),
            first.into_iter().chain(["name", "version_number DESC"]),
        )?;
        let all = self
            .tracking
            .store
            .model_versions(self.workspace, "")
            .await
            .stored()?;
        let shown = all.iter().map(show_version);
        search_reply("model_versions", &search, shown, &self.arguments, 10_000)
    }
}
