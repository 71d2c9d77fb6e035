//! Which run has last written each place in a bucket or a mounted folder, and which places hold versions of assets.

use futures::TryStreamExt;
use prost::Message;
use runyard_planner::RunId;
use runyard_proto::{Asset, AssetRef, External, blob};
use sqlx::{query, query_as, query_scalar};

use super::Store;

fn key(place: &External) -> String {
    blob::hash(place.shown().trim_end_matches('/').as_bytes())
}

impl Store {
    pub async fn last_writer(&self, workspace: &str, place: &External) -> anyhow::Result<Option<RunId>> {
        let find = query_scalar("SELECT run FROM places WHERE workspace = $1 AND hash = $2").bind(workspace);
        Ok(find.bind(key(place)).fetch_optional(&self.readers).await?.map(|run: i64| RunId(run as u64)))
    }

    /// Returns whether `last` was still its last writer.
    pub async fn claim_place(
        &self,
        workspace: &str,
        place: &External,
        last: Option<RunId>,
        run: RunId,
    ) -> anyhow::Result<bool> {
        let sql = "INSERT INTO places (workspace, hash, run) VALUES ($1, $2, $3)
                   ON CONFLICT (workspace, hash) DO UPDATE SET run = $3 WHERE places.run = $4";
        let claim = query(sql).bind(workspace).bind(key(place)).bind(run.0 as i64);
        Ok(self.write(claim.bind(last.map_or(-1, |last| last.0 as i64))).await? > 0)
    }

    /// A version whose content is at the place or below it, with its workspace.
    pub async fn version_within(&self, place: &External) -> anyhow::Result<Option<(String, AssetRef)>> {
        let place = place.shown();
        let sql = "SELECT workspace, spec FROM assets WHERE kind IN ('data', 'model')";
        let mut rows = query_as::<_, (String, Vec<u8>)>(sql).fetch(&self.readers);
        while let Some((workspace, spec)) = rows.try_next().await? {
            let asset = Asset::decode(spec.as_slice())?;
            let content = asset.data().and_then(|data| data.content.as_ref()?.external());
            if content.is_some_and(|content| blob::below(place.trim_end_matches('/'), &content.shown()).is_some()) {
                return Ok(Some((workspace, AssetRef::new(asset.name, asset.version))));
            }
        }
        Ok(None)
    }
}
