//! The new runs of one commit. They are looked for and inserted together, since each statement is a
//! round trip.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, HashMap, btree_map::Entry},
};

use prost::Message;
use runyard_planner::{Run, RunId, RunKind};
use runyard_proto::{JobSpec, RunType, blob};
use serde_json::to_string as json;
use sqlx::{AnyConnection, FromRow, query};

use super::{
    RunNotes, StoredRun, mlflow_entities,
    rows::{self, SqlValue},
    search,
};
use crate::Result;

const INSERT_RUNS: &str =
    "INSERT INTO runs (id, workspace, owner, name, type, job, warnings, state,
    experiment, parent, idempotency_key, created_at, ended_at, status, last_attempt, title, words)
    VALUES ?";

#[derive(Clone)]
pub struct NewRun {
    pub workspace: String,
    pub owner: String,
    pub name: String,
    /// Without its name.
    pub job: JobSpec,
    pub notes: RunNotes,
    pub idempotency_key: Option<String>,
    pub warnings: Vec<String>,
    pub parent: String,
    pub created_at: i64,
}

impl NewRun {
    pub fn with_state(self, state: Run) -> StoredRun {
        let Self {
            workspace,
            owner,
            job,
            notes,
            warnings,
            parent,
            created_at,
            ..
        } = self;
        StoredRun {
            workspace,
            owner,
            job,
            notes,
            warnings,
            created_at,
            state,
            parent,
            archived: false,
        }
    }

    /// The values for [`INSERT_RUNS`].
    fn row(
        &self,
        state: &Run,
        run_type: RunType,
        job_hash: &str,
        experiment: &str,
    ) -> Result<Vec<SqlValue>> {
        let ended_at = state.end.as_ref().map(|end| end.at.0);
        let [status, last_attempt] = search::state_cells(state);
        let [title, words] =
            search::text_cells(&self.name, &self.owner, state.compute.as_str(), &self.job);
        Ok(vec![
            (state.id.0 as i64).into(),
            self.workspace.as_str().into(),
            self.owner.as_str().into(),
            self.name.as_str().into(),
            run_type.name().into(),
            job_hash.into(),
            SqlValue::Text(Some(json(&self.warnings)?)),
            SqlValue::Text(Some(json(state)?)),
            experiment.into(),
            self.parent.as_str().into(),
            SqlValue::Text(self.idempotency_key.clone()),
            self.created_at.into(),
            SqlValue::Number(ended_at),
            status,
            last_attempt,
            title,
            words,
        ])
    }
}

pub enum Existing {
    SameKey(RunId),
    SameName,
    /// The workspace was deleted while the run was being submitted.
    NoWorkspace,
}

#[derive(Default)]
pub struct Submissions {
    /// `by_key` and `names` are keyed by workspace first. They hold the runs that were looked up or
    /// added.
    by_key: HashMap<(String, String), RunId>,
    names: BTreeSet<(String, String)>,
    deleted_workspaces: BTreeSet<String>,
    added: BTreeMap<RunId, NewRun>,
}

impl Submissions {
    pub(super) async fn look_up(
        &mut self,
        connection: &mut AnyConnection,
        runs: &[&NewRun],
    ) -> Result<()> {
        let workspaces: BTreeSet<_> = runs
            .iter()
            .map(|run| &run.workspace)
            .filter(|workspace| *workspace != super::DEFAULT_WORKSPACE)
            .collect();
        for workspace in workspaces {
            let sql = if rows::is_postgres(connection) {
                "SELECT 1 FROM workspaces WHERE name = $1 FOR KEY SHARE"
            } else {
                "SELECT 1 FROM workspaces WHERE name = $1"
            };
            let found = query(sql)
                .bind(workspace)
                .fetch_optional(&mut *connection)
                .await?;
            if found.is_none() {
                self.deleted_workspaces.insert(workspace.clone());
            }
        }

        // A cross join keeps SQLite from making `runs` the outer loop.
        let sql = "WITH new AS (VALUES ?)
            SELECT id, workspace, name, idempotency_key FROM new CROSS JOIN runs
            WHERE workspace = column1 AND name = column2
            UNION ALL
            SELECT id, workspace, name, idempotency_key FROM new CROSS JOIN runs
            WHERE workspace = column1 AND idempotency_key = column3";
        let wanted = |run: &&NewRun| {
            vec![
                run.workspace.as_str().into(),
                run.name.as_str().into(),
                SqlValue::Text(run.idempotency_key.clone()),
            ]
        };
        let wanted: Vec<_> = runs.iter().map(wanted).collect();
        for row in rows::fetch(connection, sql, &wanted).await? {
            let (id, workspace, name, key): (i64, _, _, _) = FromRow::from_row(&row)?;
            self.remember(RunId(id as u64), workspace, name, key);
        }
        Ok(())
    }

