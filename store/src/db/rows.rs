//! Statements on many rows at once, since each statement is a round trip to PostgreSQL.

use std::fmt::Write;

use sqlx::{
    Any, AnyConnection, AssertSqlSafe,
    any::{AnyArguments, AnyRow},
    query::Query,
};

const MAX_ROWS: usize = 64;

/// A value to bind. A NULL has a type too.
#[derive(Clone)]
pub(super) enum SqlValue {
    Number(Option<i64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

impl From<i64> for SqlValue {
    fn from(number: i64) -> Self {
        Self::Number(Some(number))
    }
}

impl From<&str> for SqlValue {
    fn from(text: &str) -> Self {
        Self::Text(Some(text.into()))
    }
}

impl From<&[u8]> for SqlValue {
    fn from(bytes: &[u8]) -> Self {
        Self::Bytes(Some(bytes.into()))
    }
}

pub(super) fn is_postgres(connection: &AnyConnection) -> bool {
    connection.backend_name() == "PostgreSQL"
}

/// `sql` must not hold user input. Its `?` is replaced by the rows' placeholders.
fn statements<'a>(
    is_postgres: bool,
    sql: &'a str,
    mut rows: &'a [Vec<SqlValue>],
) -> impl Iterator<Item = Query<'static, Any, AnyArguments>> + 'a {
    std::iter::from_fn(move || {
        // Powers of two keep the number of prepared statements small.
        let count = 1 << rows.len().min(MAX_ROWS).checked_ilog2()?;
        let (chunk, rest) = rows.split_at(count);
        rows = rest;
        let sql = sql.replace('?', &placeholders(is_postgres, chunk));
        Some(bound(sql, chunk.iter().flatten().cloned()))
    })
}

/// For example `($1, $2), ($3, $4)`.
fn placeholders(is_postgres: bool, rows: &[Vec<SqlValue>]) -> String {
    let mut text = String::new();
    let mut number = 0;
    for row in rows {
        text.push_str(if text.is_empty() { "(" } else { ", (" });
        for column in 0..row.len() {
            if column > 0 {
                text.push_str(", ");
            }
            number += 1;
            if is_postgres {
                let _ = write!(text, "${number}");
            } else {
                // SQLite finds a numbered parameter by going through all of them.
                text.push('?');
            }
        }
        text.push(')');
    }
    text
}

/// `sql` must not hold user input.
pub(super) fn bound(
    sql: String,
    values: impl Iterator<Item = SqlValue>,
) -> Query<'static, Any, AnyArguments> {
    let mut statement = sqlx::query(AssertSqlSafe(sql));
    for value in values {
        statement = match value {
            SqlValue::Number(number) => statement.bind(number),
            SqlValue::Text(text) => statement.bind(text),
            SqlValue::Bytes(bytes) => statement.bind(bytes),
        };
    }
    statement
}

pub(super) async fn execute(
    connection: &mut AnyConnection,
    sql: &str,
    rows: &[Vec<SqlValue>],
) -> sqlx::Result<()> {
    for statement in statements(is_postgres(connection), sql, rows) {
        statement.execute(&mut *connection).await?;
    }
    Ok(())
}

pub(super) async fn fetch(
    connection: &mut AnyConnection,
    sql: &str,
    rows: &[Vec<SqlValue>],
) -> sqlx::Result<Vec<AnyRow>> {
    let mut found = Vec::new();
    for statement in statements(is_postgres(connection), sql, rows) {
        found.extend(statement.fetch_all(&mut *connection).await?);
    }
    Ok(found)
}

/// One row for each text, for `IN (?)`.
pub(super) fn list(texts: &[String]) -> Vec<Vec<SqlValue>> {
    texts
        .iter()
        .map(|text| vec![text.as_str().into()])
        .collect()
}
