//! What attempts produce: metrics, parameters, tags and files. Every write can be repeated.

use std::collections::BTreeMap;

use prost::Message;
use runyard_mlflow::{NAME_TAG, is_later};
use runyard_proto::{AttemptId, KeyValue, MAX_NODES, MetricPoint, MetricRecord, Record, record};
use sqlx::query;

use super::{
    Store, files,
    labels::{AttemptMetadata, REMOVED},
    rows::{self, SqlValue},
    search,
};
use crate::Result;

pub(super) const PAGE_ROWS: i64 = 5000;

const ADD_METRICS: &str =
    "INSERT INTO metrics (run, attempt, sequence, name, system, step, value_bits, logged_at)
    VALUES ? ON CONFLICT DO NOTHING";
/// A sequence above 1e15 is an [outside one](super::outside_sequence). It has no order with a
/// spool's, so of those two the later write wins.
const ADD_LABELS: &str = "INSERT INTO labels (run, attempt, sequence, kind, name, value) VALUES ?
    ON CONFLICT (run, attempt, kind, name)
    DO UPDATE SET sequence = excluded.sequence, value = excluded.value
    WHERE labels.sequence < excluded.sequence
    OR (labels.sequence > 1e15 AND excluded.sequence < 1e15)";
const ADD_LATEST: &str =
    "INSERT INTO latest_metrics (run, attempt, name, step, logged_at, value_bits) VALUES ?
    ON CONFLICT (run, attempt, name) DO UPDATE
    SET step = excluded.step, logged_at = excluded.logged_at, value_bits = excluded.value_bits
    WHERE (latest_metrics.step, latest_metrics.logged_at) <= (excluded.step, excluded.logged_at)";
/// Each rank's sequences are moved into a band of this width, so that ranks share an attempt's
/// rows.
pub(super) const BAND: u64 = 1 << 39;

/// Moves the sequences into the band of `rank`. A file or a label of a lower rank wins, and the
/// lowest band is for inherited files.
pub fn merge_ranks(rank: u32, records: &mut [Record]) {
    for Record { sequence, record } in records {
        let is_metric = matches!(record, Some(record::Record::Metric(_)));
        let band = if is_metric { rank } else { MAX_NODES - rank };
        *sequence = u64::from(band) * BAND + *sequence % BAND;
    }
}

/// The rows that one call's metrics and labels become.
struct PendingRows<'a> {
    id: AttemptId,
    metrics: Vec<Vec<SqlValue>>,
    latest: BTreeMap<&'a str, MetricPoint>,
    /// By kind and name. One statement may not change a row twice, so only the last of each is
    /// kept.
    labels: BTreeMap<(&'static str, &'a str), Vec<SqlValue>>,
    /// Set if a tag renames the run.
    title: Option<String>,
}

impl<'a> PendingRows<'a> {
    fn new(id: AttemptId) -> Self {
        Self {
            id,
            metrics: Vec::new(),
            latest: BTreeMap::new(),
            labels: BTreeMap::new(),
            title: None,
        }
    }

    fn add(&mut self, record: &'a Record) {
        let sequence = record.sequence;
        match &record.record {
            Some(record::Record::Metric(metric)) => self.add_metric(sequence, metric),
            Some(record::Record::Parameter(KeyValue { key, value })) => {
                self.add_label(sequence, "parameter", key, value.as_bytes().into());
            }
            Some(record::Record::Tag(KeyValue { key, value })) => {
                self.add_label(sequence, "tag", key, value.as_bytes().into());
                if key == NAME_TAG {
                    self.title = Some(search::title(value));
                }
            }
            Some(record::Record::RemovedTag(key)) => {
                self.add_label(sequence, "tag", key, REMOVED.into());
            }
            Some(record::Record::Warning(KeyValue { key, value })) => {
                let kind = AttemptMetadata::Warning.name();
                self.add_label(sequence, kind, key, value.as_bytes().into());
            }
            Some(record::Record::Observation(KeyValue { key, value })) => {
                let kind = AttemptMetadata::Observation.name();
                self.add_label(sequence, kind, key, value.as_bytes().into());
            }
            Some(record::Record::Preparation(preparation)) => {
                let value = SqlValue::Bytes(Some(preparation.encode_to_vec()));
                self.add_label(sequence, AttemptMetadata::Preparation.name(), "", value);
            }
            _ => {}
        }
    }

    fn add_metric(&mut self, sequence: u64, metric: &'a MetricRecord) {
        let name = metric.name.as_str();
        let point = metric.point.unwrap_or_default();
        if !metric.system
            && self
                .latest
                .get(name)
                .is_none_or(|latest| is_later(&point, latest))
        {
            self.latest.insert(name, point);
        }
        self.metrics.push(vec![
            (self.id.run as i64).into(),
            i64::from(self.id.number).into(),
            (sequence as i64).into(),
            name.as_bytes().into(),
            i64::from(metric.system).into(),
            point.step.into(),
            (point.value.to_bits() as i64).into(),
            point.timestamp.into(),
        ]);
    }

    fn add_label(&mut self, sequence: u64, kind: &'static str, name: &'a str, value: SqlValue) {
        let row = vec![
            (self.id.run as i64).into(),
            i64::from(self.id.number).into(),
            (sequence as i64).into(),
            kind.into(),
            name.as_bytes().into(),
            value,
        ];
        self.labels.insert((kind, name), row);
    }

    fn latest_rows(&self) -> Vec<Vec<SqlValue>> {
        self.latest
            .iter()
            .map(|(name, point)| {
                vec![
                    (self.id.run as i64).into(),
                    i64::from(self.id.number).into(),
                    name.as_bytes().into(),
                    point.step.into(),
                    point.timestamp.into(),
                    (point.value.to_bits() as i64).into(),
                ]
            })
            .collect()
    }
}

impl Store {
    pub async fn add_records(&self, id: AttemptId, records: &[Record]) -> Result<()> {
        self.add_records_of_node(id, None, records).await?;
        Ok(())
    }

    /// `node` is the sender's, if the attempt has several. Returns whether a file has been replaced
    /// or removed.
    pub async fn add_records_of_node(
        &self,
        id: AttemptId,
        node: Option<u32>,
        records: &[Record],
    ) -> Result<bool> {
        let mut pending = PendingRows::new(id);
        for record in records {
            pending.add(record);
        }
        let latest = pending.latest_rows();
        let labels: Vec<_> = pending.labels.into_values().collect();

        let mut transaction = self.begin().await?;
        rows::execute(&mut transaction, ADD_METRICS, &pending.metrics).await?;
        rows::execute(&mut transaction, ADD_LATEST, &latest).await?;
        rows::execute(&mut transaction, ADD_LABELS, &labels).await?;
        if let Some(title) = pending.title {
            query("UPDATE runs SET title = $1 WHERE id = $2")
                .bind(title)
                .bind(id.run as i64)
                .execute(&mut *transaction)
                .await?;
        }
        let has_superseded = files::apply(&mut transaction, id, node, records).await?;
        transaction.commit().await?;
        Ok(has_superseded)
    }

    pub(super) async fn rows_of_runs(
        &self,
        sql: &str,
        ids: &[AttemptId],
    ) -> sqlx::Result<Vec<sqlx::any::AnyRow>> {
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
