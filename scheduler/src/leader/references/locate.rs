//! From a URI to the files that it names now, or to a place that nodes reach by themselves.

use std::collections::BTreeMap;

use prost::Message;
use runyard_proto::{content::Location, tree::Links, *};
use runyard_spec::uri::{self, Uri};

use super::content::require_type;
use crate::{
    auth::principal_named,
    blobs::Pin,
    credentials::{self, Opener},
    error::{Error, OrUnavailable},
    leader::Leader,
    store::{AttemptMetadata, MlflowEntity, StoredRun, Tree},
};

#[derive(Default)]
pub(crate) struct Located {
    /// A manifest, or something external.
    pub content: Content,
    /// Empty for what is external.
    pub manifest: Manifest,
    /// The URI without secrets, and the run that made the files. Both may be empty.
    pub source: String,
    pub run: String,
    pub pins: Vec<Pin>,
}

impl From<External> for Located {
    fn from(external: External) -> Self {
        Self {
            content: external.into(),
            ..Self::default()
        }
    }
}

/// Whether a bucket's URL names something within the datastore.
pub(crate) fn lies_in(url: &str, datastore: &Datastore) -> bool {
    let url = as_container_url(url).unwrap_or(url.into());
    // Azure has two names for one container.
    let plain = |url: &str| {
        url.split_once("://")
            .map_or("", |(_, rest)| rest)
            .replacen(".dfs.", ".blob.", 1)
    };
    !url.starts_with("http")
        && datastore.location.contains("://")
        && blob::below(&plain(&datastore.location), &plain(&url)).is_some()
}

/// The same text for every way of writing a location.
pub(crate) fn canonical(place: &External) -> String {
    let shown = place.shown();
    let url = as_container_url(shown.split('?').next().unwrap_or_default()).unwrap_or(shown);
    let plain = match url.split_once("://") {
        Some(("wasb" | "wasbs" | "abfs" | "abfss", rest)) => {
            format!("azure://{}", rest.replacen(".dfs.", ".blob.", 1))
        }
        _ => url,
    };
    plain.trim_end_matches('/').into()
}

impl Leader {
    /// For data that a client has named or uploaded.
    pub(crate) async fn locate(
        &self,
        workspace: &str,
        data_type: DataType,
        content: &Content,
    ) -> Result<Located, Error> {
        let located = match &content.location {
            Some(Location::Uri(written)) => {
                super::assets::require_same_workspace(workspace, uri::workspace_named(written))?;
                let source = text::without_secrets(written);
                let uri = uri::parse(written).map_err(Error::invalid)?;
                let missing = || {
                    let hint = "`runyard job files -n NAME` lists a run's, and `runyard datastore upload` adds to the built-in datastore";
                    Error::not_found(format!("there are no files at {source}")).with_hint(hint)
                };
                let found = self.follow_uri(workspace, uri).await?.ok_or_else(missing)?;
                Located { source, ..found }
            }
            Some(Location::External(_)) => {
                return Err(Error::invalid(
                    "`external` is the scheduler's to set; give `uri`",
                ));
            }
            _ => {
                let (manifest, pins) = self.checked_manifest(content).await?;
                Located {
                    content: content.clone(),
                    manifest,
                    pins,
                    ..Located::default()
                }
            }
        };
        if located.content.external().is_none() {
            require_type(data_type, &located.manifest)?;
        }
        Ok(located)
    }

    /// For what an asset or an earlier run holds, and so is known to be whole.
    pub(crate) async fn stored(&self, content: Content) -> Result<Located, Error> {
        if content.external().is_some() {
            return Ok(Located {
                content,
                ..Located::default()
            });
        }
        let (manifest, pin) = self.manifest(&content).await?;
        Ok(Located {
            content,
            manifest,
            pins: vec![pin],
            ..Located::default()
        })
    }

