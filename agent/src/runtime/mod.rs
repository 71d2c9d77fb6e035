//! Running one command under the shim: in a container, in a pod, or as a plain process.

mod pod;
mod process;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

pub use self::pod::init_pod;
pub(crate) use self::process::kill_all;
pub(crate) use crate::usage::Usage;
use crate::{
    Node,
    attempt::{Folder, Reporter},
    docker::{ContainerEnd, ContainerSpec, Docker, Mount, Overlay},
    files,
    protocol::{EXIT_FILE, Exit, LAUNCH_FILE, Launch, PID_FILE, RESERVE_FILE},
};

pub(crate) const SHIM_MOUNT: &str = "/runyard/shim";
const CONTROL_MOUNT: &str = "/runyard/control";
pub(crate) const JOB_MOUNT: &str = "/runyard/job";
/// Freed when the command ends, so that its last output and its list of files fit on a disk that it has filled.
const RESERVE_BYTES: u64 = 1 << 20;
/// Past the grace period, the shim has had its chance.
const KILL_MARGIN: Duration = Duration::from_secs(40);

/// One attempt's command, running or not. It holds no state, so an adopting agent makes the same one.
pub(crate) struct Sandbox<'a> {
    node: &'a Node,
    folder: &'a Folder,
    kind: Kind<'a>,
}

#[derive(Clone, Copy)]
enum Kind<'a> {
    Container(&'a Docker),
    Pod,
    Process,
}

/// What a command is held to, and what else its container sees.
#[derive(Clone, Default)]
pub(crate) struct SandboxSpec {
    pub image: String,
    pub run_name: String,
    pub mounts: Vec<Mount>,
    pub overlay: Option<Overlay>,
    pub cpus: Option<f64>,
    pub memory: Option<u64>,
    pub shm_size: Option<u64>,
    pub gpu_uuids: Vec<String>,
    pub options: runyard_proto::DockerOptions,
    pub has_own_network: bool,
}

pub(crate) enum Ending {
    Exited(Exit),
    /// The shim did not live to say how the command ended.
    Killed {
        code: Option<i32>,
        out_of_memory: bool,
    },
    Missing,
}

impl<'a> Sandbox<'a> {
    pub fn new(node: &'a Node, folder: &'a Folder, docker: Option<&'a Docker>) -> Self {
        let kind = if folder.is_in_pod {
            Kind::Pod
        } else {
            docker.map_or(Kind::Process, Kind::Container)
        };
        Self { node, folder, kind }
    }

    pub fn is_container(&self) -> bool {
        !matches!(self.kind, Kind::Process)
    }

    /// The path by which the command knows something that a container has mounted at `mount`.
    pub fn seen(&self, on_host: &Path, mount: &str) -> PathBuf {
        if self.is_container() {
            mount.into()
        } else {
            on_host.into()
        }
    }

    pub fn job_folder(&self) -> PathBuf {
        self.seen(&self.folder.job(), JOB_MOUNT)
    }

    /// Everything short of starting. It can be repeated.
    pub async fn create(
        &self,
        mut launch: Launch,
        mut sandbox_spec: SandboxSpec,
    ) -> anyhow::Result<()> {
        let control = self.folder.control();
        for stale in [EXIT_FILE, PID_FILE] {
            let _ = fs::remove_file(control.join(stale));
        }
        // A file system that cannot set space aside goes without.
        if let Ok(reserve) = fs::File::create(control.join(RESERVE_FILE)) {
            let _ = rustix::fs::fallocate(
                reserve,
                rustix::fs::FallocateFlags::empty(),
                0,
                RESERVE_BYTES,
            );
        }

        launch.watched = self.job_folder().display().to_string();
        match self.kind {
            Kind::Container(_) => {
                launch.contained = true;
                launch.reclaim = JOB_MOUNT.into();
            }
            // Its limits and mounts are the pod's, and the command has the agent's own user.
            Kind::Pod => launch.contained = true,
            Kind::Process => {
                launch.memory_limit = sandbox_spec.memory.unwrap_or(0);
                launch.cpu_count = sandbox_spec.cpus.map_or(0, |cpus| cpus.ceil() as u64);
                launch.cpu_claims = self.node.cache.path("locks").display().to_string();
                if self.node.machine.gpus.has_driver() {
                    launch.variables.push((
                        "CUDA_VISIBLE_DEVICES".into(),
                        sandbox_spec.gpu_uuids.join(","),
                    ));
                }
            }
        }
        // In a file, the variables stay out of `docker inspect`.
        files::write_atomically(
            &control.join(LAUNCH_FILE),
            launch.encode().as_bytes(),
            0o600,
        )?;
        let Kind::Container(docker) = self.kind else {
            return Ok(());
        };
        self.folder.note_image(&sandbox_spec.image)?;
        sandbox_spec.mounts.extend([
            Mount::read_only(self.node.cache.shim()?, SHIM_MOUNT),
            Mount::writable(control, CONTROL_MOUNT),
            Mount::writable(self.folder.job(), JOB_MOUNT),
        ]);
        let spec = ContainerSpec {
            image: sandbox_spec.image,
            command: [SHIM_MOUNT, "run", CONTROL_MOUNT].map(Into::into).into(),
            mounts: sandbox_spec.mounts,
            overlay: sandbox_spec.overlay,
            labels: vec![
                ("runyard.run", sandbox_spec.run_name),
                ("runyard.attempt", self.folder.id.number.to_string()),
            ],
            cpus: sandbox_spec.cpus,
            memory: sandbox_spec.memory,
            shm_size: sandbox_spec.shm_size,
            gpu_uuids: sandbox_spec.gpu_uuids,
            options: sandbox_spec.options,
            has_own_network: sandbox_spec.has_own_network,
            has_firewall: !launch.firewall.is_empty(),
            max_processes: Some(self.node.machine.max_processes(sandbox_spec.cpus)),
            grace_seconds: launch.grace_seconds as u32,
        };
        docker.create_container(&self.folder.name, spec).await
    }

