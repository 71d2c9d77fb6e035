//! What parents keep: their children's results, mini-batches, and the steps that later ones can
//! reuse.

use runyard_control::{
    batches::Batch,
    reuse::{Fingerprint, Observations},
};
use runyard_planner::RunId;
use runyard_proto::{AttemptId, RunStatus, WORKDIR_OUTPUT};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, query, query_scalar};

use super::{Store, files::COLUMNS};
use crate::Result;

/// Which of an attempt's results to copy.
#[derive(Clone, Copy)]
pub enum Copied<'a> {
    /// An empty name is the artifacts. A `uri_file` has its output's name, and so is renamed with
    /// it.
    Output {
        from: &'a str,
        to: &'a str,
        is_file: bool,
    },
    Metrics,
    /// The metrics, labels and logs, and every file but those of the working folder, which are
    /// private to the owner.
    Everything,
}

#[derive(Serialize, Deserialize)]
pub struct PastStep {
    pub run: RunId,
    pub name: String,
    pub status: RunStatus,
    /// The fingerprint of its job alone.
    pub fingerprint: Fingerprint,
    #[serde(default)]
    pub observations: Observations,
    /// Why its results cannot be reused, although it completed.
    pub flaw: Option<String>,
}

impl Store {
    /// Copies only rows, since blobs are shared. Idempotent.
    pub async fn copy_results(&self, from: AttemptId, to: RunId, what: Copied<'_>) -> Result<()> {
        let statement = |table: &str, columns: &str, values: &str, condition: &str| {
            let sql = format!(
                "INSERT INTO {table} (run, attempt, {columns}) SELECT $1, 1, {values} FROM {table}
                 WHERE run = $2 AND attempt = $3 {condition} ON CONFLICT DO NOTHING"
            );
            query(AssertSqlSafe(sql))
                .bind(to.0 as i64)
                .bind(from.run as i64)
                .bind(i64::from(from.number))
        };
        let all_but_workdir = format!("AND output <> '{WORKDIR_OUTPUT}'");
        let tables = [
            (
                "metrics",
                "system, name, sequence, step, value_bits, logged_at",
                "AND system = 0",
            ),
            ("latest_metrics", "name, step, logged_at, value_bits", ""),
            ("files", COLUMNS, &all_but_workdir),
            (
                "labels",
                "kind, name, sequence, value",
                "AND kind <> 'registered'",
            ),
            (
                "log_segments",
                "rank, stream, end_offset, start_offset, data, blob_hash",
                "",
            ),
        ];
        let tables = match what {
            Copied::Output { from, to, is_file } => {
                let path = if is_file {
                    "CASE path WHEN $5 THEN $4 ELSE path END"
                } else {
                    "path"
                };
                let values = COLUMNS.replace("output, path", &format!("$4, {path}"));
                let copy = statement("files", COLUMNS, &values, "AND output = $5");
                self.write(copy.bind(to).bind(from)).await?;
                return Ok(());
            }
            Copied::Metrics => &tables[..2],
            Copied::Everything => &tables,
        };
        for (table, columns, condition) in tables {
            self.write(statement(table, columns, columns, condition))
                .await?;
        }
        Ok(())
    }

    pub async fn mini_batches(&self, run: RunId) -> Result<Vec<Batch>> {
        let sql = "SELECT state FROM mini_batches WHERE run = $1 ORDER BY number";
        let rows: Vec<String> = query_scalar(sql)
            .bind(run.0 as i64)
            .fetch_all(&self.readers)
            .await?;
        rows.iter()
            .map(|state| Ok(serde_json::from_str(state)?))
            .collect()
    }

    /// Stores the batches in order, in one transaction.
    pub async fn put_mini_batches(&self, run: RunId, batches: &[Batch]) -> Result<()> {
        let mut transaction = self.begin().await?;
        for batch in batches {
            let sql = "INSERT INTO mini_batches (run, number, state) VALUES ($1, $2, $3)
                       ON CONFLICT (run, number) DO UPDATE SET state = $3";
            query(sql)
                .bind(run.0 as i64)
                .bind(batch.number as i64)
                .bind(serde_json::to_string(batch)?)
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn past_step(&self, workspace: &str, hash: &str) -> Result<Option<PastStep>> {
        let sql = "SELECT step FROM past_steps WHERE workspace = $1 AND hash = $2";
        let step: Option<String> = query_scalar(sql)
            .bind(workspace)
            .bind(hash)
            .fetch_optional(&self.readers)
            .await?;
        Ok(step.map(|step| serde_json::from_str(&step)).transpose()?)
    }

    /// Stores the step under each of the hashes.
    pub async fn put_past_step(
        &self,
        workspace: &str,
        hashes: &[String],
        step: &PastStep,
    ) -> Result<()> {
        let sql = "INSERT INTO past_steps (workspace, hash, step) VALUES ($1, $2, $3)
                   ON CONFLICT (workspace, hash) DO UPDATE SET step = $3";
        let step = serde_json::to_string(step)?;
        let mut transaction = self.begin().await?;
        for hash in hashes {
            query(sql)
                .bind(workspace)
                .bind(hash)
                .bind(&step)
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }
}
