//! The planner's records: loading them, and committing one decision.

use std::collections::BTreeMap;

use futures::{TryStreamExt, future::BoxFuture};
use prost::Message;
use runyard_planner::{Changes, NodeName, Run, RunId, RunKind, Snapshot};
use runyard_proto::{AuditEntry, ComputeSpec, RunType, unix_millis};
use serde::de::DeserializeOwned;
use serde_json::to_string as json;
use sqlx::{AnyConnection, query, query_scalar};

use super::{
    NewRun, Store, TokenOwner, Transaction, audit, charges, output_assets, put_setting,
    rows::{self, SqlValue},
    runs, search,
    submissions::Submissions,
    tokens, webhooks,
};
use crate::{Result, error::Context};

/// One transaction, begun only if there is something to write.
pub struct Batch {
    store: Store,
    transaction: Option<Transaction>,
    pub compute_specs: BTreeMap<String, ComputeSpec>,
    pub submissions: Submissions,
    pub audit_entries: Vec<AuditEntry>,
    /// The nodes that have joined in this batch, by their credential's hash.
    credentials: BTreeMap<String, NodeName>,
}

impl Store {
    pub fn batch(&self) -> Batch {
        Batch {
            store: self.clone(),
            transaction: None,
            compute_specs: BTreeMap::new(),
            submissions: Submissions::default(),
            audit_entries: Vec::new(),
            credentials: BTreeMap::new(),
        }
    }

    /// Boxed for the same reason as [`Batch::commit`]: a restart parses every live run.
    pub fn load_snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        Box::pin(self.read_snapshot())
    }

    async fn read_snapshot(&self) -> Result<Snapshot> {
        self.wait_for_writers().await?;
        let counters = "SELECT value FROM settings WHERE name = 'counters'";
        let live_runs =
            "SELECT state FROM runs WHERE ended_at IS NULL AND type <> 'mlflow' ORDER BY id";
        Ok(Snapshot {
            counters: self.records(counters).await?.pop().unwrap_or_default(),
            computes: self.records("SELECT state FROM computes").await?,
            nodes: self.records("SELECT state FROM nodes").await?,
            accounts: self.records("SELECT state FROM accounts").await?,
            runs: self.records(live_runs).await?,
        })
    }

    async fn records<T: DeserializeOwned>(&self, sql: &'static str) -> Result<Vec<T>> {
        let mut rows = query_scalar::<_, String>(sql).fetch(&self.readers);
        let mut records = Vec::new();
        while let Some(state) = rows.try_next().await? {
            let record = serde_json::from_str(&state)
                .with_context(|| format!("cannot read a record of `{sql}`"))?;
            records.push(record);
        }
        Ok(records)
    }

    pub async fn compute_specs(&self) -> Result<Vec<ComputeSpec>> {
        let rows: Vec<Vec<u8>> = query_scalar("SELECT spec FROM computes")
            .fetch_all(&self.readers)
            .await?;
        rows.iter()
            .map(|spec| Ok(ComputeSpec::decode(spec.as_slice())?))
            .collect()
    }
}

impl Batch {
    async fn connection(&mut self) -> Result<&mut AnyConnection> {
        let transaction = match self.transaction.take() {
            Some(transaction) => transaction,
            None => self.store.begin_on(&self.store.urgent).await?,
        };
        Ok(self.transaction.insert(transaction))
    }

    /// Must be called before any of `runs` is added to `submissions`.
    pub async fn look_up(&mut self, runs: &[&NewRun]) -> Result<()> {
        if !runs.is_empty() {
            let mut submissions = Submissions::default();
            submissions.look_up(self.connection().await?, runs).await?;
            self.submissions = submissions;
        }
        Ok(())
    }

    pub fn put_compute_spec(&mut self, spec: ComputeSpec) {
        self.compute_specs.insert(spec.name.clone(), spec);
    }

    /// The token's owner, including the credentials added in this batch.
    pub async fn find_token(&mut self, hash: &str) -> Result<Option<TokenOwner>> {
        match self.credentials.get(hash) {
            Some(node) => Ok(Some(TokenOwner::Node(node.clone()))),
            None => tokens::find(self.connection().await?, hash).await,
        }
    }

    pub fn add_credential(&mut self, hash: String, node: NodeName) {
        self.credentials.insert(hash, node);
    }

    /// The future is boxed so that this hot path is compiled here, for speed, and not in the caller's
    /// crate.
    pub fn commit(self, changes: &Changes) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.write_all(changes))
    }

    async fn write_all(mut self, changes: &Changes) -> Result<()> {
        if changes.has_records() || !self.submissions.is_empty() {
            let specs = std::mem::take(&mut self.compute_specs);
            let new = std::mem::take(&mut self.submissions);
            write(self.connection().await?, changes, &specs, &new).await?;
        }
        let entries = std::mem::take(&mut self.audit_entries);
        if !entries.is_empty() {
            audit::add(self.connection().await?, &entries).await?;
        }
        for (hash, node) in std::mem::take(&mut self.credentials) {
            // The node's compute may have been deleted in the same batch.
            if changes.nodes.iter().any(|stored| stored.name == node) {
                let owner = TokenOwner::Node(node);
                tokens::add(self.connection().await?, &hash, &owner, None).await?;
            }
        }
        if let Some(transaction) = self.transaction {
            transaction.commit().await?;
        }
        Ok(())
    }
}

