//! Which blobs a caller may read, and the check of every folder that a request names.

use std::sync::Arc;

use runyard_proto::{Content, Role};
use runyard_store::{
    Store,
    blobs::{Access, Blobs},
    node_grantee, user_grantee,
};

use super::references::manifests::{
    Manifests, not_uploaded, require_few_enough_files, require_hashes,
};
use crate::{auth::Caller, cluster::agents::AgentRegistry, error::Error};

/// Which blobs a caller may read, and giving them to a workspace.
pub(crate) struct BlobGrants {
    pub store: Store,
    pub blobs: Blobs,
    pub agents: Arc<AgentRegistry>,
    pub manifests: Arc<Manifests>,
}

impl BlobGrants {
    /// Gives the workspace these folders, if the caller may read all that they hold.
    pub async fn grant_folders(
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
        let access = self.access_of(caller).await?;
        let readable = self.blobs.readable(&access, &manifests).await?;
        for hash in manifests {
            if !readable.contains(&hash) {
                return Err(not_uploaded(&hash));
            }
            let (manifest, _pin) = self
                .manifests
                .read(&Content::uploaded(hash.clone()))
                .await?;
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
                .await?;
            if let Some(missing) = unreadable.first() {
                return Err(not_uploaded(missing));
            }
        }
        Ok(())
    }

    /// As [`Self::grant_folders`], for single files.
    pub async fn grant_files(
        &self,
        caller: &Caller,
        workspace: &str,
        hashes: &[String],
    ) -> Result<(), Error> {
        if hashes.is_empty() {
            return Ok(());
        }
        require_hashes(hashes)?;
        let access = self.access_of(caller).await?;
        let unreadable = self.blobs.grant(&access, workspace, hashes).await?;
        match unreadable.first() {
            Some(hash) => Err(not_uploaded(hash)),
            None => Ok(()),
        }
    }

    pub async fn access_of(&self, caller: &Caller) -> Result<Access, Error> {
        let all: Vec<_> = self
            .store
            .workspaces(None)
            .await?
            .into_iter()
            .map(|workspace| workspace.name)
            .collect();
        // With one workspace, an upload can be for no other. That spares a second write when it is
        // named there.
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
                let workspaces = self
                    .store
                    .workspaces_of_runs(&self.agents.runs_on(node))
                    .await?;
                Ok(Access {
                    uploader: node_grantee(node.as_str()),
                    workspaces,
                })
            }
            Caller::Joining(_) => Err(Error::permission_denied("a join token reads no blobs")),
        }
    }
}
