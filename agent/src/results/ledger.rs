//! Which of a command's outputs the scheduler has, so that only changes are told.
//!
//! Every node of a job resumes from the same files. One that told of them all again would undo its peers' changes.

use std::{collections::BTreeMap, fs, io, os::unix::fs::MetadataExt, path::PathBuf};

use runyard_proto::{File, FileRecord, record::Record};
use serde::{Deserialize, Serialize};

use super::collector::Found;
use crate::{attempt::Folder, files};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub inode: u64,
    size: u64,
    pub modified: (i64, i64),
}

pub(super) struct Ledger {
    path: PathBuf,
    /// By output and path, with each file's hash.
    entries: BTreeMap<(String, String), (Stamp, String)>,
}

impl Stamp {
    pub fn of(file: &fs::Metadata) -> Self {
        Self { inode: file.ino(), size: file.len(), modified: (file.mtime(), file.mtime_nsec()) }
    }
}

impl Ledger {
    pub fn empty(folder: &Folder) -> Self {
        Self { path: folder.root.join("saved.json"), entries: BTreeMap::new() }
    }

    pub fn load(mut self) -> Self {
        let entries = fs::read(&self.path).ok().and_then(|text| serde_json::from_slice::<Vec<_>>(&text).ok());
        self.entries = entries.into_iter().flatten().collect();
        self
    }

    /// After the records are in the spool. If it is lost in between, they are only sent again.
    pub fn store(&self) -> io::Result<()> {
        files::write_atomically(&self.path, &serde_json::to_vec(&self.entries.iter().collect::<Vec<_>>())?, 0o600)
    }

    fn entry(&self, found: &Found) -> Option<&(Stamp, String)> {
        self.entries.get(&(found.output.clone(), found.path.clone()))
    }

    pub fn is_current(&self, found: &Found, stamp: Stamp) -> bool {
        self.entry(found).is_some_and(|(known, _)| *known == stamp)
    }

    pub fn has_content(&self, found: &Found, hash: &str) -> bool {
        self.entry(found).is_some_and(|(_, known)| known == hash)
    }

    pub fn has_any_below(&self, output: &str, folder: &str) -> bool {
        let first = self.entries.range((output.to_owned(), format!("{folder}/"))..).next();
        first.is_some_and(|((of, path), _)| of == output && path.starts_with(&format!("{folder}/")))
    }

    pub fn note(&mut self, found: &Found, stamp: Stamp, hash: String) {
        self.entries.insert((found.output.clone(), found.path.clone()), (stamp, hash));
    }

    /// Forgets the files that are not among those present, and returns the records that tell so.
    pub fn remove_all_but<'a>(&mut self, present: impl Iterator<Item = &'a Found>) -> Vec<Record> {
        let kept = present
            .filter_map(|found| self.entries.remove_entry(&(found.output.clone(), found.path.clone())))
            .collect();
        let removal =
            |(output, path)| Record::RemovedFile(FileRecord { output, file: Some(File { path, ..File::default() }) });
        std::mem::replace(&mut self.entries, kept).into_keys().map(removal).collect()
    }
}
