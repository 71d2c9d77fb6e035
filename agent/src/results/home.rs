//! An instance's home folder, where that comes and goes with the attempt.
//!
//! It is saved as a manifest whose files are named by their hashes, beside an index with what a manifest cannot hold:
//! links, modes, times, and names that are not UTF-8.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    ffi::OsStr,
    fs, io,
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, symlink},
    },
    path::{Component, Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use prost::Message;
use runyard_client::{BlobSource, Connection, upload_blobs};
use runyard_proto::{File, Manifest, SaveHomeRequest, blob};
use tempfile::TempPath;
use walkdir::WalkDir;

use super::{Spool, collector::Collector, open_files, upload_index::Stamp, walk};
use crate::{
    attempt_folder::Folder,
    cache::{Access, Cache, Destination},
    failure::Failure,
    files,
    reporter::Reporter,
    retry::retry_forever,
    run_log::RunLog,
};

const INDEX: &str = "index";

#[derive(Clone, Message)]
struct Index {
    /// A folder comes before what is in it.
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Entry>,
}

/// With neither `hash` nor `link`, a folder.
#[derive(Clone, Message)]
struct Entry {
    #[prost(bytes = "vec", tag = "1")]
    path: Vec<u8>,
    #[prost(uint32, tag = "2")]
    mode: u32,
    #[prost(uint64, tag = "3")]
    modified_nanoseconds: u64,
    #[prost(string, tag = "4")]
    hash: String,
    #[prost(bytes = "vec", tag = "5")]
    link: Vec<u8>,
}

/// The files that the scheduler has, by path.
type Known = HashMap<PathBuf, (Stamp, File)>;

#[derive(Clone, Default)]
struct Saved {
    index: Index,
    known: Known,
    manifest: String,
}

#[derive(Default)]
struct Listing {
    index: Index,
    known: Known,
    /// Copies of the files that have changed, by hash.
    staged: BTreeMap<String, (TempPath, u64)>,
}

pub(crate) struct Home<'a> {
    cache: &'a Cache,
    connection: &'a Connection,
    folder: &'a Folder,
    spool: &'a Arc<Spool>,
    reporter: &'a Reporter,
    log: &'a RunLog,
    /// `None` unless there is a home to save.
    settings: Option<&'a runyard_proto::Home>,
    saved: Mutex<Saved>,
}

impl<'a> Home<'a> {
    pub fn new(
        settings: Option<&'a runyard_proto::Home>,
        cache: &'a Cache,
        connection: &'a Connection,
        folder: &'a Folder,
        spool: &'a Arc<Spool>,
        reporter: &'a Reporter,
        log: &'a RunLog,
    ) -> Self {
        Self {
            cache,
            connection,
            folder,
            spool,
            reporter,
            log,
            // A home in a folder of the machine stays there, and needs no saving.
            settings: settings.filter(|home| home.folder.is_empty()),
            saved: Mutex::default(),
        }
    }

    pub async fn restore(&self) -> anyhow::Result<()> {
        let Some(saved) = self
            .settings
            .map(|home| &home.saved)
            .filter(|hash| !hash.is_empty())
        else {
            return Ok(());
        };
        let folder = self.folder;
        let by_hash = folder.root.join("saved-home");
        let activity = self.reporter.activity("downloading its home folder");
        self.cache
            .lay_out(
                self.connection,
                saved,
                Destination::new(by_hash.clone(), Access::Linked),
                activity.on_progress(),
            )
            .await?;
        let home = folder.shared.canonicalize()?.join("job/home");
        let unpacked = files::blocking(move || {
            let saved = unpack(&by_hash, &home)?;
            files::remove_tree(&by_hash)?;
            Ok(saved)
        });
        *self.saved.lock() = Saved {
            manifest: saved.clone(),
            ..unpacked.await?
        };
        Ok(())
    }

    pub async fn keep_saved(&self) -> Infallible {
        let Some(settings) = self.settings else {
            return std::future::pending().await;
        };
        loop {
            tokio::time::sleep(Duration::from_secs(settings.save_seconds.max(1).into())).await;
            let _ = open_files::ask_shim(self.folder).await;
            if let Err(error) = self.save(false).await {
                self.log.write_line(format!(
                    "Its home folder could not be saved this time: {error:#}."
                ));
            }
        }
    }

