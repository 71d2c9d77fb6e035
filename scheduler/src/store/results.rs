//! What attempts produce: metrics, parameters, tags and files. Every write can be repeated.

use std::collections::BTreeMap;

use prost::Message;
use runyard_mlflow::{NAME_TAG, is_later};
use runyard_proto::{AttemptId, FileRecord, KeyValue, MAX_NODES, MetricPoint, Record, RunFile, record, run_file};
use sqlx::{query, query_as};

use super::{
    Store,
    labels::{Note, REMOVED},
    rows::{self, Cell},
    search,
};

pub(super) const PAGE_ROWS: i64 = 5000;

const ADD_METRICS: &str = "INSERT INTO metrics (run, attempt, sequence, name, system, step, value_bits, logged_at)
    VALUES ? ON CONFLICT DO NOTHING";
/// Here and for files, a sequence above 1e15 is an [outside one](super::outside_sequence). It has no order with a spool's,
/// so of those two the later write wins.
const ADD_LABELS: &str = "INSERT INTO labels (run, attempt, sequence, kind, name, value) VALUES ?
    ON CONFLICT (run, attempt, kind, name) DO UPDATE SET sequence = excluded.sequence, value = excluded.value
    WHERE labels.sequence < excluded.sequence OR (labels.sequence > 1e15 AND excluded.sequence < 1e15)";
const ADD_LATEST: &str = "INSERT INTO latest_metrics (run, attempt, name, step, logged_at, value_bits) VALUES ?
    ON CONFLICT (run, attempt, name) DO UPDATE
    SET step = excluded.step, logged_at = excluded.logged_at, value_bits = excluded.value_bits
    WHERE (latest_metrics.step, latest_metrics.logged_at) <= (excluded.step, excluded.logged_at)";
const ADD_FILES: &str = "INSERT INTO files (run, attempt, sequence, output, path, hash, size, executable) VALUES ?
    ON CONFLICT (run, attempt, output, path) DO UPDATE
    SET sequence = excluded.sequence, hash = excluded.hash, size = excluded.size, executable = excluded.executable
    WHERE files.sequence < excluded.sequence OR (files.sequence > 1e15 AND excluded.sequence < 1e15)";

/// Only one that the rank has sent itself, or that the attempt has inherited.
const REMOVE_FILE: &str = "DELETE FROM files WHERE run = $1 AND attempt = $2 AND output = $3 AND path = $4
    AND (sequence < $5 OR sequence BETWEEN $6 AND $7)";
/// Each rank's sequences are moved into a band of this width, so that ranks share an attempt's rows.
pub(super) const BAND: u64 = 1 << 39;

/// A file or a label of a lower rank wins, and the lowest band is for inherited files.
pub(crate) fn merge_ranks(rank: u32, records: &mut [Record]) {
    for Record { sequence, record } in records {
        let is_metric = matches!(record, Some(record::Record::Metric(_)));
        *sequence = u64::from(if is_metric { rank } else { MAX_NODES - rank }) * BAND + *sequence % BAND;
    }
}

