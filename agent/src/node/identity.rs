//! What makes a folder a node: its credential, its runtime, and where its schedulers are.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use runyard_client::{Connection, Target};
use runyard_proto::{AGENT_LOCK_FILE, AttemptId, JoinToken};
use rustix::fs::FlockOperation;
use serde::{Deserialize, Serialize};

use crate::{
    attempt_folder::Folder,
    docker::{self, Docker},
    files,
    runtime::RuntimeKind,
};

pub(crate) const IDENTITY_FILE: &str = "node.json";

pub(crate) struct Identity {
    pub token: JoinToken,
    pub runtime: RuntimeKind,
    path: PathBuf,
    /// Addresses beside the token's, which the scheduler has named since.
    learned: Mutex<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    token: String,
    runtime: RuntimeKind,
    addresses: Vec<String>,
}

/// The lock is held for as long as the returned file stays open.
pub(crate) fn lock_folder(folder: &Path) -> anyhow::Result<fs::File> {
    let open = || {
        fs::File::options()
            .create(true)
            .append(true)
            .open(folder.join(AGENT_LOCK_FILE))
    };
    let file = files::create_private_folder(folder)
        .and_then(|()| open())
        .with_context(|| format!("cannot use {}", folder.display()))?;
    if rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive).is_err() {
        bail!(
            "another agent is using {}; stop it, or give another --dir",
            folder.display()
        );
    }
    Ok(file)
}

/// Returns once the folder has been moved or deleted. `lock` is from [`lock_folder`].
pub(crate) async fn folder_gone(folder: &Path, lock: &fs::File) {
    let has_moved = || match (fs::metadata(folder.join(AGENT_LOCK_FILE)), lock.metadata()) {
        (Ok(there), Ok(held)) => there.ino() != held.ino(),
        (there, _) => there.is_err_and(|error| error.kind() == io::ErrorKind::NotFound),
    };
    while !has_moved() {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

/// Deletes the node's identity and lock, and the folder if that leaves it empty.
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
        let parse = || {
            let stored: Stored = serde_json::from_slice(&bytes).ok()?;
            let token = JoinToken::from_text(&stored.token)?;
            Some(Self {
                learned: stored.addresses.into(),
                ..Self::new(folder, token, stored.runtime)
            })
        };
        parse().map(Some).with_context(|| {
            format!(
                "{} is damaged; join again with a new token and folder",
                path.display()
            )
        })
    }

    pub fn new(folder: &Path, token: JoinToken, runtime: RuntimeKind) -> Self {
        Self {
            token,
            runtime,
            path: folder.join(IDENTITY_FILE),
            learned: Mutex::default(),
        }
    }

    pub fn save(&self) -> anyhow::Result<()> {
        let stored = Stored {
            token: self.token.to_text(),
            runtime: self.runtime.clone(),
            addresses: self.learned.lock().clone(),
        };
        files::write_durably(&self.path, &serde_json::to_vec(&stored)?, 0o600)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn addresses(&self) -> Vec<String> {
        [&self.token.addresses[..], &self.learned.lock()].concat()
    }

    /// Stores the addresses that the scheduler has named. Returns whether they have changed.
    pub fn learn(&self, mut addresses: Vec<String>) -> bool {
        // The credential must not go in plain text to whatever has a scheduler's loopback port on this machine.
        let is_secure = |address: &String| address.starts_with("https://");
        let needs_tls = self.token.addresses.iter().all(is_secure);
        addresses.retain(|address| {
            (is_secure(address) || !needs_tls)
                && !self.token.addresses.contains(address)
                && Target::check_address(address).is_ok()
        });
        let is_new = std::mem::replace(&mut *self.learned.lock(), addresses.clone()) != addresses;
        if is_new && let Err(error) = self.save() {
            tracing::warn!(
                error = format!("{error:#}"),
                "the schedulers' addresses are kept in memory only"
            );
        }
        is_new
    }

    pub fn connect(&self) -> anyhow::Result<Connection> {
        Connection::with_token(&JoinToken {
            addresses: self.addresses(),
            ..self.token.clone()
        })
    }

    pub fn attempt_folder(&self, node_folder: &Path, id: AttemptId) -> Folder {
        let is_in_pod = matches!(self.runtime, RuntimeKind::Pod);
        Folder::new(node_folder, &docker::owner_id(&self.token), id, is_in_pod)
    }

    pub fn docker(&self) -> Option<Docker> {
        match &self.runtime {
            RuntimeKind::Docker { address } => Some(Docker::new(address.clone(), &self.token)),
            RuntimeKind::Process { .. } | RuntimeKind::Pod => None,
        }
    }
}
