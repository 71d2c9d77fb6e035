//! The state folder, and how its scheduler is found.

use std::{
    fs, io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use runyard_proto::JoinToken;
use serde::{Deserialize, Serialize};

pub struct Home(PathBuf);

pub enum ServerState {
    Stopped,
    Starting,
    Running(ServerInfo),
    /// A restore or a migration holds the home.
    Busy(String),
}

/// What the process that holds a home's lock writes about itself.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerInfo {
    pub pid: u32,
    /// The namespace in which `pid` is valid: see [`process_namespace`].
    pub namespace: String,
    /// The command that holds the home, if the holder is not a scheduler.
    pub busy: Option<String>,
    /// Why the scheduler does not lead, if it does not.
    pub waits_for: Option<String>,
    /// Its own URL, and then the other schedulers' addresses.
    pub addresses: Vec<String>,
    pub fingerprint: String,
    pub installation: String,
}

/// A home can be shared with a container, or with another machine.
pub fn process_namespace() -> String {
    let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    format!(
        "{} {}",
        rustix::system::uname().nodename().to_string_lossy(),
        namespace.display()
    )
}

impl Home {
    pub fn locate() -> anyhow::Result<Self> {
        let chosen = std::env::var_os("RUNYARD_HOME")
            .filter(|path| !path.is_empty())
            .map(PathBuf::from);
        let path = chosen
            .or(dirs::data_dir().map(|data| data.join("runyard")))
            .context("there is no data folder; set RUNYARD_HOME")?;
        Ok(Self(std::path::absolute(path)?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn create(&self) -> anyhow::Result<()> {
        let created = fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0);
        created.with_context(|| {
            format!(
                "cannot create {}; set RUNYARD_HOME to a folder that you can write",
                self.0.display()
            )
        })
    }

    #[cfg(target_os = "linux")]
    pub fn config(&self) -> anyhow::Result<runyard_scheduler::Config> {
        runyard_scheduler::Config::load(&self.0.join("config.toml")).map_err(|error| {
            crate::error::bad_input(format!("{error:#}"), "docs/configuration.md lists its keys")
        })
    }

    pub fn token_file(&self) -> PathBuf {
        self.0.join("token")
    }

    pub fn login_file(&self) -> PathBuf {
        self.0.join("login")
    }

    /// What `runyard login` has kept.
    pub fn login(&self) -> anyhow::Result<Option<JoinToken>> {
        let text = match fs::read_to_string(self.login_file()) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) =>
            {
                return Ok(None);
            }
            read => read.with_context(|| format!("cannot read {}", self.login_file().display()))?,
        };
        let login = JoinToken::decode_text(&text).filter(|login| !login.addresses.is_empty());
        login.map(Some).with_context(|| {
            format!(
                "{} is damaged; use `runyard login` again",
                self.login_file().display()
            )
        })
    }

    pub fn token(&self) -> anyhow::Result<String> {
        let path = self.token_file();
        let token = fs::read_to_string(&path)
            .with_context(|| format!("cannot read the token in {}", path.display()))?;
        Ok(token.trim().into())
    }

    /// A running scheduler keeps this file locked, and once it is ready has its [`ServerInfo`] in it.
    pub fn server_file(&self) -> PathBuf {
        self.0.join("server.lock")
    }

    pub fn server_state(&self) -> anyhow::Result<ServerState> {
        let file = match fs::File::open(self.server_file()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(ServerState::Stopped);
            }
            opened => {
                opened.with_context(|| format!("cannot read {}", self.server_file().display()))?
            }
        };
        if file.try_lock_shared().is_ok() {
            return Ok(ServerState::Stopped);
        }
        Ok(match serde_json::from_str(&io::read_to_string(file)?) {
            Ok(ServerInfo {
                busy: Some(command),
                ..
            }) => ServerState::Busy(command),
            Ok(server_info) => ServerState::Running(server_info),
            Err(_) => ServerState::Starting,
        })
    }
}
