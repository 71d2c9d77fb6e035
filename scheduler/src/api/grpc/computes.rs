//! The `Computes` service.

use std::sync::Arc;

use runyard_proto::*;
use tonic::{Request, Response};

use super::{Reply, caller, reply};
use crate::{
    controllers::pods::PodController,
    services::{computes::management::ComputeManagement, nodes::Nodes, usage::UsageReports},
};

pub(crate) struct ComputesApi {
    pub computes: Arc<ComputeManagement>,
    pub nodes: Arc<Nodes>,
    pub usage: Arc<UsageReports>,
    pub pod_controller: Arc<PodController>,
}

#[tonic::async_trait]
impl computes_server::Computes for ComputesApi {
    async fn put_compute(&self, request: Request<PutComputeRequest>) -> Reply<Compute> {
        let principal = caller::user(&request)?;
        let spec = self.computes.put(request.into_inner()).await?;
        self.pod_controller.update_watches();
        reply(self.computes.describe(&principal, spec).await)
    }

    async fn get_compute(&self, request: Request<GetComputeRequest>) -> Reply<Compute> {
        let principal = caller::user(&request)?;
        reply(self.computes.get(&principal, request.into_inner()).await)
    }

    async fn list_computes(
        &self,
        request: Request<ListComputesRequest>,
    ) -> Reply<ListComputesResponse> {
        let principal = caller::user(&request)?;
        reply(self.computes.list(&principal).await)
    }

    async fn delete_compute(
        &self,
        request: Request<DeleteComputeRequest>,
    ) -> Reply<DeleteComputeResponse> {
        let deleted = self.computes.delete(request.into_inner()).await?;
        self.pod_controller.update_watches();
        Ok(Response::new(deleted))
    }

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Reply<ListNodesResponse> {
        let principal = caller::user(&request)?;
        reply(self.nodes.list(principal, request.into_inner()).await)
    }

    async fn list_node_history(
        &self,
        request: Request<ListNodesRequest>,
    ) -> Reply<ListNodeHistoryResponse> {
        reply(self.nodes.history(request.into_inner()).await)
    }

    async fn get_overview(&self, request: Request<GetOverviewRequest>) -> Reply<Overview> {
        let principal = caller::user(&request)?;
        reply(self.nodes.overview(principal, request.into_inner()).await)
    }

    async fn list_sizes(&self, _: Request<ListSizesRequest>) -> Reply<ListSizesResponse> {
        Ok(Response::new(self.computes.list_sizes()))
    }

    async fn create_join_token(
        &self,
        request: Request<CreateJoinTokenRequest>,
    ) -> Reply<CreateJoinTokenResponse> {
        reply(self.nodes.create_join_token(request.into_inner()).await)
    }

    async fn revoke_join_tokens(
        &self,
        request: Request<RevokeJoinTokensRequest>,
    ) -> Reply<RevokeJoinTokensResponse> {
        reply(self.nodes.revoke_join_tokens(request.into_inner()).await)
    }

    async fn remove_node(&self, request: Request<RemoveNodeRequest>) -> Reply<RemoveNodeResponse> {
        reply(self.nodes.remove(request.into_inner()).await)
    }

    async fn drain_node(&self, request: Request<DrainNodeRequest>) -> Reply<DrainNodeResponse> {
        reply(self.nodes.drain(request.into_inner()).await)
    }

    async fn get_usage(&self, request: Request<GetUsageRequest>) -> Reply<GetUsageResponse> {
        let principal = caller::user(&request)?;
        reply(self.usage.report(&principal, request.get_ref()).await)
    }
}
