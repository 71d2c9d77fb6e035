//! Where a store is, and how connections to it are set up.

use std::{
    fmt, fs,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use sqlx::{AnyConnection, AnyPool, Connection, any::AnyPoolOptions, raw_sql};
use url::Url;

use crate::{
    Result, StoreError,
    error::{Context, root_cause},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// What is acknowledged must survive a power cut.
const SQLITE_SETTINGS: &str =
    "PRAGMA busy_timeout = 30000; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
     PRAGMA journal_size_limit = 8388608";
/// The timeout is shorter than the lease, so that a leader which is paused inside a transaction
/// blocks nobody.
const POSTGRES_SETTINGS: &str = "SET idle_in_transaction_session_timeout = '5s';
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'";

#[derive(Clone, PartialEq)]
pub enum StoreLocation {
    Sqlite(PathBuf),
    Postgres(Url),
}

impl StoreLocation {
    pub fn in_home(home: &Path) -> Self {
        Self::Sqlite(home.join("runyard.db"))
    }

    pub fn parse(text: &str) -> Result<Self> {
        match Url::parse(text.trim()) {
            Ok(url) if matches!(url.scheme(), "postgres" | "postgresql") => Ok(Self::Postgres(url)),
            _ => Err(StoreError::refused(
                "the store must be a URL such as postgres://user:password@host/database, \
                 with any `/`, `#` or `?` in the password percent-encoded",
            )),
        }
    }

    pub fn is_postgres(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    pub(super) fn create(&self) -> Result<()> {
        let Self::Sqlite(path) = self else {
            return Ok(());
        };
        // The file holds jobs' variables. SQLite gives its side files the same mode.
        fs::File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(path)
            .with_context(|| format!("cannot create {self}"))?;
        Ok(())
    }

    /// One connection that leaves no trace, or `None` if there is no file. A pool would hide why it
    /// cannot connect.
    pub(super) async fn connect_read_only(&self) -> Result<Option<AnyConnection>> {
        let url = match self {
            Self::Sqlite(path) if !path.exists() => return Ok(None),
            Self::Sqlite(path) if path.with_extension("db-wal").exists() => {
                self.url()? + "?mode=ro"
            }
            // Nobody has the file open, and a reader would otherwise leave side files.
            Self::Sqlite(_) => self.url()? + "?mode=ro&immutable=1",
            Self::Postgres(_) => self.url()?,
        };
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, AnyConnection::connect(&url)).await;
        let cause = match connected {
            Ok(Ok(connection)) => return Ok(Some(connection)),
            Ok(Err(sqlx::Error::Database(error))) => error.message().into(),
            Ok(Err(error)) => root_cause(&error).to_string(),
            Err(_) => "it does not answer".into(),
        };
        Err(StoreError::unavailable(format!(
            "cannot open {self}: {cause}"
        )))
    }

    pub(super) fn pool(&self, size: u32) -> Result<AnyPool> {
        let is_postgres = self.is_postgres();
        let settings = if is_postgres {
            POSTGRES_SETTINGS
        } else {
            SQLITE_SETTINGS
        };
        let options = AnyPoolOptions::new()
            .max_connections(size)
            .test_before_acquire(is_postgres)
            .after_connect(move |connection, _| {
                Box::pin(async move {
                    raw_sql(settings).execute(connection).await?;
                    Ok(())
                })
            });
        options
            .connect_lazy(&self.url()?)
            .map_err(StoreError::refused)
    }

    fn url(&self) -> Result<String> {
        sqlx::any::install_default_drivers();
        match self {
            Self::Postgres(url) => Ok(url.to_string()),
            Self::Sqlite(path) => {
                let url = Url::from_file_path(path)
                    .map_err(|()| StoreError::refused(format!("{self} is not an absolute path")))?;
                Ok(format!("sqlite://{}", url.path()))
            }
        }
    }
}

impl fmt::Display for StoreLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(f),
            Self::Postgres(url) => f.write_str(&crate::urls::shown(url)),
        }
    }
}
