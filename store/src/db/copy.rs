//! Copying a store as it is at one moment, from either kind of database to either.

use futures::TryStreamExt;
use sqlx::{AssertSqlSafe, Row, any::AnyRow, query, raw_sql};

use super::{
    Store,
    rows::{self, SqlValue},
};
use crate::{Result, StoreError};

/// In an order that their foreign keys allow. Each column has its kind: `n` (number), `t` (text) or
/// `b` (bytes). `lease` and `schedulers` describe who uses this database, and are not copied.
const TABLES: [(&str, &str); 37] = [
    ("settings", "name:t value:t"),
    ("workspaces", "name:t spec:b"),
    ("users", "name:t spec:b"),
    ("computes", "name:t spec:b state:t"),
    ("nodes", "name:t compute:t state:t"),
    ("tokens", "hash:t node:t compute:t expires_at:n"),
    ("blobs", "hash:t size:n kept_until:n"),
    ("blob_grants", "hash:t grantee:t kept_until:n"),
    (
        "assets",
        "id:n workspace:t kind:t name:t version:t owner:t archived:n spec:b",
    ),
    ("jobs", "hash:t spec:b"),
    (
        "runs",
        "id:n workspace:t owner:t name:t type:t job:t idempotency_key:t warnings:t \
         created_at:n ended_at:n state:t experiment:t parent:t archived:n status:n \
         last_attempt:n title:t words:t",
    ),
    (
        "log_segments",
        "run:n attempt:n rank:n stream:n end_offset:n start_offset:n data:b blob_hash:t",
    ),
    (
        "metrics",
        "run:n attempt:n system:n name:b sequence:n step:n value_bits:n logged_at:n",
    ),
    ("labels", "run:n attempt:n kind:t name:b sequence:n value:b"),
    (
        "files",
        "run:n attempt:n output:t path:t sequence:n size:n hash:t executable:n type:n \
         mode:n target:t unfinished:n",
    ),
    (
        "node_files",
        "run:n attempt:n output:t path:t node:n sequence:n size:n hash:t executable:n type:n \
         mode:n target:t unfinished:n",
    ),
    (
        "places",
        "workspace:t hash:t run:n claimed_at:n written_until:n",
    ),
    (
        "asset_labels",
        "workspace:t kind:t name:t label:t version:t",
    ),
    ("datastores", "workspace:t name:t spec:b"),
    (
        "paths",
        "workspace:t root:t path:t size:n hash:t executable:n type:n mode:n target:t published:n",
    ),
    (
        "publications",
        "run:n attempt:n output:t asset:b path:t is_file:n merges:n",
    ),
    ("tracked", "workspace:t kind:t id:t run:n body:t"),
    (
        "latest_metrics",
        "run:n attempt:n name:b step:n logged_at:n value_bits:n",
    ),
    ("environment_facts", "kind:t hash:t value:b"),
    ("mini_batches", "run:n number:n state:t"),
    ("past_steps", "workspace:t hash:t step:t"),
    ("schedules", "workspace:t name:t spec:b"),
    ("roles", "user_name:t workspace:t role:n"),
    ("user_tokens", "hash:t expires_at:n spec:b"),
    ("audit", "id:n workspace:t user_name:t spec:b"),
    ("secrets", "workspace:t name:t spec:b sealed:b"),
    ("webhooks", "workspace:t name:t events:t spec:b sealed:b"),
    (
        "deliveries",
        "workspace:t webhook:t id:t body:t created_at:n due_at:n error:t",
    ),
    ("charges", "id:t ended_at:n record:t"),
    ("accounts", "user_name:t state:t"),
    ("endpoints", "workspace:t name:t record:b sealed:b"),
    ("instances", "name:t workspace:t record:b"),
];

const NO_IDLE_TIMEOUT: &str = "SET LOCAL idle_in_transaction_session_timeout = 0";

