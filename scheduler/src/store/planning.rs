//! The planner's records: loading them, and committing one decision.

use std::collections::BTreeMap;

use anyhow::Context;
use futures::TryStreamExt;
use prost::Message;
use runyard_planner::{Changes, Run, RunId, RunKind, Snapshot};
use runyard_proto::{ComputeSpec, JobSpec, RunType, blob, unix_millis};
use serde::de::DeserializeOwned;
use serde_json::to_string as json;
use sqlx::{Sqlite, SqliteConnection, SqlitePool, Transaction, query, query_as, query_scalar};

use super::Store;

pub(crate) struct NewRun {
    pub workspace: String,
    pub owner: String,
    pub name: String,
    /// Without its name.
    pub job: JobSpec,
    pub idempotency_key: Option<String>,
    pub warnings: Vec<String>,
}

pub(crate) enum Existing {
    SameKey(RunId),
    SameName,
}

/// One transaction, begun only if there is something to write.
pub(crate) struct Batch {
    writer: SqlitePool,
    transaction: Option<Transaction<'static, Sqlite>>,
    compute_specs: BTreeMap<String, ComputeSpec>,
}

impl Store {
    pub fn batch(&self) -> Batch {
        Batch { writer: self.writer.clone(), transaction: None, compute_specs: BTreeMap::new() }
    }

    pub async fn load_snapshot(&self) -> anyhow::Result<Snapshot> {
        Ok(Snapshot {
            counters: self
                .records("SELECT value FROM settings WHERE name = 'counters'")
                .await?
                .pop()
                .unwrap_or_default(),
            computes: self.records("SELECT state FROM computes").await?,
            nodes: self.records("SELECT state FROM nodes").await?,
            runs: self.records("SELECT state FROM runs WHERE ended_at IS NULL ORDER BY id").await?,
        })
    }

    async fn records<T: DeserializeOwned>(&self, sql: &'static str) -> anyhow::Result<Vec<T>> {
        let mut rows = query_scalar::<_, String>(sql).fetch(&self.readers);
        let mut records = Vec::new();
        while let Some(state) = rows.try_next().await? {
            records
                .push(serde_json::from_str(&state).with_context(|| format!("cannot read the stored record {state}"))?);
        }
        Ok(records)
    }

    /// Every compute's, or the named one's.
    pub async fn compute_specs(&self, name: Option<&str>) -> anyhow::Result<Vec<ComputeSpec>> {
        let sql = "SELECT spec FROM computes WHERE $1 IS NULL OR name = $1 ORDER BY name";
        let rows: Vec<Vec<u8>> = query_scalar(sql).bind(name).fetch_all(&self.readers).await?;
        rows.iter().map(|spec| Ok(ComputeSpec::decode(spec.as_slice())?)).collect()
    }
}

impl Batch {
    async fn connection(&mut self) -> anyhow::Result<&mut SqliteConnection> {
        let transaction = match self.transaction.take() {
            Some(transaction) => transaction,
            None => self.writer.begin().await?,
        };
        Ok(self.transaction.insert(transaction))
    }

    /// Sees the runs of this batch too.
    pub async fn find_existing(&mut self, run: &NewRun) -> anyhow::Result<Option<Existing>> {
        let sql = "SELECT id, TRUE FROM runs WHERE workspace = $1 AND idempotency_key = $2
                   UNION ALL SELECT id, FALSE FROM runs WHERE workspace = $1 AND name = $3 ORDER BY 2 DESC";
        let query = query_as::<_, (i64, bool)>(sql).bind(&run.workspace).bind(&run.idempotency_key).bind(&run.name);
        let row = query.fetch_optional(self.connection().await?).await?;
        Ok(row.map(|(id, same_key)| if same_key { Existing::SameKey(RunId(id as u64)) } else { Existing::SameName }))
    }

