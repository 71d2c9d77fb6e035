//! Who may read each blob.

use std::collections::BTreeSet;

use sqlx::{AnyConnection, FromRow, query, query_as};

use super::{Store, rows};
use crate::Result;

#[derive(Clone)]
pub struct Grant {
    pub hash: String,
    /// A workspace's name, or one from [`user_grantee`] or [`node_grantee`].
    pub grantee: String,
    pub kept_until: i64,
}

/// Cannot clash with a workspace's name, which has no space.
pub fn user_grantee(user: &str) -> String {
    format!("user {user}")
}

pub fn node_grantee(node: &str) -> String {
    format!("node {node}")
}

fn decode((hash, grantee, kept_until): (String, String, i64)) -> Grant {
    Grant {
        hash,
        grantee,
        kept_until,
    }
}

/// Skips blobs that are not indexed.
pub(super) async fn add(
    connection: &mut AnyConnection,
    grantee: &str,
    hashes: &[String],
    kept_until: i64,
) -> sqlx::Result<()> {
    // Writers that lock rows in the same order cannot deadlock.
    let hashes: BTreeSet<_> = hashes.iter().collect();
    let rows: Vec<_> = hashes
        .into_iter()
        .map(|hash| vec![hash.as_str().into(), grantee.into(), kept_until.into()])
        .collect();
    let sql = "INSERT INTO blob_grants (hash, grantee, kept_until)
               SELECT column1, column2, column3 FROM (VALUES ?) AS new
               WHERE EXISTS (SELECT 1 FROM blobs WHERE hash = column1)
               ON CONFLICT (hash, grantee) DO UPDATE SET kept_until = excluded.kept_until";
    rows::execute(connection, sql, &rows).await
}

pub(super) async fn remove_all_of(
    connection: &mut AnyConnection,
    grantee: &str,
) -> sqlx::Result<()> {
    query("DELETE FROM blob_grants WHERE grantee = $1")
        .bind(grantee)
        .execute(connection)
        .await?;
    Ok(())
}

impl Store {
    /// Adds the grants, or changes how long they are kept.
    pub async fn grant_blobs(
        &self,
        grantee: &str,
        hashes: &[String],
        kept_until: i64,
    ) -> Result<()> {
        if hashes.is_empty() {
            return Ok(());
        }
        let mut transaction = self.begin().await?;
        add(&mut transaction, grantee, hashes, kept_until).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn grants_of(&self, hashes: &[String]) -> Result<Vec<Grant>> {
        let sql = "SELECT hash, grantee, kept_until FROM blob_grants WHERE hash IN (?)";
        let mut grants = Vec::new();
        for hashes in hashes.chunks(1024).map(rows::list) {
            for row in rows::fetch(&mut *self.readers.acquire().await?, sql, &hashes).await? {
                grants.push(decode(FromRow::from_row(&row)?));
            }
        }
        Ok(grants)
    }

    /// The expired grants of the blobs whose hashes lie from `first` to `last`.
    pub async fn expired_grants(&self, first: &str, last: &str, now: i64) -> Result<Vec<Grant>> {
        let sql = "SELECT hash, grantee, kept_until FROM blob_grants
                   WHERE hash >= $1 AND hash <= $2 AND kept_until < $3";
        let rows = query_as(sql)
            .bind(first)
            .bind(last)
            .bind(now)
            .fetch_all(&self.readers)
            .await?;
        Ok(rows.into_iter().map(decode).collect())
    }

    /// A grant that has been renewed since it was read stays.
    pub async fn remove_grants(&self, grants: &[Grant]) -> Result<()> {
        let mut transaction = self.begin().await?;
        let sql = "DELETE FROM blob_grants WHERE hash = $1 AND grantee = $2 AND kept_until = $3";
        for grant in grants {
            query(sql)
                .bind(&grant.hash)
                .bind(&grant.grantee)
                .bind(grant.kept_until)
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn workspaces_of_runs(&self, runs: &[u64]) -> Result<Vec<String>> {
        let ids: Vec<_> = runs.iter().map(|id| vec![(*id as i64).into()]).collect();
        let sql = "SELECT DISTINCT workspace FROM runs WHERE id IN (?)";
        let rows = rows::fetch(&mut *self.readers.acquire().await?, sql, &ids).await?;
        rows.iter()
            .map(|row| Ok(sqlx::Row::try_get(row, 0)?))
            .collect()
    }
}