    /// Saves the home once the command has ended. A home that cannot be saved is left on the node.
    pub async fn save_finally(&self) -> Result<(), Failure> {
        if self.settings.is_none() {
            return Ok(());
        }
        let Err(error) = self.save(true).await else {
            return Ok(());
        };
        let left_at = self
            .cache
            .path(format!("unsaved-home-{}", self.folder.name));
        let moved = fs::rename(self.folder.job().join("home"), &left_at);
        let place = moved.map_or(String::new(), |()| {
            format!(
                " It is in {} on its machine, unless that is released.",
                left_at.display()
            )
        });
        Err(Failure::HomeUnsaved(format!("{error:#}.{place}")))
    }

    async fn save(&self, is_final: bool) -> anyhow::Result<()> {
        let collector = Collector::new(self.folder, self.spool, self.reporter, is_final)?;
        let before = self.saved.lock().clone();
        let last_hash = before.manifest.clone();
        let _activity = is_final.then(|| self.reporter.activity("saving its home folder").shown());
        let listing = files::blocking(move || list(&collector, &before, is_final)).await?;

        let index = listing.index.encode_to_vec();
        let manifest = listing.manifest(&index).encode_to_vec();
        let hash = blob::hash(&manifest);
        if hash != last_hash {
            let mut blobs = BTreeMap::new();
            for (hash, (path, size)) in &listing.staged {
                blobs.insert(
                    hash.clone(),
                    BlobSource::File {
                        path: path.into(),
                        size: *size,
                    },
                );
            }
            for bytes in [index, manifest] {
                blobs.insert(blob::hash(&bytes), BlobSource::Memory(bytes.into()));
            }
            let request = SaveHomeRequest {
                id: Some(self.folder.id),
                manifest: hash.clone(),
            };
            let connection = self.connection;
            retry_forever(|| upload_blobs(connection, &blobs, Arc::new(|_, _| ()))).await?;
            retry_forever(|| async { connection.agents().save_home(request.clone()).await })
                .await?;
        }
        *self.saved.lock() = Saved {
            index: listing.index,
            known: listing.known,
            manifest: hash,
        };
        Ok(())
    }
}

fn list(collector: &Collector, before: &Saved, is_final: bool) -> io::Result<Listing> {
    let home = collector.walker.root.join("job/home");
    let mut listing = Listing::default();
    // An empty listing would replace what is saved.
    if !fs::symlink_metadata(&home)?.is_dir() {
        return Err(io::Error::other("it is no longer a folder"));
    }
    for found in WalkDir::new(&home)
        .min_depth(1)
        .follow_root_links(false)
        .sort_by_file_name()
    {
        let path = match &found {
            Ok(found) => Some(found.path().to_owned()),
            Err(error) => error.path().map(Path::to_owned),
        };
        let added = found
            .map_err(io::Error::from)
            .and_then(|found| listing.add(collector, &before.known, &home, &found));
        match added {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !is_final => {}
            // A container's root owns the file, until the command has ended.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !is_final => {
                listing.keep_as_saved(before, &home, &path.ok_or(error)?);
            }
            added => added?,
        }
    }
    Ok(listing)
}

impl Listing {
    /// Each distinct file under its hash, and the encoded index.
    fn manifest(&self, index: &[u8]) -> Manifest {
        let file = |path: &str, hash: &str, size| File {
            path: path.into(),
            hash: hash.into(),
            size,
            ..File::default()
        };
        let sizes: BTreeMap<_, _> = self
            .known
            .values()
            .map(|(_, file)| (&file.hash, file.size))
            .collect();
        let mut files: Vec<_> = sizes
            .into_iter()
            .map(|(hash, size)| file(hash, hash, size))
            .collect();
        files.push(file(INDEX, &blob::hash(index), index.len() as u64));
        Manifest {
            files,
            ..Manifest::default()
        }
    }