    /// Its state is filled in by [`Self::commit`].
    pub async fn insert_run(&mut self, id: RunId, run: &NewRun) -> anyhow::Result<()> {
        let connection = self.connection().await?;
        let spec = run.job.encode_to_vec();
        let hash = blob::hash(&spec);
        query("INSERT INTO jobs (hash, spec) VALUES ($1, $2) ON CONFLICT DO NOTHING")
            .bind(&hash)
            .bind(spec)
            .execute(&mut *connection)
            .await?;
        query(
            "INSERT INTO runs (id, workspace, owner, name, type, job, idempotency_key, warnings, created_at, state)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, '')",
        )
        .bind(id.0 as i64)
        .bind(&run.workspace)
        .bind(&run.owner)
        .bind(&run.name)
        .bind(RunType::Command.name())
        .bind(hash)
        .bind(&run.idempotency_key)
        .bind(json(&run.warnings)?)
        .bind(unix_millis())
        .execute(connection)
        .await?;
        Ok(())
    }

    pub fn put_compute_spec(&mut self, spec: ComputeSpec) {
        self.compute_specs.insert(spec.name.clone(), spec);
    }

    pub async fn commit(mut self, changes: &Changes) -> anyhow::Result<()> {
        if changes.has_records() {
            let specs = std::mem::take(&mut self.compute_specs);
            write(self.connection().await?, changes, &specs).await?;
        }
        if let Some(transaction) = self.transaction {
            transaction.commit().await?;
        }
        Ok(())
    }
}

async fn write(
    connection: &mut SqliteConnection,
    changes: &Changes,
    specs: &BTreeMap<String, ComputeSpec>,
) -> anyhow::Result<()> {
    for compute in &changes.computes {
        query(
            "INSERT INTO computes (name, spec, state) VALUES ($1, COALESCE($2, (SELECT spec FROM computes WHERE name = $1)), $3)
             ON CONFLICT (name) DO UPDATE SET spec = excluded.spec, state = excluded.state",
        )
        .bind(compute.name.as_str())
        .bind(specs.get(compute.name.as_str()).map(Message::encode_to_vec))
        .bind(json(compute)?)
        .execute(&mut *connection)
        .await?;
    }
    for node in &changes.nodes {
        query(
            "INSERT INTO nodes (name, compute, state) VALUES ($1, $2, $3) ON CONFLICT (name) DO UPDATE SET state = $3",
        )
        .bind(node.name.as_str())
        .bind(node.compute.as_str())
        .bind(json(node)?)
        .execute(&mut *connection)
        .await?;
    }
    for run in &changes.runs {
        write_run(connection, run).await?;
    }
    for node in &changes.removed_nodes {
        query("DELETE FROM nodes WHERE name = $1").bind(node.as_str()).execute(&mut *connection).await?;
    }
    for compute in &changes.removed_computes {
        query("DELETE FROM computes WHERE name = $1").bind(compute.as_str()).execute(&mut *connection).await?;
    }
    query("INSERT INTO settings (name, value) VALUES ('counters', $1) ON CONFLICT (name) DO UPDATE SET value = $1")
        .bind(json(&changes.counters)?)
        .execute(connection)
        .await?;
    Ok(())
}

async fn write_run(connection: &mut SqliteConnection, run: &Run) -> anyhow::Result<()> {
    if let RunKind::Build { started_for } = run.kind {
        // A build takes its workspace, owner and job from the run that it was started for.
        query(
            "INSERT INTO runs (id, workspace, owner, name, type, job, warnings, created_at, state)
             SELECT $1, workspace, owner, $2, $3, job, '[]', $4, '' FROM runs WHERE id = $5 ON CONFLICT (id) DO NOTHING",
        )
        .bind(run.id.0 as i64)
        .bind(run.name.as_str())
        .bind(RunType::Build.name())
        .bind(unix_millis())
        .bind(started_for.0 as i64)
        .execute(&mut *connection)
        .await?;
    }
    query("UPDATE runs SET state = $1, ended_at = $2 WHERE id = $3")
        .bind(json(run)?)
        .bind(run.end.as_ref().map(|end| end.at.0))
        .bind(run.id.0 as i64)
        .execute(connection)
        .await?;
    Ok(())
}
