//! The `Assets` service.

use runyard_proto::{assets_server::Assets, *};
use runyard_spec::{check, names};
use tonic::{Request, Response};

use super::Reply;
use crate::{
    auth,
    error::{Error, OrUnavailable},
    leader::{Leader, references::assets::unknown_asset},
    store::{AssetCreation, OnRepeat},
};

#[tonic::async_trait]
impl Assets for Leader {
    async fn create_asset(
        &self,
        request: Request<CreateAssetRequest>,
    ) -> Reply<CreateAssetResponse> {
        let principal = auth::user(&request)?;
        let request = request.into_inner();
        let workspace = self.workspace(&request.workspace).await?;
        let asset = request.asset.unwrap_or_default();
        let mut asset = Asset {
            source: String::new(),
            run: String::new(),
            idempotency_key: String::new(),
            ..asset
        };
        check::asset(&asset).map_err(Error::invalid)?;
        self.reserve.require_room()?;
        // Others will build the asset with their own rights, so it may name only secrets that its author has anyway.
        self.secret_values(&workspace, &principal, secrets_named_by(&asset))
            .await?;

        let mut pins = Vec::new();
        if let Some(asset::Spec::Data(data) | asset::Spec::Model(data)) = &mut asset.spec {
            let content = data.content.take().unwrap_or_default();
            let located = self.locate(&workspace, data.r#type(), &content).await?;
            data.content = Some(located.content);
            asset.source = located.source;
            asset.run = located.run;
            pins = located.pins;
        }
        if asset.data().is_none() {
            for (_, content) in asset.contents_mut() {
                pins.extend(self.check_folder(content).await?);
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
            .await
            .or_unavailable()?;
        let (asset, created) = match creation {
            AssetCreation::Created(asset) => (asset, true),
            AssetCreation::Unchanged(asset) => (asset, false),
            AssetCreation::Conflict => {
                let hint = "a version never changes: give a new one, or leave `version` out to get the next";
                return Err(Error::already_exists(conflict).with_hint(hint).into());
            }
        };
        Ok(Response::new(CreateAssetResponse {
            asset: Some(asset),
            created,
        }))
    }

    async fn get_asset(&self, request: Request<GetAssetRequest>) -> Reply<Asset> {
        let request = request.into_inner();
        let workspace = self.workspace(&request.workspace).await?;
        let kind = request.kind();
        Ok(Response::new(
            self.asset(&workspace, kind, &request.asset.unwrap_or_default())
                .await?,
        ))
    }

    async fn list_assets(&self, request: Request<ListAssetsRequest>) -> Reply<ListAssetsResponse> {
        let request = request.into_inner();
        let workspace = self.workspace(&request.workspace).await?;
        let assets = self
            .store
            .list_assets(
                &workspace,
                request.kind(),
                &request.name,
                request.include_archived,
            )
            .await;
        Ok(Response::new(ListAssetsResponse {
            assets: assets.or_unavailable()?,
        }))
    }

    async fn update_asset(&self, request: Request<UpdateAssetRequest>) -> Reply<Asset> {
        let principal = auth::user(&request)?;
        let request = request.into_inner();
        let workspace = self.workspace(&request.workspace).await?;
        let kind = request.kind();
        let reference = request.asset.unwrap_or_default();
        check::reference(&reference).map_err(Error::invalid)?;
        for label in &request.add_labels {
            names::label(label).map_err(Error::invalid)?;
        }

        let version = self.asset(&workspace, kind, &reference).await?.version;
        let reference = AssetRef::new(&reference.name, version);
        self.require_own_asset(&principal, &workspace, kind, &reference)
            .await?;
        for label in &request.add_labels {
            self.require_movable_label(&principal, &workspace, kind, &reference.name, label)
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
            .await
            .or_unavailable()?;
        Ok(changed
            .map(Response::new)
            .ok_or_else(|| unknown_asset(kind, &reference))?)
    }

    async fn archive_asset(
        &self,
        request: Request<ArchiveAssetRequest>,
    ) -> Reply<ArchiveAssetResponse> {
        let principal = auth::user(&request)?;
        let request = request.into_inner();
        let workspace = self.workspace(&request.workspace).await?;
        let kind = request.kind();
        let asset = AssetRef::new(request.name, request.version);
        check::reference(&asset).map_err(Error::invalid)?;
        self.require_own_asset(&principal, &workspace, kind, &asset)
            .await?;
        let exists = self
            .store
            .set_archived(&workspace, kind, &asset, !request.restore)
            .await
            .or_unavailable()?;
        if !exists {
            return Err(unknown_asset(kind, &asset).into());
        }
        Ok(Response::new(ArchiveAssetResponse {}))
    }
}

impl Leader {
    /// Jobs and deployments follow a label, so taking it from a version is a change to that version.
    pub(super) async fn require_movable_label(
        &self,
        principal: &auth::Principal,
        workspace: &str,
        kind: AssetKind,
        name: &str,
        label: &str,
    ) -> Result<(), Error> {
        let labelled = AssetRef {
            name: name.into(),
            label: label.into(),
            ..AssetRef::default()
        };
        let Some(holder) = self
            .store
            .find_asset(workspace, kind, &labelled)
            .await
            .or_unavailable()?
        else {
            return Ok(());
        };
        let owners = self
            .store
            .asset_owners(workspace, kind, name, &holder.version)
            .await
            .or_unavailable()?;
        let what = format!("the label {label} is on {name}:{}, which", holder.version);
        for owner in &owners {
            principal.require_own(workspace, owner, &what)?;
        }
        Ok(())
    }

    /// Each version has an owner. With an empty version, the principal must own them all.
    pub(super) async fn require_own_asset(
        &self,
        principal: &auth::Principal,
        workspace: &str,
        kind: AssetKind,
        asset: &AssetRef,
    ) -> Result<(), Error> {
        let owners = self
            .store
            .asset_owners(workspace, kind, &asset.name, &asset.version)
            .await
            .or_unavailable()?;
        let what = format!("a version of the {} {}", kind.name(), asset.name);
        for owner in &owners {
            principal.require_own(workspace, owner, &what)?;
        }
        Ok(())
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
