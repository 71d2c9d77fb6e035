//! Nodes' credentials and join tokens, of which only hashes are stored. Each goes with its node or
//! its compute.

use runyard_planner::{ComputeName, NodeName};
use runyard_proto::unix_millis;
use sqlx::{AnyConnection, query, query_as};

use super::Store;
use crate::Result;

#[derive(Clone, Debug, PartialEq)]
pub enum TokenOwner {
    Node(NodeName),
    /// Any machine that is to join this compute.
    Joining(ComputeName),
}

impl Store {
    pub async fn add_token(
        &self,
        hash: &str,
        owner: &TokenOwner,
        expires_at: Option<i64>,
    ) -> Result<()> {
        let mut transaction = self.begin().await?;
        query("DELETE FROM tokens WHERE expires_at <= $1")
            .bind(unix_millis())
            .execute(&mut *transaction)
            .await?;
        add(&mut transaction, hash, owner, expires_at).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn replace_credentials(&self, node: &NodeName, hash: &str) -> Result<()> {
        let mut transaction = self.begin().await?;
        query("DELETE FROM tokens WHERE node = $1")
            .bind(node.as_str())
            .execute(&mut *transaction)
            .await?;
        let owner = TokenOwner::Node(node.clone());
        add(&mut transaction, hash, &owner, None).await?;
        Ok(transaction.commit().await?)
    }

    /// Returns how many of them had not expired yet.
    pub async fn revoke_join_tokens(&self, compute: &str) -> Result<u64> {
        let sql =
            "DELETE FROM tokens WHERE compute = $1 AND (expires_at IS NULL OR expires_at > $2)";
        self.write(query(sql).bind(compute).bind(unix_millis()))
            .await
    }

    pub async fn find_token(&self, hash: &str) -> Result<Option<TokenOwner>> {
        find(&mut *self.readers.acquire().await?, hash).await
    }
}

pub(super) async fn add(
    connection: &mut AnyConnection,
    hash: &str,
    owner: &TokenOwner,
    expires_at: Option<i64>,
) -> Result<()> {
    let (sql, name) = match owner {
        TokenOwner::Node(node) => (
            "INSERT INTO tokens (hash, node, expires_at) VALUES ($1, $2, $3)",
            node.as_str(),
        ),
        TokenOwner::Joining(compute) => (
            "INSERT INTO tokens (hash, compute, expires_at) VALUES ($1, $2, $3)",
            compute.as_str(),
        ),
    };
    query(sql)
        .bind(hash)
        .bind(name)
        .bind(expires_at)
        .execute(connection)
        .await?;
    Ok(())
}

pub(super) async fn find(connection: &mut AnyConnection, hash: &str) -> Result<Option<TokenOwner>> {
    let sql = "SELECT node, compute FROM tokens
               WHERE hash = $1 AND (expires_at IS NULL OR expires_at > $2)";
    let row: Option<(Option<String>, Option<String>)> = query_as(sql)
        .bind(hash)
        .bind(unix_millis())
        .fetch_optional(connection)
        .await?;
    Ok(match row {
        Some((Some(node), _)) => Some(TokenOwner::Node(node.into())),
        Some((None, Some(compute))) => Some(TokenOwner::Joining(compute.into())),
        _ => None,
    })
}
