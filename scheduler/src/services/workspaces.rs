//! Workspaces, finding their datastores, and the folders that datastores name.

use std::sync::Arc;

use runyard_proto::*;
use runyard_spec::{names, uri};
use runyard_store::{DEFAULT_WORKSPACE, Store, blobs::Blobs};
use runyard_text as text;

use crate::{
    auth::users::{Principal, Users},
    cluster::{folders::Folders, planner_handle::PlannerHandle},
    error::Error,
};

/// Workspaces and their datastores.
pub(crate) struct Workspaces {
    pub store: Store,
    pub blobs: Blobs,
    pub planner: PlannerHandle,
    pub folders: Arc<Folders>,
    pub users: Arc<Users>,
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

    pub async fn put(&self, request: PutWorkspaceRequest) -> Result<Workspace, Error> {
        let workspace = request.workspace.unwrap_or_default();
        names::workspace(&workspace.name).map_err(Error::invalid)?;
        self.store.put_workspace(&workspace).await?;
        Ok(shown(workspace))
    }

    pub async fn get(&self, request: GetWorkspaceRequest) -> Result<Workspace, Error> {
        let name = self.resolve(&request.name).await?;
        let mut found = self.store.workspaces(Some(&name)).await?;
        Ok(shown(found.pop().unwrap_or_default()))
    }

    pub async fn list(&self, principal: &Principal) -> Result<ListWorkspacesResponse, Error> {
        let all = self.store.workspaces(None).await?;
        let workspaces = all
            .into_iter()
            .filter(|workspace| principal.role_in(&workspace.name) >= Role::Viewer)
            .map(shown)
            .collect();
        Ok(ListWorkspacesResponse { workspaces })
    }

    /// Checks that the workspace exists, and is not the default workspace.
    pub async fn name_to_delete(&self, request: GetWorkspaceRequest) -> Result<String, Error> {
        let name = self.resolve(&request.name).await?;
        if name == DEFAULT_WORKSPACE {
            return Err(
                Error::failed_precondition("the default workspace always exists")
                    .with_hint("name another one"),
            );
        }
        Ok(name)
    }

    /// Deleted runs count as the workspace's until garbage has been collected.
    pub async fn delete(&self, name: String) -> Result<DeleteWorkspaceResponse, Error> {
        // The workspace's roles are deleted with it.
        let store = self.store.clone();
        let workspace = name.clone();
        let delete = async move { Ok(store.delete_workspace(&workspace).await?) };
        let is_deleted = self.users.change(delete).await?;
        if !is_deleted {
            let hint = "only an empty workspace can be deleted, so that no work is lost by a slip";
            return Err(Error::failed_precondition(format!(
                "{name} has runs, assets, datastores, endpoints, schedules, instances or secrets"
            ))
            .with_hint(hint));
        }
        self.blobs.forget_granted_folders();
        Ok(DeleteWorkspaceResponse {})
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

fn shown(workspace: Workspace) -> Workspace {
    let mlflow_path = if workspace.name == DEFAULT_WORKSPACE {
        String::new()
    } else {
        format!("/workspaces/{}", workspace.name)
    };
    Workspace {
        mlflow_path,
        ..workspace
    }
}
