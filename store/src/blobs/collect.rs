//! Deleting the blobs and the grants that nothing refers to.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    os::unix::fs::MetadataExt,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use runyard_proto::{blob, unix_millis};

use super::{Blobs, pins::Sweep};
use crate::{Grant, IndexedBlob, Result, StoreError};

/// The migration adds this setting to a store that has been used before.
const LACKS_GRANTS_SETTING: &str = "blobs_lack_grants";
/// Shorter than the lease. After a longer pause another leader may have stored the same content
/// again.
const MAX_DELETE_DELAY: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, PartialEq)]
pub enum GcMode {
    Indexed,
    /// Also what a crash has left, which takes a listing of the whole backend.
    Everything,
}

#[derive(Default)]
struct Referred {
    by_workspace: HashMap<String, HashSet<u64>>,
    /// The latest `kept_until` of the manifests that are damaged or gone. Their files came no
    /// later, and are spared so that restoring the manifest from a backup mends the whole folder.
    lost_until: i64,
}

impl Referred {
    fn add(&mut self, workspace: &str, hash: &str) {
        let short = blob::short(hash);
        if let Some(blobs) = self.by_workspace.get_mut(workspace) {
            blobs.insert(short);
        } else {
            self.by_workspace.insert(workspace.into(), [short].into());
        }
    }

    fn has(&self, hash: &str) -> bool {
        let short = blob::short(hash);
        self.by_workspace
            .values()
            .any(|blobs| blobs.contains(&short))
    }

    fn needs(&self, grant: &Grant) -> bool {
        self.by_workspace
            .get(&grant.grantee)
            .is_some_and(|blobs| blobs.contains(&blob::short(&grant.hash)))
    }
}

impl Blobs {
    /// Returns how many blobs and bytes it freed. Only one collection may run at a time.
    pub async fn collect(&self, mode: GcMode) -> Result<(u64, u64)> {
        let sweep = self.pins.begin_sweep();
        let now = unix_millis();
        let referred = self.referred().await?;
        // 0 is for a blob that has lost a reference which the store knew of.
        let may_be_in_lost =
            |blob: &IndexedBlob| (1..=referred.lost_until).contains(&blob.kept_until);

        let mut count = 0;
        let mut bytes = 0;
        let mut last = String::new();
        loop {
            let mut page = self.store.blobs_after(&last).await?;
            let Some(end) = page.last() else { break };
            let first = std::mem::replace(&mut last, end.hash.clone());
            page.retain(|blob| {
                blob.kept_until < now && !may_be_in_lost(blob) && !referred.has(&blob.hash)
            });
            let garbage =
                sweep.mark_for_deletion(page.iter().map(|blob| blob.hash.clone()).collect());
            count += garbage.len() as u64;
            bytes += page
                .iter()
                .filter(|blob| garbage.binary_search(&blob.hash).is_ok())
                .map(|blob| blob.size)
                .sum::<u64>();
            self.delete(garbage).await?;

            // It is not known whose files a lost manifest has listed.
            if referred.lost_until == 0 {
                let mut grants = self.store.expired_grants(&first, &last, now).await?;
                grants.retain(|grant| !referred.needs(grant));
                self.remove_grants(&sweep, grants).await?;
            }
        }

        if mode == GcMode::Everything {
            count += self
                .delete_unindexed(&sweep, &referred, now - self.grace_millis)
                .await?;
            self.clear_staging(now - self.grace_millis)?;
        }
        Ok((count, bytes))
    }

    async fn remove_grants(&self, sweep: &Sweep<'_>, mut grants: Vec<Grant>) -> Result<()> {
        let unpinned =
            sweep.mark_for_deletion(grants.iter().map(|grant| grant.hash.clone()).collect());
        let unpinned: HashSet<_> = unpinned.into_iter().collect();
        grants.retain(|grant| unpinned.contains(&grant.hash));
        if grants.is_empty() {
            Ok(())
        } else {
            self.store.remove_grants(&grants).await
        }
    }