async fn write(
    connection: &mut AnyConnection,
    changes: &Changes,
    specs: &BTreeMap<String, ComputeSpec>,
    new: &Submissions,
) -> Result<()> {
    for node in &changes.removed_nodes {
        query("DELETE FROM nodes WHERE name = $1")
            .bind(node.as_str())
            .execute(&mut *connection)
            .await?;
    }
    for compute in &changes.computes {
        let sql = "INSERT INTO computes (name, spec, state)
                   VALUES ($1, COALESCE($2, (SELECT spec FROM computes WHERE name = $1)), $3)
                   ON CONFLICT (name) DO UPDATE SET spec = excluded.spec, state = excluded.state";
        query(sql)
            .bind(compute.name.as_str())
            .bind(specs.get(compute.name.as_str()).map(Message::encode_to_vec))
            .bind(json(compute)?)
            .execute(&mut *connection)
            .await?;
    }
    put_nodes(connection, changes).await?;

    new.insert(connection, &changes.runs).await?;
    let existing = changes.runs.iter().filter(|run| !new.contains(run.id));
    update_runs(connection, existing.collect()).await?;
    handle_ends(connection, &changes.runs).await?;

    put_accounts(connection, changes).await?;
    charges::add_nodes(connection, &changes.spans).await?;
    for lost in &changes.lost_nodes {
        webhooks::announce_lost(connection, lost).await?;
    }
    for compute in &changes.removed_computes {
        query("DELETE FROM computes WHERE name = $1")
            .bind(compute.as_str())
            .execute(&mut *connection)
            .await?;
    }
    Ok(put_setting(connection, "counters", &json(&changes.counters)?).await?)
}

async fn put_nodes(connection: &mut AnyConnection, changes: &Changes) -> Result<()> {
    let mut rows = Vec::new();
    for node in &changes.nodes {
        rows.push(texts([
            node.name.as_str(),
            node.compute.as_str(),
            &json(node)?,
        ]));
    }
    let sql = "INSERT INTO nodes (name, compute, state) VALUES ?
               ON CONFLICT (name) DO UPDATE SET state = excluded.state";
    Ok(rows::execute(connection, sql, &rows).await?)
}

async fn put_accounts(connection: &mut AnyConnection, changes: &Changes) -> Result<()> {
    let mut rows = Vec::new();
    for account in &changes.accounts {
        rows.push(texts([account.user.as_str(), &json(account)?]));
    }
    let sql = "INSERT INTO accounts (user_name, state) VALUES ?
               ON CONFLICT (user_name) DO UPDATE SET state = excluded.state";
    Ok(rows::execute(connection, sql, &rows).await?)
}

fn texts<const N: usize>(row: [&str; N]) -> Vec<SqlValue> {
    row.map(SqlValue::from).into()
}

/// A build takes its workspace, owner and job from the run that it was started for.
async fn insert_build(
    connection: &mut AnyConnection,
    build: &Run,
    started_for: RunId,
) -> sqlx::Result<()> {
    let sql = "INSERT INTO runs (id, workspace, owner, name, type, job, warnings, created_at,
                                 state, experiment, title, words)
               SELECT $1, workspace, owner, $2, $3, job, '[]', $4, '', experiment, $2, $2
               FROM runs WHERE id = $5
               ON CONFLICT (id) DO NOTHING";
    query(sql)
        .bind(build.id.0 as i64)
        .bind(build.name.as_str())
        .bind(RunType::Build.name())
        .bind(unix_millis())
        .bind(started_for.0 as i64)
        .execute(connection)
        .await?;
    Ok(())
}

async fn update_runs(connection: &mut AnyConnection, runs: Vec<&Run>) -> Result<()> {
    let mut live = Vec::new();
    let mut ended = Vec::new();
    for run in &runs {
        if let RunKind::Build { started_for } = run.kind {
            insert_build(connection, run, started_for).await?;
        }
        let id = SqlValue::from(run.id.0 as i64);
        let state = SqlValue::Text(Some(json(run)?));
        let [status, last_attempt] = search::state_cells(run);
        match &run.end {
            Some(end) => ended.push(vec![id, state, status, last_attempt, end.at.0.into()]),
            None => live.push(vec![id, state, status, last_attempt]),
        }
    }

    if rows::is_postgres(connection) && runs.len() > 1 {
        // Lock the rows in order of id, as every other writer of several runs does, to avoid a
        // deadlock.
        let ids: Vec<_> = runs
            .iter()
            .map(|run| vec![(run.id.0 as i64).into()])
            .collect();
        let sql = "SELECT 1 FROM runs WHERE id IN (?) ORDER BY id FOR NO KEY UPDATE";
        rows::execute(connection, sql, &ids).await?;
    }
    let sql = "UPDATE runs SET state = column2, status = column3, last_attempt = column4
               FROM (VALUES ?) AS new WHERE id = column1";
    rows::execute(connection, sql, &live).await?;
    let sql = "UPDATE runs SET state = column2, status = column3, last_attempt = column4,
               ended_at = column5
               FROM (VALUES ?) AS new WHERE id = column1";
    Ok(rows::execute(connection, sql, &ended).await?)
}

/// Publishes outputs, adds charges and queues webhook events for the runs and attempts that have
/// ended.
async fn handle_ends(connection: &mut AnyConnection, changed: &[Run]) -> Result<()> {
    let has_an_end =
        |run: &&Run| run.end.is_some() || run.attempts.iter().any(|attempt| attempt.end.is_some());
    let stored = runs::with_states(connection, changed.iter().filter(has_an_end).collect()).await?;
    let ended: Vec<_> = stored
        .iter()
        .filter(|run| run.state.end.is_some())
        .collect();
    output_assets::publish(connection, &ended).await?;
    charges::add_attempts(connection, &stored).await?;
    Ok(webhooks::announce_ends(connection, &ended).await?)
}
