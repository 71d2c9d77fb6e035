//! An attempt that resumes gets rows of its own for what the last one stored, so that its nodes
//! need only tell what changes.

use std::collections::HashSet;

use runyard_proto::{AttemptId, File, WORKDIR_OUTPUT};
use sqlx::{AssertSqlSafe, query, query_scalar};

use super::{
    AttemptMetadata, Store,
    files::{COLUMNS, Change},
    labels::put_notes,
    node_files,
};
use crate::Result;

/// The last attempt that stored anything. An attempt that was lost before it began has inherited
/// nothing.
const FIND_SOURCE: &str = "SELECT MAX(attempt) FROM (
    SELECT MAX(attempt) AS attempt FROM files WHERE run = $1 AND attempt < $2
    UNION ALL SELECT MAX(attempt) FROM latest_metrics WHERE run = $1 AND attempt < $2
    UNION ALL SELECT MAX(attempt) FROM labels
    WHERE run = $1 AND attempt < $2 AND kind = 'resumed') found";

/// The copied points keep their order, and come before any sequence that a rank can send.
const COPY_METRICS: [&str; 2] = [
    "INSERT INTO metrics (run, attempt, system, name, sequence, step, value_bits, logged_at)
     SELECT run, $3, system, name, -ROW_NUMBER() OVER (ORDER BY sequence DESC), step, value_bits,
     logged_at
     FROM metrics WHERE run = $1 AND attempt = $2 AND system = 0 ON CONFLICT DO NOTHING",
    "INSERT INTO latest_metrics (run, attempt, name, step, logged_at, value_bits)
     SELECT run, $3, name, step, logged_at, value_bits FROM latest_metrics
     WHERE run = $1 AND attempt = $2
     ON CONFLICT DO NOTHING",
];

/// SQL: the files of attempt `$2` of run `$1` that the next attempt inherits.
fn inheritable() -> String {
    format!("WHERE run = $1 AND attempt = $2 AND unfinished = 0 AND output <> '{WORKDIR_OUTPUT}'")
}

impl Store {
    /// Returns the files that the rank starts with, each with its output, in the order stored.
    /// Idempotent.
    pub async fn inherit(&self, id: AttemptId) -> Result<Vec<(String, File)>> {
        let source: Option<i64> = query_scalar(FIND_SOURCE)
            .bind(id.run as i64)
            .bind(i64::from(id.number))
            .fetch_one(&self.readers)
            .await?;
        let Some(source) = source else {
            return Ok(Vec::new());
        };
        if self.note(id, AttemptMetadata::Resumed, "").await?.is_none() {
            self.copy_from_attempt(id, source).await?;
        }
        self.inherited_files(id, source).await
    }

    async fn copy_from_attempt(&self, id: AttemptId, source: i64) -> Result<()> {
        let filter = inheritable();
        let values = COLUMNS.replace("sequence", "ROW_NUMBER() OVER (ORDER BY sequence)");
        let copy_files = [("files", ""), ("node_files", ", node")].map(|(table, node)| {
            format!(
                "INSERT INTO {table} (run, attempt, {COLUMNS}{node})
                 SELECT run, $3, {values}{node} FROM {table} {filter}
                 ON CONFLICT DO NOTHING"
            )
        });

        let mut transaction = self.begin().await?;
        // This comes first, so that ranks which arrive at once take their locks in the same order.
        let resumed = (AttemptMetadata::Resumed, String::new(), Vec::new());
        put_notes(&mut transaction, id, vec![resumed]).await?;
        for sql in COPY_METRICS.map(String::from).into_iter().chain(copy_files) {
            query(AssertSqlSafe(sql))
                .bind(id.run as i64)
                .bind(source)
                .bind(i64::from(id.number))
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }

    async fn inherited_files(&self, id: AttemptId, source: i64) -> Result<Vec<(String, File)>> {
        let filter = inheritable();
        let select = |sql: String| {
            query(AssertSqlSafe(sql))
                .bind(id.run as i64)
                .bind(source)
                .fetch_all(&self.readers)
        };
        let sql = format!("SELECT {COLUMNS} FROM files {filter} ORDER BY sequence");
        let rows = select(sql).await?;
        let sql = format!("SELECT node, {COLUMNS} FROM node_files {filter}");
        let of_nodes = node_files::by_path(&select(sql).await?)?;

        // Where the nodes differed, each gets its own file back, under its own name.
        let renamed: HashSet<_> = of_nodes
            .values()
            .flat_map(|versions| node_files::merged(versions).into_iter().skip(1))
            .map(|copy| (copy.output, copy.file.path))
            .collect();
        let mut files = Vec::new();
        for row in &rows {
            let Change { output, file, .. } = Change::decode(row)?;
            let key = (output, file.path.clone());
            if !renamed.contains(&key) {
                let own = of_nodes
                    .get(&key)
                    .and_then(|versions| versions.get(&id.rank));
                files.push((key.0, own.map_or(file, |own| own.file.clone())));
            }
        }
        Ok(files)
    }
}
