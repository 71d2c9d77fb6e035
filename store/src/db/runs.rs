//! Reading runs.

use futures::TryStreamExt;
use prost::Message;
use runyard_planner::{Run, RunId};
use runyard_proto::{AttemptId, JobSpec, Layout, MAX_MESSAGE_BYTES, RunType};
use sqlx::{Row, any::AnyRow, query};

use super::{RunNotes, Store, rows};
use crate::{Result, StoreError};

const ROOM_FOR_REASONS: usize = 16 << 10;

#[derive(Clone)]
pub struct StoredRun {
    pub workspace: String,
    pub owner: String,
    pub job: JobSpec,
    pub notes: RunNotes,
    pub warnings: Vec<String>,
    pub created_at: i64,
    pub state: Run,
    pub parent: String,
    pub archived: bool,
}

pub struct RunFilter<'a> {
    /// Unspecified means every type of job. Ignored if there is a parent.
    pub of: RunType,
    pub parent: &'a str,
    pub archived_too: bool,
}

macro_rules! select_runs {
    ($($rest:expr),+) => {
        concat!(
            "SELECT workspace, owner, spec, warnings, created_at, state, parent, archived
             FROM runs JOIN jobs ON job = hash ",
            $($rest),+
        )
    };
}

fn decode(row: AnyRow) -> Result<StoredRun> {
    decode_with(&row, serde_json::from_str(row.try_get("state")?)?)
}

fn decode_with(row: &AnyRow, state: Run) -> Result<StoredRun> {
    let mut job = JobSpec::decode(row.try_get::<&[u8], _>("spec")?)?;
    let notes = RunNotes::take_from(&mut job);
    Ok(StoredRun {
        workspace: row.try_get("workspace")?,
        owner: row.try_get("owner")?,
        job,
        notes,
        warnings: serde_json::from_str(row.try_get("warnings")?)?,
        created_at: row.try_get("created_at")?,
        parent: row.try_get("parent")?,
        archived: row.try_get::<i64, _>("archived")? != 0,
        state,
    })
}

/// Loads the runs of `states`, which must be in order of id, without reading their stored states.
pub(super) async fn with_states(
    connection: &mut sqlx::AnyConnection,
    states: Vec<&Run>,
) -> Result<Vec<StoredRun>> {
    let ids: Vec<_> = states
        .iter()
        .map(|run| vec![(run.id.0 as i64).into()])
        .collect();
    let sql = "SELECT workspace, owner, spec, warnings, created_at, parent, archived
               FROM runs JOIN jobs ON job = hash
               WHERE id IN (?) ORDER BY id";
    let found = rows::fetch(connection, sql, &ids).await?;
    if found.len() != states.len() {
        return Err(StoreError::unavailable(
            "a run of the planner's is not in the store",
        ));
    }
    found
        .iter()
        .zip(states)
        .map(|(row, state)| decode_with(row, state.clone()))
        .collect()
}

impl StoredRun {
    pub fn layout(&self) -> Layout {
        match self.job.command() {
            Some(command) if self.state.request().is_some() => command.layout(),
            _ => Layout::default(),
        }
    }

    /// The last attempt, or attempt 1 if there has been none.
    pub fn last_attempt(&self) -> AttemptId {
        AttemptId::new(self.state.id.0, self.state.attempts.len().max(1) as u32)
    }

    /// The name of the run that was submitted: its own, unless it is a child.
    pub fn root(&self) -> &str {
        if self.state.child_of.is_some()
            && let Some(root) = self.job.properties.get(runyard_mlflow::ROOT_TAG)
        {
            return root;
        }
        self.state.name.as_str()
    }
}

impl Store {
    pub async fn run(&self, id: RunId) -> Result<StoredRun> {
        let row = query(select_runs!("WHERE id = $1"))
            .bind(id.0 as i64)
            .fetch_optional(&self.readers)
            .await?;
        let missing = || StoreError::unavailable(format!("run {} is not in the store", id.0));
        decode(row.ok_or_else(missing)?)
    }

    pub async fn find_run(&self, workspace: &str, name: &str) -> Result<Option<StoredRun>> {
        let sql = select_runs!("WHERE workspace = $1 AND name = $2 AND type <> 'deleted'");
        let row = query(sql)
            .bind(workspace)
            .bind(name)
            .fetch_optional(&self.readers)
            .await?;
        row.map(decode).transpose()
    }

    /// `None` if the run has been deleted.
    pub async fn kept_run(&self, id: RunId) -> Result<Option<StoredRun>> {
        let sql = select_runs!("WHERE id = $1 AND type <> 'deleted'");
        let row = query(sql)
            .bind(id.0 as i64)
            .fetch_optional(&self.readers)
            .await?;
        row.map(decode).transpose()
    }

