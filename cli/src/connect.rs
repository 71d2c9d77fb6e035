//! Which scheduler a command talks to, and starting one where there is none.

use std::{
    cell::Cell,
    env,
    fs::File,
    io::{Read, Seek, SeekFrom},
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::Context as _;
use runyard_client::{Connection, RetryBudget, Target};
use runyard_proto::GetServerStatusRequest;
use tokio::sync::Mutex;

use crate::{
    error::{bad_input, refused},
    home::{Home, ServerInfo, ServerState},
    output::Output,
    terminal,
};

/// For polling a scheduler that is starting or stopping.
pub const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct Context {
    pub workspace: String,
    /// Whether the workspace was named on the command line.
    pub names_workspace: bool,
    pub output: Output,
    /// Whether to wait for a deployment or an instance to be ready.
    pub waits: bool,
    /// Set once the scheduler has answered, or may have a run of this command's. Until then a failure is final.
    pub is_committed: Cell<bool>,
    connection: Mutex<Option<Connection>>,
}

impl Context {
    pub fn new(workspace: Option<String>, output: Output) -> Self {
        let names_workspace = workspace.is_some();
        let workspace = workspace.unwrap_or_else(crate::commands::default_workspace);
        Self {
            workspace,
            names_workspace,
            output,
            waits: true,
            is_committed: Cell::new(false),
            connection: Mutex::default(),
        }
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

    /// Finds the scheduler anew, since it may have another port after a restart. A stopped scheduler is not started.
    pub async fn rediscover(&self) {
        if let Ok(Some(connection)) = find_scheduler().await {
            *self.connection.lock().await = Some(connection);
        }
    }

    /// Repeats a call through a restart or a takeover. `done` measures the progress so far.
    pub async fn retry<T>(
        &self,
        done: impl Fn() -> u64,
        call: impl AsyncFn(Connection) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let mut retry_budget = RetryBudget::default();
        let mut has_warned = false;
        loop {
            let error = match call(self.connect().await?).await {
                Ok(value) => return Ok(value),
                Err(error) if !self.is_committed.get() => return Err(error),
                Err(error) => error,
            };
            let cause = error
                .downcast_ref()
                .map(runyard_client::cause)
                .unwrap_or_default();
            retry_budget.wait(error, done()).await?;
            if !has_warned {
                has_warned = true;
                terminal::warn(format!("{cause}; trying again for a minute"));
            }
            self.rediscover().await;
        }
    }
}

pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The addresses of the scheduler that is used in place of the home's.
pub fn configured_server() -> Option<Vec<String>> {
    if let Some(text) = variable("RUNYARD_SERVER") {
        return Some(parse_addresses(&text));
    }
    let home = Home::locate().ok()?;
    let login = home.login().ok().flatten()?;
    Some(login.addresses)
}

/// The scheduler's URL, as this machine reaches it.
pub async fn server_url(context: &Context) -> anyhow::Result<String> {
    match configured_server().and_then(|addresses| addresses.into_iter().next()) {
        Some(address) => Ok(address.trim_end_matches('/').into()),
        None => {
            let mut server = context.connect().await?.server();
            let status = server.get_server_status(GetServerStatusRequest {}).await?;
            Ok(status.into_inner().url)
        }
    }
}

/// One address, or several with commas between.
pub fn parse_addresses(text: &str) -> Vec<String> {
    let with_scheme = |address: &str| {
        let is_loopback = ["localhost:", "127.", "[::1]"]
            .iter()
            .any(|start| address.starts_with(start));
        let scheme = if address.contains("://") {
            ""
        } else if is_loopback {
            "http://"
        } else {
            "https://"
        };
        format!("{scheme}{address}")
    };
    text.split([',', ' '])
        .filter(|address| !address.is_empty())
        .map(with_scheme)
        .collect()
}

pub async fn find_scheduler() -> anyhow::Result<Option<Connection>> {
    if let Some(addresses) = variable("RUNYARD_SERVER").map(|text| parse_addresses(&text)) {
        let Some(token) = variable("RUNYARD_TOKEN") else {
            return Err(bad_input(
                "RUNYARD_SERVER is set, but RUNYARD_TOKEN is not",
                "set it to a token from `runyard token create`, or use `runyard login`",
            ));
        };
        let fingerprint = variable("RUNYARD_FINGERPRINT").unwrap_or_default();
        let target = Target {
            addresses,
            fingerprint,
            ..Target::default()
        };
        return Connection::new(&target, &token).map(Some);
    }
    let home = Home::locate()?;
    match home.login()? {
        Some(mut login) => {
            if let Some(token) = variable("RUNYARD_TOKEN") {
                login.secret = token;
            }
            Connection::with_token(&login).map(Some)
        }
        None => find_local_scheduler(&home).await,
    }
}

/// Waits for a scheduler that is starting.
pub async fn server_info(home: &Home) -> anyhow::Result<Option<ServerInfo>> {
    loop {
        match home.server_state()? {
            ServerState::Stopped => return Ok(None),
            ServerState::Starting => tokio::time::sleep(POLL_INTERVAL).await,
            ServerState::Running(server_info) => return Ok(Some(server_info)),
            ServerState::Busy(command) => {
                return Err(refused(
                    format!("`{command}` is at work on {}", home.path().display()),
                    "wait for it to end",
                ));
            }
        }
    }
}

async fn find_local_scheduler(home: &Home) -> anyhow::Result<Option<Connection>> {
    let Some(ServerInfo {
        addresses,
        fingerprint,
        installation,
        ..
    }) = server_info(home).await?
    else {
        return Ok(None);
    };
    let token = match variable("RUNYARD_TOKEN") {
        Some(token) => token,
        None => home.token()?,
    };
    let target = Target {
        addresses,
        fingerprint,
        installation,
    };
    Connection::new(&target, &token).map(Some)
}

fn spawn_scheduler(home: &Home, log: &File) -> anyhow::Result<Child> {
    Command::new(env::current_exe()?)
        .args(["server", "--personal"])
        .env("RUNYARD_HOME", home.path())
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log.try_clone()?)
        .spawn()
        .context("cannot start a scheduler")
}

async fn start_scheduler(home: &Home) -> anyhow::Result<Connection> {
    #[cfg(target_os = "linux")]
    runyard_scheduler::check_home(home.path(), &home.config()?).await?;
    home.create()?;
    let log_path = home.path().join("server.log");
    let opened = runyard_client::open_daemon_log(&log_path);
    let mut log = opened.with_context(|| format!("cannot write {}", log_path.display()))?;

    // Of several commands that start at once, one starts the scheduler and the rest find it.
    let start_lock = File::create(home.path().join("start.lock"))?;
    start_lock.lock()?;
    if let Some(connection) = find_local_scheduler(home).await? {
        return Ok(connection);
    }

    let last_address = || std::fs::read_to_string(home.path().join("listen")).ok();
    let address_before = last_address();
    let logged_before = log.metadata()?.len();
    let mut server = spawn_scheduler(home, &log)?;

    loop {
        let has_exited = server.try_wait()?.is_some();
        if let Some(connection) = find_local_scheduler(home).await? {
            terminal::step(
                "Started",
                format!(
                    "a scheduler in the background for {}; `runyard server stop` ends it",
                    home.path().display()
                ),
            );
            if let Some(before) = address_before
                && last_address().as_ref() != Some(&before)
            {
                terminal::warn(format!(
                    "{before} is taken, so it has another port, which earlier nodes and join tokens do not know"
                ));
            }
            return Ok(connection);
        }
        if has_exited {
            let mut logged = String::new();
            log.seek(SeekFrom::Start(logged_before))?;
            log.read_to_string(&mut logged)?;
            let cause = logged
                .lines()
                .find_map(|line| line.strip_prefix("error: "))
                .unwrap_or("it exited");
            return Err(refused(
                format!("the scheduler did not start: {cause}"),
                format!("its log is {}", log_path.display()),
            ));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
