//! What attempts produce: metrics, parameters, tags and files. Every write can be repeated.

use std::collections::BTreeMap;

use runyard_proto::{AttemptId, FileRecord, KeyValue, MetricPoint, Record, RunFile, record, run_file};
use sqlx::{SqliteConnection, query, query_as};

use super::Store;

const PAGE_ROWS: u32 = 5000;

pub(crate) struct MetricRow {
    pub name: String,
    sequence: i64,
    pub point: MetricPoint,
}

#[derive(Default)]
pub(crate) struct Labels {
    pub parameters: BTreeMap<String, String>,
    pub tags: BTreeMap<String, String>,
}

impl Store {
    pub async fn add_records(&self, id: AttemptId, records: &[Record]) -> anyhow::Result<()> {
        let mut transaction = self.writer.begin().await?;
        for record in records {
            add_record(&mut transaction, id, record).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// By name, then in the order logged. Empty after the last page.
    pub async fn metrics_after(
        &self,
        id: AttemptId,
        system: bool,
        last: Option<&MetricRow>,
    ) -> anyhow::Result<Vec<MetricRow>> {
        let rows: Vec<(String, i64, i64, i64, i64)> = query_as(
            "SELECT name, sequence, step, value_bits, logged_at FROM metrics
             WHERE run = $1 AND attempt = $2 AND system = $3 AND (name, sequence) > ($4, $5)
             ORDER BY name, sequence LIMIT $6",
        )
        .bind(id.run as i64)
        .bind(id.number)
        .bind(system)
        .bind(last.map_or("", |last| &last.name))
        .bind(last.map_or(-1, |last| last.sequence))
        .bind(PAGE_ROWS)
        .fetch_all(&self.readers)
        .await?;
        let decode = |(name, sequence, step, bits, timestamp): (_, _, _, i64, _)| MetricRow {
            name,
            sequence,
            point: MetricPoint { step, value: f64::from_bits(bits as u64), timestamp },
        };
        Ok(rows.into_iter().map(decode).collect())
    }

    /// By output, then by path. Empty after the last page.
    pub async fn files_after(&self, id: AttemptId, last: Option<&RunFile>) -> anyhow::Result<Vec<RunFile>> {
        let rows: Vec<(String, String, u64, String, bool)> = query_as(
            "SELECT output, path, size, hash, executable FROM files
             WHERE run = $1 AND attempt = $2 AND (output, path) > ($3, $4) ORDER BY output, path LIMIT $5",
        )
        .bind(id.run as i64)
        .bind(id.number)
        .bind(last.map_or("", |last| &last.output))
        .bind(last.map_or("", |last| &last.path))
        .bind(PAGE_ROWS)
        .fetch_all(&self.readers)
        .await?;
        let decode = |(output, path, size, hash, executable)| RunFile {
            output,
            path,
            size,
            executable,
            source: Some(run_file::Source::Hash(hash)),
        };
        Ok(rows.into_iter().map(decode).collect())
    }

    pub async fn labels(&self, id: AttemptId) -> anyhow::Result<Labels> {
        let rows: Vec<(String, String, String)> =
            query_as("SELECT kind, name, value FROM labels WHERE run = $1 AND attempt = $2")
                .bind(id.run as i64)
                .bind(id.number)
                .fetch_all(&self.readers)
                .await?;
        let mut labels = Labels::default();
        for (kind, name, value) in rows {
            if kind == "tag" { &mut labels.tags } else { &mut labels.parameters }.insert(name, value);
        }
        Ok(labels)
    }
}

async fn add_record(connection: &mut SqliteConnection, id: AttemptId, record: &Record) -> anyhow::Result<()> {
    let insert = |sql: &'static str| query(sql).bind(id.run as i64).bind(id.number).bind(record.sequence as i64);
    let label = |kind: &'static str, label: &KeyValue| {
        insert(
            "INSERT INTO labels (run, attempt, sequence, kind, name, value) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (run, attempt, kind, name) DO UPDATE SET sequence = $3, value = $6 WHERE labels.sequence < $3",
        )
        .bind(kind)
        .bind(label.key.clone())
        .bind(label.value.clone())
    };
    let statement = match &record.record {
        Some(record::Record::Metric(metric)) => {
            let point = metric.point.unwrap_or_default();
            insert(
                "INSERT INTO metrics (run, attempt, sequence, system, name, step, value_bits, logged_at)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING",
            )
            .bind(metric.system)
            .bind(&metric.name)
            .bind(point.step)
            .bind(point.value.to_bits() as i64)
            .bind(point.timestamp)
        }
        Some(record::Record::Parameter(parameter)) => label("parameter", parameter),
        Some(record::Record::Tag(tag)) => label("tag", tag),
        Some(record::Record::File(FileRecord { output, file: Some(file) })) => insert(
            "INSERT INTO files (run, attempt, sequence, output, path, size, hash, executable)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT (run, attempt, output, path)
             DO UPDATE SET sequence = $3, size = $6, hash = $7, executable = $8 WHERE files.sequence < $3",
        )
        .bind(output)
        .bind(&file.path)
        .bind(file.size as i64)
        .bind(&file.hash)
        .bind(file.executable),
        Some(record::Record::File(_)) | None => return Ok(()),
    };
    statement.execute(connection).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use runyard_proto::MetricRecord;

    use super::*;
    use crate::store::testing::store_with_a_run;

    #[tokio::test]
    async fn records_sent_again_change_nothing_and_values_come_back_exactly() {
        let (_folder, store, run) = store_with_a_run().await;
        let id = AttemptId { run: run.0, number: 1 };
        let values = [f64::NAN, f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 0.1];
        let metric = |value| MetricRecord {
            name: "m".into(),
            point: Some(MetricPoint { value, ..<_>::default() }),
            system: false,
        };
        let tag = |value: &str| record::Record::Tag(KeyValue { key: "t".into(), value: value.into() });
        let records = values.map(metric).map(record::Record::Metric).into_iter().chain([tag("old"), tag("new")]);
        let records: Vec<_> =
            records.zip(0..).map(|(record, sequence)| Record { sequence, record: Some(record) }).collect();

        store.add_records(id, &records).await.unwrap();
        store.add_records(id, &records[..7]).await.unwrap();

        let rows = store.metrics_after(id, false, None).await.unwrap();
        assert!(rows.iter().map(|row| row.point.value.to_bits()).eq(values.map(f64::to_bits)));
        assert!(store.metrics_after(id, false, rows.last()).await.unwrap().is_empty());
        assert_eq!(store.labels(id).await.unwrap().tags["t"], "new");
    }
}