impl Store {
    pub async fn add_records(&self, id: AttemptId, records: &[Record]) -> anyhow::Result<()> {
        let (mut metrics, mut labels, mut files) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
        let (mut latest, mut removed, mut title, no_key) = (BTreeMap::new(), Vec::new(), None, String::new());
        for Record { sequence, record } in records {
            let row = |rest: Vec<Cell>| {
                [id.run as i64, id.number.into(), *sequence as i64].map(Cell::from).into_iter().chain(rest).collect()
            };
            match record {
                Some(record::Record::Metric(metric)) => {
                    let point @ MetricPoint { step, value, timestamp } = metric.point.unwrap_or_default();
                    if !metric.system && latest.get(&metric.name).is_none_or(|other| is_later(&point, other)) {
                        latest.insert(&metric.name, point);
                    }
                    let numbers = [metric.system.into(), step, value.to_bits() as i64, timestamp].map(Cell::from);
                    metrics.push(row([metric.name.as_bytes().into()].into_iter().chain(numbers).collect()));
                }
                // One statement may not change a row twice, so of several for one key only the last is kept.
                Some(kind @ (record::Record::Parameter(label) | record::Record::Tag(label))) => {
                    let kind = if matches!(kind, record::Record::Tag(_)) { "tag" } else { "parameter" };
                    let cells = vec![kind.into(), label.key.as_bytes().into(), label.value.as_bytes().into()];
                    labels.insert((kind, &label.key), row(cells));
                    title = (kind == "tag" && label.key == NAME_TAG).then(|| search::title(&label.value)).or(title);
                }
                Some(record::Record::File(FileRecord { output, file: Some(file) })) => {
                    let texts = [output, &file.path, &file.hash].map(|text| Cell::from(text.as_str()));
                    let numbers = [file.size as i64, file.executable.into()].map(Cell::from);
                    files.insert((output, &file.path), row(texts.into_iter().chain(numbers).collect()));
                }
                Some(record::Record::RemovedTag(key)) => {
                    labels.insert(("tag", key), row(vec!["tag".into(), key.as_bytes().into(), REMOVED.into()]));
                }
                Some(record::Record::Warning(KeyValue { key, value })) => {
                    let kind = Note::Warning.name();
                    labels.insert((kind, key), row(vec![kind.into(), key.as_bytes().into(), value.as_bytes().into()]));
                }
                Some(record::Record::Preparation(preparation)) => {
                    let (kind, value) = (Note::Preparation.name(), Cell::Bytes(Some(preparation.encode_to_vec())));
                    labels.insert((kind, &no_key), row(vec![kind.into(), no_key.as_bytes().into(), value]));
                }
                Some(record::Record::RemovedFile(FileRecord { output, file: Some(file) })) => {
                    removed.push((output, &file.path, *sequence));
                }
                _ => {}
            }
        }
        let (labels, files): (Vec<_>, Vec<_>) = (labels.into_values().collect(), files.into_values().collect());
        let latest = latest.into_iter().map(|(name, point)| {
            let key = [(id.run as i64).into(), i64::from(id.number).into(), name.as_bytes().into()];
            key.into_iter().chain([point.step, point.timestamp, point.value.to_bits() as i64].map(Cell::from)).collect()
        });
        let latest = latest.collect();
        let mut transaction = self.begin().await?;
        for (sql, rows) in [(ADD_METRICS, metrics), (ADD_LATEST, latest), (ADD_LABELS, labels), (ADD_FILES, files)] {
            rows::execute(&mut transaction, sql, &rows).await?;
        }
        if let Some(title) = title {
            let rename = query("UPDATE runs SET title = $1 WHERE id = $2").bind(title).bind(id.run as i64);
            rename.execute(&mut *transaction).await?;
        }
        for (output, path, sequence) in removed {
            let remove = query(REMOVE_FILE).bind(id.run as i64).bind(i64::from(id.number)).bind(output).bind(path);
            let remove = remove.bind(BAND as i64).bind((sequence / BAND * BAND) as i64).bind(sequence as i64);
            remove.execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// By output, then by path. Empty after the last page.
    pub async fn files_after(&self, id: AttemptId, last: Option<&RunFile>) -> anyhow::Result<Vec<RunFile>> {
        let rows: Vec<(String, String, i64, String, i64)> = query_as(
            "SELECT output, path, size, hash, executable FROM files
             WHERE run = $1 AND attempt = $2 AND (output, path) > ($3, $4) ORDER BY output, path LIMIT $5",
        )
        .bind(id.run as i64)
        .bind(i64::from(id.number))
        .bind(last.map_or("", |last| &last.output))
        .bind(last.map_or("", |last| &last.path))
        .bind(PAGE_ROWS)
        .fetch_all(&self.readers)
        .await?;
        let decode = |(output, path, size, hash, executable): (_, _, i64, _, i64)| RunFile {
            output,
            path,
            size: size as u64,
            executable: executable != 0,
            source: Some(run_file::Source::Hash(hash)),
        };
        Ok(rows.into_iter().map(decode).collect())
    }

    pub(super) async fn rows_of_runs(&self, sql: &str, ids: &[AttemptId]) -> sqlx::Result<Vec<sqlx::any::AnyRow>> {
        let runs: Vec<_> = ids.iter().map(|id| vec![(id.run as i64).into()]).collect();
        rows::fetch(&mut *self.readers.acquire().await?, sql, &runs).await
    }
}

pub(super) fn attempt_id(run: i64, attempt: i64) -> AttemptId {
    AttemptId::new(run as u64, attempt as u32)
}

pub(super) fn text(bytes: Vec<u8>) -> String {
    String::from_utf8_lossy(&bytes).into_owned()
}
