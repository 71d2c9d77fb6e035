//! The index of blobs.

use std::collections::HashMap;

use sqlx::{AnyConnection, FromRow, query_as};

use super::{Store, grants, rows};
use crate::Result;

const PAGE_ROWS: i64 = 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct IndexedBlob {
    pub hash: String,
    pub size: u64,
    pub kept_until: i64,
}

fn decode((hash, size, kept_until): (String, i64, i64)) -> IndexedBlob {
    IndexedBlob {
        hash,
        size: size as u64,
        kept_until,
    }
}

/// Lets the next collection delete these blobs, if nothing refers to them by then.
pub(super) async fn expire(connection: &mut AnyConnection, hashes: &[String]) -> sqlx::Result<()> {
    // A locked row is of a blob that is being uploaded, and waiting for it could deadlock.
    let sql = if rows::is_postgres(connection) {
        "UPDATE blobs SET kept_until = 0
         WHERE hash IN (SELECT hash FROM blobs WHERE hash IN (?) FOR NO KEY UPDATE SKIP LOCKED)"
    } else {
        "UPDATE blobs SET kept_until = 0 WHERE hash IN (?)"
    };
    rows::execute(connection, sql, &rows::list(hashes)).await
}

impl Store {
    pub async fn expire_blobs(&self, hashes: &[String]) -> Result<()> {
        let mut transaction = self.begin().await?;
        expire(&mut transaction, hashes).await?;
        Ok(transaction.commit().await?)
    }

    /// Adds the blobs, or changes how long they are kept. A `grantee` may read them for as long.
    pub async fn index_blobs(
        &self,
        mut blobs: Vec<IndexedBlob>,
        grantee: Option<&str>,
    ) -> Result<()> {
        // Writers that lock rows in the same order cannot deadlock.
        blobs.sort_by(|a, b| a.hash.cmp(&b.hash));
        blobs.dedup_by(|a, b| a.hash == b.hash);
        let row = |blob: &IndexedBlob| {
            vec![
                blob.hash.as_str().into(),
                (blob.size as i64).into(),
                blob.kept_until.into(),
            ]
        };
        let sql = "INSERT INTO blobs (hash, size, kept_until) VALUES ?
                   ON CONFLICT (hash) DO UPDATE SET kept_until = excluded.kept_until";
        let mut transaction = self.begin().await?;
        let rows: Vec<_> = blobs.iter().map(row).collect();
        rows::execute(&mut transaction, sql, &rows).await?;
        if let Some(grantee) = grantee
            && let Some(kept_until) = blobs.iter().map(|blob| blob.kept_until).max()
        {
            let hashes: Vec<_> = blobs.into_iter().map(|blob| blob.hash).collect();
            grants::add(&mut transaction, grantee, &hashes, kept_until).await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn unindex_blobs(&self, hashes: &[String]) -> Result<()> {
        let mut transaction = self.begin().await?;
        let sql = "DELETE FROM blobs WHERE hash IN (?)";
        rows::execute(&mut transaction, sql, &rows::list(hashes)).await?;
        Ok(transaction.commit().await?)
    }

    /// The blobs that are indexed, by hash.
    pub async fn find_blobs(&self, hashes: &[String]) -> Result<HashMap<String, IndexedBlob>> {
        if hashes.is_empty() {
            return Ok(HashMap::new());
        }
        let sql = "SELECT hash, size, kept_until FROM blobs WHERE hash IN (?)";
        let mut connection = self.readers.acquire().await?;
        let mut found = HashMap::new();
        for hashes in hashes.chunks(1024).map(rows::list) {
            for row in rows::fetch(&mut connection, sql, &hashes).await? {
                let blob = decode(FromRow::from_row(&row)?);
                found.insert(blob.hash.clone(), blob);
            }
        }
        Ok(found)
    }

    /// In order of hash. Empty after the last page.
    pub async fn blobs_after(&self, hash: &str) -> Result<Vec<IndexedBlob>> {
        let sql = "SELECT hash, size, kept_until FROM blobs WHERE hash > $1 ORDER BY hash LIMIT $2";
        let rows = query_as(sql)
            .bind(hash)
            .bind(PAGE_ROWS)
            .fetch_all(&self.readers)
            .await?;
        Ok(rows.into_iter().map(decode).collect())
    }
}
