//! Changing stored messages in place, for an upgrade that SQL cannot do.

use prost::Message;
use runyard_planner::Run;
use runyard_proto::{JobSpec, blob};
use sqlx::{AssertSqlSafe, query, query_as, raw_sql};

use super::{Store, rows, search};
use crate::Result;

#[derive(Clone, Copy)]
pub enum Records {
    Jobs,
    Assets,
    Publications,
    /// Where a parent's outputs lie.
    Places,
    Schedules,
    Computes,
    Datastores,
    Endpoints,
    Instances,
}

pub struct StoredRecord {
    pub key: String,
    pub workspace: String,
    /// Only for a job. Empty if runs of several users share the job.
    pub owner: String,
    pub bytes: Vec<u8>,
}

/// Where a kind of record is stored.
struct RecordColumn {
    table: &'static str,
    column: &'static str,
    /// An SQL expression that identifies a row.
    key: &'static str,
}

impl Records {
    pub const ALL: [Self; 9] = [
        Self::Jobs,
        Self::Assets,
        Self::Publications,
        Self::Places,
        Self::Schedules,
        Self::Computes,
        Self::Datastores,
        Self::Endpoints,
        Self::Instances,
    ];

    fn column(self) -> RecordColumn {
        const BY_NAME: &str = "workspace || ' ' || name";
        let at = |table, column, key| RecordColumn { table, column, key };
        match self {
            Self::Jobs => at("jobs", "spec", "hash"),
            Self::Assets => at("assets", "spec", "'' || id"),
            Self::Publications => at(
                "publications",
                "asset",
                "run || ' ' || attempt || ' ' || output",
            ),
            Self::Places => at("labels", "value", "run || ' ' || attempt || ' ' || kind"),
            Self::Schedules => at("schedules", "spec", BY_NAME),
            Self::Computes => at("computes", "spec", "name"),
            Self::Datastores => at("datastores", "spec", BY_NAME),
            Self::Endpoints => at("endpoints", "record", BY_NAME),
            Self::Instances => at("instances", "record", "name"),
        }
    }
}

impl Store {
    /// In order of key. Empty after the last page.
    pub async fn records_after(&self, kind: Records, after: &str) -> Result<Vec<StoredRecord>> {
        let RecordColumn { table, column, key } = kind.column();
        let workspace = match kind {
            Records::Computes => "''",
            Records::Publications | Records::Places => {
                "(SELECT workspace FROM runs WHERE id = run)"
            }
            _ => "workspace",
        };
        let only = if matches!(kind, Records::Places) {
            "AND kind = 'place'"
        } else {
            ""
        };
        let sql = match kind {
            // The one table that can be large, and whose rows workspaces share.
            Records::Jobs => "SELECT hash, workspace,
                        CASE WHEN MIN(owner) = MAX(owner) THEN MIN(owner) ELSE '' END, spec
                 FROM (SELECT * FROM jobs
                       WHERE hash > $1 AND EXISTS (SELECT 1 FROM runs WHERE job = hash)
                       ORDER BY hash LIMIT 500) page
                 JOIN runs ON job = hash GROUP BY hash, workspace, spec ORDER BY hash"
                .to_owned(),
            _ => format!(
                "SELECT {key}, {workspace}, '', {column} FROM {table}
                 WHERE {key} > $1 AND {column} IS NOT NULL {only} ORDER BY {key}"
            ),
        };
        let rows = query_as(AssertSqlSafe(sql))
            .bind(after)
            .fetch_all(&self.readers)
            .await?;
        Ok(rows
            .into_iter()
            .map(|(key, workspace, owner, bytes)| StoredRecord {
                key,
                workspace,
                owner,
                bytes,
            })
            .collect())
    }

    pub async fn replace_record(
        &self,
        kind: Records,
        old: &StoredRecord,
        bytes: &[u8],
    ) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        if matches!(kind, Records::Jobs) {
            let hash = blob::hash(bytes);
            let sql = "INSERT INTO jobs (hash, spec) VALUES ($1, $2) ON CONFLICT DO NOTHING";
            query(sql)
                .bind(&hash)
                .bind(bytes)
                .execute(&mut *transaction)
                .await?;
            // The search text is taken from the new job later, by `refresh_search_text`.
            let sql = "UPDATE runs SET job = $1, words = NULL WHERE job = $2 AND workspace = $3";
            query(sql)
                .bind(&hash)
                .bind(&old.key)
                .bind(&old.workspace)
                .execute(&mut *transaction)
                .await?;
        } else {
            let RecordColumn { table, column, key } = kind.column();
            let sql =
                format!("UPDATE {table} SET {column} = $1 WHERE {key} = $2 AND {column} = $3");
            query(AssertSqlSafe(sql))
                .bind(bytes)
                .bind(&old.key)
                .bind(&old.bytes)
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Fills in the searchable text of the runs whose job was replaced.
    async fn refresh_search_text(&self) -> Result<()> {
        let select = "SELECT owner, state, spec, (SELECT value FROM labels
                                                  WHERE run = id AND kind = 'tag'
                                                  AND labels.name = $1
                                                  ORDER BY attempt DESC LIMIT 1)
                      FROM runs JOIN jobs ON job = hash WHERE words IS NULL ORDER BY id LIMIT 1000";
        let update = "UPDATE runs SET title = column2, words = column3
                      FROM (VALUES ?) AS new WHERE id = column1 AND words IS NULL";
        loop {
            let runs = query_as::<_, (String, String, Vec<u8>, Option<Vec<u8>>)>(select)
                .bind(runyard_mlflow::NAME_TAG.as_bytes())
                .fetch_all(&self.readers)
                .await?;
            if runs.is_empty() {
                return Ok(());
            }
            let mut refreshed = Vec::new();
            for (owner, state, spec, name_tag) in runs {
                let run: Run = serde_json::from_str(&state)?;
                let mut job = JobSpec::decode(spec.as_slice())?;
                if let Some(name) = name_tag.and_then(|name| String::from_utf8(name).ok()) {
                    job.display_name = name;
                }
                let [title, words] =
                    search::text_cells(run.name.as_str(), &owner, run.compute.as_str(), &job);
                refreshed.push(vec![(run.id.0 as i64).into(), title, words]);
            }
            let mut transaction = self.writer.begin().await?;
            rows::execute(&mut transaction, update, &refreshed).await?;
            transaction.commit().await?;
        }
    }

    /// Writes the database anew, so that its free pages keep nothing of what was replaced. Then it
    /// removes the setting.
    pub async fn erase_old_content(&self, setting: &str) -> Result<()> {
        query("DELETE FROM jobs WHERE NOT EXISTS (SELECT 1 FROM runs WHERE job = hash)")
            .execute(&self.writer)
            .await?;
        self.refresh_search_text().await?;
        if self.is_postgres {
            let tables = Records::ALL.map(|kind| kind.column().table).join(", ");
            raw_sql(AssertSqlSafe(format!("VACUUM FULL runs, {tables}")))
                .execute(&self.writer)
                .await?;
        } else {
            raw_sql("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
                .execute(&self.writer)
                .await?;
        }
        query("DELETE FROM settings WHERE name = $1")
            .bind(setting)
            .execute(&self.writer)
            .await?;
        Ok(())
    }
}
