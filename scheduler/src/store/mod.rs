//! Everything durable but blobs, in SQLite.

mod assets;
mod logs;
mod planning;
mod results;
mod runs;
#[cfg(test)]
pub(crate) mod testing;
mod tokens;

use std::{fs, os::unix::fs::OpenOptionsExt, path::Path, time::Duration};

use anyhow::Context;
use sqlx::{
    SqlSafeStr, SqlitePool,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

pub(crate) use self::{
    assets::AssetCreation,
    logs::{Segment, SegmentData},
    planning::{Batch, Existing, NewRun},
    runs::StoredRun,
};

/// In order. One that has been released is never edited.
const MIGRATIONS: &[(&str, &str)] = &[("initial", include_str!("../../migrations/0001_initial.sql"))];

#[derive(Clone)]
pub(crate) struct Store {
    /// One connection, so that writers queue here and not in SQLite's sleeping busy handler.
    writer: SqlitePool,
    readers: SqlitePool,
}

impl Store {
    pub async fn open(path: &Path) -> anyhow::Result<Self> {
        let failed = || format!("cannot open the store {}", path.display());
        // It holds jobs' variables. SQLite gives its side files the same mode.
        if !path.exists() {
            fs::File::options().write(true).create_new(true).mode(0o600).open(path).with_context(failed)?;
        }
        let options = SqliteConnectOptions::new()
            .filename(path)
            .journal_mode(SqliteJournalMode::Wal)
            // What is acknowledged must survive a power cut.
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(Duration::from_secs(30));
        let pool = |size| SqlitePoolOptions::new().max_connections(size).test_before_acquire(false);
        let writer = pool(1).connect_with(options.clone()).await.with_context(failed)?;
        let migrations = MIGRATIONS.iter().zip(1..).map(|((name, sql), version)| {
            Migration::new(version, (*name).into(), MigrationType::Simple, (*sql).into_sql_str(), false)
        });
        match Migrator::with_migrations(migrations.collect()).run(&writer).await {
            Err(MigrateError::VersionMissing(_)) => {
                anyhow::bail!("{} was written by a newer Runyard; upgrade this one to use it", path.display())
            }
            migrated => migrated.with_context(failed)?,
        }
        Ok(Self { writer, readers: pool(4).connect_lazy_with(options.read_only(true)) })
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    /// Tells this home's containers and images from those of another on the same engine.
    pub async fn installation(&self) -> anyhow::Result<String> {
        let sql = "INSERT INTO settings (name, value) VALUES ('installation', $1)
                   ON CONFLICT (name) DO UPDATE SET value = settings.value RETURNING value";
        let values: Vec<String> =
            sqlx::query_scalar(sql).bind(&crate::new_secret()[..12]).fetch_all(&self.writer).await?;
        values.into_iter().next().context("the installation's id was not stored")
    }

    pub async fn has_workspace(&self, name: &str) -> anyhow::Result<bool> {
        Ok(sqlx::query("SELECT 1 FROM workspaces WHERE name = $1")
            .bind(name)
            .fetch_optional(&self.readers)
            .await?
            .is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_store_from_a_newer_version_is_refused() {
        let (folder, store, _) = testing::store_with_a_run().await;
        let newer = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (999, '', 1, x'', 0)";
        sqlx::query(newer).execute(&store.writer).await.unwrap();
        let error = Store::open(&folder.path().join("runyard.db")).await.err().unwrap();
        assert!(error.to_string().contains("written by a newer Runyard"));
    }
}