    pub(crate) async fn follow_uri(
        &self,
        workspace: &str,
        uri: Uri,
    ) -> Result<Option<Located>, Error> {
        Ok(match uri {
            Uri::Web(url) | Uri::Bucket(url) => {
                let external = External {
                    url,
                    ..External::default()
                };
                Some(external.into())
            }
            Uri::Run { name, output, path } => {
                let run = self.stored_run(workspace, &name).await?;
                self.in_run(&run, &output, &path).await?
            }
            Uri::Datastore { name, path } => {
                let datastore = self.datastore(workspace, &name).await?;
                match external_place(&datastore, &path) {
                    Some(external) => Some(external.into()),
                    None => self.in_built_in_datastore(workspace, &path).await?,
                }
            }
            Uri::Model(reference) => {
                let asset = self.asset(workspace, AssetKind::Model, &reference).await?;
                let content = asset
                    .data()
                    .and_then(|data| data.content.clone())
                    .unwrap_or_default();
                Some(Located {
                    run: asset.run,
                    ..self.stored(content).await?
                })
            }
            Uri::LoggedModel(id) => {
                let model = self
                    .store
                    .tracked(workspace, MlflowEntity::LoggedModel, &id)
                    .await
                    .or_unavailable()?
                    .unwrap_or_default();
                let run = model["info"]["source_run_id"]
                    .as_str()
                    .unwrap_or_default()
                    .into();
                self.snapshot(workspace, Tree::LoggedModel { workspace, id: &id }, "")
                    .await?
                    .map(|found| Located { run, ..found })
            }
        })
    }

    /// Gives a port at a URL the settings of the datastore that it lies in. That is done when the attempt starts, so
    /// that a datastore or a key which came while the run waited counts.
    pub(crate) async fn add_credentials(
        &self,
        opener: &mut Opener<'_>,
        port: &mut Port,
    ) -> Result<(), Error> {
        let workspace = opener.workspace;
        let Some(place) = &mut port.external else {
            return Ok(());
        };
        if place.url.is_empty() || port.direct {
            return Ok(());
        }

        let url = as_container_url(&place.url).unwrap_or(place.url.clone());
        let datastores = self.datastores(workspace).await?;
        let best_match = datastores
            .into_iter()
            .filter(|datastore| lies_in(&url, datastore))
            .max_by_key(|datastore| (datastore.name == place.datastore, datastore.location.len()));
        let Some(mut datastore) = best_match else {
            port.may_use_node_credentials = principal_named(self, opener.user).admin;
            return Ok(());
        };

        // The node would sign with its own credentials for whatever endpoint the datastore's owner has named.
        port.may_use_node_credentials = principal_named(self, &datastore.owner).admin;
        let keys = credentials::open_keys(&self.home, workspace, &datastore)?;
        opener.masked.extend(
            keys.iter()
                .filter(|(name, _)| !name.ends_with("_id"))
                .map(|(_, key)| key.clone()),
        );
        for value in datastore.settings.values_mut() {
            opener.open_text(value)?;
        }
        port.settings
            .extend(datastore.settings.into_iter().chain(keys));
        place.url = url;
        Ok(())
    }

    async fn in_built_in_datastore(
        &self,
        workspace: &str,
        path: &str,
    ) -> Result<Option<Located>, Error> {
        let mut found = self
            .snapshot(workspace, Tree::Datastore { workspace }, path)
            .await?;
        if found.is_none() {
            found = self.files_of_type(workspace, path).await?;
        }
        if found.is_some() {
            return Ok(found);
        }

        // Where Azure puts an output that names no path.
        let parts: Vec<_> = path.splitn(4, '/').collect();
        if let ["azureml", run, output, rest @ ..] = &parts[..]
            && *output != WORKDIR_OUTPUT
            && let Some(run) = self.store.find_run(workspace, run).await.or_unavailable()?
        {
            return self.in_run(&run, output, rest.first().unwrap_or(&"")).await;
        }
        Ok(None)
    }

    /// The run's declared outputs. A parent's outputs lie where the child that made them put them.
    pub(crate) async fn outputs_of(
        &self,
        run: &StoredRun,
    ) -> Result<BTreeMap<String, Output>, Error> {
        let mut outputs = run.job.outputs().clone();
        if !run.state.is_controlled() {
            return Ok(outputs);
        }
        for (name, output) in &mut outputs {
            let place = self
                .store
                .note(run.last_attempt(), AttemptMetadata::Place, name)
                .await
                .or_unavailable()?;
            output.external = place.and_then(|place| External::decode(place.as_slice()).ok());
        }
        Ok(outputs)
    }

