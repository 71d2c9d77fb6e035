//! A copy of a built environment for each plain process, so that its `pip install` changes no other job's packages.
//!
//! Copies are made of hard links, which is enough since installers replace files. One that a job has left unchanged
//! goes to the next job.

use std::{
    fs, io,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, symlink},
    },
    path::{Path, PathBuf},
};

use walkdir::{DirEntry, WalkDir};

use super::{Cache, READY_MARKER, usage::REMOVAL_LOCK};
use crate::files;

pub(super) const COPIES: &str = "conda/copies";
const BYTECODE: &str = "__pycache__";
/// Anything larger in `bin` is a program, which finds its libraries from where it lies.
const MAX_SCRIPT_BYTES: u64 = 256 << 10;

impl Cache {
    /// Marks a built folder as ready. The marker says what was in it then.
    pub async fn seal_environment(&self, key: &str) -> io::Result<()> {
        let built = self.environment(key);
        files::blocking(move || fs::write(built.join(READY_MARKER), digest(&built)?)).await
    }

    /// Returns the copy's folder. `receipt` is a file to write for [`Self::return_copy`].
    pub async fn lend_copy(&self, key: &str, receipt: PathBuf) -> io::Result<PathBuf> {
        self.return_copy(&receipt)?;
        let no_removal = self.lock(REMOVAL_LOCK).await?;
        let free = self.copies_of(key).find_map(|copy| {
            let digest = fs::read_to_string(copy.join(READY_MARKER)).ok()?;
            fs::remove_file(copy.join(READY_MARKER)).ok()?;
            Some((copy, digest))
        });
        drop(no_removal);
        let built = self.environment(key);
        let fresh = self
            .path(COPIES)
            .join(format!("{key}-{:08x}", rand::random::<u32>()));
        files::blocking(move || {
            let (copy, digest) = match free {
                Some(free) => free,
                None => {
                    make_copy(&built, &fresh)?;
                    let digest = digest(&fresh)?;
                    (fresh, digest)
                }
            };
            let name = copy.file_name().unwrap_or_default().display();
            fs::write(receipt, format!("{name} {digest}"))?;
            Ok(copy)
        })
        .await
    }

    /// Takes a copy back, once the job's processes have ended.
    pub fn return_copy(&self, receipt: &Path) -> io::Result<()> {
        let Ok(noted) = fs::read_to_string(receipt) else {
            return Ok(());
        };
        fs::remove_file(receipt)?;
        let Some((name, lent)) = noted
            .split_once(' ')
            .filter(|(name, _)| !name.contains('/'))
        else {
            return Ok(());
        };
        let Some((key, _)) = name.split_once('-') else {
            return Ok(());
        };
        let copy = self.path(COPIES).join(name);
        let built = self.environment(key);
        if digest(&copy).is_ok_and(|now| now == lent) {
            share_bytecode(&copy, &built);
            return fs::write(copy.join(READY_MARKER), lent);
        }
        // A file that was written in place has changed in the built folder too, which must then be built again.
        if let Ok(sealed) = fs::read_to_string(built.join(READY_MARKER))
            && digest(&built)? != sealed
        {
            for spoiled in self.copies_of(key).chain([built]) {
                let _ = fs::remove_file(spoiled.join(READY_MARKER));
            }
        }
        files::remove_tree(&copy)
    }

    fn copies_of(&self, key: &str) -> impl Iterator<Item = PathBuf> {
        let copies = fs::read_dir(self.path(COPIES))
            .into_iter()
            .flatten()
            .flatten();
        copies
            .filter(|copy| copy.file_name().as_bytes().starts_with(key.as_bytes()))
            .map(|copy| copy.path())
    }
}

/// A hash of what is installed in the folder. It leaves out bytecode, which Python adds as it runs.
fn digest(folder: &Path) -> io::Result<String> {
    let is_installed =
        |entry: &DirEntry| entry.file_name() != BYTECODE && entry.file_name() != READY_MARKER;
    let mut hasher = blake3::Hasher::new();
    for entry in WalkDir::new(folder)
        .min_depth(1)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_installed)
    {
        let entry = entry?;
        hasher.update(entry.path().as_os_str().as_bytes());
        if !entry.file_type().is_dir() {
            let file = entry.metadata()?;
            let state = format!(
                "\0{} {} {} {}\0",
                file.mode(),
                file.len(),
                file.mtime(),
                file.mtime_nsec()
            );
            hasher.update(state.as_bytes());
        }
    }
    Ok(hasher.finalize().to_hex().to_string())
}

fn make_copy(built: &Path, copy: &Path) -> io::Result<()> {
    fs::create_dir_all(copy)?;
    for entry in WalkDir::new(built)
        .min_depth(1)
        .into_iter()
        .filter_entry(|entry| entry.file_name() != READY_MARKER)
    {
        let entry = entry?;
        let path = entry.path().strip_prefix(built).map_err(io::Error::other)?;
        let to = copy.join(path);
        if entry.file_type().is_dir() {
            fs::create_dir(to)?;
        } else if entry.file_type().is_symlink() {
            let target = fs::read_link(entry.path())?;
            match target.strip_prefix(built) {
                Ok(within) => symlink(copy.join(within), to)?,
                Err(_) => symlink(&target, to)?,
            }
        } else if let Some(script) = script_for(copy, built, path)? {
            fs::write(&to, script)?;
            fs::set_permissions(to, entry.metadata()?.permissions())?;
        } else {
            files::link_or_copy(entry.path(), &to)?;
        }
    }
    Ok(())
}

/// Scripts such as `pip`, and Jupyter's kernels, name their Python by its whole path.
fn script_for(copy: &Path, built: &Path, path: &Path) -> io::Result<Option<String>> {
    let file = built.join(path);
    let may_be_one = path.starts_with("bin") || path.starts_with("share/jupyter/kernels");
    if !may_be_one || fs::metadata(&file)?.len() > MAX_SCRIPT_BYTES {
        return Ok(None);
    }
    let text = String::from_utf8(fs::read(file)?).ok();
    Ok(text.map(|text| text.replace(&*built.to_string_lossy(), &copy.to_string_lossy())))
}

/// Links a copy's bytecode into the built folder, so that later copies need not compile it again.
fn share_bytecode(copy: &Path, built: &Path) {
    let files = WalkDir::new(copy)
        .into_iter()
        .flatten()
        .map(DirEntry::into_path);
    for file in files.filter(|file| {
        file.parent()
            .is_some_and(|folder| folder.ends_with(BYTECODE))
    }) {
        let Ok(shared) = file.strip_prefix(copy).map(|path| built.join(path)) else {
            continue;
        };
        if !shared.exists() {
            let _ = fs::create_dir(shared.parent().unwrap_or(built));
            let _ = fs::hard_link(&file, &shared);
        }
    }
}
