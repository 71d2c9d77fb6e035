//! The rows of an attempt's files, links and folders. Every write can be repeated.

use std::collections::BTreeMap;

use runyard_proto::{AttemptId, File, Record, record};
use sqlx::{AnyConnection, AssertSqlSafe, Row, any::AnyRow, query, query_scalar};

use super::{
    Store, blobs, node_files,
    results::{BAND, PAGE_ROWS},
    rows::{self, SqlValue},
};
use crate::Result;

/// What a [`File`] is stored as, here and in `paths`.
pub(super) const FILE_COLUMNS: &str = "path, size, hash, executable, type, mode, target";
/// What a [`Change`] is stored as, after the run and the attempt.
pub(super) const COLUMNS: &str =
    "output, path, size, hash, executable, type, mode, target, unfinished, sequence";

/// A sequence above 1e15 is an [outside one](super::outside_sequence). It has no order with a
/// spool's, so of those two the later write wins.
const UPDATE_IF_NEWER: &str = "ON CONFLICT (run, attempt, output, path) DO UPDATE
    SET sequence = excluded.sequence, hash = excluded.hash, size = excluded.size,
    executable = excluded.executable,
        type = excluded.type, mode = excluded.mode, target = excluded.target,
        unfinished = excluded.unfinished
    WHERE files.sequence < excluded.sequence
    OR (files.sequence > 1e15 AND excluded.sequence < 1e15)";

/// Removes only a file that the same agent has sent, or that the attempt has inherited.
const REMOVE: &str =
    "DELETE FROM files WHERE run = $1 AND attempt = $2 AND output = $3 AND path = $4
    AND (sequence < $5 OR sequence BETWEEN $6 AND $7)";

/// The latest change to one path.
#[derive(Clone)]
pub(super) struct Change {
    pub sequence: u64,
    pub output: String,
    pub file: File,
    pub is_unfinished: bool,
    pub is_removal: bool,
}