    pub async fn start(&self) -> anyhow::Result<()> {
        match self.kind {
            Kind::Container(docker) => docker.start_container(&self.folder.name).await,
            Kind::Pod => Ok(pod::start(self.folder)?),
            Kind::Process => process::start(&self.node.cache.shim()?, self.folder),
        }
    }

    /// Returns once Kubernetes has started the job's container, if this is a pod.
    pub async fn await_container(&self, reporter: &Reporter) {
        if matches!(self.kind, Kind::Pod) && !pod::container_has_started(self.folder) {
            let _activity = reporter
                .activity("waiting for Kubernetes to pull its image and start it")
                .shown();
            let mut changes = self.node.watcher.watch(&self.folder.control());
            while !pod::container_has_started(self.folder) {
                changes.next().await;
            }
        }
    }

    /// Whether the shim has ever run.
    pub fn has_ever_run(&self) -> bool {
        [PID_FILE, EXIT_FILE]
            .iter()
            .any(|file| self.folder.control().join(file).exists())
            || process::shim_is_alive(self.folder)
    }

    /// Returns once none of the command's processes is left.
    pub async fn wait(&self) -> Ending {
        match self.kind {
            Kind::Container(docker) => self.wait_for_container(docker).await,
            Kind::Pod => self.wait_for_shim(pod::shim_is_alive).await,
            Kind::Process => self.wait_for_shim(process::shim_is_alive).await,
        }
    }

    async fn wait_for_shim(&self, is_alive: fn(&Folder) -> bool) -> Ending {
        let mut changes = self.node.watcher.watch(&self.folder.control());
        while self.recorded_exit().is_none() && is_alive(self.folder) {
            changes.next().await;
        }
        match self.recorded_exit() {
            Some(exit) => Ending::Exited(exit),
            None => {
                kill_all(self.folder).await;
                Ending::Killed {
                    code: None,
                    out_of_memory: false,
                }
            }
        }
    }

    async fn wait_for_container(&self, docker: &Docker) -> Ending {
        let mut changes = self.node.watcher.watch(&self.folder.control());
        // The shim writes its exit file well before Docker has taken the container down.
        let recorded = async {
            loop {
                match self
                    .recorded_exit()
                    .filter(|exit| exit.memory_kills.is_some())
                {
                    Some(exit) => return exit,
                    None => changes.next().await,
                }
            }
        };
        let end = tokio::select! {
            exit = recorded => return Ending::Exited(exit),
            end = docker.wait_for_container(&self.folder.name) => end,
        };
        match (self.recorded_exit(), end) {
            (Some(exit), ContainerEnd::Exited { out_of_memory, .. }) => Ending::Exited(Exit {
                memory_kills: exit.memory_kills.or(Some(out_of_memory.into())),
                ..exit
            }),
            (Some(exit), ContainerEnd::Missing) => Ending::Exited(exit),
            (
                None,
                ContainerEnd::Exited {
                    code,
                    out_of_memory,
                },
            ) => Ending::Killed {
                code: Some(code),
                out_of_memory,
            },
            (None, ContainerEnd::Missing) => Ending::Missing,
        }
    }

    fn recorded_exit(&self) -> Option<Exit> {
        Exit::decode(&self.folder.read_from_shim(EXIT_FILE)?)
    }

    /// Asks the shim to end the command, and in the end kills it. Never returns: race it with [`Self::wait`].
    pub async fn stop(&self, grace_seconds: u32) -> std::convert::Infallible {
        // Until it has written its id, the shim is not listening for the signal.
        let mut changes = self.node.watcher.watch(&self.folder.control());
        while process::shim_pid(self.folder).is_none() {
            changes.next().await;
        }
        let mut force = false;
        loop {
            let sent = match self.kind {
                Kind::Container(docker) => {
                    docker
                        .signal_container(
                            &self.folder.name,
                            if force { "SIGKILL" } else { "SIGINT" },
                        )
                        .await
                }
                Kind::Pod => pod::stop(self.folder, force).map_err(Into::into),
                Kind::Process => process::signal_shim(self.folder, force),
            };
            match sent {
                Ok(()) => {
                    tokio::time::sleep(Duration::from_secs(grace_seconds.into()) + KILL_MARGIN)
                        .await;
                    force = true;
                }
                Err(error) => {
                    tracing::warn!(error = format!("{error:#}"), "cannot stop the command yet");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    pub async fn usage(&self) -> Option<Usage> {
        match self.kind {
            Kind::Container(docker) => docker.container_usage(&self.folder.name).await,
            Kind::Pod => pod::usage(self.folder),
            Kind::Process => process::usage(self.folder).await,
        }
    }
}
