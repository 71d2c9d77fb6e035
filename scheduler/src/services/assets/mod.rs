//! Finding an asset, and the components that a file names.

pub(crate) mod registry;

use runyard_proto::*;
use runyard_spec::{Diagnostic, Document, check};
use runyard_store::Store;
use runyard_text as text;
use tokio::task::spawn_blocking;

use crate::{
    auth::users::Principal,
    error::{Error, ErrorKind},
};

/// Environments, data sets, models and components.
pub(crate) struct Assets {
    pub store: Store,
}

impl Assets {
    pub async fn find(
        &self,
        workspace: &str,
        kind: AssetKind,
        asset: &AssetRef,
    ) -> Result<Asset, Error> {
        check::reference(asset).map_err(Error::invalid)?;
        if !asset.workspace.is_empty() {
            require_same_workspace(workspace, Some(&asset.workspace))?;
        }
        self.store
            .find_asset(workspace, kind, asset)
            .await?
            .ok_or_else(|| unknown_asset(kind, asset))
    }

    pub async fn with_components(
        &self,
        workspace: &str,
        mut read: Result<Document, Diagnostic>,
    ) -> Result<Result<Document, Diagnostic>, Error> {
        while let Some(incomplete) = read
            .as_mut()
            .ok()
            .and_then(|document| document.incomplete.take())
        {
            let found = self
                .find(workspace, AssetKind::Component, &incomplete.component)
                .await;
            read = match found.map(|asset| asset.spec) {
                Ok(Some(asset::Spec::Component(component))) => {
                    spawn_blocking(move || incomplete.supply(component)).await?
                }
                Ok(_) => {
                    return Err(Error::data_loss(format!(
                        "{} is not a component",
                        incomplete.component
                    )));
                }
                Err(error) if error.kind() == ErrorKind::NotFound => Err(incomplete.error(
                    error.message(),
                    "register it with `runyard component create -f FILE`",
                )),
                Err(error) => return Err(error),
            };
        }
        Ok(read)
    }

    /// Jobs and deployments follow a label, so taking it from a version is a change to that
    /// version.
    pub async fn require_movable_label(
        &self,
        principal: &Principal,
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
        let Some(holder) = self.store.find_asset(workspace, kind, &labelled).await? else {
            return Ok(());
        };
        let owners = self
            .store
            .asset_owners(workspace, kind, name, &holder.version)
            .await?;
        let what = format!("the label {label} is on {name}:{}, which", holder.version);
        for owner in &owners {
            principal.require_own(workspace, owner, &what)?;
        }
        Ok(())
    }

    /// Each version has an owner. With an empty version, the principal must own them all.
    pub async fn require_own_asset(
        &self,
        principal: &Principal,
        workspace: &str,
        kind: AssetKind,
        asset: &AssetRef,
    ) -> Result<(), Error> {
        let owners = self
            .store
            .asset_owners(workspace, kind, &asset.name, &asset.version)
            .await?;
        let what = format!("a version of the {} {}", kind.name(), asset.name);
        for owner in &owners {
            principal.require_own(workspace, owner, &what)?;
        }
        Ok(())
    }
}

/// Refuses a reference to another workspace, since this one may have something else of the same
/// name.
pub(crate) fn require_same_workspace(workspace: &str, named: Option<&str>) -> Result<(), Error> {
    let Some(other) = named.filter(|named| !named.eq_ignore_ascii_case(workspace)) else {
        return Ok(());
    };
    let other = text::shorten(other, 100);
    let message =
        format!("a reference names the workspace {other}, but this is the workspace {workspace}");
    let hint = format!(
        "give `-w {other}`, or name what is here by a short form, such as `azureml:NAME:VERSION` or \
         `azureml://datastores/NAME/paths/PATH`"
    );
    Err(Error::invalid(message).with_hint(hint))
}

pub(crate) fn unknown_asset(kind: AssetKind, asset: &AssetRef) -> Error {
    let kind = kind.name();
    let hint =
        format!("see `runyard {kind} list`, or register it with `runyard {kind} create -f FILE`");
    Error::not_found(format!("there is no {kind} {asset}")).with_hint(hint)
}
