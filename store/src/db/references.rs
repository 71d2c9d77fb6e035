//! What refers to blobs, and from which workspace.

use std::collections::{BTreeMap, BTreeSet};

use futures::TryStreamExt;
use prost::Message;
use runyard_proto::{Asset, Content, ContentRole, JobSpec};
use sqlx::query_as;

use super::Store;
use crate::Result;

/// The workspaces that refer to each manifest, by its hash.
pub type ManifestUsers = BTreeMap<String, BTreeSet<String>>;

fn add(manifests: &mut ManifestUsers, workspace: &str, contents: Vec<(ContentRole, &mut Content)>) {
    for (_, content) in contents {
        manifests
            .entry(content.manifest().into())
            .or_default()
            .insert(workspace.into());
    }
}

impl Store {
    /// Calls `visit` with the workspace and the hash of every file and log segment, and returns the
    /// manifests of jobs, assets and the like.
    pub async fn visit_references(
        &self,
        mut visit: impl FnMut(&str, &str),
    ) -> Result<ManifestUsers> {
        for sql in [
            "SELECT workspace, hash FROM files JOIN runs ON run = id",
            "SELECT workspace, hash FROM paths",
            "SELECT workspace, blob_hash FROM log_segments JOIN runs ON run = id
             WHERE blob_hash IS NOT NULL",
        ] {
            let mut rows = query_as::<_, (String, String)>(sql).fetch(&self.readers);
            while let Some((workspace, hash)) = rows.try_next().await? {
                visit(&workspace, &hash);
            }
        }
        self.manifest_users().await
    }

    async fn manifest_users(&self) -> Result<ManifestUsers> {
        let mut manifests = ManifestUsers::new();
        let specs = |sql| query_as::<_, (String, Vec<u8>)>(sql).fetch(&self.readers);
        let mut jobs = specs(
            "SELECT workspace, spec
             FROM (SELECT DISTINCT workspace, job FROM runs) used JOIN jobs ON job = hash",
        );
        while let Some((workspace, spec)) = jobs.try_next().await? {
            let mut job = JobSpec::decode(spec.as_slice())?;
            add(&mut manifests, &workspace, job.contents_mut());
        }
        for (workspace, schedule) in self.schedules(None, None).await? {
            let mut job = schedule.job.unwrap_or_default();
            add(&mut manifests, &workspace, job.contents_mut());
        }
        for (workspace, mut endpoint) in self.endpoints().await? {
            add(&mut manifests, &workspace, endpoint.contents_mut());
        }
        for mut record in self.instances().await? {
            let workspace = record.instance.workspace.clone();
            add(&mut manifests, &workspace, record.instance.contents_mut());
            for home in record.saved_homes.into_values() {
                manifests.entry(home).or_default().insert(workspace.clone());
            }
        }
        let mut assets = specs(
            "SELECT workspace, asset FROM publications JOIN runs ON run = id WHERE asset IS NOT NULL
             UNION ALL SELECT workspace, spec FROM assets",
        );
        while let Some((workspace, spec)) = assets.try_next().await? {
            let mut asset = Asset::decode(spec.as_slice())?;
            add(&mut manifests, &workspace, asset.contents_mut());
        }
        Ok(manifests)
    }
}
