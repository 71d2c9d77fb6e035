//! Work on a mounted share for a command, with its user's rights or with root's.

use std::{
    env,
    ffi::OsString,
    fs, io,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::Path,
    process::Command,
};

use crate::privileges;

/// With an empty `account`, it runs as the shim's own user.
pub fn run(arguments: [&OsString; 4], account: &[OsString]) -> io::Result<()> {
    if !account.is_empty() {
        let ids: Vec<u32> = account
            .iter()
            .map(|id| id.to_string_lossy().parse().map_err(io::Error::other))
            .collect::<io::Result<_>>()?;
        let mut shim = Command::new(env::current_exe()?);
        shim.arg("share").args(arguments);
        privileges::run_as(&mut shim, &ids);
        return Err(shim.exec());
    }

    let [step, path, other, detail] = arguments;
    let path = Path::new(path);
    let other = Path::new(other);
    match step.to_str() {
        Some("reach") => require_within(path, other),
        Some("create") => {
            let existing = path
                .ancestors()
                .find(|ancestor| ancestor.symlink_metadata().is_ok());
            require_within(existing.unwrap_or(other), other)?;
            fs::create_dir_all(path)
        }
        Some("move") => fs::rename(path, other),
        Some("set-aside") => {
            let until = detail.to_string_lossy().parse().map_err(io::Error::other)?;
            set_aside(path, other, until)
        }
        Some("put-back") => put_back(path, other, Path::new(detail)),
        Some("drop-replaced") => drop_replaced(path, other),
        _ => Err(io::Error::other(
            "the step is reach, create, move, set-aside, put-back or drop-replaced",
        )),
    }
}

fn require_within(path: &Path, root: &Path) -> io::Result<()> {
    if path.canonicalize()?.starts_with(root) {
        Ok(())
    } else {
        Err(io::Error::other("a link leads out"))
    }
}

/// Whatever at `path` has not changed since `until`, in nanoseconds, goes to the same place below `aside`.
fn set_aside(path: &Path, aside: &Path, until: i64) -> io::Result<()> {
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
fn put_back(path: &Path, aside: &Path, failed: &Path) -> io::Result<()> {
    set_aside(path, failed, i64::MAX)?;
    set_aside(aside, path, i64::MAX)?;
    let _ = fs::remove_dir(aside);
    Ok(())
}

/// After a success: deletes each file below `aside` that the result at `path` has a new version of.
fn drop_replaced(path: &Path, aside: &Path) -> io::Result<()> {
    let Ok(new) = fs::symlink_metadata(path) else {
        return Ok(());
    };
    let old = fs::symlink_metadata(aside)?;
    if old.is_dir() && new.is_dir() {
        for entry in fs::read_dir(aside)?.collect::<io::Result<Vec<_>>>()? {
            drop_replaced(&path.join(entry.file_name()), &entry.path())?;
        }
        // The folder stays if it still holds something.
        let _ = fs::remove_dir(aside);
    } else if !old.is_dir() && !new.is_dir() {
        fs::remove_file(aside)?;
    }
    Ok(())
}
