//! Finding a workspace, its datastores, and the folders that those name.

use std::collections::BTreeSet;

use runyard_proto::*;
use runyard_spec::{names, uri};

use super::Leader;
use crate::{
    Shared,
    error::{Error, OrUnavailable},
    store::DEFAULT_WORKSPACE,
};

impl Leader {
    /// The name of the workspace that a request means.
    pub(crate) async fn workspace(&self, requested: &str) -> Result<String, Error> {
        if matches!(requested, "" | DEFAULT_WORKSPACE) {
            return Ok(DEFAULT_WORKSPACE.into());
        }
        names::workspace(requested).map_err(Error::invalid)?;
        let found = self
            .store
            .workspaces(Some(requested))
            .await
            .or_unavailable()?;
        if !found.is_empty() {
            return Ok(requested.into());
        }

        let others = self.store.workspaces(None).await.or_unavailable()?;
        let create = format!("create it with `runyard workspace create --name {requested}`");
        let names = others.iter().map(|other| other.name.as_str());
        let hint = match runyard_spec::nearest(requested, names) {
            Some(nearest) => format!("did you mean {nearest}? If not, {create}"),
            None => create,
        };
        Err(Error::not_found(format!("there is no workspace named {requested}")).with_hint(hint))
    }

    /// The workspace's datastores, with their sealed credentials.
    pub(crate) async fn datastores(&self, workspace: &str) -> Result<Vec<Datastore>, Error> {
        let mut all = self
            .store
            .datastores(Some(workspace))
            .await
            .or_unavailable()?;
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

    pub(crate) async fn datastore(&self, workspace: &str, name: &str) -> Result<Datastore, Error> {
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

/// Has the agents look for these folders. No folder is dropped within a term, since a queued run may still need it.
pub(crate) fn add_folders(shared: &Shared, folders: impl IntoIterator<Item = String>) {
    shared.folders.send_if_modified(|known| {
        let all: BTreeSet<_> = known.iter().cloned().chain(folders).collect();
        let is_modified = all.len() != known.len();
        *known = all.into_iter().collect();
        is_modified
    });
}

pub(crate) async fn refresh_folders(shared: &Shared) -> anyhow::Result<()> {
    let datastores = shared.store.datastores(None).await?.into_iter();
    let folders = datastores
        .filter(|datastore| datastore.r#type() == DatastoreType::Folder)
        .map(|datastore| datastore.location);
    add_folders(shared, folders);

    let needed = |planner: &runyard_planner::Planner| {
        planner
            .live_runs()
            .flat_map(|run| run.needs.folders.clone())
            .collect::<Vec<_>>()
    };
    add_folders(shared, shared.planner.read(needed).await?);
    Ok(())
}
