//! Copying the home folders of the instances on the scheduler's own machine.

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, lchown, symlink},
    path::Path,
};

use anyhow::Context;
use walkdir::WalkDir;

pub(super) const FOLDER: &str = "instances";

/// With links, modes, times and owners. A file that is unchanged since the `earlier` copy is linked from there.
pub(super) fn copy(from: &Path, to: &Path, earlier: Option<&Path>) -> anyhow::Result<()> {
    let mut folders = Vec::new();
    for entry in WalkDir::new(from) {
        // The instance may be running.
        let (entry, found) =
            match entry.and_then(|entry| entry.metadata().map(|found| (entry, found))) {
                Err(error)
                    if error
                        .io_error()
                        .is_some_and(|error| error.kind() == io::ErrorKind::NotFound) =>
                {
                    continue;
                }
                entry => entry.context(
                    "cannot read an instance's home; stop the instance, or run this as root",
                )?,
            };
        let path = entry.path().strip_prefix(from)?;
        let (source, target) = (entry.path(), to.join(path));
        let copied = if source.is_dir() && (found.is_dir() || entry.depth() == 0) {
            folders.push((target.clone(), fs::metadata(source)?.permissions()));
            fs::create_dir_all(&target)
        } else if found.is_symlink() {
            fs::read_link(source).and_then(|leads_to| symlink(leads_to, &target))
        } else if found.is_file() {
            copy_file(
                (source, &found),
                &target,
                earlier.map(|earlier| earlier.join(path)).as_deref(),
            )
        } else {
            continue;
        };
        match copied {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !source.exists() => continue,
            copied => copied.with_context(|| {
                format!("cannot copy {} to {}", source.display(), target.display())
            })?,
        }
        // Only root may.
        let _ = lchown(&target, Some(found.uid()), Some(found.gid()));
    }
    // Last, since some may be closed to writing.
    Ok(folders
        .into_iter()
        .rev()
        .try_for_each(|(folder, mode)| fs::set_permissions(folder, mode))?)
}

fn copy_file(
    (source, found): (&Path, &fs::Metadata),
    target: &Path,
    earlier: Option<&Path>,
) -> io::Result<()> {
    let state = |file: &fs::Metadata| (file.mode(), file.len(), file.modified().ok());
    let is_unchanged = |earlier: &&Path| {
        fs::symlink_metadata(earlier).is_ok_and(|file| state(&file) == state(found))
    };
    if earlier
        .filter(is_unchanged)
        .is_some_and(|earlier| fs::hard_link(earlier, target).is_ok())
    {
        return Ok(());
    }
    fs::copy(source, target)?;
    fs::File::open(target)?.set_modified(found.modified()?)
}
