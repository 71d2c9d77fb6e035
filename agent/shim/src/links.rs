//! Links among the outputs that lead where the agent does not look: into the image, a share or a cache.
//!
//! The shim sees what the command saw, and with its rights, so it puts copies in their place.

use std::{
    collections::HashSet,
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use runyard_shim_protocol::protocol::Launch;

use crate::privileges;

/// A link that cannot be replaced stays, and the agent reports it.
pub fn replace_with_copies(launch: &Launch) {
    let within_reach: Vec<_> = [&launch.watched, &launch.inputs]
        .into_iter()
        .filter_map(|folder| fs::canonicalize(folder).ok())
        .collect();
    // Each path comes with the folders that have been copied on the way to it.
    let mut unvisited: Vec<_> = launch
        .outputs
        .iter()
        .map(|tree| (PathBuf::from(tree), Vec::new()))
        .collect();
    let job = fs::canonicalize(&launch.watched).unwrap_or(PathBuf::from(&launch.watched));
    let mut followed = HashSet::new();

    privileges::with_file_access_of(&launch.account, || {
        while let Some((path, mut origins)) = unvisited.pop() {
            if path.is_symlink() {
                let Ok(target) = fs::canonicalize(&path) else {
                    continue;
                };
                let is_within_reach = within_reach.iter().any(|folder| target.starts_with(folder));
                let is_cycle = within_reach
                    .iter()
                    .chain(&origins)
                    .any(|folder| folder.starts_with(&target));
                // The agent follows this link itself, and would then meet the links in its target.
                if target.starts_with(&job) && target.is_dir() && followed.insert(target.clone()) {
                    unvisited.push((target, origins));
                    continue;
                }
                if is_within_reach || is_cycle || replace(&path, &target).is_err() {
                    continue;
                }
                origins.push(target);
            }

            for entry in fs::read_dir(&path).into_iter().flatten().flatten() {
                if entry
                    .file_type()
                    .is_ok_and(|kind| kind.is_dir() || kind.is_symlink())
                {
                    unvisited.push((entry.path(), origins.clone()));
                }
            }
        }
    });
}

fn replace(link: &Path, target: &Path) -> io::Result<()> {
    let copy = link.with_file_name(format!(".runyard-copy-{}", std::process::id()));
    if let Err(error) = copy_tree(target, &copy, target) {
        if fs::remove_file(&copy).is_err() {
            let _ = fs::remove_dir_all(&copy);
        }
        return Err(error);
    }
    fs::remove_file(link)?;
    fs::rename(copy, link)
}

fn copy_tree(from: &Path, to: &Path, top: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(from)?;
    if metadata.is_symlink() {
        let as_written = fs::read_link(from)?;
        return match fs::canonicalize(from) {
            // A relative link that leaves the tree would lead elsewhere from the copy.
            Ok(target) if !target.starts_with(top) => symlink(target, to),
            _ => symlink(as_written, to),
        };
    }
    if metadata.is_dir() {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy_tree(&from.join(&name), &to.join(&name), top)?;
        }
        return fs::set_permissions(to, metadata.permissions());
    }
    if !metadata.is_file() {
        return Err(io::Error::other("it is a socket, pipe or device"));
    }
    fs::copy(from, to)?;
    fs::File::open(to)?.set_modified(metadata.modified()?)
}
