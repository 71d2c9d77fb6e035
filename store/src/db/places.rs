//! Which run has last written each place in a bucket or a mounted folder, and which places hold
//! versions of assets.

use futures::TryStreamExt;
use prost::Message;
use runyard_planner::RunId;
use runyard_proto::{Asset, AssetRef, External, blob, unix_millis};
use sqlx::{query, query_as};

use super::Store;
use crate::{Result, locations::canonical};

pub struct Writer {
    pub run: RunId,
    pub claimed_at: i64,
    /// The time of the newest file that a run is known to have written, in nanoseconds.
    pub written_until: i64,
}

/// A version of an asset whose files share a place with an output.
pub struct AssetAtPlace {
    pub workspace: String,
    pub version: AssetRef,
}

fn key(place: &External) -> String {
    blob::hash(canonical(place).as_bytes())
}

impl Store {
    pub async fn last_writer(&self, workspace: &str, place: &External) -> Result<Option<Writer>> {
        let sql =
            "SELECT run, claimed_at, written_until FROM places WHERE workspace = $1 AND hash = $2";
        let find = query_as::<_, (i64, i64, i64)>(sql)
            .bind(workspace)
            .bind(key(place));
        let row = find.fetch_optional(&self.readers).await?;
        Ok(row.map(|(run, claimed_at, written_until)| Writer {
            run: RunId(run as u64),
            claimed_at,
            written_until,
        }))
    }

    /// Makes `run` the place's writer if `last` still is, and returns whether it did.
    pub async fn claim_place(
        &self,
        workspace: &str,
        place: &External,
        last: Option<RunId>,
        run: RunId,
    ) -> Result<bool> {
        let sql = "INSERT INTO places (workspace, hash, run, claimed_at, written_until)
                   VALUES ($1, $2, $3, $4, 0)
                   ON CONFLICT (workspace, hash) DO UPDATE SET run = $3, claimed_at = $4
                   WHERE places.run = $5";
        let claim = query(sql)
            .bind(workspace)
            .bind(key(place))
            .bind(run.0 as i64)
            .bind(unix_millis())
            .bind(last.map_or(-1, |last| last.0 as i64));
        Ok(self.write(claim).await? > 0)
    }

    pub async fn note_written(
        &self,
        workspace: &str,
        place: &External,
        run: RunId,
        until: i64,
    ) -> Result<()> {
        let sql =
            "UPDATE places SET written_until = $1 WHERE workspace = $2 AND hash = $3 AND run = $4";
        let statement = query(sql)
            .bind(until)
            .bind(workspace)
            .bind(key(place))
            .bind(run.0 as i64);
        self.write(statement).await?;
        Ok(())
    }

    /// A version whose content is at the place or below it. With `or_around`, also one whose folder
    /// holds the place.
    pub async fn version_at(
        &self,
        place: &External,
        or_around: bool,
    ) -> Result<Option<AssetAtPlace>> {
        let place = canonical(place);
        let sql = "SELECT workspace, spec FROM assets WHERE kind IN ('data', 'model')";
        let mut rows = query_as::<_, (String, Vec<u8>)>(sql).fetch(&self.readers);
        while let Some((workspace, spec)) = rows.try_next().await? {
            let asset = Asset::decode(spec.as_slice())?;
            let content = asset
                .data()
                .and_then(|data| data.content.as_ref()?.external());
            let Some(content) = content.map(canonical) else {
                continue;
            };
            if blob::below(&place, &content).is_some()
                || (or_around && blob::below(&content, &place).is_some())
            {
                return Ok(Some(AssetAtPlace {
                    workspace,
                    version: AssetRef::new(asset.name, asset.version),
                }));
            }
        }
        Ok(None)
    }
}