    pub(crate) async fn in_run(
        &self,
        run: &StoredRun,
        output: &str,
        path: &str,
    ) -> Result<Option<Located>, Error> {
        let name = run.state.name.to_string();
        if !output.is_empty() && run.state.end.is_none() {
            let hint = format!("wait for it with `runyard job wait -n {name}`");
            return Err(Error::failed_precondition(format!(
                "{name} has not ended, so its outputs are not whole"
            ))
            .with_hint(hint));
        }

        let place = self
            .outputs_of(run)
            .await?
            .remove(output)
            .and_then(|output| output.external);
        // A run that has not completed keeps what it would have sent to a bucket.
        let place = place
            .filter(|place| place.url.is_empty() || run.state.status() == RunStatus::Completed);
        let mut found = match place {
            Some(place) => {
                self.require_unreplaced(run, output, &place).await?;
                Some(place.join(path).into())
            }
            None => {
                let tree = Tree::Run {
                    id: run.last_attempt(),
                    output,
                };
                self.snapshot(&run.workspace, tree, path).await?
            }
        };

        if found.is_none() && output.is_empty() {
            for (folder, id) in self.model_folders(run, run.last_attempt()).await? {
                if let Some(rest) = blob::below(&folder, path) {
                    let model = Tree::LoggedModel {
                        workspace: &run.workspace,
                        id: &id,
                    };
                    found = self.snapshot(&run.workspace, model, rest).await?;
                }
            }
        }
        Ok(found.map(|found| Located { run: name, ..found }))
    }

    /// MLflow 3 keeps a model apart from its run. It is found among the run's artifacts all the same, by its name, where
    /// MLflow 2 puts it. Returns each such folder with the id of the last whole model of that name.
    pub(crate) async fn model_folders(
        &self,
        run: &StoredRun,
        id: AttemptId,
    ) -> Result<BTreeMap<String, String>, Error> {
        let mut models = self
            .store
            .logged_models_of(run.state.id)
            .await
            .or_unavailable()?;
        let assigned_at = |number: u32| {
            run.state
                .attempts
                .get(number as usize - 1)
                .map(|attempt| attempt.assigned_at.0)
        };
        let span = assigned_at(id.number).unwrap_or(i64::MIN)
            ..assigned_at(id.number + 1).unwrap_or(i64::MAX);
        // A model that 0.1.0 stored has only its time to go by.
        let is_of_attempt = |model: &serde_json::Value| match model["attempt"].as_u64() {
            Some(number) => number == u64::from(id.number),
            None => model["info"]["creation_timestamp_ms"]
                .as_i64()
                .is_some_and(|made| span.contains(&made)),
        };
        models.retain(|model| {
            model["info"]["status"] == "LOGGED_MODEL_READY" && is_of_attempt(model)
        });
        models.sort_by_key(|model| model["info"]["creation_timestamp_ms"].as_i64());

        let folder = |model: &serde_json::Value| {
            let name = model["info"]["name"]
                .as_str()
                .filter(|name| blob::is_contained_path(name))?;
            Some((name.into(), model["info"]["model_id"].as_str()?.into()))
        };
        Ok(models.iter().filter_map(folder).collect())
    }

    /// The files of the models that the run has logged, at the paths at which its artifacts show them.
    pub(crate) async fn model_files(
        &self,
        run: &StoredRun,
        id: AttemptId,
    ) -> Result<Vec<File>, Error> {
        let mut all = Vec::new();
        for (folder, model) in self.model_folders(run, id).await? {
            let artifacts = self
                .store
                .files_at(Tree::Run { id, output: "" }, &folder)
                .await
                .or_unavailable()?;
            if !artifacts.is_empty() {
                continue;
            }
            let tree = Tree::LoggedModel {
                workspace: &run.workspace,
                id: &model,
            };
            let files = self.store.files_at(tree, "").await.or_unavailable()?;
            all.extend(files.into_iter().map(|file| File {
                path: blob::join(&folder, &file.path),
                ..file
            }));
        }
        Ok(all)
    }

