//! Who did what. Entries are only ever added.

use prost::Message;
use runyard_proto::{AuditEntry, unix_millis};
use sqlx::{AnyConnection, query_scalar};

use super::{
    Store, outside_sequence,
    rows::{self, SqlValue},
};
use crate::Result;

/// Gives each entry its id and its time.
pub(super) async fn add(
    connection: &mut AnyConnection,
    entries: &[AuditEntry],
) -> sqlx::Result<()> {
    let row = |(entry, id): (&AuditEntry, u64)| {
        let entry = AuditEntry {
            id: id as i64,
            at: unix_millis(),
            ..entry.clone()
        };
        vec![
            entry.id.into(),
            entry.workspace.as_str().into(),
            entry.user.as_str().into(),
            SqlValue::Bytes(Some(entry.encode_to_vec())),
        ]
    };
    let rows: Vec<_> = entries
        .iter()
        .zip(outside_sequence(entries.len())..)
        .map(row)
        .collect();
    let sql = "INSERT INTO audit (id, workspace, user_name, spec) VALUES ?";
    rows::execute(connection, sql, &rows).await
}

impl Store {
    pub async fn add_audit_entry(&self, entry: AuditEntry) -> Result<()> {
        let mut transaction = self.begin().await?;
        add(&mut transaction, &[entry]).await?;
        Ok(transaction.commit().await?)
    }

    /// The entries of the two workspaces, or of all, newest first. An empty `user` matches anyone.
    pub async fn audit_entries(
        &self,
        workspaces: Option<[&str; 2]>,
        user: &str,
        before: i64,
        limit: u32,
    ) -> Result<Vec<AuditEntry>> {
        let filter = if workspaces.is_some() {
            "workspace IN ($1, $2)"
        } else {
            "$1 = '' AND $2 = ''"
        };
        let sql = sqlx::AssertSqlSafe(format!(
            "SELECT spec FROM audit
             WHERE {filter} AND ($3 = '' OR user_name = $3) AND id < $4 ORDER BY id DESC LIMIT $5"
        ));
        let workspaces = workspaces.unwrap_or_default();
        let query = query_scalar(sql)
            .bind(workspaces[0])
            .bind(workspaces[1])
            .bind(user)
            .bind(before)
            .bind(i64::from(limit));
        let rows: Vec<Vec<u8>> = query.fetch_all(&self.readers).await?;
        rows.iter()
            .map(|spec| Ok(AuditEntry::decode(&spec[..])?))
            .collect()
    }
}