    /// Adds the grants that store format 7 lacked. If it is interrupted, the next call finishes the
    /// work.
    pub async fn grant_what_is_referred_to(&self) -> Result<()> {
        if self.store.setting(LACKS_GRANTS_SETTING).await?.is_none() {
            return Ok(());
        }
        let referred = self.referred().await?;
        let mut last = String::new();
        loop {
            let page = self.store.blobs_after(&last).await?;
            let Some(end) = page.last() else { break };
            last = end.hash.clone();
            for (workspace, blobs) in &referred.by_workspace {
                let own = page
                    .iter()
                    .filter(|blob| blobs.contains(&blob::short(&blob.hash)));
                let hashes: Vec<_> = own.map(|blob| blob.hash.clone()).collect();
                self.store.grant_blobs(workspace, &hashes, 0).await?;
            }
        }
        self.store.remove_setting(LACKS_GRANTS_SETTING).await
    }

    async fn referred(&self) -> Result<Referred> {
        let mut referred = Referred::default();
        let mut users = self
            .store
            .visit_references(|workspace, hash| referred.add(workspace, hash))
            .await?;
        self.manifest_cache.reconcile(&mut users, unix_millis());
        let manifests: Vec<_> = users.keys().cloned().collect();
        for manifests in manifests.chunks(1000) {
            let found = self.store.find_blobs(manifests).await?.into_values();
            let read = stream::iter(found)
                .map(|blob| async move { (self.read_manifest(&blob).await, blob) });
            let mut read = read.buffer_unordered(4);
            while let Some((manifest, blob)) = read.next().await {
                let files = match manifest {
                    Ok(manifest) => manifest.unwrap_or_default().files,
                    Err(error) if !self.is_lost(&error).await? => return Err(error),
                    Err(_) => {
                        let lost_until = if blob.kept_until == 0 {
                            i64::MAX
                        } else {
                            blob.kept_until
                        };
                        referred.lost_until = referred.lost_until.max(lost_until);
                        Vec::new()
                    }
                };
                for workspace in &users[&blob.hash] {
                    referred.add(workspace, &blob.hash);
                    for file in &files {
                        referred.add(workspace, &file.hash);
                    }
                }
            }
        }
        Ok(referred)
    }

    /// A manifest that is lost must not keep all garbage for ever.
    async fn is_lost(&self, error: &StoreError) -> Result<bool> {
        let is_lasting = matches!(
            error.io_kind(),
            Some(
                io::ErrorKind::NotFound | io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof
            )
        );
        // Without the marker, the whole backend is unavailable.
        Ok(is_lasting && self.backend.marker().await?.is_some())
    }

    async fn delete(&self, hashes: Vec<String>) -> Result<()> {
        if hashes.is_empty() {
            return Ok(());
        }
        let began = Instant::now();
        self.forget_granted_folders();
        self.store.unindex_blobs(&hashes).await?;
        if began.elapsed() >= MAX_DELETE_DELAY {
            return Err(StoreError::unavailable(
                "the store was too slow for deleting to be safe",
            ));
        }
        Ok(self.backend.delete(hashes).await?)
    }

    async fn delete_unindexed(
        &self,
        sweep: &Sweep<'_>,
        referred: &Referred,
        before: i64,
    ) -> Result<u64> {
        let mut pages = self.backend.list().try_chunks(1000);
        let mut count = 0;
        while let Some(mut page) = pages.try_next().await.map_err(|error| error.1)? {
            page.retain(|(hash, written_at)| *written_at < before && !referred.has(hash));
            let mut hashes: Vec<_> = page.into_iter().map(|(hash, _)| hash).collect();
            let indexed = self.store.find_blobs(&hashes).await?;
            hashes.retain(|hash| !indexed.contains_key(hash));
            let garbage = sweep.mark_for_deletion(hashes);
            count += garbage.len() as u64;
            self.delete(garbage).await?;
        }
        Ok(count)
    }

    /// Removes the files of abandoned uploads.
    fn clear_staging(&self, before: i64) -> std::io::Result<()> {
        for entry in fs::read_dir(self.staging())? {
            let path = entry?.path();
            // However short the grace, an upload that is under way keeps its files.
            let cutoff = before.min(unix_millis() - 3_600_000);
            if fs::metadata(&path).is_ok_and(|file| file.mtime() * 1000 < cutoff) {
                super::folder::if_found(fs::remove_file(path))?;
            }
        }
        Ok(())
    }
}