pub(super) fn file_cells(file: &File) -> [SqlValue; 7] {
    [
        file.path.as_str().into(),
        (file.size as i64).into(),
        file.hash.as_str().into(),
        i64::from(file.executable).into(),
        i64::from(file.r#type).into(),
        i64::from(file.mode).into(),
        file.target.as_str().into(),
    ]
}

pub(super) fn decode_file(row: &AnyRow) -> sqlx::Result<File> {
    let number = |column: &str| row.try_get::<i64, _>(column);
    Ok(File {
        path: row.try_get("path")?,
        size: number("size")? as u64,
        hash: row.try_get("hash")?,
        executable: number("executable")? != 0,
        r#type: number("type")? as i32,
        mode: number("mode")? as u32,
        target: row.try_get("target")?,
    })
}

impl Change {
    pub fn decode(row: &AnyRow) -> sqlx::Result<Self> {
        Ok(Self {
            sequence: row.try_get::<i64, _>("sequence")? as u64,
            output: row.try_get("output")?,
            file: decode_file(row)?,
            is_unfinished: row.try_get::<i64, _>("unfinished")? != 0,
            is_removal: false,
        })
    }

    /// The run, the attempt, and then [`COLUMNS`].
    pub fn row(&self, id: AttemptId) -> Vec<SqlValue> {
        let mut cells = vec![
            (id.run as i64).into(),
            i64::from(id.number).into(),
            self.output.as_str().into(),
        ];
        cells.extend(file_cells(&self.file));
        cells.extend([
            i64::from(self.is_unfinished).into(),
            (self.sequence as i64).into(),
        ]);
        cells
    }

    /// The run, the attempt, the output and the path.
    pub fn key(&self, id: AttemptId) -> Vec<SqlValue> {
        let mut cells = self.row(id);
        cells.truncate(4);
        cells
    }
}

/// A subquery of the rows of `table` that have the keys from [`Change::key`]. The cross join fixes
/// SQLite's join order.
pub(super) fn with_keys(table: &str) -> String {
    format!(
        "FROM (VALUES ?) AS wanted CROSS JOIN {table}
         WHERE run = column1 AND attempt = column2 AND output = column3 AND path = column4"
    )
}

/// `node` is the sender's, if the attempt has several. Returns whether content has been replaced or
/// removed.
pub(super) async fn apply(
    connection: &mut AnyConnection,
    id: AttemptId,
    node: Option<u32>,
    records: &[Record],
) -> sqlx::Result<bool> {
    let mut superseded = Vec::new();
    // One statement may not change a row twice, so of several for one path only the last is kept.
    let mut changes = BTreeMap::new();
    for change in records.iter().filter_map(change_of) {
        let key = (change.output.clone(), change.file.path.clone());
        if let Some(earlier) = changes.insert(key, change) {
            superseded.push(earlier.file.hash);
        }
    }
    let changes: Vec<_> = changes.into_values().collect();

    if !changes.is_empty() {
        let old_hashes = match node {
            Some(node) => node_files::apply(connection, id, node, changes).await?,
            None => apply_single_node(connection, id, changes).await?,
        };
        superseded.extend(old_hashes);
    }
    for Record { record, .. } in records {
        if let Some(record::Record::PublishedOutput(output)) = record {
            superseded.extend(remove_output(connection, id, output).await?);
        }
    }

    superseded.retain(|hash| !hash.is_empty());
    blobs::expire(connection, &superseded).await?;
    Ok(!superseded.is_empty())
}

fn change_of(Record { sequence, record }: &Record) -> Option<Change> {
    let (record, is_removal) = match record.as_ref()? {
        record::Record::File(file) => (file.clone(), false),
        record::Record::RemovedFile(file) => (file.clone(), true),
        _ => return None,
    };
    Some(Change {
        sequence: *sequence,
        output: record.output,
        file: record.file?,
        is_unfinished: record.is_unfinished,
        is_removal,
    })
}

/// Returns the hashes that the paths had.
async fn apply_single_node(
    connection: &mut AnyConnection,
    id: AttemptId,
    changes: Vec<Change>,
) -> sqlx::Result<Vec<String>> {
    let keys: Vec<_> = changes.iter().map(|change| change.key(id)).collect();
    let sql = format!("SELECT hash {}", with_keys("files"));
    let earlier = rows::fetch(connection, &sql, &keys).await?;

    let (removals, additions): (Vec<_>, Vec<_>) =
        changes.into_iter().partition(|change| change.is_removal);
    put(connection, id, &additions).await?;
    for removal in removals {
        let band_start = removal.sequence / BAND * BAND;
        query(REMOVE)
            .bind(id.run as i64)
            .bind(i64::from(id.number))
            .bind(removal.output)
            .bind(removal.file.path)
            .bind(BAND as i64)
            .bind(band_start as i64)
            .bind(removal.sequence as i64)
            .execute(&mut *connection)
            .await?;
    }
    earlier.iter().map(|row| row.try_get("hash")).collect()
}

pub(super) async fn put(
    connection: &mut AnyConnection,
    id: AttemptId,
    files: &[Change],
) -> sqlx::Result<()> {
    let sql = format!("INSERT INTO files (run, attempt, {COLUMNS}) VALUES ? {UPDATE_IF_NEWER}");
    let rows: Vec<_> = files.iter().map(|file| file.row(id)).collect();
    rows::execute(connection, &sql, &rows).await
}

async fn remove_output(
    connection: &mut AnyConnection,
    id: AttemptId,
    output: &str,
) -> sqlx::Result<Vec<String>> {
    let mut hashes = Vec::new();
    for table in ["node_files", "files"] {
        let sql = format!(
            "DELETE FROM {table} WHERE run = $1 AND attempt = $2 AND output = $3 RETURNING hash"
        );
        let remove = query_scalar(AssertSqlSafe(sql))
            .bind(id.run as i64)
            .bind(i64::from(id.number))
            .bind(output);
        hashes = remove.fetch_all(&mut *connection).await?;
    }
    Ok(hashes)
}

impl Store {
    /// A page of the attempt's files, each with its output, by output and then by path. Empty after
    /// the last page.
    pub async fn files_after(
        &self,
        id: AttemptId,
        last: Option<&(String, File)>,
    ) -> Result<Vec<(String, File)>> {
        let sql = format!(
            "SELECT output, {FILE_COLUMNS} FROM files
             WHERE run = $1 AND attempt = $2 AND (output, path) > ($3, $4)
             ORDER BY output, path LIMIT $5"
        );
        let (output, path) = last.map_or(("", ""), |(output, file)| (output, &file.path));
        let page = query(AssertSqlSafe(sql))
            .bind(id.run as i64)
            .bind(i64::from(id.number))
            .bind(output)
            .bind(path);
        let rows = page.bind(PAGE_ROWS).fetch_all(&self.readers).await?;
        rows.iter()
            .map(|row| Ok((row.try_get("output")?, decode_file(row)?)))
            .collect()
    }
}
