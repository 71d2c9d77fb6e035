//! What makes a folder a node: its credential, and the runtime that it chose at its first start.

use std::{fs, io, path::Path};

use anyhow::{Context, bail};
use runyard_client::Connection;
use runyard_proto::{AGENT_LOCK_FILE, JoinToken};
use rustix::fs::FlockOperation;
use serde::{Deserialize, Serialize};

use crate::{docker::Engine, files};

const IDENTITY_FILE: &str = "node.json";

pub(crate) struct Identity {
    pub token: JoinToken,
    pub runtime: Runtime,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Runtime {
    Docker { address: String },
    Process { why: String },
}

#[derive(Serialize, Deserialize)]
struct Stored {
    token: String,
    runtime: Runtime,
}

/// Held for as long as the file stays open.
pub(crate) fn lock_folder(folder: &Path) -> anyhow::Result<fs::File> {
    let open = || fs::File::options().create(true).append(true).open(folder.join(AGENT_LOCK_FILE));
    let file = files::create_private_folder(folder)
        .and_then(|()| open())
        .with_context(|| format!("cannot use {}", folder.display()))?;
    if rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive).is_err() {
        bail!("another agent is using {}; stop it, or give another --dir", folder.display());
    }
    Ok(file)
}

/// Makes the folder no node, and removes it if that leaves it empty.
pub(crate) fn leave(folder: &Path) -> io::Result<()> {
    if folder.join(IDENTITY_FILE).exists() {
        fs::remove_file(folder.join(IDENTITY_FILE))?;
    }
    fs::remove_file(folder.join(AGENT_LOCK_FILE))?;
    let _ = fs::remove_dir(folder);
    Ok(())
}

impl Identity {
    pub fn load(folder: &Path) -> anyhow::Result<Option<Self>> {
        let path = folder.join(IDENTITY_FILE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let identity = serde_json::from_slice(&bytes)
            .ok()
            .and_then(|Stored { token, runtime }| Some(Self { token: JoinToken::from_text(&token)?, runtime }));
        identity
            .map(Some)
            .with_context(|| format!("{} is damaged; join again with a new token and folder", path.display()))
    }

    pub async fn load_or_join(folder: &Path, join_token: Option<&str>) -> anyhow::Result<Self> {
        if let Some(identity) = Self::load(folder)? {
            return Ok(identity);
        }
        let text = join_token.with_context(|| format!("{} is not a node yet; give --join TOKEN", folder.display()))?;
        let token = JoinToken::from_text(text).context("that is not a join token; copy it again, whole")?;
        let address = Engine::configured_address();
        let runtime = match Engine::new(address.clone(), &token).check().await {
            Ok(()) => Runtime::Docker { address },
            Err(why) => Runtime::Process { why },
        };
        let stored = serde_json::to_vec(&Stored { token: text.into(), runtime: runtime.clone() })?;
        files::write_durably(&folder.join(IDENTITY_FILE), &stored, 0o600)
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        Ok(Self { token, runtime })
    }

    pub fn connect(&self) -> anyhow::Result<Connection> {
        Connection::new(&self.token.addresses[0], &self.token.secret)
    }

    pub fn engine(&self) -> Option<Engine> {
        match &self.runtime {
            Runtime::Docker { address } => Some(Engine::new(address.clone(), &self.token)),
            Runtime::Process { .. } => None,
        }
    }
}
