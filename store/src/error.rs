//! How the store fails, and which failures may pass.

use std::{error::Error, io, iter, num::ParseIntError};

use sqlx::{error::DatabaseError, migrate::MigrateError};

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

/// What went wrong: a message or a library's error, with any context around it.
pub type Cause = Box<dyn Error + Send + Sync>;

/// A variant only classifies its cause. The message and the chain of sources are the cause's own.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// This handle will never write again, but the new leader can serve the request.
    #[error("another scheduler has taken over")]
    LeaseLost,
    #[error(transparent)]
    DiskFull(Cause),
    /// The database, the disk or the bucket failed or cannot be reached. Also any failure that is
    /// not known to be permanent.
    #[error(transparent)]
    Unavailable(Cause),
    /// A stored record cannot be decoded.
    #[error(transparent)]
    Corrupt(Cause),
    /// The database rejects the statement itself, as for its syntax or a constraint.
    #[error(transparent)]
    Rejected(Cause),
    /// An admin must mend something. The message is written for them, and is shown as it is.
    #[error(transparent)]
    Refused(Cause),
}

impl StoreError {
    pub(crate) fn unavailable(cause: impl Into<Cause>) -> Self {
        Self::Unavailable(cause.into())
    }

    pub(crate) fn refused(cause: impl Into<Cause>) -> Self {
        Self::Refused(cause.into())
    }

    /// The kind of the I/O error that made the store unavailable, if one did.
    pub(crate) fn io_kind(&self) -> Option<io::ErrorKind> {
        let Self::Unavailable(cause) = self else {
            return None;
        };
        chain(&**cause)
            .find_map(|cause| cause.downcast_ref())
            .map(io::Error::kind)
    }