    pub(crate) async fn select(
        &self,
        tree: Tree<'_>,
        path: &str,
        links: Links,
    ) -> Result<Vec<File>, Error> {
        self.store
            .select_entries(tree, path, links)
            .await
            .or_unavailable()?
            .map_err(Error::invalid)
    }

    /// A manifest of the file at `path`, or of the folder there. `None` if there is neither.
    pub(crate) async fn snapshot(
        &self,
        workspace: &str,
        tree: Tree<'_>,
        path: &str,
    ) -> Result<Option<Located>, Error> {
        let mut entries = self.select(tree, path, Links::Keep).await?;
        if entries.is_empty() {
            return Ok(None);
        }
        entries.retain(|entry| !(entry.is_folder() && entry.path == path));
        for entry in &mut entries {
            let below = blob::below(path, &entry.path).filter(|rest| !rest.is_empty());
            entry.path = below
                .or(entry.path.rsplit('/').next())
                .unwrap_or_default()
                .into();
        }
        self.keep_manifest(workspace, Manifest::from_entries(entries))
            .await
            .map(Some)
    }

    /// For a path that ends in `*.csv`, or in `**/*.csv` for all depths.
    async fn files_of_type(
        &self,
        workspace: &str,
        pattern: &str,
    ) -> Result<Option<Located>, Error> {
        let tree = Tree::Datastore { workspace };
        let (folder, last) = pattern.rsplit_once('/').unwrap_or(("", pattern));
        let Some(ending) = last
            .strip_prefix('*')
            .filter(|ending| ending.starts_with('.'))
        else {
            return Ok(None);
        };
        let (folder, is_deep) = match folder.strip_suffix("**") {
            Some(top) => (top.trim_end_matches('/'), true),
            None => (folder, false),
        };

        let chosen = |file: File| {
            let path = blob::below(folder, &file.path)?.to_owned();
            let is_chosen =
                file.is_regular() && path.ends_with(ending) && (is_deep || !path.contains('/'));
            is_chosen.then_some(File { path, ..file })
        };
        let files: Vec<_> = self
            .select(tree, folder, Links::Follow)
            .await?
            .into_iter()
            .filter_map(chosen)
            .collect();
        if files.is_empty() {
            return Ok(None);
        }
        self.keep_manifest(workspace, Manifest::from_entries(files))
            .await
            .map(Some)
    }

    /// Stores a manifest of files that the workspace already has.
    pub(crate) async fn keep_manifest(
        &self,
        workspace: &str,
        manifest: Manifest,
    ) -> Result<Located, Error> {
        manifest.check().map_err(Error::invalid)?;
        let hashes: Vec<_> = manifest
            .files
            .iter()
            .map(|file| file.hash.clone())
            .collect();
        let files_pin = self.require_blobs(&hashes).await?;
        let (hash, pin) = self
            .blobs
            .put(manifest.encode_to_vec().into(), Some(workspace))
            .await
            .or_unavailable()?;
        Ok(Located {
            content: Content::uploaded(hash),
            manifest,
            pins: vec![files_pin, pin],
            ..Located::default()
        })
    }
}

/// `None` in the built-in datastore.
pub(crate) fn external_place(datastore: &Datastore, path: &str) -> Option<External> {
    let mut top = External {
        datastore: datastore.name.clone(),
        ..External::default()
    };
    match datastore.r#type() {
        DatastoreType::BuiltIn | DatastoreType::Unspecified => return None,
        DatastoreType::Folder => top.folder = datastore.location.clone(),
        _ => top.url = datastore.location.clone(),
    }
    Some(top.join(path))
}

/// For `https://ACCOUNT.blob.…/CONTAINER/PATH`, unless it has a token of its own.
fn as_container_url(url: &str) -> Option<String> {
    let (host, path) = url
        .strip_prefix("https://")
        .filter(|rest| !rest.contains('?'))?
        .split_once('/')?;
    let path = percent_encoding::percent_decode_str(path)
        .decode_utf8()
        .ok()?;
    let (container, path) = path.split_once('/').unwrap_or((&path, ""));
    [".blob.", ".dfs."]
        .iter()
        .any(|mark| host.contains(mark))
        .then(|| format!("wasbs://{container}@{host}/{path}"))
}
