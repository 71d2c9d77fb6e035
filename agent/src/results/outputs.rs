//! Finding the files that a command has written, and putting them in the spool.

use std::{
    collections::HashMap,
    convert::Infallible,
    fs, io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, PoisonError},
    time::{Duration, Instant},
};

use runyard_proto::{File, FileRecord, blob, record::Record, text};
use rustix::fs::{Mode, OFlags};
use walkdir::WalkDir;

use super::Spool;
use crate::{attempt::Attempt, files, runtime::JOB_MOUNT};

const SYNC_INTERVAL: Duration = Duration::from_secs(5);
/// A large file that keeps growing is uploaded whole each time, so it waits in proportion to its size.
const SYNC_BYTES_A_SECOND: u64 = 256 << 10;

/// A folder to keep, and where its files go among the run's.
struct Tree {
    folder: PathBuf,
    output: String,
    prefix: &'static str,
}

struct Collector {
    /// With links resolved. Nothing outside it is read, whatever a link says.
    root: PathBuf,
    spool: Arc<Spool>,
    /// The command has ended, so files will not change, and need not be copied.
    is_final: bool,
    /// The size and time at which each file was last spooled, and when that was.
    seen: HashMap<PathBuf, ((u64, i64, i64), Instant)>,
    /// What cannot be kept by its nature, and what should have been but could not.
    left_out: Vec<String>,
    failed: Vec<String>,
}

/// `./outputs`, `./logs` and the named outputs, however the command ended.
pub(crate) async fn collect_outputs(attempt: &Attempt) -> anyhow::Result<()> {
    let mut trees = vec![artifacts(attempt, "outputs/"), artifacts(attempt, "logs/")];
    for output in attempt.work.command.iter().flat_map(|command| &command.outputs) {
        trees.push(Tree {
            folder: attempt.folder.job().join("outputs").join(&output.name),
            output: output.name.clone(),
            prefix: "",
        });
    }
    let mut collector = Collector::new(attempt, true)?;
    let collect_all = move || {
        trees.iter().for_each(|tree| collector.collect(tree));
        Ok(collector)
    };
    let Collector { left_out, failed, .. } = files::blocking(collect_all).await?;
    if !left_out.is_empty() {
        attempt.say(format!("Not kept with the run: {}.", text::some_of(left_out)));
    }
    anyhow::ensure!(failed.is_empty(), "{}", text::some_of(failed));
    Ok(())
}

/// Keeps `./logs` up to date while the command runs. What fails here is tried again at the end.
pub(crate) async fn sync_logs_folder(attempt: &Attempt) -> Infallible {
    let mut kept = None;
    loop {
        tokio::time::sleep(SYNC_INTERVAL).await;
        let Some(mut collector) = kept.take().or_else(|| Collector::new(attempt, false).ok()) else { continue };
        let tree = artifacts(attempt, "logs/");
        let collect = move || {
            collector.collect(&tree);
            Ok(Collector { left_out: Vec::new(), failed: Vec::new(), ..collector })
        };
        kept = files::blocking(collect).await.ok();
    }
}

fn artifacts(attempt: &Attempt, prefix: &'static str) -> Tree {
    Tree { folder: attempt.folder.working_folder().join(prefix.trim_end_matches('/')), output: String::new(), prefix }
}

impl Collector {
    fn new(attempt: &Attempt, is_final: bool) -> io::Result<Self> {
        let root = attempt.folder.root.canonicalize()?.join("job");
        Ok(Self {
            root,
            spool: attempt.spool.clone(),
            is_final,
            seen: HashMap::new(),
            left_out: Vec::new(),
            failed: Vec::new(),
        })
    }

    fn collect(&mut self, tree: &Tree) {
        // A pass that began while the command ran must not put an older copy after the final one.
        let spool = self.spool.clone();
        let mut is_collected = spool.is_collected.lock().unwrap_or_else(PoisonError::into_inner);
        if *is_collected && !self.is_final {
            return;
        }
        *is_collected = self.is_final;
        let folder = match self.resolve(&tree.folder) {
            Ok(folder) => folder,
            Err(why) if tree.folder.is_symlink() => {
                return self.left_out.push(format!("{}{} ({why})", tree.output, tree.prefix));
            }
            Err(_) => return,
        };
        for entry in WalkDir::new(&folder).min_depth(1).sort_by_file_name() {
            let source =
                entry.as_ref().map_or_else(|error| error.path().unwrap_or(&folder), |entry| entry.path()).to_owned();
            // A name that is not UTF-8 is kept under the nearest one that is.
            let path = format!("{}{}", tree.prefix, source.strip_prefix(&folder).unwrap_or(&source).to_string_lossy());
            let opened = match entry {
                Ok(entry) if entry.file_type().is_dir() => continue,
                Ok(_) if !blob::is_contained_path(&path) => Err(io::Error::other("its path is too long")),
                Ok(_) => self.open(&source),
                Err(error) => Err(error.into()),
            };
            let shown = text::printable(&path);
            match opened.map(|file| self.keep(file, source, &tree.output, path)) {
                Ok(Ok(())) => {}
                Ok(Err(why)) => self.failed.push(format!("{shown} ({why})")),
                Err(why) => self.left_out.push(format!("{shown} ({why})")),
            }
        }
    }

    /// A link that was made in a container knows the job's folder by its mount point.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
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

    fn open(&self, path: &Path) -> io::Result<fs::File> {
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

    fn keep(&mut self, mut file: fs::File, source: PathBuf, output: &str, path: String) -> io::Result<()> {
        let metadata = file.metadata()?;
        if !self.is_final {
            let state = (metadata.len(), metadata.mtime(), metadata.mtime_nsec());
            let rest = Duration::from_secs(metadata.len() / SYNC_BYTES_A_SECOND);
            if self.seen.get(&source).is_some_and(|(last, at)| *last == state || at.elapsed() < rest) {
                return Ok(());
            }
            self.seen.insert(source, (state, Instant::now()));
        }
        let staged = self.spool.temporary_file()?.into_temp_path();
        fs::remove_file(&staged)?;
        let link = || {
            rustix::fs::linkat(
                rustix::fs::CWD,
                descriptor_path(&file),
                rustix::fs::CWD,
                &*staged,
                rustix::fs::AtFlags::SYMLINK_FOLLOW,
            )
        };
        if !self.is_final || link().is_err() {
            io::copy(&mut file, &mut fs::File::create(&staged)?)?;
        }
        let (hash, size) = runyard_client::hash_file(fs::File::open(&staged)?)?;
        staged.persist(self.spool.staged(&hash))?;
        let file = File { path, size, hash, executable: metadata.mode() & 0o100 != 0 };
        self.spool.append(vec![Record::File(FileRecord { output: output.into(), file: Some(file) })])
    }
}

fn descriptor_path(file: &fs::File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
