//! Telling what a command has written from the code that it was given.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    path::PathBuf,
    time::Duration,
};

use prost::Message;
use runyard_proto::{File, Manifest, tree};

use super::{
    upload_index::Stamp,
    walk::{Entry, Listing},
};
use crate::{
    attempt_folder::Folder,
    code_record::{EARLIER, RECORD_FILE, is_among_results},
};

/// What was laid out in the working folder.
#[derive(Default)]
pub(super) struct Code {
    files: HashMap<PathBuf, File>,
    empty_folders: HashSet<PathBuf>,
    /// The stamp of the code's record, which has the files' mtime, and was written after them.
    stamp: Option<Stamp>,
}

impl Code {
    pub fn of(folder: &Folder) -> Self {
        let read = || {
            let path = folder.root.join(RECORD_FILE);
            let manifest = Manifest::decode(fs::read(&path)?.as_slice())?;
            let top = folder.working_folder().canonicalize()?;
            let source = |path: &str| top.join(tree::local_path(path));
            io::Result::Ok(Self {
                empty_folders: manifest
                    .empty_folders
                    .iter()
                    .map(|path| source(path))
                    .collect(),
                files: manifest
                    .files
                    .into_iter()
                    .map(|file| (source(&file.path), file))
                    .collect(),
                stamp: Some(Stamp::of(&fs::metadata(path)?)),
            })
        };
        read().unwrap_or_default()
    }

    /// What a link leads to stays, and so does what is listed through a link.
    pub fn remove_from(&self, listing: &mut Listing) {
        let links = listing.entries.iter().filter(|entry| entry.file.is_link());
        let linked: HashSet<_> = links
            .filter_map(|link| link.source.canonicalize().ok())
            .collect();
        listing.entries.retain(|entry| {
            let is_linked =
                || !linked.is_empty() && entry.source.ancestors().any(|path| linked.contains(path));
            !self.is_untouched(entry) || is_linked()
        });
    }

    fn is_untouched(&self, entry: &Entry) -> bool {
        let Some(record) = self.stamp else {
            return false;
        };
        if entry.file.is_folder() {
            return self.empty_folders.contains(&entry.source);
        }
        let Some(given) = self
            .files
            .get(&entry.source)
            .filter(|given| is_at(entry, &given.path))
        else {
            return false;
        };
        let earlier = if is_among_results(&given.path) {
            EARLIER
        } else {
            Duration::ZERO
        };
        if entry.stamp.modified_at() != record.modified_at() - earlier
            || entry.file.size != given.size
        {
            return false;
        }
        // `cp -p` can give a file that time, and a change of owner gives it another `changed`.
        let hash = || {
            fs::File::open(&entry.source)
                .and_then(runyard_client::hash_file)
                .map(|(hash, _)| hash)
        };
        entry.stamp.changed < record.changed || hash().is_ok_and(|hash| hash == given.hash)
    }
}

fn is_at(entry: &Entry, path: &str) -> bool {
    match entry.output.as_str() {
        "" => entry.file.path == path,
        runyard_proto::WORKDIR_OUTPUT => entry.file.path.strip_prefix("workdir/") == Some(path),
        _ => false,
    }
}
