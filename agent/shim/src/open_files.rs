//! Which files the command is writing, so that half a checkpoint is never taken for a whole one.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

use crate::{
    ownership, processes,
    protocol::{ANSWER_FILE, Launch, OpenFile, OpenFiles, QUESTION_FILE, UNFINISHED_FILE},
    sys,
};

const ACCESS_MODE: u32 = 0o3;
const READ_WRITE: u32 = 0o2;
const APPEND: u32 = 0o2000;

pub fn answer_if_asked(control: &Path, launch: &Launch) {
    if !control.join(QUESTION_FILE).exists() {
        return;
    }
    ownership::let_agent_read(control, launch);
    if fs::write(control.join(ANSWER_FILE), look(launch).encode()).is_ok() {
        let _ = fs::remove_file(control.join(QUESTION_FILE));
    }
}

/// The processes must be stopped, or one could open a file between this look and its end.
pub fn note_unfinished(control: &Path, launch: &Launch, known: &mut OpenFiles) {
    known.0.extend(look(launch).0);
    if !known.0.is_empty() {
        let _ = fs::write(control.join(UNFINISHED_FILE), known.encode());
    }
}

/// A file that is only appended to is left out: every beginning of a log is a log.
fn look(launch: &Launch) -> OpenFiles {
    let Ok(watched) = fs::canonicalize(&launch.watched) else {
        return OpenFiles::default();
    };
    let written = |pid: u32, descriptor: io::Result<fs::DirEntry>| {
        let descriptor = descriptor.ok()?;
        let path = fs::read_link(descriptor.path())
            .ok()?
            .strip_prefix(&watched)
            .ok()?
            .to_string_lossy()
            .into_owned();
        let details = fs::read_to_string(format!(
            "/proc/{pid}/fdinfo/{}",
            descriptor.file_name().display()
        ))
        .ok()?;
        let flags = u32::from_str_radix(
            details
                .lines()
                .find_map(|line| line.strip_prefix("flags:"))?
                .trim(),
            8,
        )
        .ok()?;
        let inode = fs::metadata(descriptor.path()).ok()?.ino();
        let file = OpenFile {
            inode,
            is_read_write: flags & ACCESS_MODE == READ_WRITE,
        };
        (flags & ACCESS_MODE != 0 && flags & APPEND == 0).then_some((path, file))
    };
    let of_process = |pid| {
        fs::read_dir(format!("/proc/{pid}/fd"))
            .into_iter()
            .flatten()
            .filter_map(move |it| written(pid, it))
    };
    let pids = processes::descendants();
    sys::looking_as(&launch.account, || {
        OpenFiles(pids.into_iter().flat_map(of_process).collect())
    })
}
