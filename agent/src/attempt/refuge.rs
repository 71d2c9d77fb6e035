//! Files that could not be stored with their run stay on the machine, in its cache.

use std::{fs, io, path::PathBuf};

use walkdir::WalkDir;

use super::{Attempt, Folder};
use crate::{Node, files};

/// Each of these markers holds the name of the attempt's folder among the cache's kept files.
const NAME_FILE: &str = "refuge";
/// Exists from the command's end until its results are stored.
const UNSTORED_FILE: &str = "unstored";
const UNLISTED_FILE: &str = "unlisted";

impl Attempt {
    pub fn refuge(&self) -> PathBuf {
        self.node.cache.kept(&self.refuge_name())
    }

    fn refuge_name(&self) -> String {
        format!("{:.200}-{}", self.work.run_name, self.folder.id)
    }

    pub fn describe_refuge(&self) -> String {
        let folder = self.refuge();
        let node = self.node_name();
        format!(
            "They stay in {} on {node} while its cache has room, unless the machine is released.",
            folder.display()
        )
    }

    /// Call this before the command starts, since the command may fill the disk.
    pub(super) fn name_refuge(&self) {
        let _ = fs::write(self.folder.root.join(NAME_FILE), self.refuge_name());
    }

    pub(super) fn note_unstored(&self, is_unstored: bool) {
        let named = self.folder.root.join(NAME_FILE);
        let unstored = self.folder.root.join(UNSTORED_FILE);
        if is_unstored && self.folder.has_started() {
            let _ = fs::rename(named, unstored);
        } else {
            let _ = fs::rename(unstored, named);
        }
    }

    /// Makes the whole of the job's folder stay on the machine, whatever else is stored.
    pub fn leave_all_files(&self) {
        let _ = fs::write(self.folder.root.join(UNLISTED_FILE), self.refuge_name());
    }
}

/// Comes before the folder of an attempt is removed.
pub(super) async fn keep_unstored_files(node: &Node, folder: &Folder) {
    let read = |marker| fs::read_to_string(folder.root.join(marker));
    let Ok(name) = read(UNSTORED_FILE).or_else(|_| read(UNLISTED_FILE)) else {
        return;
    };
    let name = name.replace('/', "_");
    let job = folder.job();
    let refuge = node.cache.kept(&name);
    tracing::warn!(folder = %refuge.display(), "the results of an attempt were not stored, and are kept on this machine");

    let keep = move || {
        if fs::rename(&job, &refuge).is_ok() {
            return Ok(());
        }
        let found = WalkDir::new(&job)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_file());
        for file in found.map(walkdir::DirEntry::into_path) {
            let relative = file.strip_prefix(&job).map_err(io::Error::other)?;
            files::link_or_copy(&file, &refuge.join(relative))?;
        }
        Ok(())
    };

    if let Err(error) = files::blocking(keep).await {
        // The cache may be on another disk, and that full.
        let beside = folder
            .root
            .parent()
            .unwrap_or(&folder.root)
            .with_file_name(format!("kept-{name}"));
        match fs::rename(folder.job(), &beside) {
            Ok(()) => {
                tracing::warn!(%error, folder = %beside.display(), "the cache cannot take them, so they are here")
            }
            Err(_) => tracing::error!(%error, "cannot keep them"),
        }
    }
    node.cache.request_eviction();
}
