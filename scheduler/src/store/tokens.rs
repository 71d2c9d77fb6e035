//! Tokens, of which only hashes are stored.

use runyard_planner::NodeName;

use super::Store;
use crate::auth::Caller;

impl Store {
    /// The token in the home's `token` file. Replacing that file revokes the old one.
    pub async fn set_local_token(&self, user: &str, hash: &str) -> anyhow::Result<()> {
        let mut transaction = self.writer.begin().await?;
        sqlx::query("INSERT INTO users (name) VALUES ($1) ON CONFLICT DO NOTHING")
            .bind(user)
            .execute(&mut *transaction)
            .await?;
        sqlx::query("DELETE FROM tokens WHERE user_name IS NOT NULL").execute(&mut *transaction).await?;
        sqlx::query("INSERT INTO tokens (hash, user_name) VALUES ($1, $2)")
            .bind(hash)
            .bind(user)
            .execute(&mut *transaction)
            .await?;
        Ok(transaction.commit().await?)
    }

    /// It goes with the node's row.
    pub async fn add_node_token(&self, node: &NodeName, hash: &str) -> anyhow::Result<()> {
        sqlx::query("INSERT INTO tokens (hash, node) VALUES ($1, $2)")
            .bind(hash)
            .bind(node.as_str())
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn find_token(&self, hash: &str) -> anyhow::Result<Option<Caller>> {
        let row: Option<(Option<String>, Option<String>)> =
            sqlx::query_as("SELECT user_name, node FROM tokens WHERE hash = $1")
                .bind(hash)
                .fetch_optional(&self.readers)
                .await?;
        Ok(row.and_then(|(user, node)| user.map(Caller::User).or(node.map(|node| Caller::Node(node.into())))))
    }
}
