//! Everything durable but blobs: one set of queries, on SQLite or PostgreSQL.

/// SQL condition: the run is a user's work, as a job or through MLflow.
macro_rules! is_users_run {
    () => {
        "type NOT IN ('build', 'check', 'service', 'deleted')"
    };
}

/// SQL condition: the run is a job that a user submitted.
macro_rules! is_job {
    () => {
        concat!(is_users_run!(), " AND type <> 'mlflow'")
    };
}

mod assets;
mod audit;
mod blobs;
mod charges;
mod children;
mod copy;
mod deletion;
mod endpoints;
mod environments;
mod files;
mod grants;
mod instances;
mod labels;
mod lease;
mod location;
mod logs;
mod mlflow_entities;
mod node_files;
mod output_assets;
mod paths;
mod people;
mod places;
mod planner_state;
mod references;
mod results;
mod resume;
mod rewriting;
mod rows;
mod run_notes;
mod runs;
mod schedules;
mod schema;
mod search;
mod secrets;
mod series;
mod submissions;
mod tokens;
mod webhooks;
mod workspaces;

use std::sync::atomic::{AtomicU64, Ordering};

use sqlx::{Any, AnyPool, query, query_scalar};

pub use self::{
    assets::{AssetCreation, OnRepeat},
    blobs::IndexedBlob,
    charges::{Charge, Charged},
    children::{Copied, PastStep},
    endpoints::{DeploymentRecord, EndpointRecord, KeyHolder, Revision},
    environments::EnvironmentRecord,
    grants::{Grant, node_grantee, user_grantee},
    instances::InstanceRecord,
    labels::{AttemptMetadata, Labels},
    lease::{Lease, Peer},
    location::StoreLocation,
    logs::{LogKey, Segment, SegmentData},
    mlflow_entities::MlflowEntity,
    output_assets::Publication,
    paths::{Existing as ExistingFiles, Tree},
    places::{AssetAtPlace, Writer},
    planner_state::Batch,
    references::ManifestUsers,
    results::merge_ranks,
    rewriting::{Records, StoredRecord},
    run_notes::RunNotes,
    runs::{RunFilter, StoredRun},
    schedules::SCHEDULE_PROPERTY,
    search::{Condition, ExperimentCounts},
    series::{MetricCursor, MetricRow},
    submissions::{Existing, NewRun, Submissions},
    tokens::TokenOwner,
    webhooks::{Delivery, EVENTS},
    workspaces::DEFAULT_WORKSPACE,
};
use crate::{Result, StoreError, error::Context};

type Transaction = sqlx::Transaction<'static, Any>;

#[derive(Clone)]
pub struct Store {
    is_postgres: bool,
    /// For the planner and the lease, so that on PostgreSQL logs and metrics cannot crowd them out.
    urgent: AnyPool,
    writer: AnyPool,
    readers: AnyPool,
    /// The lease epoch that this handle holds. Writes fail once the lease has another epoch.
    epoch: i64,
}

impl Store {
    /// Creates or upgrades the schema. The store cannot write until it has [taken the
    /// lease](Self::take_lease).
    pub async fn open(location: &StoreLocation) -> Result<Self> {
        let version = schema::version(location).await?;
        let store = Self::connect(location)?;
        if version < schema::VERSION {
            location.create()?;
            schema::upgrade(&store)
                .await
                .with_context(|| format!("cannot set up {location}"))?;
        }
        schema::fill_in_thresholds(&store)
            .await
            .with_context(|| format!("cannot upgrade {location}"))?;
        Ok(store)
    }

    /// For reading beside a running scheduler, so it changes nothing.
    pub async fn open_as_it_is(location: &StoreLocation) -> Result<Self> {
        match schema::version(location).await? {
            schema::VERSION => Self::connect(location),
            0 => Err(StoreError::refused(format!(
                "{location} holds no data of Runyard's"
            ))),
            _ => Err(StoreError::refused(format!(
                "{location} has an older format; start this version's scheduler once to upgrade it"
            ))),
        }
    }

