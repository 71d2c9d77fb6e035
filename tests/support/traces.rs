//! What a home has on the machine: folders, processes, containers and images. None of it outlives its test.

use std::{fs, path::PathBuf, process::Command};

use serde_json::Value;

use super::{TestHome, processes_with, text, wait_for, wait_until};

impl TestHome {
    pub fn attempt_folders(&self) -> Vec<PathBuf> {
        let nodes = children(self.path("home/nodes")).chain(children(self.path("machines")));
        nodes
            .flat_map(|node| children(node.join("attempts")))
            .collect()
    }

    /// Lets every command that has started get past [`super::GATE`].
    pub fn open_gates(&self) {
        for folder in self.attempt_folders() {
            let _ = fs::write(folder.join("job/work/go"), "");
        }
    }

    /// For a command whose folder the test cannot see. Its end may cut off the shell that opens its gate.
    #[track_caller]
    pub fn open_gate_of(&self, run: &str) {
        wait_until("its gate to open", || {
            let touched = self.output(&format!("job connect-ssh -n {run} -- touch go"));
            touched.status.success() || !self.show(run)["ended_at"].is_null()
        });
    }

    pub fn server_pid(&self) -> u32 {
        self.json("server status")["pid"].as_u64().unwrap() as u32
    }

    /// The scheduler, the agents, and the plain processes of jobs.
    pub fn processes(&self) -> Vec<(u32, String)> {
        processes_with(&format!("RUNYARD_HOME={}", self.path("home").display()))
    }

    pub fn agent_pid(&self, node: &str) -> u32 {
        let is_agent = |(_, line): &(u32, String)| {
            line.contains(" agent --dir ") && line.contains(&format!("/nodes/{node} "))
        };
        let (pid, _) = wait_for("an agent", || self.processes().into_iter().find(is_agent));
        pid
    }

    pub fn docker(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("docker");
        command.args(arguments);
        if let Some(host) = self.variables.get("DOCKER_HOST") {
            command.env("DOCKER_HOST", host);
        }
        command
    }

    fn label_filter(&self) -> Option<String> {
        let status: Value = serde_json::from_slice(&self.output("server status").stdout).ok()?;
        Some(format!(
            "--filter=label=runyard.installation={}",
            status["installation"].as_str()?
        ))
    }

    /// The ids of this installation's `containers` or `images`. Empty where no engine answers.
    pub fn owned(&self, kind: &str) -> Vec<String> {
        let Some(filter) = self.label_filter() else {
            return Vec::new();
        };
        let noun = kind.trim_end_matches('s');
        let mut list = self.docker(&[noun, "ls", "--all", "--quiet", &filter]);
        let Ok(listed) = list.output() else {
            return Vec::new();
        };
        text(&listed.stdout).lines().map(Into::into).collect()
    }

    #[track_caller]
    pub fn assert_attempts_are_gone(&self) {
        wait_until("the runs' folders to go", || {
            self.attempt_folders().is_empty()
        });
    }

    /// Checks that finished runs have left nothing, and that stopping leaves no node and no process.
    #[track_caller]
    pub fn assert_nothing_is_left(&self) {
        self.assert_attempts_are_gone();
        wait_until("the runs' containers to go", || {
            self.owned("containers").is_empty()
        });
        assert_eq!(
            fs::read_dir(self.path("home/cache/conda/builds")).map_or(0, Iterator::count),
            0
        );

        self.remove_images();
        self.ok("server stop");
        assert_eq!(children(self.path("home/cache/pins")).count(), 0);
        assert_eq!(fs::read_dir(self.path("home/nodes")).unwrap().count(), 0);
        wait_until("every process to exit", || self.processes().is_empty());
    }

    fn print_log_tails(&self) {
        let files = children(self.path("")).chain(children(self.path("home")));
        let is_log = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "log");
        for path in files.filter(is_log) {
            eprintln!("{}:", path.display());
            let log = text(&fs::read(path).unwrap_or_default());
            let lines: Vec<_> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(15)..];
            eprintln!("{}\n", tail.join("\n"));
        }
    }

    pub fn remove_images(&self) {
        for image in self.owned("images") {
            let _ = self.docker(&["rmi", "--force", &image]).output();
        }
    }
}

pub fn children(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

impl Drop for TestHome {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.print_log_tails();
        }

        for machine in children(self.path("machines")) {
            let _ = self.command("agent --purge --dir").arg(machine).output();
        }
        if !self.processes().is_empty() {
            // This starts a scheduler if the test has killed it, so that there is one to release the nodes.
            self.output("compute list");
            self.remove_images();
            self.output("server stop --force");
            // A scheduler whose database has gone releases nothing.
            self.output("server stop --keep-nodes");
            for (pid, _) in self.processes() {
                let _ = Command::new("kill")
                    .args(["-KILL", &pid.to_string()])
                    .output();
            }
            for node in children(self.path("home/nodes")) {
                let _ = self
                    .command("agent --purge --cache-dir home/cache --dir")
                    .arg(node)
                    .output();
            }
        }
    }
}
