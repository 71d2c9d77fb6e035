//! A real PostgreSQL and a real MinIO on loopback. The store's own tests use this file too.
#![allow(dead_code)]

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
    },
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// One of the tildes becomes a `+` in standard base64, wherever they stand.
pub const PASSWORD: &str = "hunter2~~~of-the-test";

#[track_caller]
pub fn tool(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../.tools/bin")
        .join(name);
    assert!(
        path.exists(),
        "{name} is not set up; name its component in #[needs(…)], and use scripts/test"
    );
    path
}

/// Below the ranges of jobs and of outgoing connections, so that the port is still free when its server restarts.
pub fn free_port() -> u16 {
    // Tests run side by side, so each process claims the port that it counts from, by holding it for UDP.
    static CLAIM: LazyLock<UdpSocket> = LazyLock::new(|| {
        (10_000..20_000)
            .step_by(100)
            .find_map(|port| UdpSocket::bind(("127.0.0.1", port)).ok())
            .unwrap()
    });
    static TAKEN: AtomicU16 = AtomicU16::new(0);

    let next = || {
        let first = CLAIM.local_addr().unwrap().port();
        let offset = TAKEN.fetch_add(1, Ordering::Relaxed);
        10_000 + (first + offset) % 10_000
    };
    std::iter::repeat_with(next)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

fn spawn_and_wait(command: &mut Command, log: &Path, is_ready: impl Fn() -> bool) -> Child {
    let file = fs::File::create(log).unwrap();
    let mut child = command
        .stdin(Stdio::null())
        .stdout(file.try_clone().unwrap())
        .stderr(file)
        .spawn()
        .unwrap();

    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_ready() {
        let has_failed = child.try_wait().unwrap().is_some() || Instant::now() > deadline;
        assert!(
            !has_failed,
            "{command:?} did not start:\n{}",
            fs::read_to_string(log).unwrap()
        );
        std::thread::sleep(Duration::from_millis(50));
    }
    child
}

fn end(child: &mut Option<Child>, signal: Signal) {
    if let Some(mut child) = child.take() {
        let _ = kill_process(Pid::from_child(&child), signal);
        let _ = child.wait();
    }
}

pub struct Postgres {
    pub port: u16,
    process: Option<Child>,
    folder: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        let mut postgres = Self {
            port: free_port(),
            process: None,
            folder: tempfile::tempdir().unwrap(),
        };
        fs::write(postgres.folder.path().join("password"), PASSWORD).unwrap();
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::chown(postgres.folder.path(), Some(65534), None).unwrap();
        }

        let arguments = "-D data -U runyard --pwfile password --auth scram-sha-256 --encoding UTF8 --no-locale --no-sync";
        let made = postgres
            .command("initdb")
            .args(arguments.split(' '))
            .output()
            .unwrap();
        assert!(
            made.status.success(),
            "{}",
            String::from_utf8_lossy(&made.stderr)
        );

        postgres.resume();
        postgres
    }

    fn command(&self, program: &str) -> Command {
        let postgres = tool("postgres").canonicalize().unwrap();
        let mut command = Command::new(postgres.with_file_name(program));
        command.current_dir(self.folder.path());
        // PostgreSQL refuses to run as root.
        if rustix::process::geteuid().is_root() {
            command.uid(65534).gid(65534);
        }
        command
    }

    pub fn execute(&self, sql: &str) {
        let status = self
            .command("psql")
            .args([&self.url(), "-qc", sql])
            .status()
            .unwrap();
        assert!(status.success());
    }

    pub fn url(&self) -> String {
        self.url_at(self.port)
    }

    pub fn url_at(&self, port: u16) -> String {
        format!("postgres://runyard:{PASSWORD}@127.0.0.1:{port}/postgres")
    }

    /// Stops the server with no checkpoint, so that it must recover as after a crash.
    pub fn crash(&mut self) {
        end(&mut self.process, Signal::QUIT);
    }

    pub fn resume(&mut self) {
        let port = self.port.to_string();
        let mut command = self.command("postgres");
        command.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &port]);
        let is_ready = || {
            self.command("pg_isready")
                .args([
                    "-q",
                    "-h",
                    "127.0.0.1",
                    "-U",
                    "runyard",
                    "-d",
                    "postgres",
                    "-p",
                    &port,
                ])
                .status()
                .unwrap()
                .success()
        };
        let log = self.folder.path().join("log");
        self.process = Some(spawn_and_wait(&mut command, &log, is_ready));
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}

pub struct Minio {
    pub port: u16,
    process: Option<Child>,
    folder: TempDir,
}

impl Minio {
    pub fn start() -> Self {
        let mut minio = Self {
            port: free_port(),
            process: None,
            folder: tempfile::tempdir().unwrap(),
        };
        fs::create_dir_all(minio.folder.path().join("data/bucket")).unwrap();
        minio.resume();
        minio
    }

    /// The URL has static keys, so that nothing asks a metadata service for any.
    pub fn url(&self) -> String {
        let port = self.port;
        let keys = format!("access_key_id=runyard&secret_access_key={PASSWORD}");
        format!("s3://bucket/some/prefix?endpoint=http://127.0.0.1:{port}&{keys}")
    }

    pub fn crash(&mut self) {
        end(&mut self.process, Signal::KILL);
    }

    pub fn resume(&mut self) {
        let mut command = Command::new(tool("minio"));
        command
            .args([
                "server",
                "data",
                "--address",
                &format!("127.0.0.1:{}", self.port),
            ])
            .current_dir(self.folder.path());
        command
            .env("HOME", self.folder.path())
            .env("MINIO_UPDATE", "off")
            .env("MINIO_BROWSER", "off");
        command
            .env("MINIO_ROOT_USER", "runyard")
            .env("MINIO_ROOT_PASSWORD", PASSWORD);
        let is_ready = || http_status(self.port, "/minio/health/cluster") == Some(200);
        let log = self.folder.path().join("log");
        self.process = Some(spawn_and_wait(&mut command, &log, is_ready));
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        self.crash();
    }
}

/// `None` if nothing answers.
pub fn http_status(port: u16, path: &str) -> Option<u16> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).ok()?;
    stream
        .set_read_timeout(Some(Duration::from_secs(30)))
        .ok()?;
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nhost: 127.0.0.1:{port}\r\n\r\n").as_bytes())
        .ok()?;

    let mut start = [0; 12];
    stream.read_exact(&mut start).ok()?;
    std::str::from_utf8(&start[9..]).ok()?.parse().ok()
}
