//! Which of a command's files the scheduler has, so that only changes are told.
//!
//! Every node of a job resumes from the same files. A node that reported them all again would undo its peers' changes.

use std::{
    collections::{BTreeMap, HashSet},
    fs, io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use runyard_proto::{File, FileRecord, blob, record::Record};
use serde::{Deserialize, Serialize};

use super::walk::{Entry, Tree};
use crate::{attempt_folder::Folder, files};

/// A file whose stamp is unchanged is unchanged. Times are in nanoseconds.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub inode: u64,
    size: u64,
    pub modified: i64,
    pub changed: i64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Saved {
    pub file: File,
    pub stamp: Stamp,
    /// It was open for writing at the time.
    pub was_open: bool,
    pub is_unfinished: bool,
}

pub(super) struct UploadIndex {
    path: PathBuf,
    /// By output and path.
    entries: BTreeMap<(String, String), Saved>,
    has_changes: bool,
}

impl Stamp {
    pub fn of(file: &fs::Metadata) -> Self {
        let modified = file
            .mtime()
            .saturating_mul(1_000_000_000)
            .saturating_add(file.mtime_nsec());
        Self {
            inode: file.ino(),
            size: file.len(),
            modified,
            changed: files::changed_at(file),
        }
    }

    /// True also after a change of the file's owner or mode.
    pub fn has_same_writes(self, other: Self) -> bool {
        Self {
            changed: other.changed,
            ..self
        } == other
    }

    pub fn modified_at(self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.modified.max(0) as u64)
    }
}

impl UploadIndex {
    pub fn load(folder: &Folder) -> Self {
        let path = folder.root.join("saved.json");
        let entries = fs::read(&path)
            .ok()
            .and_then(|text| serde_json::from_slice::<Vec<_>>(&text).ok());
        Self {
            path,
            entries: entries.into_iter().flatten().collect(),
            has_changes: false,
        }
    }

    /// Call this after the records are in the spool. If the index is lost in between, they are only sent again.
    pub fn store(&mut self) -> io::Result<()> {
        if self.has_changes {
            let entries: Vec<_> = self.entries.iter().collect();
            files::write_atomically(&self.path, &serde_json::to_vec(&entries)?, 0o600)?;
            self.has_changes = false;
        }
        Ok(())
    }

    pub fn saved(&self, entry: &Entry) -> Option<&Saved> {
        self.entries
            .get(&(entry.output.clone(), entry.file.path.clone()))
    }

    pub fn is_current(&self, entry: &Entry) -> bool {
        self.saved(entry)
            .is_some_and(|saved| saved.stamp == entry.stamp && !saved.is_unfinished)
    }

    pub fn has_any_file_below(&self, output: &str, folder: &str) -> bool {
        let from_here = self
            .entries
            .range((output.to_owned(), format!("{folder}/"))..);
        let mut below = from_here
            .take_while(|((of, path), _)| of == output && blob::below(folder, path).is_some());
        below.any(|(_, saved)| saved.file.is_regular() && !saved.is_unfinished)
    }

    pub fn note(&mut self, output: &str, saved: Saved) {
        self.entries
            .insert((output.into(), saved.file.path.clone()), saved);
        self.has_changes = true;
    }

    /// Forgets what the trees no longer have, and returns the records that tell so.
    ///
    /// With `spares_files`, that is only what stands in the way of a present entry.
    pub fn remove_missing(
        &mut self,
        trees: &[Tree],
        present: &[Entry],
        spares_files: bool,
    ) -> Vec<Record> {
        let paths: HashSet<_> = present
            .iter()
            .map(|entry| (entry.output.as_str(), entry.file.path.as_str()))
            .collect();
        let leaves = present.iter().filter(|entry| !entry.file.is_folder());
        let leaves: HashSet<_> = leaves
            .map(|entry| (entry.output.as_str(), entry.file.path.as_str()))
            .collect();
        let folders: HashSet<_> = paths
            .iter()
            .flat_map(|(output, path)| folders_of(output, path))
            .collect();
        let is_gone = |(output, path): &(String, String), _: &mut Saved| {
            let key = (output.as_str(), path.as_str());
            let is_in_the_way = || {
                folders.contains(&key)
                    || folders_of(output, path).any(|folder| leaves.contains(&folder))
            };
            let is_missing =
                !paths.contains(&key) && trees.iter().any(|tree| tree.holds(output, path));
            is_missing && (!spares_files || is_in_the_way())
        };
        let removals: Vec<_> = self
            .entries
            .extract_if(.., is_gone)
            .map(|(key, _)| removal(key))
            .collect();
        self.has_changes |= !removals.is_empty();
        removals
    }
}

fn folders_of<'a>(output: &'a str, path: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    runyard_proto::tree::parents(path).map(move |folder| (output, folder))
}

fn removal((output, path): (String, String)) -> Record {
    Record::RemovedFile(FileRecord {
        output,
        file: Some(File {
            path,
            ..File::default()
        }),
        ..FileRecord::default()
    })
}
