//! Schedulers and agents that a test starts in the foreground, and can kill and start again.

use std::{fs, path::PathBuf, process::Command};

use rustix::process::Signal;
use serde_json::Value;

use super::{Owned, TestHome, signal, text, wait_until};

pub struct Daemon {
    command: Command,
    log: PathBuf,
    pub process: Owned,
}

impl Daemon {
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        let file = fs::File::options()
            .create(true)
            .append(true)
            .open(&log)
            .unwrap();
        command.stdout(file.try_clone().unwrap()).stderr(file);
        let process = Owned(command.spawn().unwrap());
        Self {
            command,
            log,
            process,
        }
    }

    pub fn signal(&self, kind: Signal) {
        signal(self.process.0.id(), kind);
    }

    pub fn end(&mut self, kind: Signal) -> std::process::ExitStatus {
        self.signal(kind);
        self.process.wait()
    }

    pub fn start_again(&mut self) {
        self.process = Owned(self.command.spawn().unwrap());
    }

    pub fn is_running(&mut self) -> bool {
        self.process.0.try_wait().unwrap().is_none()
    }

    pub fn log(&self) -> String {
        text(&fs::read(&self.log).unwrap())
    }
}

impl TestHome {
    /// Returns once the scheduler leads or stands by.
    pub fn serve(&self, address: &str) -> Daemon {
        let mut server = Daemon::start(
            self.command(&format!("server --listen {address}")),
            self.path("server.log"),
        );
        self.wait_for_server(&mut server);
        server
    }

    pub fn wait_for_server(&self, server: &mut Daemon) {
        wait_until("the scheduler to start", || {
            assert!(server.is_running(), "{}", server.log());
            let status = self
                .command("server status")
                .env_remove("RUNYARD_SERVER")
                .output()
                .unwrap();
            status.status.success()
        });
    }

    /// Creates the attached compute `pool`, and returns its token.
    pub fn pool(&self) -> String {
        self.ok("compute create --name pool --type attached --set allow_host_environment=true");
        self.ok("compute join-token -n pool").trim().into()
    }

    pub fn agent_command(&self, name: &str, token: &str) -> Command {
        let mut command = self.command(&format!("agent --name {name} --dir machines/{name}"));
        command.env("RUNYARD_JOIN", token);
        command
    }

    /// `outer`, with `inner` as its last arguments.
    pub fn wrapped(&self, mut outer: Command, inner: &Command) -> Command {
        outer
            .arg(inner.get_program())
            .args(inner.get_args())
            .current_dir(self.path(""));
        super::copy_variables(inner, &mut outer);
        outer
    }

    /// Returns once the node is idle.
    pub fn attach(&self, name: &str, token: &str) -> Daemon {
        self.attach_with(name, self.agent_command(name, token))
    }

    pub fn attach_with(&self, name: &str, command: Command) -> Daemon {
        let mut agent = Daemon::start(command, self.path(&format!("{name}.log")));
        wait_until(&format!("{name} to join"), || {
            assert!(agent.is_running(), "{}", agent.log());
            self.node(name)["state"] == "idle"
        });
        agent
    }

    /// A node of the compute `pool`, or null if it has none of that name.
    pub fn node(&self, name: &str) -> Value {
        self.list("compute list-nodes -n pool")
            .into_iter()
            .find(|node| node["name"] == name)
            .unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_node(&self, name: &str, state: &str) {
        wait_until(&format!("{name} to be {state}"), || {
            self.node(name)["state"] == state
        });
    }
}
