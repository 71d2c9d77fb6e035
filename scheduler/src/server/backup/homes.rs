//! Copying the home folders of the instances on the scheduler's own machine.

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, lchown, symlink},
    path::Path,
};

use anyhow::Context;
use walkdir::WalkDir;

pub(super) const FOLDER: &str = "instances";

/// Copies with links, modes, times and owners. A file that is unchanged since the `earlier` copy is
/// hard-linked from there.
pub(super) fn copy(from: &Path, to: &Path, earlier: Option<&Path>) -> anyhow::Result<()> {
    let mut folders = Vec::new();
    for entry in WalkDir::new(from) {
        let entry = entry.and_then(|entry| entry.metadata().map(|metadata| (entry, metadata)));
        let (entry, metadata) = match entry {
            // The instance may be running, and deleting files.
            Err(error) if is_not_found(&error) => continue,
            entry => entry.context(
                "cannot read an instance's home; stop the instance, or run this as root",
            )?,
        };
        let path = entry.path().strip_prefix(from)?;
        let source = entry.path();
        let target = to.join(path);

        let copied = if source.is_dir() && (metadata.is_dir() || entry.depth() == 0) {
            folders.push((target.clone(), fs::metadata(source)?.permissions()));
            fs::create_dir_all(&target)
        } else if metadata.is_symlink() {
            fs::read_link(source).and_then(|leads_to| symlink(leads_to, &target))
        } else if metadata.is_file() {
            let earlier = earlier.map(|earlier| earlier.join(path));
            copy_file(source, &metadata, &target, earlier.as_deref())
        } else {
            continue;
        };
        match copied {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !source.exists() => continue,
            copied => copied.with_context(|| {
                format!("cannot copy {} to {}", source.display(), target.display())
            })?,
        }
        // Only root may change the owner.
        let _ = lchown(&target, Some(metadata.uid()), Some(metadata.gid()));
    }

    // Modes come last, since some folders may be read-only.
    for (folder, mode) in folders.into_iter().rev() {
        fs::set_permissions(folder, mode)?;
    }
    Ok(())
}

fn is_not_found(error: &walkdir::Error) -> bool {
    error
        .io_error()
        .is_some_and(|error| error.kind() == io::ErrorKind::NotFound)
}

fn copy_file(
    source: &Path,
    metadata: &fs::Metadata,
    target: &Path,
    earlier: Option<&Path>,
) -> io::Result<()> {
    let state = |file: &fs::Metadata| (file.mode(), file.len(), file.modified().ok());
    if let Some(earlier) = earlier
        && fs::symlink_metadata(earlier).is_ok_and(|file| state(&file) == state(metadata))
        && fs::hard_link(earlier, target).is_ok()
    {
        return Ok(());
    }
    fs::copy(source, target)?;
    fs::File::open(target)?.set_modified(metadata.modified()?)
}