    fn context(self, message: String) -> Self {
        let wrap = |source| Box::new(ContextError { message, source });
        match self {
            Self::LeaseLost => Self::LeaseLost,
            Self::DiskFull(cause) => Self::DiskFull(wrap(cause)),
            Self::Unavailable(cause) => Self::Unavailable(wrap(cause)),
            Self::Corrupt(cause) => Self::Corrupt(wrap(cause)),
            Self::Rejected(cause) => Self::Rejected(wrap(cause)),
            Self::Refused(cause) => Self::Refused(wrap(cause)),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct ContextError {
    message: String,
    source: Cause,
}

pub(crate) trait Context<T> {
    /// Says what was being done. The error keeps its variant.
    fn with_context(self, message: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<StoreError>> Context<T> for Result<T, E> {
    fn with_context(self, message: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|error| error.into().context(message()))
    }
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        if chain(&error).any(is_disk_full) {
            Self::DiskFull(error.into())
        } else {
            Self::Unavailable(error.into())
        }
    }
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        let variant = variant_for(&error);
        variant(error.into())
    }
}

impl From<MigrateError> for StoreError {
    fn from(error: MigrateError) -> Self {
        let variant = match &error {
            MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _) => {
                variant_for(cause)
            }
            MigrateError::VersionMissing(_)
            | MigrateError::VersionMismatch(_)
            | MigrateError::Dirty(_) => Self::Refused,
            _ => Self::Unavailable,
        };
        variant(error.into())
    }
}

impl From<prost::DecodeError> for StoreError {
    fn from(error: prost::DecodeError) -> Self {
        Self::Corrupt(error.into())
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Corrupt(error.into())
    }
}

impl From<ParseIntError> for StoreError {
    fn from(error: ParseIntError) -> Self {
        Self::Corrupt(error.into())
    }
}

fn variant_for(error: &sqlx::Error) -> fn(Cause) -> StoreError {
    if chain(error).any(is_disk_full) {
        return StoreError::DiskFull;
    }
    match error {
        sqlx::Error::Database(error) if is_rejection(&**error) => StoreError::Rejected,
        sqlx::Error::ColumnDecode { .. } | sqlx::Error::Decode(_) => StoreError::Corrupt,
        _ => StoreError::Unavailable,
    }
}

fn is_disk_full(cause: &(dyn Error + 'static)) -> bool {
    if let Some(error) = cause.downcast_ref::<io::Error>() {
        return matches!(
            error.kind(),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
        );
    }
    match cause.downcast_ref() {
        // SQLite's code, and PostgreSQL's.
        Some(sqlx::Error::Database(error)) => {
            matches!(error.code().as_deref(), Some("13" | "53100"))
        }
        _ => false,
    }
}

/// Whether the fault is in the statement, and not in the state of the server or the connection.
fn is_rejection(error: &dyn DatabaseError) -> bool {
    // Another writer has come first. The next try sees what it wrote.
    if error.is_unique_violation() || error.is_foreign_key_violation() {
        return false;
    }
    let Some(code) = error.code() else {
        return false;
    };
    // A SQLSTATE has five characters, and SQLite's codes have at most four digits.
    if code.len() == 5 {
        is_postgres_rejection(&code)
    } else {
        code.parse()
            .is_ok_and(|code| is_sqlite_rejection(code, error.message()))
    }
}

fn is_postgres_rejection(sqlstate: &str) -> bool {
    const INSUFFICIENT_PRIVILEGE: &str = "42501";
    /// A connection pooler causes this.
    const DUPLICATE_PREPARED_STATEMENT: &str = "42P05";
    /// Data exceptions, constraint violations, syntax errors, and exceeded limits.
    const CLASSES: [&str; 4] = ["22", "23", "42", "54"];

    CLASSES.iter().any(|class| sqlstate.starts_with(class))
        && ![INSUFFICIENT_PRIVILEGE, DUPLICATE_PREPARED_STATEMENT].contains(&sqlstate)
}

fn is_sqlite_rejection(extended_code: u32, message: &str) -> bool {
    const ERROR: u32 = 1;
    const TOO_BIG: u32 = 18;
    const CONSTRAINT: u32 = 19;
    const MISMATCH: u32 = 20;

    if extended_code == ERROR {
        // A syntax error shares its code with a commit after SQLite has rolled back by itself, as
        // it does when the disk fails. Only the message tells them apart.
        return !message.contains("transaction");
    }
    matches!(extended_code & 0xff, TOO_BIG | CONSTRAINT | MISMATCH)
}

/// The error, and then each of its sources.
fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

pub(crate) fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    chain(error).last().unwrap_or(error)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use sqlx::{AnyConnection, Connection, any::AnyPoolOptions, query_scalar, raw_sql};

    use super::*;
    use crate::{Store, StoreLocation};

    fn url(folder: &Path) -> String {
        sqlx::any::install_default_drivers();
        format!("sqlite://{}/runyard.db?mode=rwc", folder.display())
    }

    async fn connect(folder: &Path) -> AnyConnection {
        AnyConnection::connect(&url(folder)).await.unwrap()
    }

    /// The failure of `sql` in a new database with one table, which has one row.
    async fn failure_of(sql: &'static str) -> sqlx::Error {
        let folder = tempfile::tempdir().unwrap();
        let mut connection = connect(folder.path()).await;
        let setup = "CREATE TABLE t (id INTEGER PRIMARY KEY, data BLOB NOT NULL);
                     INSERT INTO t VALUES (1, x'00')";
        raw_sql(setup).execute(&mut connection).await.unwrap();
        raw_sql(sql).execute(&mut connection).await.unwrap_err()
    }

    #[track_caller]
    fn assert_unavailable(error: sqlx::Error) {
        let error = StoreError::from(error);
        assert!(matches!(error, StoreError::Unavailable(_)), "{error:?}");
    }

    #[tokio::test]
    async fn bad_syntax_and_broken_constraints_are_permanent() {
        for sql in [
            "SELEC 1",
            "SELECT * FROM absent",
            "INSERT INTO t VALUES (2, NULL)",
            "INSERT INTO t VALUES ('text', x'00')",
        ] {
            let error = StoreError::from(failure_of(sql).await);
            assert!(matches!(error, StoreError::Rejected(_)), "{sql}: {error:?}");
        }
    }

    #[tokio::test]
    async fn a_read_only_database_and_a_lost_transaction_are_transient() {
        assert_unavailable(failure_of("PRAGMA query_only = ON; DELETE FROM t").await);
        assert_unavailable(failure_of("COMMIT").await);
    }

    #[tokio::test]
    async fn losing_a_race_for_a_key_is_transient() {
        assert_unavailable(failure_of("INSERT INTO t VALUES (1, x'00')").await);
    }

    #[tokio::test]
    async fn a_busy_database_is_transient() {
        let folder = tempfile::tempdir().unwrap();
        let mut first = connect(folder.path()).await;
        let mut second = connect(folder.path()).await;
        raw_sql("BEGIN IMMEDIATE")
            .execute(&mut first)
            .await
            .unwrap();
        let write = raw_sql("PRAGMA busy_timeout = 0; BEGIN IMMEDIATE");
        assert_unavailable(write.execute(&mut second).await.unwrap_err());
    }

    #[tokio::test]
    async fn an_exhausted_or_closed_pool_is_transient() {
        let folder = tempfile::tempdir().unwrap();
        let pool = AnyPoolOptions::new()
            .connect_lazy(&url(folder.path()))
            .unwrap();
        pool.close().await;
        assert_unavailable(pool.acquire().await.unwrap_err());
        assert_unavailable(sqlx::Error::PoolTimedOut);
    }

    #[tokio::test]
    async fn a_full_disk_is_told_apart_even_under_context() {
        let sql = "PRAGMA max_page_count = 2; INSERT INTO t VALUES (2, zeroblob(1000000))";
        let errors = [
            StoreError::from(failure_of(sql).await),
            StoreError::from(io::Error::from(io::ErrorKind::StorageFull)),
            StoreError::from(sqlx::Error::Io(io::ErrorKind::QuotaExceeded.into())),
        ];
        for error in errors {
            let error = error.context("cannot write".into());
            assert!(matches!(error, StoreError::DiskFull(_)), "{error:?}");
        }
    }

    #[tokio::test]
    async fn a_value_that_cannot_be_decoded_is_permanent() {
        let folder = tempfile::tempdir().unwrap();
        let mut connection = connect(folder.path()).await;
        let number = query_scalar::<_, i64>("SELECT 'text'")
            .fetch_one(&mut connection)
            .await;
        let errors = [
            StoreError::from(number.unwrap_err()),
            StoreError::from(serde_json::from_str::<u64>("{").unwrap_err()),
        ];
        for error in errors {
            assert!(matches!(error, StoreError::Corrupt(_)), "{error:?}");
        }
    }

    #[tokio::test]
    async fn a_newer_format_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let mut connection = connect(folder.path()).await;
        let sql = "CREATE TABLE _sqlx_migrations AS SELECT 900 AS version";
        raw_sql(sql).execute(&mut connection).await.unwrap();
        connection.close().await.unwrap();

        let location = StoreLocation::in_home(folder.path());
        let error = Store::exists(&location).await.unwrap_err();
        assert!(matches!(error, StoreError::Refused(_)), "{error:?}");
        assert!(error.to_string().contains("written by a newer Runyard"));
    }

    #[test]
    fn only_faults_in_the_statement_are_permanent_on_postgres() {
        for sqlstate in ["22021", "23505", "42601", "42P01", "54000"] {
            assert!(is_postgres_rejection(sqlstate), "{sqlstate}");
        }
        for sqlstate in [
            "08006", "25006", "25P03", "40001", "40P01", "42501", "53300", "55P03", "57P01",
        ] {
            assert!(!is_postgres_rejection(sqlstate), "{sqlstate}");
        }
    }

    #[tokio::test]
    async fn classifying_adds_nothing_to_the_message() {
        let plain = anyhow::Error::from(failure_of("SELEC 1").await).context("cannot read");
        let classified = StoreError::from(failure_of("SELEC 1").await);
        let classified = anyhow::Error::from(classified.context("cannot read".into()));
        assert_eq!(format!("{classified:#}"), format!("{plain:#}"));
        assert_eq!(
            classified.root_cause().to_string(),
            plain.root_cause().to_string()
        );
    }
}
