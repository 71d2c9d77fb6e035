//! Which scheduler a command talks to, and starting one where there is none.

use std::{
    env, fs,
    io::{Read, Seek, SeekFrom},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::Context as _;
use runyard_client::Connection;
use tokio::sync::Mutex;

use crate::{
    error::{bad_input, refused},
    home::{Home, ServerState},
    output::Output,
    terminal,
};

/// Between looks at a scheduler that is starting or stopping.
pub const LOOK_AGAIN: Duration = Duration::from_millis(5);

pub struct Context {
    pub workspace: String,
    pub output: Output,
    connection: Mutex<Option<Connection>>,
}

impl Context {
    pub fn new(workspace: String, output: Output) -> Self {
        Self { workspace, output, connection: Mutex::default() }
    }

    /// Starts the home's scheduler if none is configured or running.
    pub async fn connect(&self) -> anyhow::Result<Connection> {
        let mut current = self.connection.lock().await;
        if let Some(connection) = &*current {
            return Ok(connection.clone());
        }
        let connection = match find_scheduler().await? {
            Some(connection) => connection,
            None => start_scheduler(&Home::locate()?).await?,
        };
        Ok(current.insert(connection).clone())
    }

    /// A scheduler that was started again may have another port. One that was stopped is not started.
    pub async fn look_again(&self) -> anyhow::Result<()> {
        if let Some(connection) = find_scheduler().await? {
            *self.connection.lock().await = Some(connection);
        }
        Ok(())
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn configured_server() -> Option<String> {
    variable("RUNYARD_SERVER").map(|url| if url.contains("://") { url } else { format!("http://{url}") })
}

pub async fn find_scheduler() -> anyhow::Result<Option<Connection>> {
    if let Some(url) = configured_server() {
        let missing = || {
            bad_input(
                "RUNYARD_SERVER is set, but RUNYARD_TOKEN is not",
                "set it to the content of `token` in that scheduler's home",
            )
        };
        return Connection::new(&url, &variable("RUNYARD_TOKEN").ok_or_else(missing)?).map(Some);
    }
    find_local_scheduler(&Home::locate()?).await
}

async fn find_local_scheduler(home: &Home) -> anyhow::Result<Option<Connection>> {
    loop {
        match home.server_state()? {
            ServerState::Stopped => return Ok(None),
            ServerState::Starting => tokio::time::sleep(LOOK_AGAIN).await,
            ServerState::Running { url } => {
                return Connection::new(&url, &variable("RUNYARD_TOKEN").map_or_else(|| home.token(), Ok)?).map(Some);
            }
        }
    }
}

async fn start_scheduler(home: &Home) -> anyhow::Result<Connection> {
    home.create()?;
    let log_path = home.path().join("server.log");
    let opened = fs::File::options().create(true).read(true).append(true).open(&log_path);
    let mut log = opened.with_context(|| format!("cannot write {}", log_path.display()))?;
    // Of several commands that start at once, one starts the scheduler and the rest find it.
    let turn = fs::File::create(home.path().join("start.lock"))?;
    turn.lock()?;
    if let Some(connection) = find_local_scheduler(home).await? {
        return Ok(connection);
    }
    let logged_before = log.metadata()?.len();
    let mut command = Command::new(env::current_exe()?);
    command.args(["server", "--personal"]).env("RUNYARD_HOME", home.path()).current_dir("/");
    let mut server = command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log.try_clone()?)
        .spawn()
        .context("cannot start a scheduler")?;
    loop {
        let has_exited = server.try_wait()?.is_some();
        if let Some(connection) = find_local_scheduler(home).await? {
            terminal::step(
                "Started",
                format!("a scheduler in the background for {}; `runyard server stop` ends it", home.path().display()),
            );
            return Ok(connection);
        }
        if has_exited {
            let mut said = String::new();
            log.seek(SeekFrom::Start(logged_before))?;
            log.read_to_string(&mut said)?;
            let cause = said.lines().find_map(|line| line.strip_prefix("error: ")).unwrap_or("it exited");
            return Err(refused(
                format!("the scheduler did not start: {cause}"),
                format!("its log is {}", log_path.display()),
            ));
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    }
}
