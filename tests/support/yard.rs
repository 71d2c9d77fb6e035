//! One home, with the scheduler that its first command starts.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::{Command, Output, Stdio},
    sync::atomic::{AtomicU32, Ordering},
};

use serde_json::Value;
use tempfile::TempDir;

use super::{Background, bed, processes_with, stdout, text, wait_for, wait_until};

pub struct Yard {
    root: TempDir,
    program: PathBuf,
    variables: BTreeMap<String, OsString>,
    /// A user id and a group id to run as.
    user: Option<(u32, u32)>,
    job_count: AtomicU32,
}

impl Yard {
    pub fn new() -> Self {
        Self::with_config("")
    }

    /// Whatever the configuration, no test can reach a public registry or another conda channel.
    pub fn with_config(config: &str) -> Self {
        let root = tempfile::Builder::new().prefix("runyard test ").tempdir().unwrap();
        let program = env!("CARGO_BIN_EXE_runyard").into();
        let yard = Self { root, program, variables: BTreeMap::new(), user: None, job_count: AtomicU32::new(0) };
        let images = if config.contains("[images]") { "" } else { "[images]" };
        let fences = format!("{images}\n'mambaorg/*' = 'localhost:1/none'\n[channels]\n'*' = 'conda-forge'");
        yard.write("home/config.toml", format!("{config}\n{fences}"));
        yard
    }

    /// Its nodes find no engine, and run plain processes.
    pub fn without_docker(self) -> Self {
        let nowhere = format!("unix://{}", self.path("no-engine.sock").display());
        self.with_variable("DOCKER_HOST", nowhere)
    }

    pub fn without_micromamba(self) -> Self {
        let path = std::env::var_os("PATH").unwrap();
        // Its folder may hold other programs that are needed, so that is replaced by links to the rest.
        let folders = std::env::split_paths(&path).enumerate().map(|(index, folder)| {
            if !folder.join("micromamba").exists() {
                return folder;
            }
            let rest = self.path(&format!("path-{index}"));
            fs::create_dir(&rest).unwrap();
            for entry in fs::read_dir(folder).unwrap().flatten().filter(|entry| entry.file_name() != "micromamba") {
                std::os::unix::fs::symlink(entry.path(), rest.join(entry.file_name())).unwrap();
            }
            rest
        });
        let path = std::env::join_paths(folders).unwrap();
        self.with_variable("PATH", path).with_variable("MAMBA_EXE", "")
    }

    pub fn with_variable(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// If the tests run as root, everything of Runyard's runs as a user who may only use Docker.
    pub fn unprivileged(mut self) -> Self {
        if rustix::process::geteuid().is_root() {
            let (user, group) = (65534, bed::docker_group());
            fs::copy(&self.program, self.path("runyard")).unwrap();
            fs::set_permissions(self.root.path(), fs::Permissions::from_mode(0o755)).unwrap();
            stdout(Command::new("chown").arg("-R").arg(format!("{user}:{group}")).arg(self.root.path()));
            (self.program, self.user) = (self.path("runyard"), Some((user, group)));
        }
        self
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        fs::write(self.path(relative), content).unwrap();
    }

    pub fn read(&self, relative: &str) -> String {
        text(&fs::read(self.path(relative)).unwrap_or_else(|error| panic!("{relative}: {error}")))
    }

    /// `arguments` is split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.args(arguments.split_whitespace()).current_dir(self.root.path()).stdin(Stdio::null());
        for name in ["RUNYARD_SERVER", "RUNYARD_TOKEN", "PYTHONUNBUFFERED", "RUST_BACKTRACE"] {
            command.env_remove(name);
        }
        command.env("RUNYARD_HOME", self.path("home")).envs(&self.variables);
        if let Some((user, group)) = self.user {
            command.uid(user).gid(group).env("HOME", self.root.path());
        }
        command
    }

    pub fn output(&self, arguments: &str) -> Output {
        self.command(arguments).output().unwrap()
    }

