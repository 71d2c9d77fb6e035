//! Keeping the cache within its budget, and off a disk that is running out: the least recently used goes first.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::SystemTime,
};

use runyard_client::IncomingBlob;
use runyard_proto::text;
use tokio::sync::Notify;
use walkdir::WalkDir;

use super::{
    COPIES, Cache, KEPT, READY_MARKER, SPARES,
    usage::{OwnImage, PACKAGE_CACHES, PACKAGES_STAMP, REMOVAL_LOCK},
};
use crate::{docker::Docker, files, machine};

const CONDA_FOLDERS: [&str; 5] = [
    "conda/builds",
    "conda/bytecode",
    "conda/envs",
    COPIES,
    PACKAGE_CACHES,
];

pub(super) struct Budget {
    bytes: AtomicU64,
    /// The agent's own, which the scheduler's does not replace.
    is_own: bool,
    /// The last pass had to leave too much, since it was in use.
    is_exceeded: AtomicBool,
    look: Notify,
}

struct Entry {
    kind: Kind,
    path: PathBuf,
    size: u64,
    last_used: SystemTime,
    is_in_use: bool,
}

enum Kind {
    Blob,
    /// An environment or a copy of one, a package cache, a spare input or a run's kept files, with the file that has its time.
    Folder(PathBuf),
    Image(OwnImage),
}

impl Budget {
    pub fn new(own: Option<u64>) -> Self {
        let budget = Self {
            bytes: own.unwrap_or(u64::MAX).into(),
            is_own: own.is_some(),
            is_exceeded: false.into(),
            look: Notify::new(),
        };
        if budget.is_own {
            budget.look.notify_one();
        }
        budget
    }
}

impl Cache {
    pub fn set_budget(&self, bytes: u64) {
        if !self.budget.is_own && bytes > 0 && self.budget.bytes.swap(bytes, Relaxed) != bytes {
            self.look_at_budget();
        }
    }

    pub fn look_at_budget(&self) {
        self.budget.look.notify_one();
    }

    pub fn note_attempt_gone(&self) {
        if self.budget.is_exceeded.load(Relaxed) {
            self.look_at_budget();
        }
    }

    pub async fn may_be_over_budget(&self) {
        self.budget.look.notified().await;
    }

    pub async fn evict(&self, engine: Option<&Docker>) -> anyhow::Result<()> {
        // Set first, so that an attempt which goes meanwhile asks for another pass.
        self.budget.is_exceeded.store(true, Relaxed);
        let budget = self.budget.bytes.load(Relaxed);
        let left = self
            .shrink(engine, budget, 2 * machine::disk_margin(&self.root))
            .await?;
        self.budget.is_exceeded.store(left > budget, Relaxed);
        Ok(())
    }

    /// For blobs that are about to be downloaded, each with its size.
    pub async fn make_room(&self, blobs: &[(String, u64)]) -> anyhow::Result<()> {
        let to_come = |(hash, size): &(String, u64)| {
            size.saturating_sub(IncomingBlob::arrived(&self.path("blobs"), hash))
        };
        let needed: u64 = blobs.iter().map(to_come).sum();
        let wanted = needed + 2 * machine::disk_margin(&self.root);
        if machine::disk_space(&self.root).0 < wanted {
            self.shrink(None, u64::MAX, wanted).await?;
        }
        let (free, total) = machine::disk_space(&self.root);
        let (shown, root) = ([needed, free].map(text::bytes), self.root.display());
        anyhow::ensure!(
            free >= needed || total == 0,
            "its files need {}, and {root} has only {} free",
            shown[0],
            shown[1]
        );
        Ok(())
    }

