//! Secrets, each with its sealed value.

use prost::Message;
use runyard_proto::Secret;
use sqlx::{query, query_as, query_scalar};

use super::Store;
use crate::Result;

impl Store {
    /// All of the workspace's secrets, or the named one, each with its sealed value.
    pub async fn secrets(
        &self,
        workspace: &str,
        name: Option<&str>,
    ) -> Result<Vec<(Secret, Vec<u8>)>> {
        let sql = "SELECT spec, sealed FROM secrets
                   WHERE workspace = $1 AND ($2 IS NULL OR name = $2) ORDER BY name";
        let rows: Vec<(Vec<u8>, Vec<u8>)> = query_as(sql)
            .bind(workspace)
            .bind(name)
            .fetch_all(&self.readers)
            .await?;
        rows.into_iter()
            .map(|(spec, sealed)| Ok((Secret::decode(&spec[..])?, sealed)))
            .collect()
    }

    pub async fn put_secret(&self, workspace: &str, secret: &Secret, sealed: &[u8]) -> Result<()> {
        let sql = "INSERT INTO secrets (workspace, name, spec, sealed) VALUES ($1, $2, $3, $4)
                   ON CONFLICT (workspace, name) DO UPDATE SET spec = $3, sealed = $4";
        let statement = query(sql)
            .bind(workspace)
            .bind(&secret.name)
            .bind(secret.encode_to_vec())
            .bind(sealed);
        self.write(statement).await?;
        Ok(())
    }

    pub async fn delete_secret(&self, workspace: &str, name: &str) -> Result<()> {
        let statement = query("DELETE FROM secrets WHERE workspace = $1 AND name = $2")
            .bind(workspace)
            .bind(name);
        self.write(statement).await?;
        Ok(())
    }

    /// Any one sealed value, against which a key can be checked.
    pub async fn something_sealed(&self) -> Result<Option<Vec<u8>>> {
        let sql = "SELECT sealed FROM secrets UNION ALL SELECT sealed FROM webhooks
                   UNION ALL SELECT sealed FROM endpoints WHERE sealed IS NOT NULL LIMIT 1";
        Ok(query_scalar(sql).fetch_optional(&self.readers).await?)
    }
}
