//! File operations that several parts of the agent need.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::Path,
};

use tempfile::NamedTempFile;
use walkdir::WalkDir;

/// Runs file work off the runtime's threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

pub(crate) fn create_private_folder(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn staged(path: &Path, content: &[u8], mode: u32) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(content)?;
    file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
    Ok(file)
}

/// Other processes see all of it or none.
pub(crate) fn write_atomically(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    Ok(staged(path, content, mode)?.into_temp_path().persist(path)?)
}

/// After a power cut too, it is whole or absent.
pub(crate) fn write_durably(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let file = staged(path, content, mode)?;
    file.as_file().sync_all()?;
    Ok(file.into_temp_path().persist(path)?)
}

/// Succeeds if there is nothing there, and copes with folders that a job made read-only.
pub(crate) fn remove_tree(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            open_up(path);
            fs::remove_dir_all(path)
        }
        removed => removed,
    }
}

fn open_up(root: &Path) {
    let is_closed = |path: &Path| {
        fs::symlink_metadata(path).is_ok_and(|it| it.is_dir() && it.permissions().mode() & 0o700 != 0o700)
    };
    // Opening one folder shows those inside it only to the next walk.
    let mut opened_any = true;
    while opened_any {
        let closed = WalkDir::new(root).into_iter().flatten().filter(|entry| is_closed(entry.path()));
        opened_any =
            closed.filter(|entry| fs::set_permissions(entry.path(), fs::Permissions::from_mode(0o700)).is_ok()).count()
                > 0;
    }
}

/// Whether another process holds it exclusively.
pub(crate) fn is_locked(path: &Path) -> bool {
    open_without_following(path).is_ok_and(|file| file.try_lock_shared().is_err())
}

/// A job can replace the files in its folder, and must not make the agent read another through a link.
pub(crate) fn open_without_following(path: &Path) -> io::Result<fs::File> {
    use rustix::fs::{Mode, OFlags};
    let flags = OFlags::RDWR | OFlags::APPEND | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let open = |flags| rustix::fs::open(path, flags, Mode::empty());
    // The shim's own files belong to root.
    Ok(open(flags).or_else(|_| open(flags - OFlags::RDWR))?.into())
}
