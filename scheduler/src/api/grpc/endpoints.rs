//! The `Endpoints` service.

use std::sync::Arc;

use runyard_proto::*;
use tonic::Request;

use super::{Reply, caller, reply, with_target};
use crate::{api::http::inference::Gateway, services::endpoints::management::EndpointManagement};

pub(crate) struct EndpointsApi {
    pub endpoints: Arc<EndpointManagement>,
    pub gateway: Arc<Gateway>,
}

#[tonic::async_trait]
impl endpoints_server::Endpoints for EndpointsApi {
    async fn put_endpoint(&self, request: Request<PutEndpointRequest>) -> Reply<Endpoint> {
        let principal = caller::user(&request)?;
        reply(self.endpoints.put(&principal, request.into_inner()).await)
    }

    async fn get_endpoint(&self, request: Request<EndpointName>) -> Reply<Endpoint> {
        reply(self.endpoints.get(request.into_inner()).await)
    }

    async fn list_endpoints(
        &self,
        request: Request<ListEndpointsRequest>,
    ) -> Reply<ListEndpointsResponse> {
        reply(self.endpoints.list(request.into_inner()).await)
    }

    async fn delete_endpoint(
        &self,
        request: Request<EndpointName>,
    ) -> Reply<DeleteEndpointResponse> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.endpoints.delete(&principal, request).await)
    }

    async fn put_deployment(&self, request: Request<PutDeploymentRequest>) -> Reply<Deployment> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.endpoints.put_deployment(&principal, request).await)
    }

    async fn delete_deployment(
        &self,
        request: Request<DeploymentName>,
    ) -> Reply<DeleteDeploymentResponse> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.endpoints.delete_deployment(&principal, request).await)
    }

    async fn get_credentials(&self, request: Request<EndpointName>) -> Reply<Credentials> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.endpoints.get_credentials(&principal, request).await)
    }

    async fn regenerate_key(&self, request: Request<RegenerateKeyRequest>) -> Reply<Credentials> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.endpoints.regenerate_key(&principal, request).await)
    }

    async fn score(&self, request: Request<ScoreRequest>) -> Reply<ScoreResponse> {
        let caller = caller::user(&request)?.name.clone();
        let request = request.into_inner();
        let handle = self
            .endpoints
            .online_endpoint(&request.workspace, &request.name)
            .await?;
        reply(self.gateway.score(&handle, caller, request).await)
    }

    async fn invoke_batch(&self, request: Request<InvokeBatchRequest>) -> Reply<Run> {
        let principal = caller::user(&request)?;
        let endpoint = request.get_ref().name.clone();
        let run = self
            .endpoints
            .invoke_batch(&principal, request.into_inner())
            .await?;
        let target = format!("{endpoint} {}", run.name);
        Ok(with_target(run, target))
    }
}
