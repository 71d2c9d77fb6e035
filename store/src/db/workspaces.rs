//! Workspaces and their datastores.

use prost::Message;
use runyard_proto::{Datastore, Workspace};
use sqlx::{query, query_as, query_scalar};

use super::Store;
use crate::Result;

pub const DEFAULT_WORKSPACE: &str = "default";

impl Store {
    /// All workspaces, or the named one.
    pub async fn workspaces(&self, name: Option<&str>) -> Result<Vec<Workspace>> {
        let sql = "SELECT name, spec FROM workspaces WHERE $1 IS NULL OR name = $1 ORDER BY name";
        let rows: Vec<(String, Option<Vec<u8>>)> =
            query_as(sql).bind(name).fetch_all(&self.readers).await?;
        rows.into_iter()
            .map(|(name, spec)| {
                Ok(Workspace {
                    name,
                    ..Workspace::decode(&spec.unwrap_or_default()[..])?
                })
            })
            .collect()
    }

    pub async fn put_workspace(&self, workspace: &Workspace) -> Result<()> {
        let sql = "INSERT INTO workspaces (name, spec) VALUES ($1, $2)
                   ON CONFLICT (name) DO UPDATE SET spec = $2";
        let statement = query(sql)
            .bind(&workspace.name)
            .bind(workspace.encode_to_vec());
        self.write(statement).await?;
        Ok(())
    }

    /// Returns whether the workspace was empty, and so is deleted.
    pub async fn delete_workspace(&self, name: &str) -> Result<bool> {
        let mut transaction = self.begin().await?;
        let sql = "DELETE FROM tracked WHERE workspace = $1 AND kind = 'experiment'";
        query(sql).bind(name).execute(&mut *transaction).await?;
        super::grants::remove_all_of(&mut transaction, name).await?;
        // The other tables' foreign keys refuse this unless the workspace is empty.
        let deleted = query("DELETE FROM workspaces WHERE name = $1")
            .bind(name)
            .execute(&mut *transaction)
            .await;
        match deleted {
            Err(sqlx::Error::Database(error)) if error.is_foreign_key_violation() => Ok(false),
            Err(error) => Err(error.into()),
            Ok(_) => {
                transaction.commit().await?;
                Ok(true)
            }
        }
    }

    /// The datastores of one workspace, or of all, with their sealed credentials.
    pub async fn datastores(&self, workspace: Option<&str>) -> Result<Vec<Datastore>> {
        let sql = "SELECT spec FROM datastores WHERE $1 IS NULL OR workspace = $1 ORDER BY name";
        let rows: Vec<Vec<u8>> = query_scalar(sql)
            .bind(workspace)
            .fetch_all(&self.readers)
            .await?;
        rows.iter()
            .map(|spec| Ok(Datastore::decode(spec.as_slice())?))
            .collect()
    }

    pub async fn put_datastore(&self, workspace: &str, datastore: &Datastore) -> Result<()> {
        let sql = "INSERT INTO datastores (workspace, name, spec) VALUES ($1, $2, $3)
                   ON CONFLICT (workspace, name) DO UPDATE SET spec = $3";
        let statement = query(sql)
            .bind(workspace)
            .bind(&datastore.name)
            .bind(datastore.encode_to_vec());
        self.write(statement).await?;
        Ok(())
    }

    pub async fn delete_datastore(&self, workspace: &str, name: &str) -> Result<()> {
        let sql = "DELETE FROM datastores WHERE workspace = $1 AND name = $2";
        self.write(query(sql).bind(workspace).bind(name)).await?;
        Ok(())
    }
}
