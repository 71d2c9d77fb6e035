//! The `Assets` service.

use runyard_proto::{assets_server::Assets, refusal::refuse, *};
use runyard_spec::check;
use tonic::{Code, Request, Response, Status};

use super::{Api, Reply};
use crate::{
    auth,
    error::{OrUnavailable, invalid},
    store::AssetCreation,
};

#[tonic::async_trait]
impl Assets for Api {
    async fn create_asset(&self, request: Request<CreateAssetRequest>) -> Reply<CreateAssetResponse> {
        let owner = auth::user(&request)?;
        let request = request.into_inner();
        let (workspace, asset) = (self.workspace(&request.workspace).await?, request.asset.unwrap_or_default());
        check::asset(&asset).map_err(invalid)?;
        match &asset.spec {
            Some(asset::Spec::Environment(environment)) => self.check_environment(environment).await?,
            Some(asset::Spec::Data(data)) => {
                self.check_data(data.r#type(), &data.content.clone().unwrap_or_default()).await?
            }
            None => {}
        }
        let conflict =
            format!("the {} {}:{} exists, with other content", asset.kind().name(), asset.name, asset.version);
        let (asset, created) = match self.store.create_asset(&workspace, &owner, asset).await.or_unavailable()? {
            AssetCreation::Created(asset) => (asset, true),
            AssetCreation::Unchanged(asset) => (asset, false),
            AssetCreation::Conflict => {
                let hint = "a version never changes: give a new one, or leave `version` out to get the next";
                return Err(refuse(Code::AlreadyExists, conflict, hint));
            }
        };
        Ok(Response::new(CreateAssetResponse { asset: Some(asset), created }))
    }

    async fn get_asset(&self, request: Request<GetAssetRequest>) -> Reply<Asset> {
        let request = request.into_inner();
        let (workspace, kind) = (self.workspace(&request.workspace).await?, request.kind());
        Ok(Response::new(self.asset(&workspace, kind, &request.asset.unwrap_or_default()).await?))
    }

    async fn list_assets(&self, request: Request<ListAssetsRequest>) -> Reply<ListAssetsResponse> {
        let request = request.into_inner();
        let workspace = self.workspace(&request.workspace).await?;
        let assets = self.store.list_assets(&workspace, request.kind(), &request.name, request.include_archived).await;
        Ok(Response::new(ListAssetsResponse { assets: assets.or_unavailable()? }))
    }

    async fn archive_asset(&self, request: Request<ArchiveAssetRequest>) -> Reply<ArchiveAssetResponse> {
        let request = request.into_inner();
        let (workspace, kind) = (self.workspace(&request.workspace).await?, request.kind());
        let asset = AssetRef { name: request.name, version: request.version };
        match self.store.set_archived(&workspace, kind, &asset, !request.restore).await.or_unavailable()? {
            true => Ok(Response::new(ArchiveAssetResponse {})),
            false => Err(unknown_asset(kind, &asset)),
        }
    }
}

impl Api {
    pub(super) async fn asset(&self, workspace: &str, kind: AssetKind, asset: &AssetRef) -> Result<Asset, Status> {
        self.store.find_asset(workspace, kind, asset).await.or_unavailable()?.ok_or_else(|| unknown_asset(kind, asset))
    }
}

fn unknown_asset(kind: AssetKind, asset: &AssetRef) -> Status {
    let kind = kind.name();
    let hint = format!("see `runyard {kind} list`, or register it with `runyard {kind} create -f FILE`");
    refuse(Code::NotFound, format!("there is no {kind} {asset}"), hint)
}
