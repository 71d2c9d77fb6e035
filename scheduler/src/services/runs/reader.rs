//! Finding a run, its descendants and its files.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use runyard_planner::RunId;
use runyard_proto::{tree::Links, *};
use runyard_store::{AttemptMetadata, Store, StoredRun, Tree};

use crate::{error::Error, services::workspaces::Workspaces};

/// Finds stored runs, and their files.
pub(crate) struct RunReader {
    pub store: Store,
    pub workspaces: Arc<Workspaces>,
}

impl RunReader {
    pub async fn find(&self, workspace: &str, name: &str) -> Result<StoredRun, Error> {
        let workspace = self.workspaces.resolve(workspace).await?;
        let run = self
            .store
            .find_run(&workspace, &name.replace('\0', " "))
            .await?;
        run.ok_or_else(|| {
            Error::not_found(format!("there is no run named {name}"))
                .with_hint("see `runyard job list`")
        })
    }

    /// The run, and then all that descends from it.
    pub async fn with_descendants(&self, run: StoredRun) -> Result<Vec<RunId>, Error> {
        let mut ids = Vec::new();
        let mut unvisited = vec![run];
        while let Some(run) = unvisited.pop() {
            ids.push(run.state.id);
            if run.state.is_controlled() {
                for child in self.store.children(&run).await? {
                    if let Some(child) = self.store.kept_run(child).await? {
                        unvisited.push(child);
                    }
                }
            }
        }
        Ok(ids)
    }

    /// The run's declared outputs. A parent's outputs lie where the child that made them put them.
    pub async fn outputs_of(&self, run: &StoredRun) -> Result<BTreeMap<String, Output>, Error> {
        let mut outputs = run.job.outputs().clone();
        if !run.state.is_controlled() {
            return Ok(outputs);
        }
        for (name, output) in &mut outputs {
            let place = self
                .store
                .note(run.last_attempt(), AttemptMetadata::Place, name)
                .await?;
            output.external = place.and_then(|place| External::decode(place.as_slice()).ok());
        }
        Ok(outputs)
    }

    /// MLflow 3 keeps a model apart from its run. It is found among the run's artifacts all the
    /// same, by its name, where MLflow 2 puts it. Returns each such folder with the id of the last
    /// whole model of that name.
    pub async fn model_folders(
        &self,
        run: &StoredRun,
        id: AttemptId,
    ) -> Result<BTreeMap<String, String>, Error> {
        let mut models = self.store.logged_models_of(run.state.id).await?;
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

    /// The files of the models that the run has logged, at the paths at which its artifacts show
    /// them.
    pub async fn model_files(&self, run: &StoredRun, id: AttemptId) -> Result<Vec<File>, Error> {
        let mut all = Vec::new();
        for (folder, model) in self.model_folders(run, id).await? {
            let artifacts = self
                .store
                .files_at(Tree::Run { id, output: "" }, &folder)
                .await?;
            if !artifacts.is_empty() {
                continue;
            }
            let tree = Tree::LoggedModel {
                workspace: &run.workspace,
                id: &model,
            };
            let files = self.store.files_at(tree, "").await?;
            all.extend(files.into_iter().map(|file| File {
                path: blob::join(&folder, &file.path),
                ..file
            }));
        }
        Ok(all)
    }

    pub async fn select(
        &self,
        tree: Tree<'_>,
        path: &str,
        links: Links,
    ) -> Result<Vec<File>, Error> {
        self.store
            .select_entries(tree, path, links)
            .await?
            .map_err(Error::invalid)
    }

    /// An empty name means the artifacts.
    pub async fn written_output(
        &self,
        id: AttemptId,
        name: &str,
        is_file: bool,
    ) -> Result<Manifest, Error> {
        let tree = Tree::Run { id, output: name };
        let path = if is_file { name } else { "" };
        let entries = self.select(tree, path, Links::Keep).await?;
        if is_file && !matches!(&entries[..], [file] if file.path == name && file.is_regular()) {
            return Err(Error::invalid(format!(
                "the output {name} is a uri_file, but the command wrote no file at its path"
            )));
        }
        Ok(Manifest::from_entries(entries))
    }
}

pub(crate) fn check_rank(run: &StoredRun, stream: LogStream, rank: u32) -> Result<(), Error> {
    let is_of_node = matches!(stream, LogStream::System | LogStream::Mpi);
    let layout = run.layout();
    let count = if is_of_node {
        layout.nodes
    } else {
        layout.processes()
    };
    if rank < count {
        return Ok(());
    }
    let ranks = if count == 1 {
        "only rank 0".into()
    } else {
        format!("the ranks 0 to {}", count - 1)
    };
    Err(Error::not_found(format!("{} has {ranks}", run.state.name)))
}

/// A `number` of 0 means the last attempt.
pub(crate) fn attempt_id(run: &StoredRun, number: u32) -> Result<AttemptId, Error> {
    let last = run.last_attempt().number;
    if number > last {
        let message = format!("{} has no attempt {number}", run.state.name);
        return Err(Error::not_found(message).with_hint(format!("its last is attempt {last}")));
    }
    Ok(AttemptId::new(
        run.state.id.0,
        if number == 0 { last } else { number },
    ))
}
