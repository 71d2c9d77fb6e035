//! The new runs of one commit. They are looked for and inserted together, since each statement is a round trip.

use std::collections::{BTreeMap, BTreeSet, HashMap, btree_map::Entry};

use prost::Message;
use runyard_planner::{Run, RunId, RunKind};
use runyard_proto::{JobSpec, RunType, blob};
use serde_json::to_string as json;
use sqlx::{AnyConnection, FromRow, query};

use super::{
    StoredRun, mlflow_entities,
    rows::{self, SqlValue},
    search,
};

#[derive(Clone)]
pub(crate) struct NewRun {
    pub workspace: String,
    pub owner: String,
    pub name: String,
    /// Without its name.
    pub job: JobSpec,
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
            warnings,
            parent,
            created_at,
            ..
        } = self;
        StoredRun {
            workspace,
            owner,
            job,
            warnings,
            created_at,
            state,
            parent,
            archived: false,
        }
    }
}

pub(crate) enum Existing {
    SameKey(RunId),
    SameName,
    /// It was deleted while the run was on its way.
    NoWorkspace,
}

#[derive(Default)]
pub(crate) struct Submissions {
    /// Each after its workspace. They hold what has been looked up, and what has been added.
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
    ) -> anyhow::Result<()> {
        let workspaces: BTreeSet<_> = runs
            .iter()
            .map(|run| &run.workspace)
            .filter(|it| *it != super::DEFAULT_WORKSPACE)
            .collect();
        for workspace in workspaces {
            let hold = match rows::is_postgres(connection) {
                true => "SELECT 1 FROM workspaces WHERE name = $1 FOR KEY SHARE",
                false => "SELECT 1 FROM workspaces WHERE name = $1",
            };
            if query(hold)
                .bind(workspace)
                .fetch_optional(&mut *connection)
                .await?
                .is_none()
            {
                self.deleted_workspaces.insert(workspace.clone());
            }
        }
        // A cross join keeps SQLite from making `runs` the outer loop.
        let sql = "WITH new AS (VALUES ?)
            SELECT id, workspace, name, idempotency_key FROM new CROSS JOIN runs WHERE workspace = column1 AND name = column2
            UNION ALL
            SELECT id, workspace, name, idempotency_key FROM new CROSS JOIN runs WHERE workspace = column1 AND idempotency_key = column3";
        let wanted = |run: &&NewRun| {
            vec![
                run.workspace.as_str().into(),
                run.name.as_str().into(),
                SqlValue::Text(run.idempotency_key.clone()),
            ]
        };
        for row in rows::fetch(
            connection,
            sql,
            &runs.iter().map(wanted).collect::<Vec<_>>(),
        )
        .await?
        {
            let (id, workspace, name, key): (i64, _, _, _) = FromRow::from_row(&row)?;
            self.note(RunId(id as u64), workspace, name, key);
        }
        Ok(())
    }

    fn note(&mut self, id: RunId, workspace: String, name: String, key: Option<String>) {
        self.by_key
            .extend(key.map(|key| ((workspace.clone(), key), id)));
        self.names.insert((workspace, name));
    }

    /// For a run that has been looked up.
    pub fn existing(&self, run: &NewRun) -> Option<Existing> {
        let same_key = run
            .idempotency_key
            .clone()
            .and_then(|key| self.by_key.get(&(run.workspace.clone(), key)));
        match same_key {
            _ if self.deleted_workspaces.contains(&run.workspace) => Some(Existing::NoWorkspace),
            Some(id) => Some(Existing::SameKey(*id)),
            None => self
                .names
                .contains(&(run.workspace.clone(), run.name.clone()))
                .then_some(Existing::SameName),
        }
    }

    pub fn add(&mut self, id: RunId, run: NewRun) {
        self.note(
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

    /// `decided` is in order of id. A run that is not in it is an MLflow client's, of which the planner knows nothing.
    pub(super) async fn insert(
        &self,
        connection: &mut AnyConnection,
        decided: &[Run],
    ) -> anyhow::Result<()> {
        let (mut experiments, mut jobs, mut runs) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for (id, run) in &self.added {
            let (of, record) = match decided.binary_search_by_key(id, |it| it.id) {
                Ok(at) => (run.job.listed_type(), &decided[at]),
                Err(_) => (
                    RunType::Mlflow,
                    &Run::new(*id, run.name.as_str().into(), "".into(), RunKind::Mlflow),
                ),
            };
            let (state, ended_at) = (json(record)?, record.end.as_ref().map(|end| end.at.0));
            let (workspace, name) = (&run.workspace, &run.job.experiment_name);
            if let Entry::Vacant(unknown) = experiments.entry((workspace, name)) {
                unknown
                    .insert(mlflow_entities::ensure_experiment(connection, workspace, name).await?);
            }
            let (spec, experiment) = (run.job.encode_to_vec(), &experiments[&(workspace, name)]);
            let (hash, warnings) = (blob::hash(&spec), json(&run.warnings)?);
            let texts = [
                workspace,
                &run.owner,
                &run.name,
                of.name(),
                &hash,
                &warnings,
                &state,
                experiment,
                &run.parent,
            ];
            let rest = [
                SqlValue::Text(run.idempotency_key.clone()),
                run.created_at.into(),
                SqlValue::Number(ended_at),
            ];
            let words =
                search::text_cells(&run.name, &run.owner, record.compute.as_str(), &run.job);
            let rest = rest
                .into_iter()
                .chain(search::state_cells(record))
                .chain(words);
            runs.push(
                [(id.0 as i64).into()]
                    .into_iter()
                    .chain(texts.map(SqlValue::from))
                    .chain(rest)
                    .collect(),
            );
            jobs.insert(
                hash.clone(),
                vec![hash.as_str().into(), SqlValue::Bytes(Some(spec))],
            );
        }
        let sql = match rows::is_postgres(connection) {
            // Unlike doing nothing, this locks a row that the deletion of its last run is about to take.
            true => {
                "INSERT INTO jobs (hash, spec) VALUES ? ON CONFLICT (hash) DO UPDATE SET hash = excluded.hash"
            }
            // There, that would check the key of every run of the job.
            false => "INSERT INTO jobs (hash, spec) VALUES ? ON CONFLICT DO NOTHING",
        };
        rows::execute(connection, sql, &jobs.into_values().collect::<Vec<_>>()).await?;
        let sql = "INSERT INTO runs (id, workspace, owner, name, type, job, warnings, state, experiment, parent,
                                     idempotency_key, created_at, ended_at, status, last_attempt, title, words) VALUES ?";
        Ok(rows::execute(connection, sql, &runs).await?)
    }
}