    /// Fails if a newer version wrote the store, which is left untouched.
    pub async fn exists(location: &StoreLocation) -> Result<bool> {
        Ok(schema::version(location).await? > 0)
    }

    /// Connects lazily to a store that has been opened before.
    pub fn connect(location: &StoreLocation) -> Result<Self> {
        let is_postgres = location.is_postgres();
        // SQLite's writers queue here, and not in its sleeping busy handler.
        let writer = location.pool(if is_postgres { 6 } else { 1 })?;
        let urgent = if is_postgres {
            location.pool(2)?
        } else {
            writer.clone()
        };
        let readers = location.pool(if is_postgres { 6 } else { 4 })?;
        Ok(Self {
            urgent,
            readers,
            writer,
            is_postgres,
            epoch: -1,
        })
    }

    /// Fails at once and with the cause, where a pool would wait.
    pub async fn check_reachable(&self, location: &StoreLocation) -> Result<()> {
        if self.urgent.size() == 0 && !Self::exists(location).await? {
            return Err(StoreError::unavailable(format!("{location} is empty")));
        }
        Ok(())
    }

    pub async fn has_this_format(&self) -> Result<bool> {
        let version: i64 = query_scalar(schema::SELECT_VERSION)
            .fetch_one(&self.urgent)
            .await?;
        Ok(version == schema::VERSION)
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.urgent.close().await;
        self.writer.close().await;
    }

    /// Stores `value` unless the setting exists, and returns the stored value. Needs no lease.
    pub async fn setting_or(&self, name: &str, value: &str) -> Result<String> {
        if let Some(value) = self.setting(name).await? {
            return Ok(value);
        }
        let sql = "INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING";
        query(sql)
            .bind(name)
            .bind(value)
            .execute(&self.writer)
            .await?;
        self.setting(name)
            .await?
            .ok_or_else(|| StoreError::unavailable(format!("the setting {name} was not stored")))
    }

    pub async fn setting(&self, name: &str) -> Result<Option<String>> {
        Ok(query_scalar("SELECT value FROM settings WHERE name = $1")
            .bind(name)
            .fetch_optional(&self.readers)
            .await?)
    }

    /// Runs one statement under the lease, and returns how many rows it changed.
    async fn write(
        &self,
        statement: sqlx::query::Query<'_, Any, sqlx::any::AnyArguments>,
    ) -> Result<u64> {
        let mut transaction = self.begin().await?;
        let changed = statement.execute(&mut *transaction).await?.rows_affected();
        transaction.commit().await?;
        Ok(changed)
    }

    pub async fn remove_setting(&self, name: &str) -> Result<()> {
        self.write(query("DELETE FROM settings WHERE name = $1").bind(name))
            .await?;
        Ok(())
    }

    pub async fn replace_setting(&self, name: &str, value: &str) -> Result<()> {
        let mut transaction = self.begin().await?;
        put_setting(&mut transaction, name, value).await?;
        Ok(transaction.commit().await?)
    }
}

/// The first of `count` sequence numbers, for records that do not come from an agent's spool. They
/// are microseconds, so they rise across restarts, and lie above every offset in a spool.
pub fn outside_sequence(count: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let now_micros = runyard_proto::unix_millis() as u64 * 1000;
    NEXT.fetch_max(now_micros, Ordering::Relaxed);
    NEXT.fetch_add(count as u64, Ordering::Relaxed)
}

async fn put_setting(
    connection: &mut sqlx::AnyConnection,
    name: &str,
    value: &str,
) -> sqlx::Result<()> {
    let sql = "INSERT INTO settings (name, value) VALUES ($1, $2)
               ON CONFLICT (name) DO UPDATE SET value = $2";
    query(sql)
        .bind(name)
        .bind(value)
        .execute(connection)
        .await?;
    Ok(())
}
