//! The exclusive lock on a home.

use std::{fs, io, os::unix::fs::FileExt};

use anyhow::Context;

use crate::{
    connect::POLL_INTERVAL,
    error::refused,
    home::{Home, ServerInfo, process_namespace},
};

/// The file is overwritten and never shortened, so that it can be changed on a full disk.
const FILE_BYTES: u64 = 4096;

/// Holds the lock until it is dropped.
pub struct Claim(fs::File);

impl Claim {
    /// `hint` is shown if a scheduler holds the lock.
    pub async fn take(home: &Home, hint: &str) -> anyhow::Result<Self> {
        let cannot_write = || format!("cannot write in {}", home.path().display());
        home.create()?;
        let file = fs::File::options()
            .create(true)
            .truncate(false)
            .write(true)
            .open(home.server_file());
        let claim = Self(file.with_context(cannot_write)?);
        // A command that only checks for a scheduler holds the lock for a moment too.
        for _ in 0..100 {
            if claim.0.try_lock().is_ok() {
                claim.write("").with_context(cannot_write)?;
                return Ok(claim);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Err(refused(
            format!(
                "a scheduler is already running for {}",
                home.path().display()
            ),
            hint,
        ))
    }

    pub fn announce(&self, server_info: ServerInfo) -> io::Result<()> {
        let server_info = ServerInfo {
            pid: std::process::id(),
            namespace: process_namespace(),
            ..server_info
        };
        self.write(&serde_json::to_string(&server_info)?)
    }

    fn write(&self, text: &str) -> io::Result<()> {
        let mut bytes = text.as_bytes().to_vec();
        let min_length = self.0.metadata()?.len().max(FILE_BYTES) as usize;
        bytes.resize(bytes.len().max(min_length), b' ');
        self.0.write_all_at(&bytes, 0)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // The next holder must not be mistaken for this process. A claim that never got the lock writes nothing.
        if self.0.try_lock().is_ok() {
            let _ = self.write("");
        }
    }
}
