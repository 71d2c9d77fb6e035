//! Registering, listing and changing assets.

use std::sync::Arc;

use runyard_proto::*;
use runyard_spec::{check, names};
use runyard_store::{AssetCreation, OnRepeat, Store, disk_reserve::DiskReserve};

use super::{Assets, unknown_asset};
use crate::{
    auth::users::Principal,
    error::Error,
    services::{
        references::{locate::Locator, manifests::Manifests},
        secrets::Secrets,
        workspaces::Workspaces,
    },
};

pub(crate) struct AssetRegistry {
    pub reserve: Arc<DiskReserve>,
    pub store: Store,
    pub workspaces: Arc<Workspaces>,
    pub manifests: Arc<Manifests>,
    pub assets: Arc<Assets>,
    pub secrets: Arc<Secrets>,
    pub locator: Arc<Locator>,
}

impl AssetRegistry {
    pub async fn create(
        &self,
        principal: &Principal,
        request: CreateAssetRequest,
    ) -> Result<CreateAssetResponse, Error> {
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let asset = request.asset.unwrap_or_default();
        let mut asset = Asset {
            source: String::new(),
            run: String::new(),
            idempotency_key: String::new(),
            ..asset
        };
        check::asset(&asset).map_err(Error::invalid)?;
        self.reserve.require_room()?;
        // Others will build the asset with their own rights, so it may name only secrets that its
        // author has anyway.
        self.secrets
            .values(&workspace, principal, secrets_named_by(&asset))
            .await?;

        let mut pins = Vec::new();
        if let Some(asset::Spec::Data(data) | asset::Spec::Model(data)) = &mut asset.spec {
            let content = data.content.take().unwrap_or_default();
            let located = self
                .locator
                .locate(&workspace, data.r#type(), &content)
                .await?;
            data.content = Some(located.content);
            asset.source = located.source;
            asset.run = located.run;
            pins = located.pins;
        }
        if asset.data().is_none() {
            for (_, content) in asset.contents_mut() {
                pins.extend(self.manifests.check_folder(content).await?);
            }
        }

        let conflict = format!(
            "the {} {}:{} exists, with other content",
            asset.kind().name(),
            asset.name,
            asset.version
        );
        let creation = self
            .store
            .create_asset(&workspace, &principal.name, asset, OnRepeat::Keep)
            .await?;
        let (asset, created) = match creation {
            AssetCreation::Created(asset) => (asset, true),
            AssetCreation::Unchanged(asset) => (asset, false),
            AssetCreation::Conflict => {
                let hint = "a version never changes: give a new one, or leave `version` out to get the next";
                return Err(Error::already_exists(conflict).with_hint(hint));
            }
        };
        Ok(CreateAssetResponse {
            asset: Some(asset),
            created,
        })
    }

    pub async fn get(&self, request: GetAssetRequest) -> Result<Asset, Error> {
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let kind = request.kind();
        self.assets
            .find(&workspace, kind, &request.asset.unwrap_or_default())
            .await
    }

    pub async fn list(&self, request: ListAssetsRequest) -> Result<ListAssetsResponse, Error> {
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let assets = self
            .store
            .list_assets(
                &workspace,
                request.kind(),
                &request.name,
                request.include_archived,
            )
            .await?;
        Ok(ListAssetsResponse { assets })
    }

    pub async fn update(
        &self,
        principal: &Principal,
        request: UpdateAssetRequest,
    ) -> Result<Asset, Error> {
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let kind = request.kind();
        let reference = request.asset.unwrap_or_default();
        check::reference(&reference).map_err(Error::invalid)?;
        for label in &request.add_labels {
            names::label(label).map_err(Error::invalid)?;
        }

        let version = self
            .assets
            .find(&workspace, kind, &reference)
            .await?
            .version;
        let reference = AssetRef::new(&reference.name, version);
        self.assets
            .require_own_asset(principal, &workspace, kind, &reference)
            .await?;
        for label in &request.add_labels {
            self.assets
                .require_movable_label(principal, &workspace, kind, &reference.name, label)
                .await?;
        }

        let change = |asset: &mut Asset| {
            if let Some(description) = request.description {
                asset.description = description;
            }
            if let Some(stage) = request.stage {
                asset.stage = stage;
            }
            asset
                .tags
                .retain(|key, _| !request.remove_tags.contains(key));
            asset.tags.extend(request.set_tags);
            asset
                .labels
                .retain(|label| !request.remove_labels.contains(label));
            asset.labels.extend(request.add_labels);
            asset.updated_at = unix_millis();
        };
        let changed = self
            .store
            .change_asset(&workspace, kind, &reference, change)
            .await?;
        changed.ok_or_else(|| unknown_asset(kind, &reference))
    }

    pub async fn archive(
        &self,
        principal: &Principal,
        request: ArchiveAssetRequest,
    ) -> Result<ArchiveAssetResponse, Error> {
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let kind = request.kind();
        let asset = AssetRef::new(request.name, request.version);
        check::reference(&asset).map_err(Error::invalid)?;
        self.assets
            .require_own_asset(principal, &workspace, kind, &asset)
            .await?;
        let exists = self
            .store
            .set_archived(&workspace, kind, &asset, !request.restore)
            .await?;
        if !exists {
            return Err(unknown_asset(kind, &asset));
        }
        Ok(ArchiveAssetResponse {})
    }
}

fn secrets_named_by(asset: &Asset) -> Vec<String> {
    match &asset.spec {
        Some(asset::Spec::Environment(spec)) => spec.secrets.clone(),
        Some(asset::Spec::Component(component)) => component
            .environments
            .values()
            .flat_map(|spec| spec.secrets.clone())
            .collect(),
        _ => Vec::new(),
    }
}
