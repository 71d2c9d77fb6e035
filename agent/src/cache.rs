//! What outlives a node: downloaded files, conda packages and built environments.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use runyard_client::{Connection, OnProgress};
use runyard_proto::{File, Manifest, blob};

use crate::{files, retry::persistently};

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim"));
/// Every cached blob has this time, so another shows that a job has written through a hard link.
/// It is in the year 2000, because zip files cannot hold a date before 1980.
const UNTOUCHED: Duration = Duration::from_secs(946_684_800);

#[derive(Clone)]
pub(crate) struct Cache {
    root: Arc<Path>,
    pub shim: Arc<Path>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// Private copies.
    Writable,
    /// Hard links into the cache, which cost nothing.
    ReadOnly,
}

impl Cache {
    pub fn open(root: PathBuf) -> io::Result<Self> {
        for folder in ["bin", "blobs", "conda", "locks", "recipes"] {
            fs::create_dir_all(root.join(folder))?;
        }
        let shim = root.join(format!("bin/shim-{:.16}", blob::hash(SHIM)));
        if !shim.exists() {
            files::write_durably(&shim, SHIM, 0o755)?;
        }
        Ok(Self { root: root.into(), shim: shim.into() })
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.root.join("blobs").join(hash)
    }

    /// Excludes every other node on the machine, until the file is dropped.
    pub async fn lock(&self, name: &str) -> io::Result<fs::File> {
        let file = fs::File::create(self.root.join("locks").join(name))?;
        files::blocking(move || file.lock().map(|()| file)).await
    }

    pub async fn manifest(&self, connection: &Connection, hash: &str) -> anyhow::Result<Manifest> {
        persistently(|| runyard_client::download_manifest(connection, hash)).await
    }

    /// Downloads those of the files that are not here.
    pub async fn fetch(&self, connection: &Connection, wanted: &[File], on_progress: OnProgress) -> anyhow::Result<()> {
        let wanted: Arc<BTreeMap<_, _>> = Arc::new(wanted.iter().map(|file| (file.hash.clone(), file.size)).collect());
        persistently(|| async {
            let (cache, wanted) = (self.clone(), wanted.clone());
            let is_missing = move |(hash, size): &(String, u64)| !cache.has(hash, *size);
            let missing: Vec<_> =
                files::blocking(move || Ok((*wanted).clone().into_iter().filter(is_missing).collect())).await?;
            let cache = self.clone();
            let keep = Box::new(move |hash: &str, file: tempfile::NamedTempFile| {
                file.as_file().set_permissions(fs::Permissions::from_mode(0o444))?;
                file.as_file().set_modified(SystemTime::UNIX_EPOCH + UNTOUCHED)?;
                Ok(file.into_temp_path().persist(cache.blob(hash))?)
            });
            runyard_client::download_blobs(connection, &missing, &self.path("blobs"), keep, on_progress.clone()).await
        })
        .await
    }

    fn has(&self, hash: &str, size: u64) -> bool {
        let is_untouched =
            |found: &fs::Metadata| found.modified().is_ok_and(|time| time == SystemTime::UNIX_EPOCH + UNTOUCHED);
        fs::metadata(self.blob(hash)).is_ok_and(|found| found.len() == size && is_untouched(&found))
    }

    /// Fetches a manifest's files, and lays them out in `folder`.
    pub async fn lay_out(
        &self,
        connection: &Connection,
        hash: &str,
        folder: PathBuf,
        access: Access,
        on_progress: OnProgress,
    ) -> anyhow::Result<Manifest> {
        let manifest = self.manifest(connection, hash).await?;
        self.fetch(connection, &manifest.files, on_progress).await?;
        let cache = self.clone();
        Ok(files::blocking(move || cache.place(&manifest, &folder, access).map(|()| manifest)).await?)
    }

    fn place(&self, manifest: &Manifest, root: &Path, access: Access) -> io::Result<()> {
        fs::create_dir_all(root)?;
        manifest.empty_folders.iter().try_for_each(|folder| fs::create_dir_all(root.join(folder)))?;
        for file in &manifest.files {
            let (source, target) = (self.blob(&file.hash), root.join(&file.path));
            target.parent().map(fs::create_dir_all).transpose()?;
            // Links share their mode, so an executable needs a copy.
            if access == Access::Writable || file.executable || fs::hard_link(&source, &target).is_err() {
                fs::copy(&source, &target)?;
                let mode =
                    if access == Access::Writable { 0o644 } else { 0o444 } | if file.executable { 0o111 } else { 0 };
                fs::set_permissions(&target, fs::Permissions::from_mode(mode))?;
            }
        }
        Ok(())
    }
}
