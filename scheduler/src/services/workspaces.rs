//! Finding a workspace, its datastores, and the folders that those name.

use std::sync::Arc;

use runyard_proto::*;
use runyard_spec::{names, uri};
use runyard_store::{DEFAULT_WORKSPACE, Store};

use crate::{
    cluster::{folders::Folders, planner_handle::PlannerHandle},
    error::Error,
};

/// Workspaces and their datastores.
pub(crate) struct Workspaces {
    pub store: Store,
    pub planner: PlannerHandle,
    pub folders: Arc<Folders>,
}

impl Workspaces {
    /// The name of the workspace that a request means.
    pub async fn resolve(&self, requested: &str) -> Result<String, Error> {
        if matches!(requested, "" | DEFAULT_WORKSPACE) {
            return Ok(DEFAULT_WORKSPACE.into());
        }
        names::workspace(requested).map_err(Error::invalid)?;
        let found = self.store.workspaces(Some(requested)).await?;
        if !found.is_empty() {
            return Ok(requested.into());
        }

        let others = self.store.workspaces(None).await?;
        let create = format!("create it with `runyard workspace create --name {requested}`");
        let names = others.iter().map(|other| other.name.as_str());
        let hint = match runyard_spec::nearest(requested, names) {
            Some(nearest) => format!("did you mean {nearest}? If not, {create}"),
            None => create,
        };
        Err(Error::not_found(format!("there is no workspace named {requested}")).with_hint(hint))
    }

    /// The workspace's datastores, with their sealed credentials.
    pub async fn datastores(&self, workspace: &str) -> Result<Vec<Datastore>, Error> {
        let mut all = self.store.datastores(Some(workspace)).await?;
        if all
            .iter()
            .all(|datastore| datastore.name != uri::DEFAULT_DATASTORE)
        {
            all.push(Datastore {
                name: uri::DEFAULT_DATASTORE.into(),
                r#type: DatastoreType::BuiltIn.into(),
                ..Datastore::default()
            });
        }
        Ok(all)
    }

    pub async fn datastore(&self, workspace: &str, name: &str) -> Result<Datastore, Error> {
        let hint =
            "see `runyard datastore list`, or add it with `runyard datastore create -f FILE`";
        let found = self
            .datastores(workspace)
            .await?
            .into_iter()
            .find(|datastore| datastore.name == name);
        found.ok_or_else(|| {
            Error::not_found(format!("there is no datastore named {name}")).with_hint(hint)
        })
    }

    pub async fn refresh_folders(&self) -> Result<(), Error> {
        let datastores = self.store.datastores(None).await?.into_iter();
        let folders = datastores
            .filter(|datastore| datastore.r#type() == DatastoreType::Folder)
            .map(|datastore| datastore.location);
        self.folders.add(folders);

        let needed = |planner: &runyard_planner::Planner| {
            planner
                .live_runs()
                .flat_map(|run| run.needs.folders.clone())
                .collect::<Vec<_>>()
        };
        self.folders.add(self.planner.read(needed).await?);
        Ok(())
    }
}

pub(crate) fn require_fitting_paths(folder: &str, files: &[File]) -> Result<(), Error> {
    match files
        .iter()
        .find(|file| !blob::is_contained_path(&blob::join(folder, &file.path)))
    {
        Some(file) => Err(Error::invalid(format!(
            "in the datastore, the path of {} would be too long",
            text::shorten(&file.path, 80)
        ))),
        None => Ok(()),
    }
}
