//! Giving what a job wrote as root to an agent that is not root.

use std::{
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt, lchown},
    path::Path,
};

/// The owner is read off the folder, which also gives the right answer where user ids are remapped.
pub fn reclaim(root: &Path) -> io::Result<()> {
    let owner = fs::metadata(root)?;
    give_contents(root, owner.uid(), owner.gid())
}

pub fn give_contents(root: &Path, uid: u32, gid: u32) -> io::Result<()> {
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            let metadata = fs::symlink_metadata(&path)?;
            if metadata.uid() != uid {
                lchown(&path, Some(uid), Some(gid))?;
            }
            let needed = if metadata.is_dir() { 0o700 } else { 0o400 };
            if !metadata.is_symlink() && metadata.mode() & needed != needed {
                fs::set_permissions(&path, fs::Permissions::from_mode(metadata.mode() | needed))?;
            }
            if metadata.is_dir() {
                folders.push(path);
            }
        }
    }
    Ok(())
}
