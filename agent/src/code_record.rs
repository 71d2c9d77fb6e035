//! The record of the code that a command was given. Staging writes it, so that the results can leave that code out.

use std::{
    fs, io,
    time::{Duration, SystemTime},
};

use prost::Message;
use runyard_proto::{Manifest, tree};

use crate::{attempt_folder::Folder, files};

pub(crate) const RECORD_FILE: &str = "code.pb";

/// Old results that came with the code are this much older than the rest. Copying a file there with its time then shows.
pub(crate) const EARLIER: Duration = Duration::from_secs(2);

/// The time for the code's files. No write that comes later can give a file the same.
pub(crate) fn code_time() -> SystemTime {
    SystemTime::now() - Duration::from_secs(2)
}

/// Records the code, once it is laid out with the time `modified`.
pub(crate) fn note_code(
    folder: &Folder,
    manifest: &Manifest,
    modified: SystemTime,
) -> io::Result<()> {
    for file in manifest
        .files
        .iter()
        .filter(|file| is_among_results(&file.path))
    {
        let path = folder.working_folder().join(tree::local_path(&file.path));
        // A resumed attempt's file may have taken its place, and its mode may close it.
        if let Ok(file) = files::open_without_following(&path)
            && file.metadata()?.modified()? == modified
        {
            file.set_modified(modified - EARLIER)?;
        }
    }
    let path = folder.root.join(RECORD_FILE);
    fs::write(&path, manifest.encode_to_vec())?;
    fs::File::open(path)?.set_modified(modified)
}

pub(crate) fn is_among_results(path: &str) -> bool {
    path.starts_with("outputs/") || path.starts_with("logs/")
}