    /// A folder that cannot be read has been listed itself, and only its content is missing.
    fn keep_as_saved(&mut self, before: &Saved, home: &Path, unread: &Path) {
        let is_folder = unread.is_dir();
        for entry in &before.index.entries {
            let path = home.join(OsStr::from_bytes(&entry.path));
            if path.starts_with(unread) && (path != unread) == is_folder {
                if let Some(file) = before.known.get(&path) {
                    self.known.insert(path, file.clone());
                }
                self.index.entries.push(entry.clone());
            }
        }
    }

    fn add(
        &mut self,
        collector: &Collector,
        before: &Known,
        home: &Path,
        found: &walkdir::DirEntry,
    ) -> io::Result<()> {
        let path = found.path();
        let metadata = found.metadata()?;
        let since_epoch = metadata
            .modified()?
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let mut entry = Entry {
            path: path
                .strip_prefix(home)
                .unwrap_or(path)
                .as_os_str()
                .as_bytes()
                .into(),
            mode: metadata.permissions().mode() & 0o777,
            modified_nanoseconds: since_epoch.as_nanos() as u64,
            ..Entry::default()
        };
        if metadata.is_symlink() {
            entry.link = fs::read_link(path)?.as_os_str().as_bytes().into();
        } else if metadata.is_file() {
            let stamp = Stamp::of(&metadata);
            let file = match before.get(path).filter(|(old, _)| *old == stamp) {
                Some((_, file)) => file.clone(),
                None => {
                    let listed = walk::Entry {
                        output: String::new(),
                        file: File::default(),
                        source: path.into(),
                        stamp,
                    };
                    let copy = collector.stage(&listed, None)?;
                    if let Some(content) = copy.content {
                        self.staged
                            .insert(copy.file.hash.clone(), (content, copy.file.size));
                    }
                    copy.file
                }
            };
            entry.hash.clone_from(&file.hash);
            self.known.insert(path.into(), (stamp, file));
        } else if !metadata.is_dir() {
            return Ok(());
        }
        self.index.entries.push(entry);
        Ok(())
    }
}

/// Links come last, so that nothing is written through one.
fn unpack(by_hash: &Path, home: &Path) -> io::Result<Saved> {
    let Index { entries } = Index::decode(fs::read(by_hash.join(INDEX))?.as_slice())?;
    let mut known = Known::new();
    let path_of = |entry: &Entry| {
        let path = Path::new(OsStr::from_bytes(&entry.path));
        let is_within = path
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        let is_valid = is_within && (entry.hash.is_empty() || blob::is_hash(&entry.hash));
        if is_valid {
            Ok(home.join(path))
        } else {
            Err(io::Error::other("the saved home folder is damaged"))
        }
    };
    let (links, others): (Vec<_>, Vec<_>) =
        entries.iter().partition(|entry| !entry.link.is_empty());

    fs::create_dir_all(home)?;
    for entry in &others {
        let path = path_of(entry)?;
        if entry.hash.is_empty() {
            fs::create_dir(path)?;
        } else {
            fs::copy(by_hash.join(&entry.hash), path)?;
        }
    }
    for entry in links {
        let path = path_of(entry)?;
        if let Some(parent) = path.parent()
            && parent.canonicalize()?.starts_with(home)
        {
            symlink(OsStr::from_bytes(&entry.link), path)?;
        }
    }

    for entry in others.into_iter().rev() {
        let path = path_of(entry)?;
        let opened = fs::File::open(&path)?;
        opened.set_modified(
            SystemTime::UNIX_EPOCH + Duration::from_nanos(entry.modified_nanoseconds),
        )?;
        opened.set_permissions(fs::Permissions::from_mode(entry.mode & 0o777))?;
        if !entry.hash.is_empty() {
            let metadata = opened.metadata()?;
            let file = File {
                hash: entry.hash.clone(),
                size: metadata.len(),
                ..File::default()
            };
            known.insert(path, (Stamp::of(&metadata), file));
        }
    }
    Ok(Saved {
        index: Index { entries },
        known,
        ..Saved::default()
    })
}