fn columns(listed: &str) -> impl Iterator<Item = (&str, &str)> {
    listed
        .split(' ')
        .filter_map(|column| column.split_once(':'))
}

impl Store {
    /// The number of jobs, and the total bytes of blobs.
    pub async fn totals(&self) -> Result<(u64, u64)> {
        let sql = concat!(
            "SELECT (SELECT COUNT(*) FROM runs WHERE ",
            is_job!(),
            "), (SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM blobs)"
        );
        let (runs, bytes): (i64, i64) = sqlx::query_as(sql).fetch_one(&self.readers).await?;
        Ok((runs as u64, bytes as u64))
    }

    /// Closes a SQLite store so that its file can be moved without its WAL side files.
    pub async fn close_to_one_file(self) -> Result<()> {
        self.readers.close().await;
        let (is_busy, ..): (i64, i64, i64) = sqlx::query_as("PRAGMA wal_checkpoint(TRUNCATE)")
            .fetch_one(&self.writer)
            .await?;
        self.close().await;
        if is_busy != 0 {
            return Err(StoreError::unavailable(
                "another program has the store's file open; end it, and try again",
            ));
        }
        Ok(())
    }

    /// Copies in one transaction, so `empty` gets all or nothing. `settings` override those of the
    /// source.
    pub async fn copy_to(&self, empty: &Self, settings: &[(&str, String)]) -> Result<()> {
        let mut from = self.readers.begin().await?;
        let mut to = empty.begin().await?;
        if self.is_postgres {
            raw_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
                .execute(&mut *from)
                .await?;
            raw_sql(NO_IDLE_TIMEOUT).execute(&mut *from).await?;
        }
        if empty.is_postgres {
            raw_sql(NO_IDLE_TIMEOUT).execute(&mut *to).await?;
        }

        query("DELETE FROM workspaces").execute(&mut *to).await?;
        for (table, listed) in TABLES {
            let names = columns(listed)
                .map(|(name, _)| name)
                .collect::<Vec<_>>()
                .join(", ");
            let insert = format!("INSERT INTO {table} ({names}) VALUES ?");
            let select = query(AssertSqlSafe(format!("SELECT {names} FROM {table}")));
            let mut pages = select.fetch(&mut *from).try_chunks(64);
            while let Some(page) = pages.try_next().await.map_err(|error| error.1)? {
                let page = page
                    .iter()
                    .map(|row| cells(row, listed))
                    .collect::<Result<Vec<_>, _>>()?;
                rows::execute(&mut to, &insert, &page).await?;
            }
        }
        for (name, value) in settings {
            super::put_setting(&mut to, name, value).await?;
        }
        Ok(to.commit().await?)
    }
}

fn cells(row: &AnyRow, listed: &str) -> sqlx::Result<Vec<SqlValue>> {
    let cell = |(index, (_, kind))| match kind {
        "n" => row.try_get::<_, usize>(index).map(SqlValue::Number),
        "t" => row.try_get(index).map(SqlValue::Text),
        _ => row.try_get(index).map(SqlValue::Bytes),
    };
    columns(listed).enumerate().map(cell).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::StoreLocation;

    #[tokio::test]
    async fn every_table_and_column_is_copied() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&StoreLocation::in_home(folder.path()))
            .await
            .unwrap();
        let sql = "SELECT t.name || '.' || c.name FROM sqlite_master t, pragma_table_info(t.name) c
                   WHERE t.type = 'table'
                   AND t.name NOT IN ('lease', 'schedulers', '_sqlx_migrations') ORDER BY 1";
        let in_schema: Vec<String> = sqlx::query_scalar(sql)
            .fetch_all(&store.readers)
            .await
            .unwrap();
        let copied = TABLES.iter().flat_map(|(table, listed)| {
            columns(listed).map(move |(name, _)| format!("{table}.{name}"))
        });
        let copied: std::collections::BTreeSet<_> = copied.collect();
        assert!(copied.iter().eq(&in_schema));
    }
}
