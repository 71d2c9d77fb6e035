//! Reading runs.

use anyhow::Context;
use prost::Message;
use runyard_planner::{Run, RunId};
use runyard_proto::{JobSpec, RunType};
use sqlx::{Row, query, sqlite::SqliteRow};

use super::Store;

#[derive(Clone)]
pub(crate) struct StoredRun {
    pub workspace: String,
    pub owner: String,
    pub job: JobSpec,
    pub warnings: Vec<String>,
    pub created_at: i64,
    pub state: Run,
}

macro_rules! select_runs {
    ($rest:literal) => {
        concat!("SELECT workspace, owner, spec, warnings, created_at, state FROM runs JOIN jobs ON job = hash ", $rest)
    };
}

fn decode(row: SqliteRow) -> anyhow::Result<StoredRun> {
    Ok(StoredRun {
        workspace: row.try_get("workspace")?,
        owner: row.try_get("owner")?,
        job: JobSpec::decode(row.try_get::<&[u8], _>("spec")?)?,
        warnings: serde_json::from_str(row.try_get("warnings")?)?,
        created_at: row.try_get("created_at")?,
        state: serde_json::from_str(row.try_get("state")?)?,
    })
}

impl Store {
    pub async fn run(&self, id: RunId) -> anyhow::Result<StoredRun> {
        let row = query(select_runs!("WHERE id = $1")).bind(id.0 as i64).fetch_optional(&self.readers).await?;
        decode(row.with_context(|| format!("run {} is not in the store", id.0))?)
    }

    pub async fn find_run(&self, workspace: &str, name: &str) -> anyhow::Result<Option<StoredRun>> {
        let query = query(select_runs!("WHERE workspace = $1 AND name = $2")).bind(workspace).bind(name);
        query.fetch_optional(&self.readers).await?.map(decode).transpose()
    }

    /// Newest first.
    pub async fn list_runs(
        &self,
        workspace: &str,
        of: RunType,
        before: i64,
        limit: u32,
    ) -> anyhow::Result<Vec<StoredRun>> {
        let query = query(select_runs!("WHERE workspace = $1 AND type = $2 AND id < $3 ORDER BY id DESC LIMIT $4"));
        let rows = query.bind(workspace).bind(of.name()).bind(before).bind(limit).fetch_all(&self.readers).await?;
        rows.into_iter().map(decode).collect()
    }
}