    pub fn start(&self, arguments: &str) -> Background {
        Background::start(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn ok(&self, arguments: &str) -> String {
        stdout(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.ok(arguments)).unwrap()
    }

    /// The standard error of a command that must exit with `code`, and print no data.
    #[track_caller]
    pub fn refused(&self, arguments: &str, code: i32) -> String {
        let output = self.output(arguments);
        assert_eq!(
            (output.status.code(), text(&output.stdout)),
            (Some(code), String::new()),
            "{}",
            text(&output.stderr)
        );
        text(&output.stderr)
    }

    /// Writes a job file, and returns its name.
    pub fn job(&self, command: &str, rest: &str) -> String {
        let file = format!("job-{}.yml", self.job_count.fetch_add(1, Ordering::Relaxed));
        self.write(&file, format!("command: {}\n{rest}\n", Value::from(command)));
        file
    }

    /// Returns the run's name.
    #[track_caller]
    pub fn submit(&self, command: &str, rest: &str) -> String {
        self.json(&format!("job create -f {}", self.job(command, rest)))["name"].as_str().unwrap().into()
    }

    /// Returns the run once it is final, having checked that the exit status agrees.
    #[track_caller]
    pub fn wait(&self, name: &str) -> Value {
        let output = self.start(&format!("job wait -n {name}")).finish();
        let run: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", text(&output.stderr)));
        assert_eq!(output.status.code(), Some((run["status"] != "Completed").into()), "{run:#}");
        run
    }

    /// Waits for the run to end in `status`, and returns its reason.
    #[track_caller]
    pub fn expect(&self, name: &str, status: &str) -> String {
        let run = self.wait(name);
        assert_eq!(run["status"], status, "{}\n{}", run["reason"], self.logs(name));
        run["reason"].as_str().unwrap().into()
    }

    /// Runs a job that must complete, and returns its log.
    #[track_caller]
    pub fn complete(&self, command: &str, rest: &str) -> String {
        let name = self.submit(command, rest);
        self.expect(&name, "Completed");
        self.logs(&name)
    }

    #[track_caller]
    pub fn show(&self, name: &str) -> Value {
        self.json(&format!("job show -n {name}"))
    }

    #[track_caller]
    pub fn logs(&self, name: &str) -> String {
        self.ok(&format!("job logs -n {name}"))
    }

    #[track_caller]
    pub fn wait_for_log(&self, name: &str, part: &str) {
        wait_until(&format!("{part:?} in the log of {name}"), || {
            let (run, log) = (self.show(name), self.logs(name));
            assert!(
                log.contains(part) || run["ended_at"].is_null(),
                "{name} ended without {part:?}: {}\n{log}",
                run["reason"]
            );
            log.contains(part)
        });
    }

    #[track_caller]
    pub fn list(&self, arguments: &str) -> Vec<Value> {
        self.json(arguments).as_array().unwrap().clone()
    }

    pub fn builds(&self) -> Vec<String> {
        self.list("job list --type build").iter().map(|build| build["name"].as_str().unwrap().into()).collect()
    }

    pub fn file_paths(&self, name: &str) -> Vec<String> {
        self.list(&format!("job files -n {name}")).iter().map(|file| file["path"].as_str().unwrap().into()).collect()
    }

    pub fn attempt_folders(&self) -> Vec<PathBuf> {
        let children = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        children(self.path("home/nodes")).flat_map(|node| children(node.join("attempts"))).collect()
    }

    /// Lets every command that has started get past [`super::GATE`].
    pub fn open_gates(&self) {
        for folder in self.attempt_folders() {
            let _ = fs::write(folder.join("job/work/go"), "");
        }
    }

    pub fn server_pid(&self) -> u32 {
        self.json("server status")["pid"].as_u64().unwrap() as u32
    }

    /// The scheduler, the agents, and the plain processes of jobs.
    pub fn processes(&self) -> Vec<(u32, String)> {
        processes_with(&format!("RUNYARD_HOME={}", self.path("home").display()))
    }

    pub fn agent_pid(&self, node: &str) -> u32 {
        let is_it =
            |(_, line): &(u32, String)| line.contains(" agent --dir ") && line.contains(&format!("/nodes/{node} "));
        wait_for("an agent", || self.processes().into_iter().find(is_it)).0
    }

    pub fn docker(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("docker");
        command.args(arguments).envs(self.variables.get_key_value("DOCKER_HOST"));
        command
    }

    fn label_filter(&self) -> Option<String> {
        let status: Value = serde_json::from_slice(&self.output("server status").stdout).ok()?;
        Some(format!("--filter=label=runyard.installation={}", status["installation"].as_str()?))
    }

    /// The ids of this installation's `containers` or `images`. None where no engine answers.
    pub fn owned(&self, kind: &str) -> Vec<String> {
        let list = |filter: String| {
            self.docker(&[kind.trim_end_matches('s'), "ls", "--all", "--quiet", &filter]).output().ok()
        };
        self.label_filter()
            .and_then(list)
            .map_or(Vec::new(), |listed| text(&listed.stdout).lines().map(Into::into).collect())
    }

    /// Checks that finished runs have left nothing, and that stopping leaves no node and no process.
    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        wait_until("the runs' folders to go", || self.attempt_folders().is_empty());
        wait_until("the runs' containers to go", || self.owned("containers").is_empty());
        assert_eq!(fs::read_dir(self.path("home/cache/conda/builds")).map_or(0, Iterator::count), 0);
        self.remove_images();
        self.ok("server stop");
        assert_eq!(fs::read_dir(self.path("home/nodes")).unwrap().count(), 0);
        wait_until("every process to exit", || self.processes().is_empty());
    }

    fn remove_images(&self) {
        for image in self.owned("images") {
            let _ = self.docker(&["rmi", "--force", &image]).output();
        }
    }
}

impl Drop for Yard {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for log in ["home/server.log", "home/agents.log"] {
                let log = text(&fs::read(self.path(log)).unwrap_or_default());
                eprintln!(
                    "{}\n",
                    log.lines().skip(log.lines().count().saturating_sub(15)).collect::<Vec<_>>().join("\n")
                );
            }
        }
        if !self.processes().is_empty() {
            // This starts a scheduler if the test has killed it, so that there is one to release the nodes.
            self.output("compute list");
            self.remove_images();
            self.output("server stop --force");
        }
    }
}
