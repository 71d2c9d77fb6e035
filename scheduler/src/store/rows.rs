//! Statements on many rows at once, since each statement is a round trip to PostgreSQL.

use std::fmt::Write;

use sqlx::{
    Any, AnyConnection, AssertSqlSafe,
    any::{AnyArguments, AnyRow},
    query::Query,
};

const MAX_ROWS: usize = 64;

/// A NULL has a type too.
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

/// `sql` is this program's own. Its `?` stands for the rows, as `($1, $2), ($3, $4)`.
fn statements<'a>(
    is_postgres: bool,
    sql: &'a str,
    mut rows: &'a [Vec<SqlValue>],
) -> impl Iterator<Item = Query<'static, Any, AnyArguments>> + 'a {
    std::iter::from_fn(move || {
        // Powers of two keep the number of prepared statements small.
        let (these, rest) = rows.split_at(1 << rows.len().min(MAX_ROWS).checked_ilog2()?);
        rows = rest;
        let (mut places, mut number) = (String::new(), 0);
        for (column, _) in these.iter().flat_map(|row| row.iter().enumerate()) {
            places += [", ", "), ("][usize::from(column == 0)];
            number += 1;
            // SQLite finds a numbered parameter by going through all of them.
            let _ = if is_postgres {
                write!(places, "${number}")
            } else {
                places.write_char('?')
            };
        }
        Some(bound(
            sql.replace('?', &format!("{})", &places["), ".len()..])),
            these.iter().flatten().cloned(),
        ))
    })
}

/// `sql` is this program's own.
pub(super) fn bound(
    sql: String,
    values: impl Iterator<Item = SqlValue>,
) -> Query<'static, Any, AnyArguments> {
    values.fold(
        sqlx::query(AssertSqlSafe(sql)),
        |statement, cell| match cell {
            SqlValue::Number(number) => statement.bind(number),
            SqlValue::Text(text) => statement.bind(text),
            SqlValue::Bytes(bytes) => statement.bind(bytes),
        },
    )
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

/// For `IN (?)`.
pub(super) fn list(texts: &[String]) -> Vec<Vec<SqlValue>> {
    texts
        .iter()
        .map(|text| vec![text.as_str().into()])
        .collect()
}
