//! An attempt's folder, which is all that an agent needs to adopt it.
//!
//! ```text
//! work.pb, token, started, image   what it is, and how far it got
//! system/log, spool, staged/       results on their way to the scheduler
//! control/                         shared with the shim: launch, log, exit, tracking.sock
//! job/work/, job/outputs/NAME      the command's own
//! inputs/NAME                      read-only
//! ```

use std::{
    fs, io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use runyard_proto::{AttemptId, LogStream};

use crate::{
    cache::Cache,
    docker::{ContainerSpec, Engine, Mount},
    environment, files,
    handoff::{EXIT_FILE, LOG_FILE},
    identity::Identity,
    runtime::{self, JOB_MOUNT, SHIM_MOUNT},
};

const ATTEMPTS: &str = "attempts";

#[derive(Clone)]
pub(crate) struct Folder {
    pub id: AttemptId,
    /// Unique on the machine. It is also the container's name.
    pub name: String,
    pub root: PathBuf,
}

impl Folder {
    pub fn new(node_folder: &Path, identity: &Identity, id: AttemptId) -> Self {
        let name = format!("runyard-{}-{id}", identity.token.installation);
        Self { id, name, root: node_folder.join(ATTEMPTS).join(id.to_string()) }
    }

    pub fn list(node_folder: &Path) -> io::Result<Vec<AttemptId>> {
        fs::create_dir_all(node_folder.join(ATTEMPTS))?;
        let parse = |entry: fs::DirEntry| {
            let name = entry.file_name();
            let (run, number) = name.to_str()?.split_once('-')?;
            Some(AttemptId { run: run.parse().ok()?, number: number.parse().ok()? })
        };
        fs::read_dir(node_folder.join(ATTEMPTS))?.filter_map(|entry| entry.map(parse).transpose()).collect()
    }

    /// Once every attempt is removed.
    pub fn remove_parent(node_folder: &Path) -> io::Result<()> {
        files::remove_tree(&node_folder.join(ATTEMPTS))
    }

    pub fn create(&self) -> io::Result<()> {
        for stream in [LogStream::User, LogStream::System] {
            fs::create_dir_all(self.log_folder(stream))?;
            match fs::File::create_new(self.log_folder(stream).join(LOG_FILE)) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        fs::create_dir_all(self.working_folder())
    }

    pub fn work_file(&self) -> PathBuf {
        self.root.join("work.pb")
    }

    pub fn control(&self) -> PathBuf {
        self.root.join("control")
    }

    pub fn job(&self) -> PathBuf {
        self.root.join("job")
    }

    pub fn working_folder(&self) -> PathBuf {
        self.job().join("work")
    }

    pub fn inputs(&self) -> PathBuf {
        self.root.join("inputs")
    }

    pub fn log_folder(&self, stream: LogStream) -> PathBuf {
        if stream == LogStream::System { self.root.join("system") } else { self.control() }
    }

    pub fn open_log(&self, stream: LogStream) -> io::Result<fs::File> {
        files::open_without_following(&self.log_folder(stream).join(LOG_FILE))
    }

    /// Up to `limit` bytes from the end of the command's output.
    pub fn log_tail(&self, limit: u64) -> String {
        let read = || {
            let file = self.open_log(LogStream::User)?;
            let length = file.metadata()?.len();
            let mut tail = vec![0; length.min(limit) as usize];
            file.read_exact_at(&mut tail, length.saturating_sub(limit)).map(|()| tail)
        };
        String::from_utf8_lossy(&read().unwrap_or_default()).into_owned()
    }

    /// Set just before the command starts. From then on it is never started again.
    pub fn mark_started(&self) -> io::Result<()> {
        fs::write(self.root.join("started"), "")
    }

    pub fn has_started(&self) -> bool {
        self.root.join("started").exists()
    }

    pub fn mark_as_build(&self) -> io::Result<()> {
        fs::write(self.root.join("build"), "")
    }

    /// Set before a container is created, so that its absence shows that there is none.
    pub fn note_image(&self, image: &str) -> io::Result<()> {
        fs::write(self.root.join("image"), image)
    }

    fn image(&self) -> Option<String> {
        fs::read_to_string(self.root.join("image")).ok()
    }

    /// What the command's MLflow client must show. Other users of the machine can reach its port too.
    pub fn token(&self) -> io::Result<String> {
        let path = self.root.join("token");
        if !path.exists() {
            files::write_atomically(&path, runyard_proto::blob::hash(&rand::random::<[u8; 32]>()).as_bytes(), 0o600)?;
        }
        fs::read_to_string(path)
    }

    /// Kills whatever of the attempt is running, and removes its container.
    pub async fn end_processes(&self, engine: Option<&Engine>) -> anyhow::Result<()> {
        if !self.control().join(EXIT_FILE).exists() {
            runtime::kill_all(self).await;
        }
        match engine.filter(|_| self.image().is_some()) {
            Some(engine) => engine.remove_container(&self.name).await,
            None => Ok(()),
        }
    }

    /// Does what a shim that was killed could not: gives an agent that is not root what the job wrote as root.
    pub async fn reclaim(&self, engine: &Engine, cache: &Cache) -> anyhow::Result<()> {
        let Some(image) = self.image().filter(|_| !rustix::process::geteuid().is_root()) else { return Ok(()) };
        let mounts = vec![
            Mount { source: cache.shim.to_path_buf(), target: SHIM_MOUNT, writable: false },
            Mount { source: self.root.clone(), target: JOB_MOUNT, writable: true },
        ];
        let command = [SHIM_MOUNT, "reclaim", JOB_MOUNT].map(Into::into).into();
        let name = format!("{}-reclaim", self.name);
        engine.create_container(&name, ContainerSpec { image, command, mounts, ..ContainerSpec::default() }).await?;
        let started = engine.start_container(&name).await;
        engine.wait_for_container(&name).await;
        started.and(engine.remove_container(&name).await)
    }

    /// Works however far the attempt got, and can be repeated.
    pub async fn remove(&self, engine: Option<&Engine>, cache: &Cache) -> anyhow::Result<()> {
        self.end_processes(engine).await?;
        if self.root.join("build").exists() {
            environment::sweep(cache).await?;
        }
        let remove = |folder: PathBuf| files::blocking(move || files::remove_tree(&folder));
        // These two go first, while the rest still says which image can help.
        if (remove(self.job()).await.is_err() || remove(self.control()).await.is_err())
            && let Some(engine) = engine
        {
            self.reclaim(engine, cache).await?;
        }
        remove(self.root.clone()).await.with_context(|| format!("cannot remove {}", self.root.display()))
    }
}
