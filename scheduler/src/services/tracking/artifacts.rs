//! Artifacts, whose paths are `EXPERIMENT/RUN/artifacts/…`, `EXPERIMENT/models/ID/artifacts/…` for
//! a logged model, and `registry/NAME/VERSION/…` for a registered one.

use std::collections::BTreeMap;

use runyard_mlflow::{Error, artifact_root};
use runyard_planner::RunId;
use runyard_proto::{
    AssetKind, AssetRef, File, FileRecord, Record, blob, record,
    tree::{self, Links},
};
use runyard_store::{ExistingFiles, Tree, outside_sequence};
use serde_json::{Value, json};

use super::{Answer, Call, Result, done};
use crate::services::{references::manifests::Located, tracking::Stored};

pub(super) const REGISTRY: &str = "registry";

enum Root<'a> {
    Tree(Tree<'a>),
    Version(AssetRef),
}

impl Call<'_> {
    pub(super) async fn artifact(&self, path: &str, upload: Option<File>) -> Result<Answer> {
        if path.is_empty() {
            return self
                .list_artifacts(self.arguments.text("path"), "")
                .await
                .map(Answer::from);
        }
        let (root, within) = self.artifact_root(path).await?;
        if self.method == "GET" {
            let files = self.artifacts_at(&root, &within).await?;
            let file = files
                .into_iter()
                .find(|file| file.path == within)
                .ok_or_else(|| Error::not_found(format!("there is no artifact {path}")))?;
            return Ok(Answer::File(file));
        }

        let tree = self.writable_tree(root).await?;
        match (self.method, upload) {
            ("PUT", Some(file)) if !within.is_empty() => {
                let file = File {
                    path: within,
                    ..file
                };
                self.put_artifact(tree, file).await?;
            }
            ("DELETE", _) => self
                .tracking
                .store
                .remove_files(tree, &within)
                .await
                .stored()?,
            _ => {
                return Err(Error::unserved(&format!(
                    "{} on the artifact {path}",
                    self.method
                )));
            }
        }
        Ok(done().into())
    }

    /// The root's tree of files, if the caller may change it.
    async fn writable_tree<'a>(&self, root: Root<'a>) -> Result<Tree<'a>> {
        let tree = match root {
            Root::Tree(tree) => tree,
            Root::Version(asset) => {
                return Err(Error::invalid(format!(
                    "the files of the model {asset} never change"
                )));
            }
        };
        match tree {
            Tree::Run { id, .. } => {
                let run = self.tracking.store.run(RunId(id.run)).await.stored()?;
                self.require_writable(&run)?;
            }
            Tree::LoggedModel { id, .. } => {
                let model = self.logged_model(id).await?;
                self.require_own_record(&model, "the logged model")?;
            }
            Tree::Datastore { .. } => {}
        }
        Ok(tree)
    }

    /// Splits an artifact's path into its root and the path within that root.
    async fn artifact_root<'a>(&'a self, path: &'a str) -> Result<(Root<'a>, String)> {
        let parts: Vec<_> = path
            .split('/')
            .filter(|part| !matches!(*part, "" | "."))
            .collect();
        let (root, rest) = match parts[..] {
            [REGISTRY, name, version, ref rest @ ..] => {
                (Root::Version(AssetRef::new(name, version)), rest)
            }
            [_, "models", id, "artifacts", ref rest @ ..] if id.starts_with("m-") => {
                self.logged_model(id).await?;
                let workspace = self.workspace;
                (Root::Tree(Tree::LoggedModel { workspace, id }), rest)
            }
            [_, run, "artifacts", ref rest @ ..] => {
                let run = self.tracking.run_reader.find(self.workspace, run).await?;
                let id = run.last_attempt();
                (Root::Tree(Tree::Run { id, output: "" }), rest)
            }
            _ => {
                return Err(Error::not_found(format!(
                    "{path} is not within a run's or a model's artifacts"
                )));
            }
        };
        let within = rest.join("/");
        if !within.is_empty() && !blob::is_contained_path(&within) {
            return Err(Error::invalid(format!(
                "{path} is too long, or leaves its run's artifacts"
            )));
        }
        Ok((root, within))
    }

    async fn artifacts_at(&self, root: &Root<'_>, path: &str) -> Result<Vec<File>> {
        let mut entries = match root {
            Root::Tree(tree) => {
                self.tracking
                    .run_reader
                    .select(*tree, path, Links::Follow)
                    .await?
            }
            Root::Version(reference) => {
                let asset = self
                    .tracking
                    .assets
                    .find(self.workspace, AssetKind::Model, reference)
                    .await?;
                let content = asset
                    .data()
                    .and_then(|data| data.content.clone())
                    .unwrap_or_default();
                let (manifest, _pin) = self.tracking.manifests.read(&content).await?;
                tree::select(&manifest.into_entries(), path, Links::Follow)
                    .map_err(Error::invalid)?
            }
        };
        entries.retain(|entry| entry.is_regular() || entry.path != path);
        Ok(entries)
    }

    async fn put_artifact(&self, tree: Tree<'_>, file: File) -> Result<()> {
        let _pin = self
            .tracking
            .manifests
            .require_blobs(std::slice::from_ref(&file.hash))
            .await?;
        match tree {
            Tree::Run { id, .. } => {
                let file = FileRecord {
                    file: Some(file),
                    ..FileRecord::default()
                };
                let record = Record {
                    sequence: outside_sequence(1),
                    record: Some(record::Record::File(file)),
                };
                self.tracking
                    .store
                    .add_records(id, &[record])
                    .await
                    .stored()?;
                self.tracking
                    .notifications
                    .results_changed
                    .wake(&RunId(id.run));
                Ok(())
            }
            Tree::LoggedModel { id, .. } => {
                self.tracking
                    .store
                    .put_files((self.workspace, id), "", &[file], ExistingFiles::Overwrite)
                    .await
                    .stored()?;
                Ok(())
            }
            Tree::Datastore { .. } => Err(Error::invalid("a datastore holds no artifacts")),
        }
    }

    /// What is directly in a folder, each name after `prefix`. A file holds nothing.
    pub(super) async fn list_artifacts(&self, folder: &str, prefix: &str) -> Result {
        let (root, within) = self.artifact_root(folder).await?;
        let mut entries = BTreeMap::new();
        for file in self.artifacts_at(&root, &within).await? {
            let Some(rest) = blob::below(&within, &file.path).filter(|rest| !rest.is_empty())
            else {
                continue;
            };
            let (name, is_folder) = match rest.split_once('/') {
                Some((name, _)) => (name, true),
                None => (rest, file.is_folder()),
            };
            let path = blob::join(prefix, name);
            let entry = if is_folder {
                json!({"path": path, "is_dir": true})
            } else {
                json!({"path": path, "is_dir": false, "file_size": file.size})
            };
            entries.insert(name.to_owned(), entry);
        }
        Ok(if entries.is_empty() {
            done()
        } else {
            json!({"files": entries.into_values().collect::<Value>()})
        })
    }

    pub(super) async fn list_run_artifacts(&self) -> Result {
        let run = self.run().await?;
        let path = self.arguments.text("path");
        let root = artifact_root(&run.job.experiment_name, run.state.name.as_str());
        let mut listing = self.list_artifacts(&blob::join(&root, path), path).await?;
        listing["root_uri"] = format!("mlflow-artifacts:/{root}").into();
        Ok(listing)
    }

    /// For a `mlflow-artifacts:` URI's path.
    pub(super) async fn snapshot_artifacts(&self, path: &str) -> Result<Option<Located>> {
        Ok(match self.artifact_root(path).await? {
            (Root::Tree(tree), within) => {
                self.tracking
                    .locator
                    .snapshot(self.workspace, tree, &within)
                    .await?
            }
            (Root::Version(asset), _) => {
                self.tracking
                    .locator
                    .follow_uri(self.workspace, runyard_spec::uri::Uri::Model(asset))
                    .await?
            }
        })
    }
}
