//! An attempt that resumes gets rows of its own for what the last one stored, so that its nodes need only tell what changes.

use std::collections::HashSet;

use runyard_proto::{AttemptId, File, WORKDIR_OUTPUT};
use sqlx::{AssertSqlSafe, query, query_scalar};

use super::{
    AttemptMetadata, Store,
    files::{COLUMNS, Change},
    labels::put_notes,
    node_files,
};

/// An attempt that was lost before it began has nothing, not even an inheritance.
const FIND_SOURCE: &str = "SELECT MAX(attempt) FROM (
    SELECT MAX(attempt) AS attempt FROM files WHERE run = $1 AND attempt < $2
    UNION ALL SELECT MAX(attempt) FROM latest_metrics WHERE run = $1 AND attempt < $2
    UNION ALL SELECT MAX(attempt) FROM labels WHERE run = $1 AND attempt < $2 AND kind = 'resumed') found";

/// Their sequences keep their order, and come before any that a rank can send.
const COPY_METRICS: [&str; 2] = [
    "INSERT INTO metrics (run, attempt, system, name, sequence, step, value_bits, logged_at)
     SELECT run, $3, system, name, -ROW_NUMBER() OVER (ORDER BY sequence DESC), step, value_bits, logged_at
     FROM metrics WHERE run = $1 AND attempt = $2 AND system = 0 ON CONFLICT DO NOTHING",
    "INSERT INTO latest_metrics (run, attempt, name, step, logged_at, value_bits)
     SELECT run, $3, name, step, logged_at, value_bits FROM latest_metrics WHERE run = $1 AND attempt = $2
     ON CONFLICT DO NOTHING",
];

impl Store {
    /// Returns what the rank starts with, each with its output, in the order of storing. It can be repeated.
    pub async fn inherit(&self, id: AttemptId) -> anyhow::Result<Vec<(String, File)>> {
        let (run, number) = (id.run as i64, i64::from(id.number));
        let source: Option<i64> = query_scalar(FIND_SOURCE)
            .bind(run)
            .bind(number)
            .fetch_one(&self.readers)
            .await?;
        let Some(source) = source else {
            return Ok(Vec::new());
        };
        let whole = format!(
            "WHERE run = $1 AND attempt = $2 AND unfinished = 0 AND output <> '{WORKDIR_OUTPUT}'"
        );
        if self.note(id, AttemptMetadata::Resumed, "").await?.is_none() {
            let values = COLUMNS.replace("sequence", "ROW_NUMBER() OVER (ORDER BY sequence)");
            let copy_files = [("files", ""), ("node_files", ", node")].map(|(table, node)| {
                format!(
                    "INSERT INTO {table} (run, attempt, {COLUMNS}{node}) SELECT run, $3, {values}{node} FROM {table} {whole}
                     ON CONFLICT DO NOTHING"
                )
            });
            let mut transaction = self.begin().await?;
            // First, so that ranks which come at once take their locks in one order.
            put_notes(
                &mut transaction,
                id,
                vec![(AttemptMetadata::Resumed, String::new(), Vec::new())],
            )
            .await?;
            for sql in COPY_METRICS.map(String::from).into_iter().chain(copy_files) {
                query(AssertSqlSafe(sql))
                    .bind(run)
                    .bind(source)
                    .bind(number)
                    .execute(&mut *transaction)
                    .await?;
            }
            transaction.commit().await?;
        }
        let select = |sql: String| {
            query(AssertSqlSafe(sql))
                .bind(run)
                .bind(source)
                .fetch_all(&self.readers)
        };
        let rows = select(format!(
            "SELECT {COLUMNS} FROM files {whole} ORDER BY sequence"
        ))
        .await?;
        let of_nodes = node_files::by_path(
            &select(format!("SELECT node, {COLUMNS} FROM node_files {whole}")).await?,
        )?;
        // Where the nodes differed, each gets its own file back, under its own name.
        let renamed = of_nodes
            .values()
            .flat_map(|versions| node_files::merged(versions).into_iter().skip(1));
        let renamed: HashSet<_> = renamed.map(|copy| (copy.output, copy.file.path)).collect();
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
