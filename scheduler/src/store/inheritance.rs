//! An attempt that resumes gets rows of its own for what the last one stored, so that its nodes need only tell what changes.

use runyard_proto::{AttemptId, File, FileRecord, UNFINISHED_SUFFIX};
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};

use super::{Note, Store, labels::put_notes};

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
    /// Returns the files that it has inherited, in the order in which they were stored. It can be repeated.
    pub async fn inherit(&self, id: AttemptId) -> anyhow::Result<Vec<FileRecord>> {
        let (run, number) = (id.run as i64, i64::from(id.number));
        let source: Option<i64> = query_scalar(FIND_SOURCE).bind(run).bind(number).fetch_one(&self.readers).await?;
        let Some(source) = source else { return Ok(Vec::new()) };
        let whole =
            format!("FROM files WHERE run = $1 AND attempt = $2 AND path || '/' NOT LIKE '%{UNFINISHED_SUFFIX}/%'");
        if self.note(id, Note::Resumed, "").await?.is_none() {
            let copy_files = format!(
                "INSERT INTO files (run, attempt, output, path, sequence, size, hash, executable)
                 SELECT run, $3, output, path, ROW_NUMBER() OVER (ORDER BY sequence), size, hash, executable {whole}
                 ON CONFLICT DO NOTHING"
            );
            let mut transaction = self.begin().await?;
            // First, so that ranks which come at once take their locks in one order.
            put_notes(&mut transaction, id, vec![(Note::Resumed, String::new(), Vec::new())]).await?;
            for sql in COPY_METRICS.map(String::from).into_iter().chain([copy_files]) {
                query(AssertSqlSafe(sql)).bind(run).bind(source).bind(number).execute(&mut *transaction).await?;
            }
            transaction.commit().await?;
        }
        let select = AssertSqlSafe(format!("SELECT output, path, size, hash, executable {whole} ORDER BY sequence"));
        let rows: Vec<(String, String, i64, String, i64)> =
            query_as(select).bind(run).bind(source).fetch_all(&self.readers).await?;
        let decode = |(output, path, size, hash, executable): (_, _, i64, _, i64)| FileRecord {
            output,
            file: Some(File { path, size: size as u64, hash, executable: executable != 0 }),
        };
        Ok(rows.into_iter().map(decode).collect())
    }
}
