//! Files that could not be stored with their run stay on the machine, in its cache.

use std::{fs, io, path::PathBuf};

use walkdir::WalkDir;

use crate::{attempt_folder::Folder, cache::Cache, files};

/// Each of these markers holds the name of the attempt's folder among the cache's kept files.
const NAME_FILE: &str = "refuge";
/// Exists from the command's end until its results are stored.
const UNSTORED_FILE: &str = "unstored";
const UNLISTED_FILE: &str = "unlisted";

/// Where one attempt's unstored files go, and the markers that tell a later agent whether there are any.
#[derive(Clone, Copy)]
pub(crate) struct Unstored<'a> {
    pub cache: &'a Cache,
    pub folder: &'a Folder,
    pub run_name: &'a str,
}

impl Unstored<'_> {
    pub(super) fn kept_folder(&self) -> PathBuf {
        self.cache.kept(&self.kept_name())
    }

    fn kept_name(&self) -> String {
        format!("{:.200}-{}", self.run_name, self.folder.id)
    }

    pub(super) fn describe(&self, node: &str) -> String {
        let folder = self.kept_folder();
        format!(
            "They stay in {} on {node} while its cache has room, unless the machine is released.",
            folder.display()
        )
    }

    /// Call this before the command starts, since the command may fill the disk.
    pub fn prepare(&self) {
        let _ = fs::write(self.folder.root.join(NAME_FILE), self.kept_name());
    }

    pub fn mark(&self, is_unstored: bool) {
        let named = self.folder.root.join(NAME_FILE);
        let unstored = self.folder.root.join(UNSTORED_FILE);
        if is_unstored && self.folder.has_started() {
            let _ = fs::rename(named, unstored);
        } else {
            let _ = fs::rename(unstored, named);
        }
    }

    /// Makes the whole of the job's folder stay on the machine, whatever else is stored.
    pub(super) fn leave_all_files(&self) {
        let _ = fs::write(self.folder.root.join(UNLISTED_FILE), self.kept_name());
    }
}

/// Comes before the folder of an attempt is removed.
pub(crate) async fn keep_unstored_files(cache: &Cache, folder: &Folder) {
    let read = |marker| fs::read_to_string(folder.root.join(marker));
    let Ok(name) = read(UNSTORED_FILE).or_else(|_| read(UNLISTED_FILE)) else {
        return;
    };
    let name = name.replace('/', "_");
    let job = folder.job();
    let kept_folder = cache.kept(&name);
    tracing::warn!(folder = %kept_folder.display(), "the results of an attempt were not stored, and are kept on this machine");

    let keep = move || {
        if fs::rename(&job, &kept_folder).is_ok() {
            return Ok(());
        }
        let found = WalkDir::new(&job)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_file());
        for file in found.map(walkdir::DirEntry::into_path) {
            let relative = file.strip_prefix(&job).map_err(io::Error::other)?;
            files::link_or_copy(&file, &kept_folder.join(relative))?;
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
    cache.request_eviction();
}

#[cfg(test)]
mod tests {
    use runyard_proto::AttemptId;

    use super::*;

    /// Whether a file of a command that has ended stays in the cache when the attempt's folder goes.
    async fn is_kept(is_stored: bool) -> bool {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::open(root.path().join("cache"), None).unwrap();
        let folder = Folder::new(root.path(), "test", AttemptId::default(), false);
        fs::create_dir_all(folder.working_folder()).unwrap();
        let unstored = Unstored {
            cache: &cache,
            folder: &folder,
            run_name: "train",
        };

        unstored.prepare();
        folder.mark_started().unwrap();
        fs::write(folder.working_folder().join("model.pt"), "weights").unwrap();
        unstored.mark(true);
        if is_stored {
            unstored.mark(false);
        }

        keep_unstored_files(&cache, &folder).await;
        unstored.kept_folder().join("work/model.pt").exists()
    }

    #[tokio::test]
    async fn files_stay_on_the_machine_only_if_they_were_not_stored() {
        assert!(is_kept(false).await);
        assert!(!is_kept(true).await);
    }
}
