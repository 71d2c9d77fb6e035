//! Writing a manifest's folders and links to disk, and removing a tree again.

use std::{
    collections::BTreeSet,
    fs, io,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use runyard_proto::{
    Manifest,
    tree::{local_path, parents},
};
use walkdir::WalkDir;

/// Call it before the files are written. `manifest` has been checked.
pub fn create_folders(root: &Path, manifest: &Manifest) -> io::Result<()> {
    let mut folders: BTreeSet<_> = manifest.empty_folders.iter().map(String::as_str).collect();
    for folder in &manifest.empty_folders {
        folders.extend(parents(folder));
    }
    for entry in manifest.files.iter().chain(&manifest.others) {
        folders.extend(parents(&entry.path));
    }
    for entry in manifest.others.iter().filter(|entry| entry.is_folder()) {
        folders.insert(&entry.path);
    }

    fs::create_dir_all(root)?;
    for folder in folders {
        let path = root.join(local_path(folder));
        fs::create_dir_all(&path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// Call it after the files are written, so that nothing is written through a link, and a read-only folder is closed last.
pub fn add_links_and_modes(root: &Path, manifest: &Manifest) -> io::Result<()> {
    for link in manifest.others.iter().filter(|entry| entry.is_link()) {
        symlink(local_path(&link.target), root.join(local_path(&link.path)))?;
    }
    for folder in manifest.others.iter().filter(|entry| entry.is_folder()) {
        fs::set_permissions(
            root.join(local_path(&folder.path)),
            fs::Permissions::from_mode(folder.permissions()),
        )?;
    }
    Ok(())
}

/// Succeeds if there is nothing there, and copes with folders that a job made read-only.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            open_up(path, 0o700);
            fs::remove_dir_all(path)
        }
        removed => removed,
    }
}

/// Gives the owner these rights to every folder, and the right to read every file.
pub fn open_up(root: &Path, folder_rights: u32) {
    let open = |entry: &walkdir::DirEntry| {
        let Ok(metadata) = entry.metadata() else {
            return false;
        };
        let needed = if metadata.is_dir() {
            folder_rights
        } else {
            0o400
        };
        let mode = metadata.permissions().mode();
        let is_closed = !metadata.is_symlink() && mode & needed != needed;
        is_closed
            && fs::set_permissions(entry.path(), fs::Permissions::from_mode(mode | needed)).is_ok()
    };
    // Opening one folder shows what is inside it only to the next walk.
    loop {
        let mut has_opened = false;
        for entry in WalkDir::new(root)
            .follow_root_links(false)
            .into_iter()
            .flatten()
        {
            has_opened |= open(&entry);
        }
        if !has_opened {
            break;
        }
    }
}
