//! Files that could not be stored with their run stay on the machine, in its cache.

use std::{fs, io, path::PathBuf};

use walkdir::WalkDir;

use super::{Attempt, Folder};
use crate::{Node, files};

/// Each of these holds the name of the refuge.
const NAME_FILE: &str = "refuge";
/// There from the command's end until its results are stored.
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
        let (folder, node) = (self.refuge(), self.node_name());
        format!(
            "They stay in {} on {node} while its cache has room, unless the machine is released.",
            folder.display()
        )
    }

    /// Before the command starts, since it may fill the disk.
    pub(super) fn name_refuge(&self) {
        let _ = fs::write(self.folder.root.join(NAME_FILE), self.refuge_name());
    }

    pub(super) fn note_unstored(&self, is_unstored: bool) {
        let [named, unstored] = [NAME_FILE, UNSTORED_FILE].map(|name| self.folder.root.join(name));
        if is_unstored && self.folder.has_started() {
            let _ = fs::rename(named, unstored);
        } else {
            let _ = fs::rename(unstored, named);
        }
    }

    /// Whatever else is stored, the whole of the job's folder will go to the refuge.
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
    let (job, refuge) = (folder.job(), node.cache.kept(&name));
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
            files::link_or_copy(
                &file,
                &refuge.join(file.strip_prefix(&job).map_err(io::Error::other)?),
            )?;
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
    node.cache.look_at_budget();
}
