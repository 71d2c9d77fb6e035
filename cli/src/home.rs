//! The state folder, and how its scheduler is found.

use std::{
    fs, io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::Context;

pub struct Home(PathBuf);

pub enum ServerState {
    Stopped,
    Starting,
    Running { url: String },
}

impl Home {
    pub fn locate() -> anyhow::Result<Self> {
        let chosen = std::env::var_os("RUNYARD_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let path = chosen
            .or(dirs::data_dir().map(|data| data.join("runyard")))
            .context("there is no data folder; set RUNYARD_HOME")?;
        Ok(Self(std::path::absolute(path)?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn create(&self) -> anyhow::Result<()> {
        let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        created.with_context(|| {
            format!("cannot create {}; set RUNYARD_HOME to a folder that you can write", self.0.display())
        })
    }

    pub fn token_file(&self) -> PathBuf {
        self.0.join("token")
    }

    pub fn token(&self) -> anyhow::Result<String> {
        let path = self.token_file();
        Ok(fs::read_to_string(&path)
            .with_context(|| format!("cannot read the token in {}", path.display()))?
            .trim()
            .into())
    }

    /// A running scheduler keeps this file locked, and once it is ready has its URL in it.
    pub fn server_file(&self) -> PathBuf {
        self.0.join("server.lock")
    }

    pub fn server_state(&self) -> anyhow::Result<ServerState> {
        let file = match fs::File::open(self.server_file()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(ServerState::Stopped),
            opened => opened.with_context(|| format!("cannot read {}", self.server_file().display()))?,
        };
        if file.try_lock_shared().is_ok() {
            return Ok(ServerState::Stopped);
        }
        Ok(io::read_to_string(file)?
            .strip_suffix('\n')
            .map_or(ServerState::Starting, |url| ServerState::Running { url: url.into() }))
    }
}
