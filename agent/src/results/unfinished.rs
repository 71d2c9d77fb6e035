//! What may have been half written when the command ended. It must not take the place of a whole file, nor be resumed from.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    sync::Arc,
    time::{Duration, SystemTime},
};

use runyard_proto::{UNFINISHED_SUFFIX, blob, tree};
use runyard_shim_protocol::protocol::{EXIT_FILE, Exit, OpenFile, OpenFiles, UNFINISHED_FILE};

use super::{
    Closings,
    closings::Closing,
    open_files::{self, Held},
    upload_index::UploadIndex,
    walk::{Entry, Walker},
};
use crate::attempt_folder::Folder;

/// How long after the kernel has closed a dead process's files the shim hears of its death.
const DEATH_DELAY: Duration = Duration::from_millis(300);
/// A GPU's driver holds a dying process up, and so does the engine if the shim is dead too.
const LONG_DEATH_DELAY: Duration = Duration::from_secs(3);

pub(super) struct Unfinished {
    /// The files that were open when the shim sent its signals.
    open: OpenFiles,
    signalled_at: SystemTime,
    held: Held,
    /// If the command died with no warning: a file closed after this time may have been closed by its death.
    suspect_since: Option<SystemTime>,
    closings: Arc<Closings>,
}

impl Unfinished {
    pub fn after(folder: &Folder, closings: &Arc<Closings>, has_gpus: bool) -> Self {
        let suspect_since = match folder
            .read_from_shim(EXIT_FILE)
            .and_then(|text| Exit::decode(&text))
        {
            None => Some(SystemTime::now() - LONG_DEATH_DELAY),
            Some(exit) if exit.memory_kills > Some(0) || (exit.code > 128 && !exit.terminated) => {
                let delay = if has_gpus {
                    LONG_DEATH_DELAY
                } else {
                    DEATH_DELAY
                };
                let died_at = if exit.failed_at > 0 {
                    SystemTime::UNIX_EPOCH + Duration::from_millis(exit.failed_at as u64)
                } else {
                    SystemTime::now()
                };
                Some(died_at - delay)
            }
            Some(_) => None,
        };

        let signalled_at = fs::symlink_metadata(folder.control().join(UNFINISHED_FILE))
            .and_then(|metadata| metadata.modified());
        closings.catch_up();
        Self {
            open: OpenFiles::decode(&folder.read_from_shim(UNFINISHED_FILE).unwrap_or_default()),
            signalled_at: signalled_at.unwrap_or(SystemTime::UNIX_EPOCH),
            held: Held::load(folder),
            suspect_since,
            closings: closings.clone(),
        }
    }

    /// Takes the half-written files out of `entries`, and returns them under other names.
    pub fn set_aside(
        &self,
        walker: &Walker,
        upload_index: &UploadIndex,
        entries: &mut Vec<Entry>,
    ) -> Vec<Entry> {
        let taken: HashSet<_> = entries
            .iter()
            .map(|entry| (&entry.output, entry.file.path.as_str()))
            .collect();
        let mut new_names = BTreeMap::new();
        for torn in entries
            .iter()
            .filter(|entry| self.is_torn(entry, walker, upload_index))
        {
            let extent = extent_of(torn, upload_index, entries);
            let mut name = format!("{extent}{UNFINISHED_SUFFIX}");
            while taken.contains(&(&torn.output, name.as_str())) {
                name += UNFINISHED_SUFFIX;
            }
            new_names.insert((torn.output.clone(), extent.to_owned()), name);
        }

        let rename = |entry: &mut Entry| {
            let path = entry.file.path.clone();
            let mut extents = tree::parents(&path).chain([path.as_str()]);
            let found = extents
                .find_map(|old| Some((old, new_names.get(&(entry.output.clone(), old.into()))?)));
            let Some((old, new)) = found else {
                return false;
            };
            entry.file.path = format!("{new}{}", &path[old.len()..]);
            true
        };
        if new_names.is_empty() {
            Vec::new()
        } else {
            entries.extract_if(.., rename).collect()
        }
    }

    fn is_torn(&self, entry: &Entry, walker: &Walker, upload_index: &UploadIndex) -> bool {
        let is_saved = upload_index
            .saved(entry)
            .is_some_and(|saved| saved.stamp.has_same_writes(entry.stamp) && !saved.is_unfinished);
        if !entry.file.is_regular() || is_saved {
            return false;
        }
        if let Some(open) = open_files::find(&self.open, walker, entry) {
            return !self
                .held
                .is_usable(entry, open, walker, upload_index, self.signalled_at);
        }
        let Some(since) = self.suspect_since else {
            return false;
        };
        let was_open = match self.closings.of(&entry.source) {
            Closing::Renamed => false,
            Closing::At(time) => time > since,
            Closing::Unknown => entry.stamp.modified_at() > since,
        };
        let open = OpenFile {
            inode: entry.stamp.inode,
            is_read_write: false,
        };
        was_open
            && !self
                .held
                .is_usable(entry, open, walker, upload_index, since)
    }
}

/// The path to set aside for a torn file. A new folder whose last file is torn is half a checkpoint. A folder that has
/// had files since is not.
fn extent_of<'a>(torn: &'a Entry, upload_index: &UploadIndex, entries: &[Entry]) -> &'a str {
    let path = torn.file.path.as_str();
    let Some((folder, _)) = path.rsplit_once('/') else {
        return path;
    };
    let is_whole_tree = torn.output.is_empty() && !folder.contains('/');
    if is_whole_tree || upload_index.has_any_file_below(&torn.output, folder) {
        return path;
    }
    let Ok(born) = fs::metadata(&torn.source).and_then(|metadata| metadata.created()) else {
        return path;
    };
    let is_beside = |other: &&Entry| {
        *other != torn
            && other.output == torn.output
            && blob::below(folder, &other.file.path).is_some()
    };
    let mut others = entries
        .iter()
        .filter(is_beside)
        .filter(|other| other.file.is_regular());
    if others.all(|other| other.stamp.modified_at() <= born) {
        folder
    } else {
        path
    }
}
