//! The `Instances` service.

use std::sync::Arc;

use runyard_proto::*;
use tonic::{Request, Response};

use super::{Reply, caller, reply};
use crate::{
    api::http::app_proxy::AppProxies,
    services::{instances::management::InstanceManagement, tunnels::pages::ServedPage},
};

pub(crate) struct InstancesApi {
    pub instances: Arc<InstanceManagement>,
    pub app_proxies: Arc<AppProxies>,
}

#[tonic::async_trait]
impl instances_server::Instances for InstancesApi {
    async fn put_instance(&self, request: Request<PutInstanceRequest>) -> Reply<Instance> {
        let principal = caller::user(&request)?;
        reply(self.instances.put(&principal, request.into_inner()).await)
    }

    async fn get_instance(&self, request: Request<InstanceName>) -> Reply<Instance> {
        let principal = caller::user(&request)?;
        reply(self.instances.get(&principal, request.into_inner()))
    }

    async fn switch_instance(&self, request: Request<SwitchInstanceRequest>) -> Reply<Instance> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.instances.switch(&principal, request).await)
    }

    async fn delete_instance(
        &self,
        request: Request<InstanceName>,
    ) -> Reply<DeleteInstanceResponse> {
        let principal = caller::user(&request)?;
        let page = ServedPage::Instance(request.get_ref().name.clone());
        let deleted = self
            .instances
            .delete(&principal, request.into_inner())
            .await?;
        self.app_proxies.close(&page);
        Ok(Response::new(deleted))
    }
}
