//! The `Workspaces` service: workspaces and their datastores.

use std::sync::Arc;

use runyard_proto::*;
use runyard_spec::{check, names, uri};
use runyard_store::{DEFAULT_WORKSPACE, ExistingFiles, Store, blobs::Blobs, encryption::Keyring};
use tonic::{Request, Response};

use super::Reply;
use crate::{
    api::grpc::caller,
    auth::users::Users,
    cluster::gc_trigger::GcTrigger,
    controllers::gc::GarbageCollector,
    credentials,
    error::{Error, OrUnavailable, report},
    services::{
        dependents::{Dependents, Needed},
        references::manifests::Manifests,
        workspaces::{Workspaces, require_fitting_paths},
    },
};

#[derive(Clone)]
pub(crate) struct WorkspacesApi {
    pub store: Store,
    pub blobs: Blobs,
    pub keyring: Keyring,
    pub gc_trigger: Arc<GcTrigger>,
    pub users: Arc<Users>,
    pub workspaces: Arc<Workspaces>,
    pub manifests: Arc<Manifests>,
    pub dependents: Arc<Dependents>,
    pub collector: Arc<GarbageCollector>,
}

#[tonic::async_trait]
impl workspaces_server::Workspaces for WorkspacesApi {
    async fn put_workspace(&self, request: Request<PutWorkspaceRequest>) -> Reply<Workspace> {
        let workspace = request.into_inner().workspace.unwrap_or_default();
        names::workspace(&workspace.name).map_err(Error::invalid)?;
        self.store
            .put_workspace(&workspace)
            .await
            .or_unavailable()?;
        Ok(Response::new(shown(workspace)))
    }

    async fn get_workspace(&self, request: Request<GetWorkspaceRequest>) -> Reply<Workspace> {
        let name = self.workspaces.resolve(&request.get_ref().name).await?;
        let mut found = self.store.workspaces(Some(&name)).await.or_unavailable()?;
        Ok(Response::new(shown(found.pop().unwrap_or_default())))
    }

    async fn list_workspaces(
        &self,
        request: Request<ListWorkspacesRequest>,
    ) -> Reply<ListWorkspacesResponse> {
        let principal = caller::user(&request)?;
        let all = self.store.workspaces(None).await.or_unavailable()?;
        let workspaces = all
            .into_iter()
            .filter(|workspace| principal.role_in(&workspace.name) >= Role::Viewer)
            .map(shown)
            .collect();
        Ok(Response::new(ListWorkspacesResponse { workspaces }))
    }

    async fn delete_workspace(
        &self,
        request: Request<GetWorkspaceRequest>,
    ) -> Reply<DeleteWorkspaceResponse> {
        let name = self.workspaces.resolve(&request.get_ref().name).await?;
        if name == DEFAULT_WORKSPACE {
            return Err(
                Error::failed_precondition("the default workspace always exists")
                    .with_hint("name another one")
                    .into(),
            );
        }
        self.collector
            .collect(runyard_store::blobs::GcMode::Indexed)
            .await
            .map_err(report)?;

        // The workspace's roles are deleted with it.
        let store = self.store.clone();
        let workspace = name.clone();
        let delete = async move { store.delete_workspace(&workspace).await.or_unavailable() };
        let is_deleted = self.users.change(delete).await?;
        if !is_deleted {
            let hint = "only an empty workspace can be deleted, so that no work is lost by a slip";
            return Err(Error::failed_precondition(format!(
                "{name} has runs, assets, datastores, endpoints, schedules, instances or secrets"
            ))
            .with_hint(hint)
            .into());
        }
        self.blobs.forget_granted_folders();
        Ok(Response::new(DeleteWorkspaceResponse {}))
    }