    /// The parent's trials, steps or workers, oldest first. Not the runs that a script has nested
    /// in it.
    pub async fn children(&self, parent: &StoredRun) -> Result<Vec<RunId>> {
        let sql =
            "SELECT id FROM runs WHERE workspace = $1 AND parent = $2 AND parent <> '' AND id > $3
                   AND type NOT IN ('mlflow', 'deleted') ORDER BY id";
        let query = sqlx::query_scalar(sql)
            .bind(&parent.workspace)
            .bind(parent.state.name.as_str())
            .bind(parent.state.id.0 as i64);
        let ids: Vec<i64> = query.fetch_all(&self.readers).await?;
        Ok(ids.into_iter().map(|id| RunId(id as u64)).collect())
    }

    /// Newest first, as many as fit in a message, and whether there may be more.
    pub async fn list_runs(
        &self,
        workspace: &str,
        filter: RunFilter<'_>,
        before: i64,
        limit: u32,
    ) -> Result<(Vec<StoredRun>, bool)> {
        macro_rules! page {
            ($($condition:expr),+) => {
                query(select_runs!(
                    "WHERE workspace = $1 AND archived <= $2 AND id < $3 AND ",
                    $($condition),+,
                    " ORDER BY id DESC LIMIT $4"
                ))
                    .bind(workspace)
                    .bind(i64::from(filter.archived_too))
                    .bind(before)
                    .bind(i64::from(limit))
            };
        }
        let query = match filter.parent {
            "" if filter.of == RunType::Unspecified => page!("parent = '' AND ", is_job!()),
            "" => page!("parent = '' AND type = $5").bind(filter.of.name()),
            parent => page!("parent = $5 AND parent <> '' AND type <> 'deleted'").bind(parent),
        };
        let mut rows = query.fetch(&self.readers);
        let mut runs = Vec::new();
        let mut bytes = 0;
        while let Some(row) = rows.try_next().await? {
            let run = decode(row)?;
            bytes += run.job.encoded_len()
                + run.warnings.iter().map(String::len).sum::<usize>()
                + ROOM_FOR_REASONS;
            runs.push(run);
            if bytes > MAX_MESSAGE_BYTES / 2 {
                return Ok((runs, true));
            }
        }
        let may_have_more = runs.len() == limit as usize;
        Ok((runs, may_have_more))
    }

    /// Some of the experiment's runs that come after `after`, by id. Empty after the last page.
    pub async fn runs_in_experiment(
        &self,
        workspace: &str,
        experiment: &str,
        after: RunId,
    ) -> Result<Vec<StoredRun>> {
        let sql = select_runs!(
            "WHERE experiment = $1 AND workspace = $2 AND id > $3 AND ",
            is_users_run!(),
            " ORDER BY id LIMIT 256"
        );
        let rows = query(sql)
            .bind(experiment)
            .bind(workspace)
            .bind(after.0 as i64)
            .fetch_all(&self.readers)
            .await?;
        rows.into_iter().map(decode).collect()
    }

    pub async fn run_owners(&self, workspace: &str, experiment: &str) -> Result<Vec<String>> {
        let sql = "SELECT DISTINCT owner FROM runs
                   WHERE experiment = $1 AND workspace = $2 AND type <> 'deleted'";
        Ok(sqlx::query_scalar(sql)
            .bind(experiment)
            .bind(workspace)
            .fetch_all(&self.readers)
            .await?)
    }

    pub async fn archive_run(&self, id: RunId, archived: bool) -> Result<()> {
        let statement = query("UPDATE runs SET archived = $1 WHERE id = $2")
            .bind(i64::from(archived))
            .bind(id.0 as i64);
        self.write(statement).await?;
        Ok(())
    }

    pub async fn archive_experiment(
        &self,
        workspace: &str,
        experiment: &str,
        archived: bool,
    ) -> Result<()> {
        // Rows are locked in the planner's order, or the two could deadlock.
        let locking = if self.is_postgres {
            "FOR NO KEY UPDATE"
        } else {
            ""
        };
        let sql = format!(
            "UPDATE runs SET archived = $1 WHERE id IN
             (SELECT id FROM runs
              WHERE experiment = $2 AND workspace = $3 AND type <> 'build' ORDER BY id {locking})"
        );
        let statement = query(sqlx::AssertSqlSafe(sql))
            .bind(i64::from(archived))
            .bind(experiment)
            .bind(workspace);
        self.write(statement).await?;
        Ok(())
    }

    /// Stores the state of a run that an MLflow client made. Its retention counts from now,
    /// whatever time the client gives.
    pub async fn put_mlflow_state(&self, run: &Run) -> Result<()> {
        let sql = "UPDATE runs SET state = $1, ended_at = $2, status = $3
                   WHERE id = $4 AND type = 'mlflow'";
        let update = query(sql)
            .bind(serde_json::to_string(run)?)
            .bind(run.end.as_ref().map(|_| runyard_proto::unix_millis()))
            .bind(run.status() as i64)
            .bind(run.id.0 as i64);
        self.write(update).await?;
        Ok(())
    }
}
