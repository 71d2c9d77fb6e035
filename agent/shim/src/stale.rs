//! What an earlier run left in an output on a share. It is out of the way while a command writes there.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

/// Whatever at `path` has not changed since `until`, in nanoseconds, goes to the same place below `aside`.
pub fn set_aside(path: &Path, aside: &Path, until: i64) -> io::Result<()> {
    let metadata = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        found => found?,
    };
    if !metadata.is_dir() {
        return move_if_stale(path, aside, until);
    }
    // The folder itself stays, since others may have it open or mounted.
    for entry in fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()? {
        move_if_stale(&entry.path(), &aside.join(entry.file_name()), until)?;
    }
    Ok(())
}

fn move_if_stale(path: &Path, aside: &Path, until: i64) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    if metadata.ctime() * 1_000_000_000 + metadata.ctime_nsec() <= until {
        fs::create_dir_all(aside.parent().unwrap_or(aside))?;
        fs::rename(path, aside)?;
    }
    Ok(())
}

/// After a failure: what the command wrote goes to `failed`, and the earlier result returns.
pub fn put_back(path: &Path, aside: &Path, failed: &Path) -> io::Result<()> {
    set_aside(path, failed, i64::MAX)?;
    set_aside(aside, path, i64::MAX)?;
    let _ = fs::remove_dir(aside);
    Ok(())
}

/// After a success: deletes each file below `aside` that the result at `path` has a new version of.
pub fn drop_replaced(path: &Path, aside: &Path) -> io::Result<()> {
    let Ok(new) = fs::symlink_metadata(path) else { return Ok(()) };
    let old = fs::symlink_metadata(aside)?;
    if old.is_dir() && new.is_dir() {
        for entry in fs::read_dir(aside)?.collect::<io::Result<Vec<_>>>()? {
            drop_replaced(&path.join(entry.file_name()), &entry.path())?;
        }
        // It stays if it still holds something.
        let _ = fs::remove_dir(aside);
    } else if !old.is_dir() && !new.is_dir() {
        fs::remove_file(aside)?;
    }
    Ok(())
}
