//! The `Workspaces` service: workspaces and their datastores.

use std::sync::Arc;

use runyard_proto::*;
use runyard_store::blobs::GcMode;
use tonic::Request;

use super::{Reply, caller, reply};
use crate::{
    controllers::gc::GarbageCollector,
    error::report,
    services::{datastores::Datastores, workspaces::Workspaces},
};

pub(crate) struct WorkspacesApi {
    pub workspaces: Arc<Workspaces>,
    pub datastores: Arc<Datastores>,
    pub collector: Arc<GarbageCollector>,
}

#[tonic::async_trait]
impl workspaces_server::Workspaces for WorkspacesApi {
    async fn put_workspace(&self, request: Request<PutWorkspaceRequest>) -> Reply<Workspace> {
        reply(self.workspaces.put(request.into_inner()).await)
    }

    async fn get_workspace(&self, request: Request<GetWorkspaceRequest>) -> Reply<Workspace> {
        reply(self.workspaces.get(request.into_inner()).await)
    }

    async fn list_workspaces(
        &self,
        request: Request<ListWorkspacesRequest>,
    ) -> Reply<ListWorkspacesResponse> {
        let principal = caller::user(&request)?;
        reply(self.workspaces.list(&principal).await)
    }

    async fn delete_workspace(
        &self,
        request: Request<GetWorkspaceRequest>,
    ) -> Reply<DeleteWorkspaceResponse> {
        let name = self.workspaces.name_to_delete(request.into_inner()).await?;
        self.collector
            .collect(GcMode::Indexed)
            .await
            .map_err(report)?;
        reply(self.workspaces.delete(name).await)
    }

    async fn put_datastore(&self, request: Request<PutDatastoreRequest>) -> Reply<Datastore> {
        let principal = caller::user(&request)?;
        reply(self.datastores.put(&principal, request.into_inner()).await)
    }

    async fn get_datastore(&self, request: Request<GetDatastoreRequest>) -> Reply<Datastore> {
        reply(self.datastores.get(request.into_inner()).await)
    }

    async fn list_datastores(
        &self,
        request: Request<ListDatastoresRequest>,
    ) -> Reply<ListDatastoresResponse> {
        reply(self.datastores.list(request.into_inner()).await)
    }

    async fn delete_datastore(
        &self,
        request: Request<GetDatastoreRequest>,
    ) -> Reply<DeleteDatastoreResponse> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.datastores.delete(&principal, request).await)
    }

    async fn add_datastore_files(
        &self,
        request: Request<AddDatastoreFilesRequest>,
    ) -> Reply<AddDatastoreFilesResponse> {
        reply(self.datastores.add_files(request.into_inner()).await)
    }
}
