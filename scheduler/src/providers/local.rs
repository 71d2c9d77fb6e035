//! Nodes on the scheduler's own machine: an agent process and a folder each.
//!
//! Agents outlive the scheduler. An agent that exits is started again, as a service manager would
//! on a real machine.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsString,
    fs,
    io::{self, Read, Seek},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use parking_lot::Mutex;
use runyard_planner::NodeName;
use runyard_proto::{AGENT_LOCK_FILE, JoinToken};
use rustix::process::{Flock, FlockType, PidfdFlags, Signal};
use tokio::{io::unix::AsyncFd, process::Command, sync::mpsc, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use super::{CreateNodeRequest, Provider, Takeover};
use crate::{config::Config, host::Host, installation::Installation};

const RESTART_PAUSE: Duration = Duration::from_secs(1);
const PURGE_TIMEOUT: Duration = Duration::from_secs(600);

/// An agent has exited, and will be started again.
pub(crate) struct AgentExit {
    pub node: NodeName,
    pub error: String,
}

pub(crate) struct LocalProvider {
    launcher: Arc<Launcher>,
    host: Arc<Host>,
    installation: Arc<Installation>,
    shutdown: CancellationToken,
    supervisors: Mutex<HashMap<NodeName, (CancellationToken, JoinHandle<()>)>>,
}

struct Launcher {
    program: PathBuf,
    nodes: PathBuf,
    cache: PathBuf,
    log: PathBuf,
    /// The scheduler's own credentials, which a plain process would inherit.
    withheld: Vec<OsString>,
    exits: mpsc::Sender<AgentExit>,
}

impl LocalProvider {
    pub fn new(
        host: &Arc<Host>,
        installation: &Arc<Installation>,
        config: &Arc<Config>,
        exits: mpsc::Sender<AgentExit>,
        shutdown: CancellationToken,
    ) -> io::Result<Self> {
        let nodes = host.home.join("nodes");
        fs::create_dir_all(&nodes)?;
        let is_withheld = |name: &OsString| {
            name.to_str()
                .is_some_and(|name| config.is_storage_credential(name))
        };
        let withheld = std::env::vars_os()
            .map(|(name, _)| name)
            .filter(is_withheld)
            .collect();
        let launcher = Arc::new(Launcher {
            withheld,
            program: host.program.clone(),
            nodes,
            cache: host.cache_folder.clone(),
            log: host.home.join("agents.log"),
            exits,
        });
        Ok(Self {
            launcher,
            host: host.clone(),
            installation: installation.clone(),
            shutdown,
            supervisors: Mutex::default(),
        })
    }

    /// For a standby: the leader cannot restart an agent that is on this machine, or clear up after
    /// it.
    pub fn keep_agents_running(
        host: &Arc<Host>,
        installation: &Arc<Installation>,
        config: &Arc<Config>,
        until: CancellationToken,
    ) -> anyhow::Result<()> {
        // A standby has no planner to tell of an exit.
        let (exits, _) = mpsc::channel(1);
        let provider = Self::new(host, installation, config, exits, until)?;
        for node in provider.list()? {
            provider.adopt(&node);
        }
        Ok(())
    }

    fn list(&self) -> anyhow::Result<Vec<NodeName>> {
        let entries = fs::read_dir(&self.launcher.nodes)?.collect::<io::Result<Vec<_>>>()?;
        let folders = entries
            .iter()
            .filter(|entry| entry.path().join(AGENT_LOCK_FILE).exists());
        Ok(folders
            .filter_map(|entry| entry.file_name().into_string().ok())
            .map(NodeName::from)
            .collect())
    }

    /// Supervises a node that an earlier scheduler process created.
    fn adopt(&self, node: &NodeName) {
        self.start_supervising(node, None);
    }

    async fn supervise(&self, node: &NodeName, token: Option<String>) {
        self.stop_supervising(node).await;
        self.start_supervising(node, token);
    }

    fn start_supervising(&self, node: &NodeName, token: Option<String>) {
        let stop = self.shutdown.child_token();
        let launcher = self.launcher.clone();
        let task = tokio::spawn(launcher.keep_running(node.clone(), token, stop.clone()));
        self.supervisors.lock().insert(node.clone(), (stop, task));
    }

    async fn stop_supervising(&self, node: &NodeName) {
        let supervisor = self.supervisors.lock().remove(node);
        if let Some((stop, task)) = supervisor {
            stop.cancel();
            let _ = task.await;
        }
    }
}

#[async_trait]
impl Provider for LocalProvider {
    async fn create(&self, request: CreateNodeRequest) -> anyhow::Result<()> {
        let node = &request.node;
        ensure!(
            self.host.runs_jobs_here,
            "this scheduler runs no jobs on its own machine (`run_jobs_here` in config.toml)"
        );
        let token = JoinToken {
            addresses: self.installation.local_addresses(),
            ..self
                .installation
                .token_for(request.secret, node.to_string())
        };
        let folder = self.launcher.folder(node);
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
        self.supervise(node, Some(token.to_text())).await;
        Ok(())
    }

    async fn delete(&self, node: &NodeName) -> anyhow::Result<()> {
        self.stop_supervising(node).await;
        if let Some(agent) = self.launcher.find_agent(node)? {
            // The agent holds nothing that is still wanted, and it may be frozen.
            let _ = rustix::process::pidfd_send_signal(&agent, Signal::KILL);
            exited(agent).await?;
        }
        // Only the agent's own code knows the containers and processes of a node.
        let purge = self
            .launcher
            .agent(node)
            .arg("--purge")
            .kill_on_drop(true)
            .output();
        let output = tokio::time::timeout(PURGE_TIMEOUT, purge)
            .await
            .context("cleaning up took too long")??;
        ensure!(
            output.status.success(),
            "{}",
            failure_summary(&output.stderr, output.status)
        );
        Ok(())
    }

    /// Adopts the stored nodes that are on this machine.
    async fn take_over(&self, mut stored: HashSet<NodeName>) -> anyhow::Result<Takeover> {
        let mut leaked = Vec::new();
        for node in self.list()? {
            if stored.remove(&node) {
                self.adopt(&node);
            } else {
                leaked.push(node);
            }
        }
        Ok(Takeover {
            leaked,
            missing: stored,
        })
    }

    /// The agent's supervisor starts it again. A node on another machine is left alone.
    fn upgrade_agent(&self, node: &NodeName) {
        if let Ok(Some(agent)) = self.launcher.find_agent(node) {
            let _ = rustix::process::pidfd_send_signal(&agent, Signal::TERM);
        }
    }
}

impl Launcher {
    fn folder(&self, node: &NodeName) -> PathBuf {
        self.nodes.join(node.as_str())
    }

    fn agent(&self, node: &NodeName) -> Command {
        // The binary may have been removed since the scheduler started, by `cargo clean` say.
        let program = if self.program.exists() {
            &self.program
        } else {
            Path::new("/proc/self/exe")
        };
        let mut command = Command::new(program);
        command
            .arg("agent")
            .arg("--dir")
            .arg(self.folder(node))
            .arg("--cache-dir")
            .arg(&self.cache);
        for name in &self.withheld {
            command.env_remove(name);
        }
        // In a process group of its own, the agent is spared the Ctrl-C that stops a scheduler in
        // the foreground.
        command
            .current_dir("/")
            .stdin(Stdio::null())
            .process_group(0);
        command
    }

    async fn keep_running(
        self: Arc<Self>,
        node: NodeName,
        token: Option<String>,
        stop: CancellationToken,
    ) {
        let supervise = async {
            loop {
                let error = self
                    .run_agent(&node, token.as_deref())
                    .await
                    .unwrap_or_else(|error| format!("{error:#}"));
                if token.is_none() && !self.folder(&node).join(AGENT_LOCK_FILE).exists() {
                    // The agent was told that its node is released, and has cleared up.
                    return;
                }
                tracing::warn!(%node, error, "an agent has exited, and will be started again");
                let exit = AgentExit {
                    node: node.clone(),
                    error,
                };
                let _ = self.exits.send(exit).await;
                tokio::time::sleep(RESTART_PAUSE).await;
            }
        };
        stop.run_until_cancelled(supervise).await;
    }

    /// Waits for the node's agent to exit, having started one if there is none. Returns why it
    /// exited.
    async fn run_agent(&self, node: &NodeName, token: Option<&str>) -> anyhow::Result<String> {
        if let Some(agent) = self.find_agent(node)? {
            exited(agent).await?;
            return Ok("its agent exited".into());
        }
        let mut log = runyard_client::open_daemon_log(&self.log)?;
        let start = log.metadata()?.len();
        // In the environment, the token stays out of process listings.
        let mut command = self.agent(node);
        if let Some(token) = token {
            command.env("RUNYARD_JOIN", token);
        }
        command.stdout(log.try_clone()?).stderr(log.try_clone()?);
        let status = command
            .spawn()
            .context("cannot start an agent")?
            .wait()
            .await?;

        let tail_start = start.max(log.metadata()?.len().saturating_sub(4096));
        log.seek(io::SeekFrom::Start(tail_start))?;
        let mut tail = Vec::new();
        log.read_to_end(&mut tail)?;
        Ok(failure_summary(&tail, status))
    }

    /// The process that holds the node's lock. The descriptor stays tied to it, whatever becomes of
    /// its id.
    fn find_agent(&self, node: &NodeName) -> io::Result<Option<OwnedFd>> {
        let file = match fs::File::open(self.folder(node).join(AGENT_LOCK_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let holder = || -> io::Result<_> {
            let lock = rustix::process::fcntl_getlk(&file, &Flock::from(FlockType::WriteLock))?;
            Ok(lock.and_then(|lock| lock.pid))
        };
        let Some(pid) = holder()? else {
            return Ok(None);
        };
        let process = rustix::process::pidfd_open(pid, PidfdFlags::empty());
        if holder()? != Some(pid) {
            return Ok(None);
        }
        Ok(Some(process?))
    }
}

fn failure_summary(log: &[u8], status: ExitStatus) -> String {
    let log = String::from_utf8_lossy(log);
    let last_error = log
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix("error: "));
    match last_error {
        Some(error) => error.into(),
        None => format!("its agent ended with {status}"),
    }
}

#[allow(unsafe_code)]
async fn exited(process: OwnedFd) -> io::Result<()> {
    // SAFETY: an `OwnedFd` keeps the same open descriptor for as long as it lives.
    let process =
        unsafe { AsyncFd::register_with_interest(process, tokio::io::Interest::READABLE) }?;
    let _ready = process.readable().await?;
    Ok(())
}
