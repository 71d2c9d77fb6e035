//! What attempts produce: metrics, parameters, tags and files. Every write can be repeated.

use std::collections::BTreeMap;

use prost::Message;
use runyard_mlflow::{NAME_TAG, is_later};
use runyard_proto::{AttemptId, KeyValue, MAX_NODES, MetricPoint, Record, record};
use sqlx::query;

use super::{
    Store, files,
    labels::{AttemptMetadata, REMOVED},
    rows::{self, SqlValue},
    search,
};

pub(super) const PAGE_ROWS: i64 = 5000;

const ADD_METRICS: &str =
    "INSERT INTO metrics (run, attempt, sequence, name, system, step, value_bits, logged_at)
    VALUES ? ON CONFLICT DO NOTHING";
/// A sequence above 1e15 is an [outside one](super::outside_sequence). It has no order with a spool's,
/// so of those two the later write wins.
const ADD_LABELS: &str = "INSERT INTO labels (run, attempt, sequence, kind, name, value) VALUES ?
    ON CONFLICT (run, attempt, kind, name) DO UPDATE SET sequence = excluded.sequence, value = excluded.value
    WHERE labels.sequence < excluded.sequence OR (labels.sequence > 1e15 AND excluded.sequence < 1e15)";
const ADD_LATEST: &str =
    "INSERT INTO latest_metrics (run, attempt, name, step, logged_at, value_bits) VALUES ?
    ON CONFLICT (run, attempt, name) DO UPDATE
    SET step = excluded.step, logged_at = excluded.logged_at, value_bits = excluded.value_bits
    WHERE (latest_metrics.step, latest_metrics.logged_at) <= (excluded.step, excluded.logged_at)";
/// Each rank's sequences are moved into a band of this width, so that ranks share an attempt's rows.
pub(super) const BAND: u64 = 1 << 39;

/// A file or a label of a lower rank wins, and the lowest band is for inherited files.
pub(crate) fn merge_ranks(rank: u32, records: &mut [Record]) {
    for Record { sequence, record } in records {
        let is_metric = matches!(record, Some(record::Record::Metric(_)));
        *sequence =
            u64::from(if is_metric { rank } else { MAX_NODES - rank }) * BAND + *sequence % BAND;
    }
}

impl Store {
    pub async fn add_records(&self, id: AttemptId, records: &[Record]) -> anyhow::Result<()> {
        self.add_records_of_node(id, None, records).await.map(drop)
    }

    /// `node` is the sender's, if the attempt has several. Returns whether a file has been replaced or removed.
    pub async fn add_records_of_node(
        &self,
        id: AttemptId,
        node: Option<u32>,
        records: &[Record],
    ) -> anyhow::Result<bool> {
        let (mut metrics, mut labels) = (Vec::new(), BTreeMap::new());
        let (mut latest, mut title, no_key) = (BTreeMap::new(), None, String::new());
        for Record { sequence, record } in records {
            let row = |rest: Vec<SqlValue>| {
                [id.run as i64, id.number.into(), *sequence as i64]
                    .map(SqlValue::from)
                    .into_iter()
                    .chain(rest)
                    .collect()
            };
            match record {
                Some(record::Record::Metric(metric)) => {
                    let point @ MetricPoint {
                        step,
                        value,
                        timestamp,
                    } = metric.point.unwrap_or_default();
                    if !metric.system
                        && latest
                            .get(&metric.name)
                            .is_none_or(|other| is_later(&point, other))
                    {
                        latest.insert(&metric.name, point);
                    }
                    let numbers = [
                        metric.system.into(),
                        step,
                        value.to_bits() as i64,
                        timestamp,
                    ]
                    .map(SqlValue::from);
                    metrics.push(row([metric.name.as_bytes().into()]
                        .into_iter()
                        .chain(numbers)
                        .collect()));
                }
                // One statement may not change a row twice, so of several for one key only the last is kept.
                Some(kind @ (record::Record::Parameter(label) | record::Record::Tag(label))) => {
                    let kind = if matches!(kind, record::Record::Tag(_)) {
                        "tag"
                    } else {
                        "parameter"
                    };
                    let cells = vec![
                        kind.into(),
                        label.key.as_bytes().into(),
                        label.value.as_bytes().into(),
                    ];
                    labels.insert((kind, &label.key), row(cells));
                    title = (kind == "tag" && label.key == NAME_TAG)
                        .then(|| search::title(&label.value))
                        .or(title);
                }
                Some(record::Record::RemovedTag(key)) => {
                    labels.insert(
                        ("tag", key),
                        row(vec!["tag".into(), key.as_bytes().into(), REMOVED.into()]),
                    );
                }
                Some(
                    note @ (record::Record::Warning(KeyValue { key, value })
                    | record::Record::Observation(KeyValue { key, value })),
                ) => {
                    let kind = if matches!(note, record::Record::Warning(_)) {
                        AttemptMetadata::Warning
                    } else {
                        AttemptMetadata::Observation
                    }
                    .name();
                    labels.insert(
                        (kind, key),
                        row(vec![
                            kind.into(),
                            key.as_bytes().into(),
                            value.as_bytes().into(),
                        ]),
                    );
                }
                Some(record::Record::Preparation(preparation)) => {
                    let (kind, value) = (
                        AttemptMetadata::Preparation.name(),
                        SqlValue::Bytes(Some(preparation.encode_to_vec())),
                    );
                    labels.insert(
                        (kind, &no_key),
                        row(vec![kind.into(), no_key.as_bytes().into(), value]),
                    );
                }
                _ => {}
            }
        }
        let labels: Vec<_> = labels.into_values().collect();
        let latest = latest.into_iter().map(|(name, point)| {
            let key = [
                (id.run as i64).into(),
                i64::from(id.number).into(),
                name.as_bytes().into(),
            ];
            key.into_iter()
                .chain(
                    [point.step, point.timestamp, point.value.to_bits() as i64].map(SqlValue::from),
                )
                .collect()
        });
        let latest = latest.collect();
        let mut transaction = self.begin().await?;
        for (sql, rows) in [
            (ADD_METRICS, metrics),
            (ADD_LATEST, latest),
            (ADD_LABELS, labels),
        ] {
            rows::execute(&mut transaction, sql, &rows).await?;
        }
        if let Some(title) = title {
            let rename = query("UPDATE runs SET title = $1 WHERE id = $2")
                .bind(title)
                .bind(id.run as i64);
            rename.execute(&mut *transaction).await?;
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
