//! Who may read a blob. Content is stored once, and each workspace that has it has a grant.
//!
//! An upload is granted to its uploader, and to a workspace once the uploader names it there. To
//! everyone else the blob does not exist, so a hash gives nothing and tells nothing.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;
use runyard_proto::unix_millis;

use super::Blobs;
use crate::Result;

/// About 2 MB.
const MAX_KNOWN_FOLDERS: usize = 10_000;

/// What one caller may do with blobs.
#[derive(Clone)]
pub struct Access {
    /// Who is granted what the caller uploads.
    pub uploader: String,
    pub workspaces: Vec<String>,
}

impl Access {
    pub fn of_workspace(workspace: &str) -> Self {
        Self {
            uploader: workspace.into(),
            workspaces: Vec::new(),
        }
    }

    fn grantees(&self) -> impl Iterator<Item = &String> {
        self.workspaces.iter().chain([&self.uploader])
    }
}

/// By grantee and manifest: until when the grantee has grants of the manifest and of each of its
/// files.
#[derive(Default)]
pub(super) struct GrantedFolders(Mutex<HashMap<(String, String), i64>>);

impl Blobs {
    /// Must be called whenever grants are removed before they expire.
    pub fn forget_granted_folders(&self) {
        self.granted_folders.0.lock().clear();
    }

    pub async fn readable(&self, access: &Access, hashes: &[String]) -> Result<HashSet<String>> {
        let grants = self.store.grants_of(hashes).await?;
        let own = grants
            .into_iter()
            .filter(|grant| access.grantees().any(|grantee| *grantee == grant.grantee));
        Ok(own.map(|grant| grant.hash).collect())
    }

    /// Grants the blobs that the caller may read, for long enough to refer to them. Returns the
    /// hashes of the rest.
    pub async fn grant(
        &self,
        access: &Access,
        grantee: &str,
        hashes: &[String],
    ) -> Result<Vec<String>> {
        Ok(self.grant_until(access, grantee, hashes).await?.0)
    }

    /// `hashes` are the manifest's own and its files'. Returns those that the caller may not read.
    pub async fn grant_folder(
        &self,
        access: &Access,
        grantee: &str,
        manifest: &str,
        hashes: &[String],
    ) -> Result<Vec<String>> {
        let (unreadable, until) = self.grant_until(access, grantee, hashes).await?;
        if unreadable.is_empty() {
            let mut known = self.granted_folders.0.lock();
            if known.len() >= MAX_KNOWN_FOLDERS {
                known.clear();
            }
            known.insert((grantee.into(), manifest.into()), until);
        }
        Ok(unreadable)
    }

    /// Answers from memory alone, so a folder may be granted even if this returns false.
    pub fn is_folder_granted(&self, grantee: &str, manifest: &str) -> bool {
        let until = self
            .granted_folders
            .0
            .lock()
            .get(&(grantee.into(), manifest.into()))
            .copied();
        until.is_some_and(|until| until >= self.renewal_horizon())
    }

    pub fn can_read_folder(&self, access: &Access, manifest: &str) -> bool {
        access
            .grantees()
            .any(|grantee| self.is_folder_granted(grantee, manifest))
    }

    /// Also returns when the first of the grants expires.
    async fn grant_until(
        &self,
        access: &Access,
        grantee: &str,
        hashes: &[String],
    ) -> Result<(Vec<String>, i64)> {
        let horizon = self.renewal_horizon();
        let kept_until = unix_millis().saturating_add(self.grace_millis);
        let mut first_expiry = kept_until;
        let mut readable = HashSet::new();
        let mut lasting = HashSet::new();
        for grant in self.store.grants_of(hashes).await? {
            if grant.grantee == grantee && grant.kept_until >= horizon {
                first_expiry = first_expiry.min(grant.kept_until);
                lasting.insert(grant.hash.clone());
            }
            if access.grantees().any(|own| *own == grant.grantee) {
                readable.insert(grant.hash);
            }
        }
        let to_grant: Vec<_> = readable.difference(&lasting).cloned().collect();
        self.store
            .grant_blobs(grantee, &to_grant, kept_until)
            .await?;
        let unreadable = hashes
            .iter()
            .filter(|hash| !readable.contains(*hash))
            .cloned()
            .collect();
        Ok((unreadable, first_expiry))
    }
}
