//! What only MLflow knows of, kept as its own JSON.

use runyard_planner::RunId;
use serde_json::Value;
use sqlx::{AnyConnection, query, query_scalar};

use super::{Store, rows};
use crate::Result;

#[derive(Clone, Copy)]
pub enum MlflowEntity {
    Experiment,
    /// By name. A model that was made as an asset has none until MLflow changes it.
    RegisteredModel,
    LoggedModel,
    /// Its id starts with its logged model's.
    ModelMetric,
}

impl MlflowEntity {
    fn name(self) -> &'static str {
        match self {
            Self::Experiment => "experiment",
            Self::RegisteredModel => "registered_model",
            Self::LoggedModel => "logged_model",
            Self::ModelMetric => "model_metric",
        }
    }
}

/// Returns the experiment's id.
pub(super) async fn ensure_experiment(
    connection: &mut AnyConnection,
    workspace: &str,
    name: &str,
) -> sqlx::Result<String> {
    let id = runyard_mlflow::experiment_id(name);
    let body = runyard_mlflow::new_experiment(name).to_string();
    let sql = "INSERT INTO tracked (workspace, kind, id, body) VALUES ($1, 'experiment', $2, $3)
               ON CONFLICT DO NOTHING";
    query(sql)
        .bind(workspace)
        .bind(&id)
        .bind(body)
        .execute(connection)
        .await?;
    Ok(id)
}

fn decode(bodies: Vec<String>) -> Result<Vec<Value>> {
    bodies
        .iter()
        .map(|body| Ok(serde_json::from_str(body)?))
        .collect()
}

impl Store {
    pub async fn tracked(
        &self,
        workspace: &str,
        kind: MlflowEntity,
        id: &str,
    ) -> Result<Option<Value>> {
        let sql = "SELECT body FROM tracked WHERE workspace = $1 AND kind = $2 AND id = $3";
        let bodies = query_scalar(sql)
            .bind(workspace)
            .bind(kind.name())
            .bind(id)
            .fetch_all(&self.readers)
            .await?;
        Ok(decode(bodies)?.pop())
    }

    /// The entities whose id starts with `start`, by id. Ids are ASCII, and so sort before `~~`.
    pub async fn all_tracked(
        &self,
        workspace: &str,
        kind: MlflowEntity,
        start: &str,
    ) -> Result<Vec<Value>> {
        let sql = "SELECT body FROM tracked
                   WHERE workspace = $1 AND kind = $2 AND id >= $3 AND id < $3 || '~~' ORDER BY id";
        let bodies = query_scalar(sql)
            .bind(workspace)
            .bind(kind.name())
            .bind(start)
            .fetch_all(&self.readers)
            .await?;
        decode(bodies)
    }

    pub async fn logged_models_of(&self, run: RunId) -> Result<Vec<Value>> {
        let sql = "SELECT body FROM tracked WHERE run = $1 AND kind = 'logged_model'";
        let bodies = query_scalar(sql)
            .bind(run.0 as i64)
            .fetch_all(&self.readers)
            .await?;
        decode(bodies)
    }

    /// The entity is deleted with `run`. A later write does not change its run.
    pub async fn put_tracked(
        &self,
        workspace: &str,
        kind: MlflowEntity,
        id: &str,
        run: Option<RunId>,
        body: &Value,
    ) -> Result<()> {
        let sql = "INSERT INTO tracked (workspace, kind, id, run, body) VALUES ($1, $2, $3, $4, $5)
                   ON CONFLICT (workspace, kind, id) DO UPDATE SET body = $5";
        let insert = query(sql)
            .bind(workspace)
            .bind(kind.name())
            .bind(id)
            .bind(run.map(|run| run.0 as i64))
            .bind(body.to_string());
        self.write(insert).await?;
        Ok(())
    }

    /// `all` holds ids and bodies. An entity that exists already stays as it is.
    pub async fn add_all_tracked(
        &self,
        workspace: &str,
        kind: MlflowEntity,
        run: RunId,
        all: Vec<(String, Value)>,
    ) -> Result<()> {
        let row = |(id, body): &(String, Value)| {
            vec![
                workspace.into(),
                kind.name().into(),
                id.as_str().into(),
                (run.0 as i64).into(),
                body.to_string().as_str().into(),
            ]
        };
        let sql =
            "INSERT INTO tracked (workspace, kind, id, run, body) VALUES ? ON CONFLICT DO NOTHING";
        let mut transaction = self.begin().await?;
        let rows: Vec<_> = all.iter().map(row).collect();
        rows::execute(&mut transaction, sql, &rows).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn remove_tracked(
        &self,
        workspace: &str,
        kind: MlflowEntity,
        id: &str,
    ) -> Result<()> {
        let sql = "DELETE FROM tracked WHERE workspace = $1 AND kind = $2 AND id = $3";
        self.write(query(sql).bind(workspace).bind(kind.name()).bind(id))
            .await?;
        Ok(())
    }
}