    /// Returns the size of what is left.
    async fn shrink(
        &self,
        engine: Option<&Docker>,
        budget: u64,
        wanted_free: u64,
    ) -> anyhow::Result<u64> {
        let cache = self.clone();
        let mut entries = files::blocking(move || cache.list()).await?;
        entries.sort_by_key(|entry| (entry.path.starts_with(self.path(KEPT)), entry.last_used));
        let before: u64 = entries.iter().map(|entry| entry.size).sum();
        let mut total = before;
        // Kept files are the only copy, so they do not go for the sake of a download.
        entries.retain(|entry| budget < u64::MAX || !entry.path.starts_with(self.path(KEPT)));
        let is_short = machine::disk_space(&self.root).0 < wanted_free;
        let shares_disk = match engine.filter(|_| is_short) {
            Some(engine) => engine.is_on_disk_of(&self.root).await,
            None => false,
        };
        for entry in entries.into_iter().filter(|entry| !entry.is_in_use) {
            let (is_over, size) = (total > budget, entry.size);
            if !is_over && machine::disk_space(&self.root).0 >= wanted_free {
                break;
            }
            match self
                .remove(entry, engine.filter(|_| is_over || shares_disk))
                .await
            {
                Ok(is_gone) => total -= if is_gone { size } else { 0 },
                Err(error) => tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot evict something from the cache"
                ),
            }
        }
        if total < before {
            tracing::info!(
                freed = before - total,
                left = total,
                "evicted from the cache"
            );
        }
        Ok(total)
    }

    /// Leaves what has been used since it was listed.
    async fn remove(&self, entry: Entry, engine: Option<&Docker>) -> anyhow::Result<bool> {
        let Entry {
            kind,
            path,
            last_used,
            ..
        } = entry;
        let is_unused = |stamp: &Path| modified(stamp).is_none_or(|at| at <= last_used);
        match (kind, engine) {
            (Kind::Blob, _) => {
                let remove = move || {
                    let is_unused = fs::metadata(&path)
                        .is_ok_and(|blob| blob_last_used(&blob) <= last_used && blob.nlink() == 1);
                    Ok(is_unused && fs::remove_file(path).is_ok())
                };
                Ok(files::blocking(remove).await?)
            }
            (Kind::Folder(stamp), _) => {
                let doomed = tempfile::Builder::new()
                    .prefix("evicted-")
                    .tempdir_in(self.path("conda"));
                let no_use = self.lock(REMOVAL_LOCK).await?;
                if !is_unused(&stamp) {
                    return Ok(false);
                }
                // Moved away, it is gone at once and nobody waits. A full disk may have no room even for that.
                let moved = doomed
                    .ok()
                    .filter(|doomed| fs::rename(&path, doomed.path().join("folder")).is_ok());
                let (path, _no_use) =
                    moved.map_or((path, Some(no_use)), |moved| (moved.keep(), None));
                let _ = fs::remove_file(path.join(READY_MARKER));
                Ok(files::blocking(move || files::remove_tree(&path))
                    .await
                    .map(|()| true)?)
            }
            (Kind::Image(image), Some(engine)) => {
                let _no_use = self.lock(REMOVAL_LOCK).await?;
                if !is_unused(&path) {
                    return Ok(false);
                }
                // If the name has since been given to another image, that is someone else's.
                let is_ours = engine.image_id(&image.name).await? == Some(image.id);
                let is_gone = !is_ours || engine.remove_image(&image.name).await?;
                Ok(is_gone && fs::remove_file(path).is_ok())
            }
            (Kind::Image(_), None) => Ok(false),
        }
    }

    fn list(&self) -> io::Result<Vec<Entry>> {
        let children = |folder| {
            fs::read_dir(self.path(folder))
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path())
        };
        let mut entries = Vec::new();
        let mut add = |kind, path, size, last_used, is_in_use| {
            entries.push(Entry {
                kind,
                path,
                size,
                last_used,
                is_in_use,
            })
        };
        for path in children("blobs") {
            if let Ok(blob) = fs::metadata(&path) {
                add(
                    Kind::Blob,
                    path,
                    blob.blocks() * 512,
                    blob_last_used(&blob),
                    blob.nlink() > 1,
                );
            }
        }
        for path in children("images") {
            if let (Some(image), Some(last_used)) = (OwnImage::read(&path), modified(&path)) {
                let size = image.size;
                add(Kind::Image(image), path, size, last_used, false);
            }
        }
        // An environment with no marker is being built. Its bytecode has its time, and so goes when it does.
        let marker = |path: &Path| {
            self.environment(path.file_name().unwrap_or_default())
                .join(READY_MARKER)
        };
        let environments = children("conda/bytecode")
            .chain(children("conda/envs"))
            .map(|path| (marker(&path), path));
        let environments = environments.filter(|(stamp, _)| stamp.exists());
        let packages = self
            .package_caches()
            .map(|folder| (folder.join(PACKAGES_STAMP), folder));
        // Such as of a removal that a crash cut short. With no stamp, they are the oldest.
        let is_leftover = |path: &PathBuf| {
            path.is_dir() && CONDA_FOLDERS.iter().all(|known| self.path(known) != *path)
        };
        let leftovers = children("conda").filter(is_leftover);
        let leftovers = leftovers.map(|path| (path.join(READY_MARKER), path));
        let of_runs = children(SPARES)
            .chain(children(COPIES))
            .chain(children(KEPT))
            .map(|path| (path.clone(), path));
        let folders = environments.chain(packages).chain(leftovers).chain(of_runs);
        for (stamp, path) in folders.filter(|(_, path)| path.exists()) {
            let (size, last_used) = (
                folder_size(&path),
                modified(&stamp).unwrap_or(SystemTime::UNIX_EPOCH),
            );
            add(Kind::Folder(stamp), path, size, last_used, false);
        }
        // Read last, so that it covers whoever has used something by now.
        let in_use = self.in_use()?;
        for entry in &mut entries {
            entry.is_in_use |= in_use.since.is_some_and(|since| entry.last_used >= since)
                || in_use
                    .environments
                    .iter()
                    .any(|prefix| prefix.file_name() == entry.path.file_name())
                || matches!(&entry.kind, Kind::Image(image) if in_use.images.iter().any(|used| [&image.id, &image.name].contains(&used)));
        }
        Ok(entries)
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|file| file.modified()).ok()
}

/// One that is being downloaded shows it by its modification time.
fn blob_last_used(blob: &fs::Metadata) -> SystemTime {
    [blob.accessed(), blob.modified()]
        .into_iter()
        .flatten()
        .max()
        .unwrap_or(SystemTime::UNIX_EPOCH)
}

/// Environments link to the package caches' files, so each link counts its part.
fn folder_size(folder: &Path) -> u64 {
    let files = WalkDir::new(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.metadata().ok());
    files
        .map(|file| {
            file.blocks() * 512
                / if file.is_dir() {
                    1
                } else {
                    file.nlink().max(1)
                }
        })
        .sum()
}
