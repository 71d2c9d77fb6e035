//! An attempt's folder, which is all that an agent needs to adopt it.
//!
//! ```text
//! work.pb, token, started, image   what it is, and how far it got
//! contact.pb, code.pb, sealed/     its ports, and what it was given
//! saved.json, held.json, unstored  which of its files are saved, which stay open, and whether any still wait
//! system/log, spool, staged/       results on their way to the scheduler
//! control/                         shared with the shim: launch, log, exit, reserve, tracking.sock
//! job/work/, job/outputs/NAME      the command's own
//! inputs/NAME                      read-only in a container, and else a private copy
//! overlay/                         what it has changed in its environment
//! ```
//!
//! A pod has `control/`, `job/` and `inputs/` in one fixed place, which its other container has mounted.

use std::{
    fs,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use runyard_proto::{AttemptId, Framework, Layout, LogStream, pod};
use runyard_shim_protocol::protocol::{LOG_FILE, MPI_LOG_FILE, log_file};

use crate::files;

const ATTEMPTS: &str = "attempts";

#[derive(Clone, Default)]
pub(crate) struct Folder {
    pub id: AttemptId,
    /// Unique on the machine. It is also the container's name.
    pub name: String,
    pub root: PathBuf,
    /// Holds the folders that the command sees.
    pub shared: PathBuf,
    pub is_in_pod: bool,
}

pub(crate) struct Log {
    pub stream: LogStream,
    pub rank: u32,
    pub path: PathBuf,
}

fn create_if_missing(path: &Path) -> io::Result<()> {
    match fs::File::create_new(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

impl Folder {
    /// `owner` tells the node from every other on the machine.
    pub fn new(node_folder: &Path, owner: &str, id: AttemptId, is_in_pod: bool) -> Self {
        let name = format!("runyard-{owner}-{id}");
        let root = node_folder.join(ATTEMPTS).join(id.to_string());

        let shared = if is_in_pod {
            node_folder.join(pod::SHARED_FOLDER)
        } else {
            root.clone()
        };
        Self {
            id,
            name,
            root,
            shared,
            is_in_pod,
        }
    }

    pub fn list(node_folder: &Path) -> io::Result<Vec<AttemptId>> {
        fs::create_dir_all(node_folder.join(ATTEMPTS))?;
        let parse = |entry: fs::DirEntry| {
            let name = entry.file_name();
            let (run, rest) = name.to_str()?.split_once('-')?;
            let (number, rank) = rest.split_once('-').unwrap_or((rest, "0"));
            Some(AttemptId {
                run: run.parse().ok()?,
                number: number.parse().ok()?,
                rank: rank.parse().ok()?,
            })
        };
        fs::read_dir(node_folder.join(ATTEMPTS))?
            .filter_map(|entry| entry.map(parse).transpose())
            .collect()
    }

    /// Removes the folder that holds the attempts, once each of them has been removed.
    pub fn remove_parent(node_folder: &Path) -> io::Result<()> {
        files::remove_tree(&node_folder.join(ATTEMPTS))
    }

    pub fn create(&self) -> io::Result<()> {
        for stream in [LogStream::User, LogStream::System] {
            fs::create_dir_all(self.log_folder(stream))?;
            create_if_missing(&self.log_folder(stream).join(LOG_FILE))?;
        }
        Ok(())
    }

    /// Every log of the node's part of the attempt. They are created if they are not there.
    pub fn logs(&self, layout: Layout) -> io::Result<Vec<Log>> {
        let log = |stream, rank, name: &str| Log {
            stream,
            rank,
            path: self.log_folder(stream).join(name),
        };
        let processes = layout.processes_on(self.id.rank).enumerate();
        let mut logs: Vec<_> = processes
            .map(|(place, rank)| log(LogStream::User, rank, &log_file(place)))
            .collect();
        logs.push(log(LogStream::System, self.id.rank, LOG_FILE));
        if layout.framework() == Framework::Mpi {
            logs.push(log(LogStream::Mpi, self.id.rank, MPI_LOG_FILE));
        }

        for log in &logs {
            create_if_missing(&log.path)?;
        }
        Ok(logs)
    }

    /// A file of the control folder, which the command can write in too.
    pub fn read_from_shim(&self, name: &str) -> Option<String> {
        let file = files::open_without_following(&self.control().join(name)).ok()?;
        let mut text = String::new();
        file.take(16 << 20).read_to_string(&mut text).ok()?;
        Some(text)
    }

    pub fn work_file(&self) -> PathBuf {
        self.root.join("work.pb")
    }

    pub fn control(&self) -> PathBuf {
        self.shared.join("control")
    }

    pub fn job(&self) -> PathBuf {
        self.shared.join("job")
    }

    pub fn working_folder(&self) -> PathBuf {
        self.job().join("work")
    }

    pub fn inputs(&self) -> PathBuf {
        self.shared.join("inputs")
    }

    /// Holds a file for each input that can be a spare, if the command leaves it unchanged.
    pub fn seals(&self) -> PathBuf {
        self.root.join("sealed")
    }

    /// Names the copy of its environment that a plain process has been lent.
    pub fn receipt(&self) -> PathBuf {
        self.root.join("environment")
    }

    pub fn overlay(&self) -> PathBuf {
        self.root.join("overlay")
    }

    pub fn log_folder(&self, stream: LogStream) -> PathBuf {
        if stream == LogStream::System {
            self.root.join("system")
        } else {
            self.control()
        }
    }

    pub fn open_log(&self, stream: LogStream) -> io::Result<fs::File> {
        files::open_without_following(&self.log_folder(stream).join(LOG_FILE))
    }

    /// Up to `limit` bytes from the end of the command's output.
    pub fn log_tail(&self, limit: u64) -> String {
        Self::tail_of(&self.control().join(LOG_FILE), limit)
    }

    pub fn tail_of(log: &Path, limit: u64) -> String {
        let read = || {
            let file = files::open_without_following(log)?;
            let length = file.metadata()?.len();
            let mut tail = vec![0; length.min(limit) as usize];
            file.read_exact_at(&mut tail, length.saturating_sub(limit))?;
            io::Result::Ok(tail)
        };
        String::from_utf8_lossy(&read().unwrap_or_default()).into_owned()
    }

    /// Set just before the command starts. From then on it is never started again.
    pub fn mark_started(&self) -> io::Result<()> {
        fs::write(self.root.join("started"), "")
    }

    pub fn has_started(&self) -> bool {
        Self::has_started_at(&self.root)
    }

    pub fn has_started_at(root: &Path) -> bool {
        root.join("started").exists()
    }

    pub fn mark_as_build(&self) -> io::Result<()> {
        fs::write(self.root.join("build"), "")
    }

    pub fn is_build(&self) -> bool {
        self.root.join("build").exists()
    }

    /// Set before a container is created, so that its absence shows that there is none.
    pub fn note_image(&self, image: &str) -> io::Result<()> {
        fs::write(self.root.join("image"), image)
    }

    pub fn image(&self) -> Option<String> {
        Self::image_at(&self.root)
    }

    pub fn image_at(root: &Path) -> Option<String> {
        fs::read_to_string(root.join("image")).ok()
    }

    /// The token that the command's MLflow client must send. Other users of the machine can reach the tracking port
    /// too.
    pub fn token(&self) -> io::Result<String> {
        let path = self.root.join("token");
        if !path.exists() {
            // Output that ends in a secret's first character is held back, and little ends in this one.
            let token = format!(
                "~{}",
                runyard_proto::blob::hash(&rand::random::<[u8; 32]>())
            );
            files::write_atomically(&path, token.as_bytes(), 0o600)?;
        }
        fs::read_to_string(path)
    }
}
