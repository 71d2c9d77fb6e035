//! The `Assets` service.

use std::sync::Arc;

use runyard_proto::*;
use tonic::Request;

use super::{Reply, caller, reply};
use crate::services::assets::registry::AssetRegistry;

pub(crate) struct AssetsApi {
    pub registry: Arc<AssetRegistry>,
}

#[tonic::async_trait]
impl assets_server::Assets for AssetsApi {
    async fn create_asset(
        &self,
        request: Request<CreateAssetRequest>,
    ) -> Reply<CreateAssetResponse> {
        let principal = caller::user(&request)?;
        reply(self.registry.create(&principal, request.into_inner()).await)
    }

    async fn get_asset(&self, request: Request<GetAssetRequest>) -> Reply<Asset> {
        reply(self.registry.get(request.into_inner()).await)
    }

    async fn list_assets(&self, request: Request<ListAssetsRequest>) -> Reply<ListAssetsResponse> {
        reply(self.registry.list(request.into_inner()).await)
    }

    async fn update_asset(&self, request: Request<UpdateAssetRequest>) -> Reply<Asset> {
        let principal = caller::user(&request)?;
        reply(self.registry.update(&principal, request.into_inner()).await)
    }

    async fn archive_asset(
        &self,
        request: Request<ArchiveAssetRequest>,
    ) -> Reply<ArchiveAssetResponse> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        reply(self.registry.archive(&principal, request).await)
    }
}
