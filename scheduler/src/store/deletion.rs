//! Deleting runs. A run vanishes in one step, and its rows go in many small ones, so that no writer waits long.

use runyard_planner::RunId;
use sqlx::{AssertSqlSafe, query, query_scalar};

use super::{Store, rows};

const ROWS_A_STEP: i64 = 2000;

/// The tables that refer to a run, each with its key, and the column that names a blob.
const PARTS: [(&str, &str, &str); 5] = [
    ("latest_metrics", "run, attempt, name", "CAST(NULL AS TEXT)"),
    ("files", "run, attempt, output, path", "hash"),
    ("log_segments", "run, attempt, rank, stream, end_offset", "blob_hash"),
    ("metrics", "run, attempt, system, name, sequence", "CAST(NULL AS TEXT)"),
    ("labels", "run, attempt, kind, name", "CAST(NULL AS TEXT)"),
];

macro_rules! hide_runs {
    ($which:literal) => {
        concat!(
            "UPDATE runs SET type = 'deleted', name = '.deleted.' || CAST(id AS TEXT), idempotency_key = NULL ",
            "WHERE id IN (SELECT id FROM runs WHERE type <> 'deleted' AND ",
            $which,
            " LIMIT $2)"
        )
    };
}

impl Store {
    /// Does nothing to a live run.
    pub async fn delete_run(&self, id: RunId) -> anyhow::Result<()> {
        self.hide(hide_runs!("id = $1 AND ended_at IS NOT NULL"), id.0 as i64).await.map(drop)
    }

    /// A child goes with its parent, which would otherwise make it again.
    pub async fn delete_runs_ended_before(&self, time: i64) -> anyhow::Result<()> {
        let sql = hide_runs!(
            "ended_at < $1 AND (parent = '' OR type = 'mlflow' OR NOT EXISTS
             (SELECT 1 FROM runs elder WHERE elder.workspace = runs.workspace AND elder.name = runs.parent))"
        );
        while self.hide(sql, time).await? > 0 {}
        Ok(())
    }

    async fn hide(&self, sql: &'static str, value: i64) -> anyhow::Result<u64> {
        self.write(query(sql).bind(value).bind(ROWS_A_STEP)).await
    }

    /// Removes the rows of deleted runs, and returns how many runs those were.
    pub async fn purge_deleted_runs(&self) -> anyhow::Result<u64> {
        let sql = "SELECT id FROM runs WHERE workspace IN (SELECT name FROM workspaces) AND type = 'deleted' LIMIT $1";
        let mut count = 0;
        loop {
            let ids: Vec<i64> = query_scalar(sql).bind(ROWS_A_STEP).fetch_all(&self.readers).await?;
            if ids.is_empty() {
                return Ok(count);
            }
            for id in ids {
                while !self.purge_some(id).await? {}
                count += 1;
            }
        }
    }

    /// Returns whether that was all.
    async fn purge_some(&self, id: i64) -> anyhow::Result<bool> {
        let mut transaction = self.begin().await?;
        for (table, key, blob) in PARTS {
            let sql = format!(
                "DELETE FROM {table} WHERE run = $1 AND ({key}) IN (SELECT {key} FROM {table} WHERE run = $1 LIMIT $2)
                 RETURNING {blob}"
            );
            let hashes: Vec<Option<String>> =
                query_scalar(AssertSqlSafe(sql)).bind(id).bind(ROWS_A_STEP).fetch_all(&mut *transaction).await?;
            let has_more = hashes.len() as i64 == ROWS_A_STEP;
            // Someone who deletes a run to make room should not have to wait for its blobs to age.
            let hashes = rows::list(&hashes.into_iter().flatten().collect::<Vec<_>>());
            // One that is locked is being uploaded, and waiting for it could deadlock.
            let age = match self.is_postgres {
                true => {
                    "UPDATE blobs SET kept_until = 0
                     WHERE hash IN (SELECT hash FROM blobs WHERE hash IN (?) FOR NO KEY UPDATE SKIP LOCKED)"
                }
                false => "UPDATE blobs SET kept_until = 0 WHERE hash IN (?)",
            };
            rows::execute(&mut transaction, age, &hashes).await?;
            if has_more {
                return Ok(transaction.commit().await.map(|()| false)?);
            }
        }
        let sql = "DELETE FROM paths WHERE (workspace, root) IN
                   (SELECT workspace, id FROM tracked WHERE run = $1 AND kind = 'logged_model')";
        query(sql).bind(id).execute(&mut *transaction).await?;
        let sql = "DELETE FROM runs WHERE id = $1 RETURNING job";
        let jobs: Vec<String> = query_scalar(sql).bind(id).fetch_all(&mut *transaction).await?;
        let sql = "DELETE FROM jobs WHERE hash IN (?) AND NOT EXISTS (SELECT 1 FROM runs WHERE job = hash)";
        rows::execute(&mut transaction, sql, &rows::list(&jobs)).await?;
        Ok(transaction.commit().await.map(|()| true)?)
    }
}