    async fn put_datastore(&self, request: Request<PutDatastoreRequest>) -> Reply<Datastore> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let mut datastore = request.datastore.unwrap_or_default();
        check::datastore(&datastore).map_err(Error::invalid)?;
        if datastore.r#type() == DatastoreType::Folder {
            principal.require_admin("make a datastore of a folder on the nodes")?;
        }
        let old = self
            .workspaces
            .datastores(&workspace)
            .await?
            .into_iter()
            .find(|old| old.name == datastore.name);
        if let Some(old) = &old {
            principal.require_own(
                &workspace,
                &old.owner,
                &format!("the datastore {}", old.name),
            )?;
        }

        // A datastore's file in a repository usually has no secrets, so putting it again keeps the stored ones.
        if let Some(old) = old
            && old.location == datastore.location
            && old.settings == datastore.settings
            && datastore.credentials.is_empty()
        {
            datastore.credentials = old.credentials;
        }
        datastore.owner = principal.name.clone();
        credentials::seal_keys(&self.keyring, &workspace, &mut datastore)
            .await
            .or_unavailable()?;
        self.store
            .put_datastore(&workspace, &datastore)
            .await
            .or_unavailable()?;
        self.workspaces.refresh_folders().await.or_unavailable()?;
        Ok(Response::new(without_secrets(datastore)))
    }

    async fn get_datastore(&self, request: Request<GetDatastoreRequest>) -> Reply<Datastore> {
        let GetDatastoreRequest { workspace, name } = request.into_inner();
        let workspace = self.workspaces.resolve(&workspace).await?;
        let datastore = self.workspaces.datastore(&workspace, &name).await?;
        Ok(Response::new(without_secrets(datastore)))
    }

    async fn list_datastores(
        &self,
        request: Request<ListDatastoresRequest>,
    ) -> Reply<ListDatastoresResponse> {
        let workspace = self
            .workspaces
            .resolve(&request.get_ref().workspace)
            .await?;
        let datastores = self.workspaces.datastores(&workspace).await?;
        Ok(Response::new(ListDatastoresResponse {
            datastores: datastores.into_iter().map(without_secrets).collect(),
        }))
    }

    async fn delete_datastore(
        &self,
        request: Request<GetDatastoreRequest>,
    ) -> Reply<DeleteDatastoreResponse> {
        let principal = caller::user(&request)?;
        let GetDatastoreRequest { workspace, name } = request.into_inner();
        let workspace = self.workspaces.resolve(&workspace).await?;
        let datastore = self.workspaces.datastore(&workspace, &name).await?;
        principal.require_own(
            &workspace,
            &datastore.owner,
            &format!("the datastore {name}"),
        )?;
        if datastore.r#type() == DatastoreType::BuiltIn {
            return Err(Error::failed_precondition(format!("{name} is built in"))
                .with_hint("create one of that name to replace it")
                .into());
        }
        self.dependents
            .require_unneeded(Needed::Datastore {
                workspace: &workspace,
                datastore: &datastore,
            })
            .await?;
        self.store
            .delete_datastore(&workspace, &name)
            .await
            .or_unavailable()?;
        Ok(Response::new(DeleteDatastoreResponse {}))
    }

    async fn add_datastore_files(
        &self,
        request: Request<AddDatastoreFilesRequest>,
    ) -> Reply<AddDatastoreFilesResponse> {
        let AddDatastoreFilesRequest {
            workspace,
            name,
            path,
            content,
            overwrite,
        } = request.into_inner();
        let workspace = self.workspaces.resolve(&workspace).await?;
        let datastore = self.workspaces.datastore(&workspace, &name).await?;
        if datastore.r#type() != DatastoreType::BuiltIn {
            let message = format!(
                "{name} is at {}, which the scheduler does not write to",
                datastore.location
            );
            return Err(Error::failed_precondition(message)
                .with_hint("copy the files there with your usual tools")
                .into());
        }

        let folder = uri::relative_path(&path).map_err(Error::invalid)?;
        let (manifest, _pins) = self
            .manifests
            .read_checked(&content.unwrap_or_default())
            .await?;
        let entries = manifest.into_entries();
        require_fitting_paths(&folder, &entries)?;
        let existing = if overwrite {
            ExistingFiles::Overwrite
        } else {
            ExistingFiles::Spare
        };
        let lost = self
            .store
            .put_files((&workspace, ""), &folder, &entries, existing)
            .await
            .or_unavailable()?;
        if !overwrite && !lost.is_empty() {
            let paths = text::some_of(lost.iter().map(|file| tree::shown(&file.path)));
            let message = format!("{name} has other content at {paths}, so nothing was added");
            return Err(Error::already_exists(message)
                .with_hint("choose another `--target-path`, or give `--overwrite`")
                .into());
        }
        if !lost.is_empty() {
            self.gc_trigger.note_garbage();
        }
        Ok(Response::new(AddDatastoreFilesResponse {}))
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

fn without_secrets(mut datastore: Datastore) -> Datastore {
    for value in datastore.credentials.values_mut() {
        value.clear();
    }
    for value in datastore.settings.values_mut() {
        *value = text::without_secrets(value);
    }
    datastore
}
