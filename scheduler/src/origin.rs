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
use runyard_proto::refusal::refuse;
use serde::{Deserialize, Serialize};
use tonic::{Code, Status};

use crate::{net, store::Store};

/// In the store, so that it holds for every scheduler that uses it. Empty once it is resumed.
pub(crate) const RESTORED_SETTING: &str = "restored";
const FILE: &str = "origin";

/// What the file says of itself. A copy of it is another file, and one that is moved within its disk is the same.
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

    fn noted_in(home: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(home.join(FILE)).ok()?).ok()
    }

    /// Some file systems number their files anew when they are mounted.
    fn is_same_file(&self, other: &Self) -> bool {
        self.created
            .zip(other.created)
            .map_or(self.inode == other.inode, |(own, others)| own == others)
    }
}

/// Where the original is, if the home is a copy.
pub(crate) fn original_of(home: &Path) -> Option<String> {
    let (noted, now) = (Origin::noted_in(home)?, Origin::of(home).ok()?);
    let has_moved = noted.host == now.host
        && noted.home != now.home
        && matches!(noted.home.join(FILE).try_exists(), Ok(false));
    (!noted.is_same_file(&now) && !has_moved)
        .then(|| format!("{} on {}", noted.home.display(), noted.host))
}

/// Makes it the original, here and from now on.
pub fn claim_home(home: &Path) -> anyhow::Result<()> {
    let claim = || {
        let is_noted = |now: &Origin| {
            Origin::noted_in(home).is_some_and(|it| it.is_same_file(now) && it.home == home)
        };
        if Origin::of(home).is_ok_and(|now| is_noted(&now)) {
            return Ok(());
        }
        fs::File::create(home.join(FILE))?;
        fs::write(home.join(FILE), serde_json::to_vec(&Origin::of(home)?)?)
    };
    claim().with_context(|| format!("cannot write in {}", home.display()))
}

/// Why the scheduler must not act, if it must not.
pub(crate) async fn inertia(home: &Path, store: &Store) -> anyhow::Result<Option<String>> {
    let is_restored = store
        .setting(RESTORED_SETTING)
        .await?
        .is_some_and(|value| !value.is_empty());
    let copied = original_of(home).map(|original| format!("it is a copy of {original}"));
    Ok(copied.or(is_restored.then(|| "it was restored from a backup".into())))
}

pub(crate) fn refusal(code: Code, why: &str) -> Status {
    let hint = "once the original is gone for good, an admin lets this one act with `runyard server resume`";
    refuse(code, format!("this scheduler is inert, since {why}"), hint)
}
