//! Deleting runs. A run vanishes in one step, and its rows go in many small ones, so that no writer
//! waits long.

use runyard_planner::RunId;
use sqlx::{AssertSqlSafe, query, query_scalar};

use super::{Store, blobs, rows};
use crate::Result;

const ROWS_PER_STEP: i64 = 2000;

/// The tables that refer to a run, each with its key, and the column that names a blob.
const RUN_TABLES: [(&str, &str, &str); 6] = [
    ("latest_metrics", "run, attempt, name", "CAST(NULL AS TEXT)"),
    ("files", "run, attempt, output, path", "hash"),
    (
        "node_files",
        "run, attempt, output, path, node",
        "CAST(NULL AS TEXT)",
    ),
    (
        "log_segments",
        "run, attempt, rank, stream, end_offset",
        "blob_hash",
    ),
    (
        "metrics",
        "run, attempt, system, name, sequence",
        "CAST(NULL AS TEXT)",
    ),
    ("labels", "run, attempt, kind, name", "CAST(NULL AS TEXT)"),
];

impl Store {
    /// Does nothing to a live run.
    pub async fn delete_run(&self, id: RunId) -> Result<()> {
        self.mark_deleted("id = $1 AND ended_at IS NOT NULL", id.0 as i64)
            .await?;
        Ok(())
    }

    /// A child is deleted only after its parent, which would otherwise submit it again.
    pub async fn delete_runs_ended_before(&self, time: i64, spared: &[RunId]) -> Result<()> {
        let spared: String = spared.iter().map(|id| format!(", {}", id.0)).collect();
        let condition = format!(
            "ended_at < $1 AND id NOT IN (0{spared})
             AND (parent = '' OR type = 'mlflow' OR NOT EXISTS
             (SELECT 1 FROM runs elder
              WHERE elder.workspace = runs.workspace AND elder.name = runs.parent))"
        );
        while self.mark_deleted(&condition, time).await? > 0 {}
        Ok(())
    }

    async fn mark_deleted(&self, condition: &str, value: i64) -> Result<u64> {
        let sql = format!(
            "UPDATE runs SET type = 'deleted', name = '.deleted.' || CAST(id AS TEXT),
                             idempotency_key = NULL
             WHERE id IN (SELECT id FROM runs WHERE type <> 'deleted' AND {condition} LIMIT $2)"
        );
        self.write(query(AssertSqlSafe(sql)).bind(value).bind(ROWS_PER_STEP))
            .await
    }

    /// Removes the rows of deleted runs, and returns how many runs those were.
    pub async fn purge_deleted_runs(&self) -> Result<u64> {
        let sql = "SELECT id FROM runs
                   WHERE workspace IN (SELECT name FROM workspaces) AND type = 'deleted' LIMIT $1";
        let mut count = 0;
        loop {
            let ids: Vec<i64> = query_scalar(sql)
                .bind(ROWS_PER_STEP)
                .fetch_all(&self.readers)
                .await?;
            if ids.is_empty() {
                return Ok(count);
            }
            for id in ids {
                while !self.purge_some(id).await? {}
                count += 1;
            }
        }
    }

    /// Removes one step's worth of the run's rows. Returns whether the run is now gone.
    async fn purge_some(&self, id: i64) -> Result<bool> {
        let mut transaction = self.begin().await?;
        for (table, key, blob) in RUN_TABLES {
            let sql = format!(
                "DELETE FROM {table}
                 WHERE run = $1 AND ({key}) IN (SELECT {key} FROM {table} WHERE run = $1 LIMIT $2)
                 RETURNING {blob}"
            );
            let hashes: Vec<Option<String>> = query_scalar(AssertSqlSafe(sql))
                .bind(id)
                .bind(ROWS_PER_STEP)
                .fetch_all(&mut *transaction)
                .await?;
            let has_more = hashes.len() as i64 == ROWS_PER_STEP;
            // Someone who deletes a run to make room should not have to wait for its blobs to age.
            let hashes: Vec<_> = hashes.into_iter().flatten().collect();
            blobs::expire(&mut transaction, &hashes).await?;
            if has_more {
                transaction.commit().await?;
                return Ok(false);
            }
        }

        let sql = "DELETE FROM paths WHERE (workspace, root) IN
                   (SELECT workspace, id FROM tracked WHERE run = $1 AND kind = 'logged_model')";
        query(sql).bind(id).execute(&mut *transaction).await?;
        let sql = "DELETE FROM runs WHERE id = $1 RETURNING job";
        let jobs: Vec<String> = query_scalar(sql)
            .bind(id)
            .fetch_all(&mut *transaction)
            .await?;
        let sql = "DELETE FROM jobs
                   WHERE hash IN (?) AND NOT EXISTS (SELECT 1 FROM runs WHERE job = hash)";
        rows::execute(&mut transaction, sql, &rows::list(&jobs)).await?;
        transaction.commit().await?;
        Ok(true)
    }
}
