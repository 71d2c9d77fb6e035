//! The lease, which says which scheduler may write, and the list of schedulers that could take it.

use runyard_proto::unix_millis;
use sqlx::{AnyPool, query, query_as};

use super::{Store, Transaction};
use crate::{Result, StoreError};

/// A scheduler that has been away for this long is forgotten, with its addresses and its token.
const FORGOTTEN_AFTER_MILLIS: i64 = 7 * 24 * 3600 * 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub epoch: i64,
    /// Empty if the last leader gave it up.
    pub holder: String,
    renewals: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub id: String,
    pub addresses: Vec<String>,
    pub user: String,
    pub token_hash: String,
}

impl Store {
    pub async fn lease(&self) -> Result<Lease> {
        let (epoch, holder, renewals) = query_as("SELECT epoch, holder, renewals FROM lease")
            .fetch_one(&self.urgent)
            .await?;
        Ok(Lease {
            epoch,
            holder,
            renewals,
        })
    }

    /// Returns a store that can write, or `None` if the lease has changed since it was `seen`.
    pub async fn take_lease(&self, seen: &Lease, holder: &str) -> Result<Option<Self>> {
        if self.is_postgres {
            // A leader that was cut off inside a statement is not idle, so no timeout would free
            // its lock.
            let sql = "SELECT pg_terminate_backend(pid) FROM pg_locks, lease
                       WHERE relation = 'lease'::regclass AND mode = 'RowShareLock' AND epoch = $1
                       AND renewals = $2
                       AND database = (SELECT oid FROM pg_database
                                       WHERE datname = current_database())";
            let _ = query(sql)
                .bind(seen.epoch)
                .bind(seen.renewals)
                .execute(&self.urgent)
                .await;
        }
        let sql =
            "UPDATE lease SET epoch = epoch + 1, holder = $1 WHERE epoch = $2 AND renewals = $3";
        let taken = query(sql)
            .bind(holder)
            .bind(seen.epoch)
            .bind(seen.renewals)
            .execute(&self.urgent)
            .await?;
        Ok((taken.rows_affected() == 1).then(|| Self {
            epoch: seen.epoch + 1,
            ..self.clone()
        }))
    }

    /// For a tool that has the store to itself.
    pub async fn take_lease_at_once(&self) -> Result<Self> {
        let lease = self.lease().await?;
        let store = self.take_lease(&lease, "").await?;
        store.ok_or(StoreError::LeaseLost)
    }

    pub fn epoch(&self) -> i64 {
        self.epoch
    }

    pub async fn renew_lease(&self) -> Result<()> {
        self.update_lease("UPDATE lease SET renewals = renewals + 1 WHERE epoch = $1")
            .await
    }

    /// Lets a standby take over without waiting for the lease to expire.
    pub async fn give_up_lease(&self) -> Result<()> {
        self.update_lease("UPDATE lease SET holder = '' WHERE epoch = $1")
            .await
    }

    async fn update_lease(&self, sql: &'static str) -> Result<()> {
        let updated = query(sql).bind(self.epoch).execute(&self.urgent).await?;
        if updated.rows_affected() == 1 {
            Ok(())
        } else {
            Err(StoreError::LeaseLost)
        }
    }

    pub(super) async fn begin(&self) -> Result<Transaction> {
        self.begin_on(&self.writer).await
    }

    /// This lock lets other writers and renewals pass. Only a change of epoch has to wait for it.
    pub(super) async fn begin_on(&self, pool: &AnyPool) -> Result<Transaction> {
        self.begin_with(pool, "SELECT 1 FROM lease WHERE epoch = $1 FOR KEY SHARE")
            .await
    }

    /// Waits for every earlier transaction to end, since one whose connection broke may yet commit.
    pub(super) async fn wait_for_writers(&self) -> Result<()> {
        let sql = "SELECT 1 FROM lease WHERE epoch = $1 FOR UPDATE";
        let transaction = self.begin_with(&self.urgent, sql).await?;
        Ok(transaction.rollback().await?)
    }

    async fn begin_with(&self, pool: &AnyPool, on_postgres: &'static str) -> Result<Transaction> {
        let mut transaction = pool.begin().await?;
        let check = if self.is_postgres {
            on_postgres
        } else {
            "SELECT 1 FROM lease WHERE epoch = $1"
        };
        query(check)
            .bind(self.epoch)
            .fetch_optional(&mut *transaction)
            .await?
            .ok_or(StoreError::LeaseLost)?;
        Ok(transaction)
    }

    /// Registers this scheduler, which needs no lease. Replacing a home's token revokes the old
    /// token.
    pub async fn announce(&self, own: &Peer) -> Result<()> {
        let mut transaction = self.urgent.begin().await?;
        let sql = "INSERT INTO users (name) VALUES ($1) ON CONFLICT DO NOTHING";
        query(sql)
            .bind(&own.user)
            .execute(&mut *transaction)
            .await?;
        // A SQLite file has one scheduler, whose id changes if its home moves.
        let forget_before = if self.is_postgres {
            unix_millis() - FORGOTTEN_AFTER_MILLIS
        } else {
            i64::MAX
        };
        let sql = "DELETE FROM schedulers WHERE id = $1 OR seen_at < $2";
        query(sql)
            .bind(&own.id)
            .bind(forget_before)
            .execute(&mut *transaction)
            .await?;
        let sql = "INSERT INTO schedulers (id, addresses, user_name, token_hash, seen_at)
                   VALUES ($1, $2, $3, $4, $5)";
        query(sql)
            .bind(&own.id)
            .bind(own.addresses.join(" "))
            .bind(&own.user)
            .bind(&own.token_hash)
            .bind(unix_millis())
            .execute(&mut *transaction)
            .await?;
        Ok(transaction.commit().await?)
    }

    pub async fn peers(&self) -> Result<Vec<Peer>> {
        let sql = "SELECT id, addresses, user_name, token_hash FROM schedulers ORDER BY id";
        let rows: Vec<(String, String, String, String)> =
            query_as(sql).fetch_all(&self.readers).await?;
        let decode = |(id, addresses, user, token_hash): (_, String, _, _)| Peer {
            addresses: addresses.split_whitespace().map(Into::into).collect(),
            id,
            user,
            token_hash,
        };
        Ok(rows.into_iter().map(decode).collect())
    }
}
