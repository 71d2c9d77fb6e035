//! Numbered migrations, written once for both databases.

use prost::Message;
use runyard_proto::{deployment::Kind, job_spec::Type};
use sqlx::{
    AssertSqlSafe, Connection, SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
    query, query_scalar,
};

use super::{DeploymentRecord, EndpointRecord, Store, StoreLocation};
use crate::{Result, StoreError, error::Context};

/// In order. A migration that has been released is never edited, and neither is [`FOR_POSTGRES`].
const MIGRATIONS: &[(&str, &str)] = &[
    ("initial", include_str!("../../migrations/0001_initial.sql")),
    (
        "workspaces",
        include_str!("../../migrations/0002_workspaces.sql"),
    ),
    (
        "children",
        include_str!("../../migrations/0003_children.sql"),
    ),
    ("team", include_str!("../../migrations/0004_team.sql")),
    (
        "fair_share",
        include_str!("../../migrations/0005_fair_share.sql"),
    ),
    ("search", include_str!("../../migrations/0006_search.sql")),
    (
        "services",
        include_str!("../../migrations/0007_services.sql"),
    ),
    ("trees", include_str!("../../migrations/0008_trees.sql")),
];
pub(super) const VERSION: i64 = MIGRATIONS.len() as i64;

pub(super) const SELECT_VERSION: &str = "SELECT COALESCE(MAX(version), 0) FROM _sqlx_migrations";

/// The collation makes text sort by its bytes, as in SQLite.
const FOR_POSTGRES: [(&str, &str); 4] = [
    (" BLOB", " BYTEA"),
    (" INTEGER", " BIGINT"),
    (" TEXT", " TEXT COLLATE \"C\""),
    (" WITHOUT ROWID", ""),
];

/// 0 if there is no schema yet. A schema that is newer than this program's is refused.
pub(super) async fn version(location: &StoreLocation) -> Result<i64> {
    let Some(mut connection) = location.connect_read_only().await? else {
        return Ok(0);
    };
    if location.is_postgres() {
        let encoding: String = query_scalar("SELECT current_setting('server_encoding')")
            .fetch_one(&mut connection)
            .await
            .with_context(|| format!("cannot read {location}"))?;
        if !["UTF8", "SQL_ASCII"].contains(&encoding.as_str()) {
            return Err(StoreError::refused(format!(
                "{location} has the encoding {encoding}, which cannot hold every text. \
                 Create it with ENCODING 'UTF8'"
            )));
        }
    }
    let find_table = match location {
        StoreLocation::Sqlite(_) => "SELECT 1 FROM sqlite_master WHERE name = '_sqlx_migrations'",
        StoreLocation::Postgres(_) => "SELECT 1 WHERE to_regclass('_sqlx_migrations') IS NOT NULL",
    };
    let read = async {
        match query(find_table).fetch_optional(&mut connection).await? {
            Some(_) => {
                query_scalar(SELECT_VERSION)
                    .fetch_one(&mut connection)
                    .await
            }
            None => Ok(0),
        }
    };
    let version = read
        .await
        .with_context(|| format!("cannot read {location}"))?;
    let _ = connection.close().await;
    if version > VERSION {
        return Err(StoreError::refused(format!(
            "{location} was written by a newer Runyard \
             (format {version}, and this one reads up to {VERSION}). \
             It is untouched; upgrade to use it"
        )));
    }
    Ok(version)
}

pub(super) async fn upgrade(store: &Store) -> Result<()> {
    let migrations = MIGRATIONS.iter().zip(1..).map(|((name, sql), version)| {
        let changes = if store.is_postgres {
            &FOR_POSTGRES[..]
        } else {
            &[]
        };
        let sql = changes
            .iter()
            .fold(sql.to_string(), |sql, (from, to)| sql.replace(from, to));
        Migration::new(
            version,
            (*name).into(),
            MigrationType::Simple,
            AssertSqlSafe(sql).into_sql_str(),
            false,
        )
    });
    Migrator::with_migrations(migrations.collect())
        .run(&store.writer)
        .await?;
    // A leader of the older version must write no more.
    query("UPDATE lease SET epoch = epoch + 1, holder = ''")
        .execute(&store.writer)
        .await?;
    Ok(())
}

/// The part of the upgrade from format 7 that SQL cannot do. There, a batch deployment whose
/// `error_threshold` showed as -1 had none stored.
pub(super) async fn fill_in_thresholds(store: &Store) -> Result<()> {
    for (workspace, stored) in store.endpoints().await? {
        let stored = EndpointRecord {
            sealed: None,
            ..stored
        };
        let mut record = stored.clone();
        let deployments = record.deployments.values_mut();
        for revision in deployments.flat_map(DeploymentRecord::revisions_mut) {
            if let Some(Kind::Batch(settings)) = &mut revision.deployment.kind
                && let Some(Type::Parallel(job)) = &mut revision.job.r#type
            {
                let threshold = settings.error_threshold.unwrap_or(u64::MAX);
                settings.error_threshold = Some(threshold);
                job.error_threshold = Some(threshold);
            }
        }
        if record != stored {
            let sql = "UPDATE endpoints SET record = $1 WHERE workspace = $2 AND name = $3";
            query(sql)
                .bind(record.encode_to_vec())
                .bind(workspace)
                .bind(record.endpoint.name)
                .execute(&store.writer)
                .await?;
        }
    }
    Ok(())
}
