//! What outlives a node: downloaded files, conda packages and built environments.

mod eviction;
mod usage;

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
    time::{Duration, SystemTime},
};

use runyard_client::{Connection, OnProgress};
use runyard_proto::{File, Manifest, blob};
use runyard_python::{PROGRAMS, SDK_V1};
use tokio_util::sync::CancellationToken;

use self::eviction::Budget;
use crate::{files, retry::persistently};

/// In a built folder. Without it, the folder is unfinished, or has served to make an image.
pub(crate) const READY_MARKER: &str = ".runyard-ready";

const MARKER: &str = "runyard-cache";
pub(crate) const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim"));
/// Every cached blob has this time, so another shows that a job has written through a hard link.
/// It is in the year 2000, because zip files cannot hold a date before 1980.
const UNTOUCHED: Duration = Duration::from_secs(946_684_800);

#[derive(Clone)]
pub(crate) struct Cache {
    root: Arc<Path>,
    budget: Arc<Budget>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// Private copies.
    Writable,
    /// Hard links into the cache, which cost nothing.
    ReadOnly,
}

fn python_folder(texts: &[(&str, &str)]) -> String {
    format!("bin/python-{:.16}", blob::hash(format!("{texts:?}").as_bytes()))
}

impl Cache {
    pub fn open(root: PathBuf, own_budget: Option<u64>) -> io::Result<Self> {
        let folders = ["bin", "blobs", "conda", "images", "locks", "pins", "recipes"].map(|folder| root.join(folder));
        // In this order, since another node may be making them.
        let (taken, marker) = (folders.iter().find(|folder| folder.exists()), root.join(MARKER));
        if !marker.exists() {
            if let Some(taken) = taken {
                let why = format!(
                    "{} is not Runyard's, and eviction would empty it; give a folder of its own",
                    taken.display()
                );
                return Err(io::Error::other(why));
            }
            fs::create_dir_all(&root)?;
            fs::File::create(marker)?;
        }
        folders.iter().try_for_each(fs::create_dir_all)?;
        Ok(Self { root: root.into(), budget: Arc::new(Budget::new(own_budget)) })
    }

    /// Written on first use, so that an upgraded agent can adopt its jobs on a full disk.
    pub fn shim(&self) -> io::Result<PathBuf> {
        static NAME: LazyLock<String> = LazyLock::new(|| format!("bin/shim-{:.16}", blob::hash(SHIM)));
        let shim = self.path(&*NAME);
        if !shim.exists() {
            files::write_durably(&shim, SHIM, 0o755)?;
        }
        Ok(shim)
    }

    /// The folder of the Python package that stands in for Azure ML's first SDK.
    pub fn sdk_v1(&self) -> io::Result<PathBuf> {
        static NAME: LazyLock<String> = LazyLock::new(|| python_folder(SDK_V1));
        self.unpack(&NAME, SDK_V1)
    }

    /// The folder of the programs that start a job's services.
    pub fn programs(&self) -> io::Result<PathBuf> {
        self.unpack(&python_folder(PROGRAMS), PROGRAMS)
    }

    fn unpack(&self, name: &str, texts: &[(&str, &str)]) -> io::Result<PathBuf> {
        let (folder, mark) = (self.path(name), self.path(name).join("whole"));
        if !mark.exists() {
            for (path, text) in texts {
                folder.join(path).parent().map(fs::create_dir_all).transpose()?;
                files::write_durably(&folder.join(path), text.as_bytes(), 0o644)?;
            }
            fs::write(mark, "")?;
        }
        Ok(folder)
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// A built environment's folder.
    pub fn environment(&self, key: impl AsRef<Path>) -> PathBuf {
        self.path("conda/envs").join(key)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.root.join("blobs").join(hash)
    }

    /// Excludes every other node on the machine, until the file is dropped.
    pub async fn lock(&self, name: &str) -> io::Result<fs::File> {
        let file = fs::File::create(self.root.join("locks").join(name))?;
        files::blocking(move || file.lock().map(|()| file)).await
    }

    pub fn try_lock(&self, name: impl AsRef<Path>) -> Option<fs::File> {
        fs::File::create(self.root.join("locks").join(name)).ok().filter(|file| file.try_lock().is_ok())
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
            if missing.is_empty() {
                return Ok(());
            }
            self.make_room(&missing).await?;
            let cache = self.clone();
            let keep = Box::new(move |hash: &str, file| Ok(cache.admit(hash, file)?));
            let fetched =
                runyard_client::download_blobs(connection, &missing, &self.path("blobs"), keep, on_progress.clone())
                    .await;
            self.look_at_budget();
            fetched
        })
        .await
    }

    /// `key` is the file's hash, or stands for one version of a remote file.
    pub fn admit(&self, key: &str, file: tempfile::NamedTempFile) -> io::Result<()> {
        file.as_file().set_permissions(fs::Permissions::from_mode(0o444))?;
        let times = fs::FileTimes::new().set_accessed(SystemTime::now());
        file.as_file().set_times(times.set_modified(SystemTime::UNIX_EPOCH + UNTOUCHED))?;
        Ok(file.into_temp_path().persist(self.blob(key))?)
    }

    /// Moves a file that a command has written into the cache. If that fails, it is downloaded when it is needed.
    pub fn keep_output(&self, hash: &str, staged: PathBuf) {
        // Beyond the spool's link and the job's, it is somebody's file, whose mode and time must stay.
        let file = fs::File::open(&staged).ok().filter(|file| file.metadata().is_ok_and(|it| it.nlink() <= 2));
        if let (Some(file), Ok(path)) = (file, tempfile::TempPath::try_from_path(staged)) {
            let _ = self.admit(hash, tempfile::NamedTempFile::from_parts(file, path));
            self.look_at_budget();
        }
    }

    /// Counts as a use of it.
    pub fn has(&self, hash: &str, size: u64) -> bool {
        let _ = fs::File::open(self.blob(hash))
            .and_then(|file| file.set_times(fs::FileTimes::new().set_accessed(SystemTime::now())));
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
        let manifest = Arc::new(manifest);
        let mut may_retry = true;
        loop {
            self.fetch(connection, &manifest.files, on_progress.clone()).await?;
            match self.lay_out_cached(manifest.clone(), folder.clone(), access).await {
                // A blob was evicted just as it was found.
                Err(error) if error.kind() == io::ErrorKind::NotFound && std::mem::take(&mut may_retry) => {}
                placed => return Ok(placed.map(|()| Arc::unwrap_or_clone(manifest))?),
            }
        }
    }

    pub async fn lay_out_cached(&self, manifest: Arc<Manifest>, folder: PathBuf, access: Access) -> io::Result<()> {
        // The thread outlives a cancelled attempt, and would bring its folder back.
        let (cache, abandoned) = (self.clone(), CancellationToken::new());
        let _abandon = abandoned.clone().drop_guard();
        files::blocking(move || cache.place(&manifest, &folder, access, &abandoned)).await
    }

    fn place(&self, manifest: &Manifest, root: &Path, access: Access, abandoned: &CancellationToken) -> io::Result<()> {
        fs::create_dir_all(root)?;
        manifest.empty_folders.iter().try_for_each(|folder| fs::create_dir_all(root.join(folder)))?;
        for file in manifest.files.iter().take_while(|_| !abandoned.is_cancelled()) {
            let (source, target) = (self.blob(&file.hash), root.join(&file.path));
            target.parent().map(fs::create_dir_all).transpose()?;
            // Copying onto an earlier try's link would empty the cached blob.
            let _ = fs::remove_file(&target);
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
