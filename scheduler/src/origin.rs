//! Telling a home from a copy of it.
//!
//! A restored or copied home knows the original's machines, schedules and webhooks, so it is inert until it is resumed.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::Context;
use runyard_store::Store;
use serde::{Deserialize, Serialize};

use crate::{
    error::{Error, ErrorKind},
    net,
};

/// Kept in the store, so that it applies to every scheduler of the store. Empty after `runyard server resume`.
pub(crate) const RESTORED_SETTING: &str = "restored";
const FILE: &str = "origin";

/// The `origin` file's own identity, as recorded in it. Copying the file changes that, and moving it within a disk does not.
#[derive(Serialize, Deserialize)]
struct Origin {
    host: String,
    home: PathBuf,
    inode: u64,
    created: Option<SystemTime>,
}

impl Origin {
    fn of(home: &Path) -> io::Result<Self> {
        let file = fs::metadata(home.join(FILE))?;
        Ok(Self {
            host: net::host_name(),
            home: home.into(),
            inode: file.ino(),
            created: file.created().ok(),
        })
    }

    fn recorded_in(home: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(home.join(FILE)).ok()?).ok()
    }

    /// Some file systems number their files anew when they are mounted.
    fn is_same_file(&self, other: &Self) -> bool {
        match (self.created, other.created) {
            (Some(own), Some(others)) => own == others,
            _ => self.inode == other.inode,
        }
    }
}

/// Where the original is, if the home is a copy.
pub(crate) fn original_of(home: &Path) -> Option<String> {
    let recorded = Origin::recorded_in(home)?;
    let now = Origin::of(home).ok()?;
    let has_moved = recorded.host == now.host
        && recorded.home != now.home
        && matches!(recorded.home.join(FILE).try_exists(), Ok(false));
    if recorded.is_same_file(&now) || has_moved {
        return None;
    }
    Some(format!("{} on {}", recorded.home.display(), recorded.host))
}

/// Makes this home the original, here and from now on.
pub fn claim_home(home: &Path) -> anyhow::Result<()> {
    let claim = || {
        if let Ok(now) = Origin::of(home)
            && let Some(recorded) = Origin::recorded_in(home)
            && recorded.is_same_file(&now)
            && recorded.home == home
        {
            return Ok(());
        }
        fs::File::create(home.join(FILE))?;
        fs::write(home.join(FILE), serde_json::to_vec(&Origin::of(home)?)?)
    };
    claim().with_context(|| format!("cannot write in {}", home.display()))
}

/// Why the scheduler must not act, if it must not.
pub(crate) async fn inert_reason(home: &Path, store: &Store) -> anyhow::Result<Option<String>> {
    let is_restored = store
        .setting(RESTORED_SETTING)
        .await?
        .is_some_and(|value| !value.is_empty());
    if let Some(original) = original_of(home) {
        return Ok(Some(format!("it is a copy of {original}")));
    }
    Ok(is_restored.then(|| "it was restored from a backup".into()))
}

pub(crate) fn refusal(kind: ErrorKind, why: &str) -> Error {
    let hint = "once the original is gone for good, an admin lets this one act with `runyard server resume`";
    Error::new(kind, format!("this scheduler is inert, since {why}")).with_hint(hint)
}
