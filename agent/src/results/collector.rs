//! Finding the files that a command has written, and staging them for upload.

use std::{
    fs,
    io::{self, Seek},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, MutexGuard},
    time::Duration,
};

use runyard_proto::{File, FileRecord, blob, lock, record::Record, text};
use rustix::fs::{Mode, OFlags};
use tokio_util::sync::CancellationToken;
use walkdir::WalkDir;

use super::Spool;
use crate::{
    attempt::{Attempt, Reporter},
    runtime::JOB_MOUNT,
};

/// A folder to keep, and where its files go among the run's.
#[derive(Clone)]
pub(super) struct Tree {
    pub folder: PathBuf,
    pub output: String,
    pub prefix: &'static str,
}

/// A file in a tree.
#[derive(Clone, PartialEq)]
pub(super) struct Found {
    pub source: PathBuf,
    pub output: String,
    pub path: String,
}

pub(super) struct Collector {
    /// With links resolved. Nothing outside it is read, whatever a link says.
    pub root: PathBuf,
    pub spool: Arc<Spool>,
    reporter: Reporter,
    /// The command has ended, so files will not change, and need not be copied.
    is_final: bool,
    /// Until this is set, the final pass waits for room on a full disk.
    pub give_up: CancellationToken,
}

impl Tree {
    pub fn of_artifacts(attempt: &Attempt, prefix: &'static str) -> Self {
        Self {
            folder: attempt.folder.working_folder().join(prefix.trim_end_matches('/')),
            output: String::new(),
            prefix,
        }
    }

    pub fn of_output(attempt: &Attempt, name: &str) -> Self {
        Self { folder: attempt.folder.job().join("outputs").join(name), output: name.into(), prefix: "" }
    }
}

impl Found {
    pub fn record(&self, file: File) -> Record {
        Record::File(FileRecord { output: self.output.clone(), file: Some(File { path: self.path.clone(), ..file }) })
    }
}

impl Collector {
    pub fn new(attempt: &Attempt, is_final: bool) -> io::Result<Self> {
        Ok(Self {
            root: attempt.folder.shared.canonicalize()?.join("job"),
            spool: attempt.spool.clone(),
            reporter: attempt.reporter.clone(),
            is_final,
            give_up: CancellationToken::new(),
        })
    }

    /// `None` if it is too late: a pass that began while the command ran must not put an older copy after the final one.
    pub fn take_turn(&self) -> Option<MutexGuard<'_, bool>> {
        let mut is_collected = Some(lock(&self.spool.is_collected)).filter(|it| self.is_final || !**it)?;
        *is_collected = self.is_final;
        Some(is_collected)
    }

    /// An error says what cannot be kept, and why.
    pub fn list<'a>(&self, tree: &'a Tree) -> Box<dyn Iterator<Item = Result<Found, String>> + 'a> {
        let folder = match self.resolve(&tree.folder) {
            Ok(folder) => folder,
            Err(why) => {
                let left_out = tree.folder.is_symlink().then(|| Err(format!("{}{} ({why})", tree.output, tree.prefix)));
                return Box::new(left_out.into_iter());
            }
        };
        Box::new(WalkDir::new(&folder).min_depth(1).sort_by_file_name().into_iter().filter_map(move |entry| {
            let source =
                entry.as_ref().map_or_else(|error| error.path().unwrap_or(&folder), |entry| entry.path()).to_owned();
            // A name that is not UTF-8 is kept under the nearest one that is.
            let path = format!("{}{}", tree.prefix, source.strip_prefix(&folder).unwrap_or(&source).to_string_lossy());
            let why = match entry {
                Ok(entry) if entry.file_type().is_dir() => return None,
                Ok(_) if !blob::is_contained_path(&path) => io::Error::other("its path is too long"),
                Ok(_) => return Some(Ok(Found { source, output: tree.output.clone(), path })),
                Err(error) => error.into(),
            };
            Some(Err(format!("{} ({why})", text::printable(&path))))
        }))
    }

    /// A link that was made in a container knows the job's folder by its mount point.
    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let target = fs::read_link(path).ok();
        let translated =
            target.as_ref().and_then(|target| target.strip_prefix(JOB_MOUNT).ok()).map(|rest| self.root.join(rest));
        let resolved = translated.as_deref().unwrap_or(path).canonicalize()?;
        if resolved.starts_with(&self.root) {
            Ok(resolved)
        } else {
            Err(io::Error::other("it links to outside the job's folder"))
        }
    }

    pub fn open(&self, path: &Path) -> io::Result<fs::File> {
        let path = self.resolve(path)?;
        if !path.is_file() {
            return Err(io::Error::other("it is not a file, nor a link to one"));
        }
        let file = fs::File::from(rustix::fs::open(
            &path,
            OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?);
        // A running command could have swapped a folder for a link in the meantime.
        let is_unchanged = fs::read_link(descriptor_path(&file))? == path && file.metadata()?.is_file();
        if is_unchanged { Ok(file) } else { Err(io::Error::other("it was moved while being read")) }
    }

    pub fn patiently<T>(&self, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let mut waiting = None;
        loop {
            match write() {
                Err(error)
                    if error.kind() == io::ErrorKind::StorageFull && self.is_final && !self.give_up.is_cancelled() =>
                {
                    waiting
                        .get_or_insert_with(|| self.reporter.activity("waiting for room on the node's disk").shown());
                    std::thread::sleep(Duration::from_secs(1));
                }
                written => return written,
            }
        }
    }

    /// Returns the file without its path, and what goes to [`Self::admit`] if it is to be kept.
    pub fn stage(&self, mut file: &fs::File) -> io::Result<(File, tempfile::TempPath)> {
        let metadata = file.metadata()?;
        if metadata.len() > blob::MAX_FILE_BYTES {
            return Err(io::Error::other(format!("a file may be at most {}", text::bytes(blob::MAX_FILE_BYTES))));
        }
        let staged = self.spool.temporary_file()?.into_temp_path();
        fs::remove_file(&staged)?;
        let link = || {
            rustix::fs::linkat(
                rustix::fs::CWD,
                descriptor_path(file),
                rustix::fs::CWD,
                &*staged,
                rustix::fs::AtFlags::SYMLINK_FOLLOW,
            )
        };
        if !self.is_final || link().is_err() {
            file.rewind()?;
            io::copy(&mut file, &mut fs::File::create(&staged)?)?;
        }
        let (hash, size) = runyard_client::hash_file(fs::File::open(&staged)?)?;
        self.reporter.note_headway();
        Ok((File { path: String::new(), size, hash, executable: metadata.mode() & 0o100 != 0 }, staged))
    }

    pub fn admit(&self, found: &Found, (file, staged): (File, tempfile::TempPath)) -> io::Result<Record> {
        staged.persist(self.spool.staged(&file.hash))?;
        Ok(found.record(file))
    }

    pub fn keep(&self, found: &Found, file: &fs::File) -> io::Result<()> {
        self.patiently(|| self.spool.append(vec![self.admit(found, self.stage(file)?)?]))
    }
}

fn descriptor_path(file: &fs::File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
