//! Moving what an earlier run left in an output on a share out of this run's result. Nothing is deleted.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

/// Whatever at `path` has not changed since `until`, in nanoseconds, goes to the same place below `aside`.
pub fn set_aside(path: &Path, aside: &Path, until: i64) -> io::Result<()> {
    let metadata = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        found => found?,
    };
    if metadata.is_dir() { set_aside_within(path, aside, until) } else { visit(path, aside, until) }
}

fn set_aside_within(folder: &Path, aside: &Path, until: i64) -> io::Result<()> {
    for entry in fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()? {
        visit(&entry.path(), &aside.join(entry.file_name()), until)?;
    }
    Ok(())
}

fn visit(path: &Path, aside: &Path, until: i64) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    let is_stale = metadata.ctime() * 1_000_000_000 + metadata.ctime_nsec() <= until;
    if metadata.is_dir() {
        set_aside_within(path, aside, until)?;
        if is_stale {
            // It stays if a file in it has been written again.
            let _ = fs::remove_dir(path);
        }
    } else if is_stale {
        fs::create_dir_all(aside.parent().unwrap_or(aside))?;
        fs::rename(path, aside)?;
    }
    Ok(())
}
