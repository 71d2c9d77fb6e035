//! Real components to test against. `scripts/setup` provides the programs.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

pub use super::services::tool;
use super::{Background, Daemon, stdout, text, wait_for, wait_until};

/// BusyBox and nothing else. It is under `localhost`, so that a missing one is not sought in a public registry.
pub const IMAGE: &str = "localhost/runyard-test/busybox:1";
pub const IN_CONTAINER: &str = "environment: {image: 'localhost/runyard-test/busybox:1'}";
pub const ON_HOST: &str = "environment: host";

/// For benchmarks. `scripts/test` does this for tests.
pub fn set_up(components: &[&str]) {
    let status = Command::new(repository().join("scripts/setup"))
        .args(components)
        .status()
        .unwrap();
    assert!(status.success(), "the benchmark needs the components above");
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn docker(arguments: &[&str]) -> String {
    stdout(Command::new("docker").args(arguments))
}

pub fn docker_socket() -> String {
    std::env::var("DOCKER_HOST").map_or("/var/run/docker.sock".into(), |host| {
        host.replace("unix://", "")
    })
}

pub fn docker_group() -> u32 {
    fs::metadata(docker_socket()).unwrap().gid()
}

/// Copies in a child process, since a file that this process has open for writing cannot be run while another thread forks.
pub fn copy_program(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    stdout(Command::new("cp").arg(from.as_ref()).arg(to.as_ref()));
}

/// Writes the program into `folder` without its debugging information, which would be most of it.
pub fn stripped_program(folder: &Path) -> PathBuf {
    stdout(
        Command::new("strip")
            .arg("-o")
            .arg(folder.join("runyard"))
            .arg(env!("CARGO_BIN_EXE_runyard")),
    );
    folder.join("runyard")
}

/// Builds a stub of NVML with two GPUs. It is there only under its versioned name, as a driver installs it.
pub fn build_nvml(folder: &Path, init_result: u32) {
    stdout(
        Command::new("cc")
            .args([
                "-shared",
                "-fPIC",
                &format!("-DINIT_RESULT={init_result}"),
                &format!("-DSTATE={folder:?}"),
                "-o",
            ])
            .arg(folder.join("libnvidia-ml.so.1"))
            .arg(repository().join("tests/fixtures/nvml.c")),
    );
}

/// Builds Runyard's image from deploy/Dockerfile, on the test machines' Debian.
pub fn build_own_image(name: &str) {
    let context = tempfile::tempdir().unwrap();
    stripped_program(context.path());
    let mut build = Command::new("docker");
    build.args([
        "build",
        "--network=none",
        "--tag",
        name,
        "--build-arg",
        &format!("BASE={}", super::machines::image()),
    ]);
    stdout(
        build
            .arg("--file")
            .arg(repository().join("deploy/Dockerfile"))
            .arg(context.path()),
    );
}

/// An image registry on loopback.
pub struct Registry {
    pub address: String,
    _process: Background,
    /// Holds its images.
    pub folder: TempDir,
}

impl Registry {
    pub fn start() -> Self {
        Self::with_settings("")
    }

    /// Admits only the user `runyard`, with [`super::services::PASSWORD`].
    pub fn private() -> Self {
        Self::with_settings("auth: {htpasswd: {realm: test, path: users}}")
    }

    fn with_settings(settings: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let config = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {}}}}}\nhttp: {{addr: '127.0.0.1:0'}}\n{settings}",
            folder.path().display()
        );
        fs::write(
            folder.path().join("users"),
            "runyard:$2b$04$d8wciu6ThPEDZQv4H4PrmewOQ3qQE7ts1A7DS9EMpz324266XWqj.",
        )
        .unwrap();
        fs::write(folder.path().join("config.yml"), config).unwrap();

        let process = Background::start(
            Command::new(tool("docker-registry"))
                .arg("serve")
                .arg(folder.path().join("config.yml"))
                .current_dir(folder.path())
                .env("OTEL_TRACES_EXPORTER", "none"),
        );
        let address = wait_for("the registry", || {
            let log = text(&process.stderr.so_far());
            let (_, rest) = log.split_once("listening on ")?;
            let (address, _) = rest.split_once('"')?;
            Some(address.to_owned())
        });
        Self {
            address,
            _process: process,
            folder,
        }
    }
}

/// A second Docker engine, with settings of its own and the test image.
pub struct SecondDocker {
    pub host: String,
    pub daemon: Daemon,
    _folder: TempDir,
}

impl SecondDocker {
    pub fn start(settings: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name).display().to_string();
        let host = format!("unix://{}", path("docker.sock"));
        fs::write(path("daemon.json"), "{}").unwrap();

        // In namespaces of its own, the engine can touch neither the machine's bridges nor its mounts.
        let mut command = Command::new("unshare");
        command
            .args([
                "--net",
                "--mount",
                "--propagation=slave",
                "sh",
                "-c",
                r#""$0" ip link set lo up && exec dockerd "$@""#,
            ])
            .arg(tool("busybox"));
        command.args([
            "--host",
            &host,
            "--config-file",
            &path("daemon.json"),
            "--data-root",
            &path("data"),
            "--exec-root",
            &path("run"),
        ]);
        command
            .args([
                "--pidfile",
                &path("pid"),
                "--bridge=none",
                "--iptables=false",
                "--storage-driver=vfs",
                "--containerd-namespace=runyard-test",
            ])
            .args(settings);

        let daemon = Daemon::start(command, path("log").into());
        let mut engine = Self {
            host,
            daemon,
            _folder: folder,
        };
        engine.wait_for_answer();
        stdout(
            Command::new("docker")
                .args(["--host", &engine.host, "import"])
                .arg(tool("busybox.tar"))
                .arg(IMAGE),
        );
        engine
    }

    pub fn start_again(&mut self) {
        self.daemon.start_again();
        self.wait_for_answer();
    }

    fn wait_for_answer(&mut self) {
        wait_until("the second engine", || {
            assert!(self.daemon.is_running(), "{}", self.daemon.log());
            Command::new("docker")
                .args(["--host", &self.host, "info"])
                .output()
                .unwrap()
                .status
                .success()
        });
    }
}
