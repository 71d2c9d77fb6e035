//! Private copies of large inputs that a job has left unchanged, kept for the next job.
//!
//! Nothing keeps a plain process from writing to its inputs, so it cannot share them. A spare costs it only a rename.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use runyard_proto::{Manifest, tree::local_path};
use walkdir::WalkDir;

use super::{Cache, usage::REMOVAL_LOCK};
use crate::files;

pub(super) const SPARES: &str = "spares";

/// Less is copied in about the time that it takes to look after a spare.
const MIN_BYTES: u64 = 16 << 20;
const MIN_FILES: usize = 200;

pub(crate) fn is_worth_a_spare(manifest: &Manifest) -> bool {
    manifest.files.len() >= MIN_FILES
        || manifest.files.iter().map(|file| file.size).sum::<u64>() >= MIN_BYTES
}

/// Writes a file that holds the manifest's hash, and is younger than everything laid out so far.
pub(crate) async fn seal(file: &Path, hash: &str) -> io::Result<()> {
    fs::create_dir_all(file.parent().unwrap_or(file))?;
    let write = || {
        fs::write(file, hash)
            .and_then(|()| fs::metadata(file))
            .map(|metadata| files::changed_at(&metadata))
    };
    let first = write()?;
    // A file system's clock moves in steps.
    while write()? == first {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Ok(())
}

impl Cache {
    /// Moves a spare of the manifest to `folder`, and returns whether there was one.
    pub async fn take_spare(
        &self,
        hash: &str,
        manifest: Arc<Manifest>,
        folder: PathBuf,
    ) -> io::Result<bool> {
        fs::create_dir_all(folder.parent().unwrap_or(&folder))?;
        let no_removal = self.lock(REMOVAL_LOCK).await?;
        let spares = fs::read_dir(self.path(SPARES))?.flatten();
        let of_manifest = spares.filter(|spare| {
            spare
                .file_name()
                .as_encoded_bytes()
                .starts_with(hash.as_bytes())
        });
        let mut is_taken = false;
        for spare in of_manifest {
            if fs::rename(spare.path(), &folder).is_ok() {
                is_taken = true;
                break;
            }
        }
        if !is_taken {
            return Ok(false);
        }
        drop(no_removal);
        files::blocking(move || match renew(&manifest, &folder) {
            Ok(()) => Ok(true),
            Err(_) => files::remove_tree(&folder).map(|()| false),
        })
        .await
    }

    /// Keeps `folder`, unless anything in it has changed since it was sealed.
    pub fn keep_spare(&self, folder: &Path, seal: &Path) -> io::Result<()> {
        let hash = fs::read_to_string(seal)?;
        let sealed_at = files::changed_at(&fs::metadata(seal)?);
        for entry in WalkDir::new(folder).follow_root_links(false) {
            if files::changed_at(&entry?.metadata()?) >= sealed_at {
                return Ok(());
            }
        }
        if runyard_proto::blob::is_hash(&hash) {
            fs::File::open(folder)?.set_modified(SystemTime::now())?;
            let name = format!("{hash}-{:08x}", rand::random::<u32>());
            fs::rename(folder, self.path(SPARES).join(name))?;
            self.request_eviction();
        }
        Ok(())
    }
}

/// Gives the files the time of a fresh copy, and finds those that a crash has cut short.
fn renew(manifest: &Manifest, folder: &Path) -> io::Result<()> {
    let now = SystemTime::now();
    for file in &manifest.files {
        let opened = fs::File::open(folder.join(local_path(&file.path)))?;
        if opened.metadata()?.len() != file.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        opened.set_modified(now)?;
    }
    Ok(())
}
