//! Files that the command holds open for writing, and when one of them can be trusted all the same.

use std::{
    collections::HashMap,
    io::{self, Read},
    os::unix::fs::FileExt,
    time::{Duration, SystemTime},
};

use runyard_shim_protocol::protocol::{ANSWER_FILE, OpenFile, OpenFiles, QUESTION_FILE};
use serde::{Deserialize, Serialize};

use super::{
    upload_index::UploadIndex,
    walk::{Entry, Walker},
};
use crate::{attempt_folder::Folder, files};

const ANSWER_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A file that has not been written for this long is still.
const STILL: Duration = Duration::from_secs(2);
/// No checkpoint takes this long to write, with a pause at its end.
const LONG_OPEN: Duration = Duration::from_secs(600);
const HELD_FILE: &str = "held.json";

/// Asks the shim which files are open. The shim also makes the outputs readable for the agent.
pub(super) async fn ask_shim(folder: &Folder) -> io::Result<OpenFiles> {
    let question = folder.control().join(QUESTION_FILE);
    files::write_atomically(&question, b"", 0o644)?;
    while question.exists() {
        tokio::time::sleep(ANSWER_POLL_INTERVAL).await;
    }
    let answer = folder.read_from_shim(ANSWER_FILE);
    Ok(OpenFiles::decode(&answer.unwrap_or_default()))
}

/// A file that has been renamed or replaced since is another.
pub(super) fn find(open: &OpenFiles, walker: &Walker, entry: &Entry) -> Option<OpenFile> {
    let within = entry
        .source
        .strip_prefix(&walker.root)
        .ok()?
        .strip_prefix("job")
        .ok()?;
    open.0
        .get(&*within.to_string_lossy())
        .copied()
        .filter(|file| file.inode == entry.stamp.inode)
}

/// The files that were open at the last save, by inode, each with the time of the first save that found it so.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Held(HashMap<u64, SystemTime>);

impl Held {
    pub fn load(folder: &Folder) -> Self {
        let text = std::fs::read(folder.root.join(HELD_FILE)).unwrap_or_default();
        serde_json::from_slice(&text).unwrap_or_default()
    }

    pub fn renew(&self, folder: &Folder, open: &OpenFiles) -> io::Result<()> {
        let since = |inode| self.0.get(&inode).copied().unwrap_or_else(SystemTime::now);
        let held = Self(
            open.0
                .values()
                .map(|file| (file.inode, since(file.inode)))
                .collect(),
        );
        files::write_atomically(
            &folder.root.join(HELD_FILE),
            &serde_json::to_vec(&held)?,
            0o600,
        )
    }

    pub fn has(&self, entry: &Entry) -> bool {
        self.0.contains_key(&entry.stamp.inode)
    }

    /// Whether a later attempt can go on from the file as it was at `time`, although it is open.
    ///
    /// A database or a table of results stays open for the whole run. A checkpoint is open only while it is written.
    pub fn is_usable(
        &self,
        entry: &Entry,
        open: OpenFile,
        walker: &Walker,
        upload_index: &UploadIndex,
        time: SystemTime,
    ) -> bool {
        let Ok(content) = walker.open(&entry.source) else {
            return false;
        };
        if is_always_usable(entry, &content) {
            return true;
        }
        if entry.stamp.modified_at() + STILL > time {
            return false;
        }
        if upload_index
            .saved(entry)
            .is_some_and(|saved| !saved.was_open)
        {
            return self.is_long_open(entry, time);
        }
        open.is_read_write || self.has(entry) || is_lines_of_text(&content, entry.file.size)
    }

    pub fn is_long_open(&self, entry: &Entry, time: SystemTime) -> bool {
        self.0
            .get(&entry.stamp.inode)
            .is_some_and(|since| *since + LONG_OPEN < time)
    }
}

/// The path of the SQLite database that a file belongs to, or else its own. A database is saved with its journal.
pub(super) fn group(path: &str) -> &str {
    ["-wal", "-shm", "-journal"]
        .iter()
        .find_map(|suffix| path.strip_suffix(suffix))
        .unwrap_or(path)
}

/// These formats are made to be read after a crash at any moment.
fn is_always_usable(entry: &Entry, content: &std::fs::File) -> bool {
    let mut magic = [0; 16];
    let is_sqlite = content.read_exact_at(&mut magic, 0).is_ok() && magic == *b"SQLite format 3\0";
    is_sqlite
        || group(&entry.file.path) != entry.file.path
        || entry.file.path.contains(".tfevents.")
}

fn is_lines_of_text(content: &std::fs::File, size: u64) -> bool {
    let mut start = Vec::new();
    let mut last = [0];
    let is_read = content
        .take(4096)
        .read_to_end(&mut start)
        .and(content.read_exact_at(&mut last, size.saturating_sub(1)));
    is_read.is_ok() && last == *b"\n" && !start.contains(&0)
}
