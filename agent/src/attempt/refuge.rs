//! Files that could not be stored with their run stay on the machine, in its cache.

use std::{fs, io, path::PathBuf};

use walkdir::WalkDir;

use super::{Attempt, Folder};
use crate::{Node, files};

/// There from the command's end until its results are stored. It holds the name of their refuge.
const UNSTORED_FILE: &str = "unstored";

impl Attempt {
    pub fn refuge(&self) -> PathBuf {
        self.node.cache.kept(&self.refuge_name())
    }

    fn refuge_name(&self) -> String {
        format!("{:.200}-{}", self.work.run_name, self.folder.id)
    }

    pub fn describe_refuge(&self) -> String {
        let (folder, node) = (self.refuge(), self.node_name());
        format!("They stay in {} on {node} while its cache has room, unless the machine is released.", folder.display())
    }

    pub(super) fn note_unstored(&self, is_unstored: bool) {
        let path = self.folder.root.join(UNSTORED_FILE);
        if is_unstored && self.folder.has_started() {
            let _ = fs::write(path, self.refuge_name());
        } else {
            let _ = fs::remove_file(path);
        }
    }
}

/// Comes before the folder of an attempt is removed.
pub(super) async fn keep_unstored_files(node: &Node, folder: &Folder) {
    let Ok(name) = fs::read_to_string(folder.root.join(UNSTORED_FILE)) else { return };
    let (job, refuge) = (folder.job(), node.cache.kept(&name.replace('/', "_")));
    tracing::warn!(folder = %refuge.display(), "the results of an attempt were not stored, and are kept on this machine");
    let keep = move || {
        if fs::rename(&job, &refuge).is_ok() {
            return Ok(());
        }
        let found = WalkDir::new(&job).into_iter().flatten().filter(|entry| entry.file_type().is_file());
        for file in found.map(walkdir::DirEntry::into_path) {
            files::link_or_copy(&file, &refuge.join(file.strip_prefix(&job).map_err(io::Error::other)?))?;
        }
        Ok(())
    };
    if let Err(error) = files::blocking(keep).await {
        tracing::error!(%error, "cannot keep them");
    }
    node.cache.look_at_budget();
}
