//! File operations that several parts of the agent need.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

pub(crate) use runyard_client::tree::remove_tree;

/// Runs file work off the runtime's threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Removes the trees in order, off the runtime's threads.
pub(crate) async fn remove_trees(
    paths: impl IntoIterator<Item = PathBuf> + Send + 'static,
) -> io::Result<()> {
    blocking(move || {
        for path in paths {
            remove_tree(&path)?;
        }
        Ok(())
    })
    .await
}

pub(crate) fn create_private_folder(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
}

fn staged(path: &Path, content: &[u8], mode: u32) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(content)?;
    file.as_file()
        .set_permissions(fs::Permissions::from_mode(mode))?;
    Ok(file)
}

/// Other processes see the whole content or no file.
pub(crate) fn write_atomically(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    Ok(staged(path, content, mode)?
        .into_temp_path()
        .persist(path)?)
}

/// Like [`write_atomically`], and survives a power cut.
pub(crate) fn write_durably(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let file = staged(path, content, mode)?;
    file.as_file().sync_all()?;
    Ok(file.into_temp_path().persist(path)?)
}

/// Creates the folders that `target` needs.
pub(crate) fn link_or_copy(source: &Path, target: &Path) -> io::Result<()> {
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    // Copying onto an earlier link would empty its source.
    let _ = fs::remove_file(target);
    if fs::hard_link(source, target).is_err() {
        fs::copy(source, target)?;
    }
    Ok(())
}

/// The file's ctime in nanoseconds. Unlike the mtime, which `cp -p` sets, no program can set it.
pub(crate) fn changed_at(metadata: &fs::Metadata) -> i64 {
    metadata.ctime() * 1_000_000_000 + metadata.ctime_nsec()
}

/// Whether another process has an exclusive lock on the file.
pub(crate) fn is_locked(path: &Path) -> bool {
    open_without_following(path).is_ok_and(|file| file.try_lock_shared().is_err())
}

/// A job can replace the files in its folder, and must not make the agent read another through a link.
pub(crate) fn open_without_following(path: &Path) -> io::Result<fs::File> {
    use rustix::fs::{Mode, OFlags};
    let flags =
        OFlags::RDWR | OFlags::APPEND | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let open = |flags| rustix::fs::open(path, flags, Mode::empty());
    // The shim's own files belong to root.
    Ok(open(flags).or_else(|_| open(flags - OFlags::RDWR))?.into())
}