    fn remember(&mut self, id: RunId, workspace: String, name: String, key: Option<String>) {
        if let Some(key) = key {
            self.by_key.insert((workspace.clone(), key), id);
        }
        self.names.insert((workspace, name));
    }

    /// `run` must have been looked up.
    pub fn existing(&self, run: &NewRun) -> Option<Existing> {
        if self.deleted_workspaces.contains(&run.workspace) {
            return Some(Existing::NoWorkspace);
        }
        if let Some(key) = &run.idempotency_key
            && let Some(id) = self.by_key.get(&(run.workspace.clone(), key.clone()))
        {
            return Some(Existing::SameKey(*id));
        }
        let name = (run.workspace.clone(), run.name.clone());
        self.names.contains(&name).then_some(Existing::SameName)
    }

    pub fn add(&mut self, id: RunId, run: NewRun) {
        self.remember(
            id,
            run.workspace.clone(),
            run.name.clone(),
            run.idempotency_key.clone(),
        );
        self.added.insert(id, run);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.added.is_empty()
    }

    pub(super) fn contains(&self, id: RunId) -> bool {
        self.added.contains_key(&id)
    }

    /// `decided` is in order of id. A run that is not in it is an MLflow client's, of which the
    /// planner knows nothing.
    pub(super) async fn insert(
        &self,
        connection: &mut AnyConnection,
        decided: &[Run],
    ) -> Result<()> {
        let mut experiments = BTreeMap::new();
        let mut jobs = BTreeMap::new();
        let mut runs = Vec::new();
        for (id, run) in &self.added {
            let (run_type, state) = match decided.binary_search_by_key(id, |state| state.id) {
                Ok(index) => (run.job.listed_type(), &decided[index]),
                Err(_) => (
                    RunType::Mlflow,
                    &Run::new(*id, run.name.as_str().into(), "".into(), RunKind::Mlflow),
                ),
            };
            let workspace = &run.workspace;
            let name = &run.job.experiment_name;
            let experiment = match experiments.entry((workspace, name)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => {
                    let id =
                        mlflow_entities::ensure_experiment(connection, workspace, name).await?;
                    unknown.insert(id)
                }
            };
            let mut job = Cow::Borrowed(&run.job);
            run.notes.put_into(&mut job);
            let spec = job.encode_to_vec();
            let hash = blob::hash(&spec);
            runs.push(run.row(state, run_type, &hash, experiment)?);
            let job = vec![hash.as_str().into(), SqlValue::Bytes(Some(spec))];
            jobs.insert(hash, job);
        }

        let sql = if rows::is_postgres(connection) {
            // Unlike `DO NOTHING`, this locks a job that the deletion of its last run is about to
            // remove.
            "INSERT INTO jobs (hash, spec) VALUES ?
             ON CONFLICT (hash) DO UPDATE SET hash = excluded.hash"
        } else {
            // On SQLite, an update would check the foreign key of every run of the job.
            "INSERT INTO jobs (hash, spec) VALUES ? ON CONFLICT DO NOTHING"
        };
        let rows: Vec<_> = jobs.into_values().collect();
        rows::execute(connection, sql, &rows).await?;
        Ok(rows::execute(connection, INSERT_RUNS, &runs).await?)
    }
}
