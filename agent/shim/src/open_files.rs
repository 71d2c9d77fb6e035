//! Which files the command is writing, so that half a checkpoint is never taken for a whole one.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use runyard_shim_protocol::protocol::{
    ANSWER_FILE, Launch, OpenFile, OpenFiles, QUESTION_FILE, UNFINISHED_FILE,
};
use rustix::fs::OFlags;

use crate::{ownership, privileges, processes};

pub fn answer_if_asked(control: &Path, launch: &Launch) {
    if !control.join(QUESTION_FILE).exists() {
        return;
    }
    ownership::let_agent_read(control, launch);
    let answer = scan(launch).encode();
    if fs::write(control.join(ANSWER_FILE), answer).is_ok() {
        let _ = fs::remove_file(control.join(QUESTION_FILE));
    }
}

/// The processes must be stopped, or one could open a file between this scan and its end.
pub fn note_unfinished(control: &Path, launch: &Launch, known: &mut OpenFiles) {
    known.0.extend(scan(launch).0);
    if !known.0.is_empty() {
        let _ = fs::write(control.join(UNFINISHED_FILE), known.encode());
    }
}

fn scan(launch: &Launch) -> OpenFiles {
    let mut files = OpenFiles::default();
    let Ok(watched) = fs::canonicalize(&launch.watched) else {
        return files;
    };
    let pids = processes::descendants();
    privileges::with_file_access_of(&launch.account, || {
        for pid in pids {
            let Ok(descriptors) = fs::read_dir(format!("/proc/{pid}/fd")) else {
                continue;
            };
            for descriptor in descriptors.flatten() {
                if let Some((path, file)) = written_file(pid, &descriptor, &watched) {
                    files.0.insert(path, file);
                }
            }
        }
    });
    files
}

/// The file that a descriptor writes, by its path within `watched`.
/// A file that is only appended to is left out: every beginning of a log is a log.
fn written_file(pid: u32, descriptor: &fs::DirEntry, watched: &Path) -> Option<(String, OpenFile)> {
    let target = fs::read_link(descriptor.path()).ok()?;
    let path = target.strip_prefix(watched).ok()?;
    let flags = open_flags(pid, descriptor)?;
    let access = flags & OFlags::ACCMODE;
    if access == OFlags::RDONLY || flags.contains(OFlags::APPEND) {
        return None;
    }
    let file = OpenFile {
        inode: fs::metadata(descriptor.path()).ok()?.ino(),
        is_read_write: access == OFlags::RDWR,
    };
    Some((path.to_string_lossy().into_owned(), file))
}

fn open_flags(pid: u32, descriptor: &fs::DirEntry) -> Option<OFlags> {
    let path = format!("/proc/{pid}/fdinfo/{}", descriptor.file_name().display());
    let details = fs::read_to_string(path).ok()?;
    let octal = details
        .lines()
        .find_map(|line| line.strip_prefix("flags:"))?;
    let bits = u32::from_str_radix(octal.trim(), 8).ok()?;
    Some(OFlags::from_bits_retain(bits))
}
