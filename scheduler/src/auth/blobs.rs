//! Which blobs a caller may read, and the check of every folder that a request names.

use prost_reflect::{DynamicMessage, ReflectMessage};
use runyard_proto::{Content, Role};

use super::Caller;
use crate::{
    Shared,
    blobs::Access,
    error::{Error, OrUnavailable},
    leader::{
        Leader,
        references::content::{not_uploaded, require_few_enough_files, require_hashes},
    },
    reflect,
    store::{node_grantee, user_grantee},
};

pub(crate) async fn blob_access(shared: &Shared, caller: &Caller) -> Result<Access, Error> {
    let all: Vec<_> = shared
        .store
        .workspaces(None)
        .await
        .or_unavailable()?
        .into_iter()
        .map(|workspace| workspace.name)
        .collect();
    // With one workspace, an upload can be for no other. That spares a second write when it is named there.
    if let [only] = &all[..] {
        return Ok(Access::of_workspace(only));
    }
    match caller {
        Caller::User(principal) => {
            let workspaces = all
                .into_iter()
                .filter(|workspace| principal.role_in(workspace) >= Role::Viewer)
                .collect();
            Ok(Access {
                uploader: user_grantee(&principal.name),
                workspaces,
            })
        }
        Caller::Node(node) => {
            let workspaces = shared
                .store
                .workspaces_of_runs(&shared.agents.runs_on(node))
                .await
                .or_unavailable()?;
            Ok(Access {
                uploader: node_grantee(node.as_str()),
                workspaces,
            })
        }
        Caller::Joining(_) => Err(Error::permission_denied("a join token reads no blobs")),
    }
}

/// The hashes of all the manifests in a request, however deep.
pub(super) fn manifests_in(request: &mut DynamicMessage) -> Vec<String> {
    let mut hashes = Vec::new();
    reflect::visit_messages(request, &mut |message| {
        if message.descriptor().name() == "Content"
            && let Some(field) = message.get_field_by_name("manifest")
            && let Some(hash) = field.as_str()
            && !hash.is_empty()
        {
            hashes.push(hash.to_owned());
        }
    });
    hashes
}

impl Leader {
    /// Gives the workspace these folders, if the caller may read all that they hold.
    pub(crate) async fn bring_folders(
        &self,
        caller: &Caller,
        workspace: &str,
        mut manifests: Vec<String>,
    ) -> Result<(), Error> {
        manifests.retain(|hash| !self.blobs.is_folder_granted(workspace, hash));
        manifests.sort();
        manifests.dedup();
        if manifests.is_empty() {
            return Ok(());
        }
        require_hashes(&manifests)?;
        let access = blob_access(self, caller).await?;
        let readable = self
            .blobs
            .readable(&access, &manifests)
            .await
            .or_unavailable()?;
        for hash in manifests {
            if !readable.contains(&hash) {
                return Err(not_uploaded(&hash));
            }
            let (manifest, _pin) = self.manifest(&Content::uploaded(hash.clone())).await?;
            require_few_enough_files(&manifest)?;
            let hashes: Vec<_> = manifest
                .files
                .into_iter()
                .map(|file| file.hash)
                .chain([hash.clone()])
                .collect();
            let unreadable = self
                .blobs
                .grant_folder(&access, workspace, &hash, &hashes)
                .await
                .or_unavailable()?;
            if let Some(missing) = unreadable.first() {
                return Err(not_uploaded(missing));
            }
        }
        Ok(())
    }

    /// As [`Self::bring_folders`], for single files.
    pub(crate) async fn bring_files(
        &self,
        caller: &Caller,
        workspace: &str,
        hashes: &[String],
    ) -> Result<(), Error> {
        if hashes.is_empty() {
            return Ok(());
        }
        require_hashes(hashes)?;
        let access = blob_access(self, caller).await?;
        let unreadable = self
            .blobs
            .grant(&access, workspace, hashes)
            .await
            .or_unavailable()?;
        match unreadable.first() {
            Some(hash) => Err(not_uploaded(hash)),
            None => Ok(()),
        }
    }
}
