//! Debian's Slurm, in a copy of the test machines' file system, since its programs look for their plugins in /usr.

use std::{fs, process::Command};

use tempfile::TempDir;

use super::AT_ONCE;
use crate::{
    site::poll,
    support::{Daemon, components, services::tool, stdout},
};

const SHARED: [&str; 3] = ["dev", "proc", "sys"];

pub struct Slurm {
    pub daemons: Vec<Daemon>,
    root: TempDir,
}

impl Slurm {
    pub fn start() -> Self {
        let mut slurm = Self {
            daemons: Vec::new(),
            root: tempfile::tempdir().unwrap(),
        };
        let root = slurm.root.path();
        stdout(
            Command::new("tar")
                .arg("-xf")
                .arg(tool("machine.tar"))
                .arg("-C")
                .arg(root),
        );

        fs::write(root.join("run/docker.sock"), "").unwrap();
        let shared = SHARED.map(|name| (format!("/{name}"), name)).into_iter();
        for (source, target) in shared.chain([(components::docker_socket(), "run/docker.sock")]) {
            stdout(
                Command::new("mount")
                    .args(["--rbind", &source])
                    .arg(root.join(target)),
            );
        }

        let config =
            fs::read_to_string(components::repository().join("tests/fixtures/machine/slurm.conf"))
                .unwrap();
        let config = config
            .replace("CPUs=4", &format!("CPUs={AT_ONCE}"))
            .replace("CR_CPU_Memory", "CR_CPU");
        let eager = "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0\nSlurmctldDebug=error\nSlurmdDebug=error\n";
        fs::write(root.join("etc/slurm/slurm.conf"), config + eager).unwrap();
        fs::write(root.join("etc/hosts"), "127.0.0.1 localhost\n").unwrap();
        stdout(&mut slurm.command(&[
            "mkdir",
            "-p",
            "/run/munge",
            "/var/spool/slurmd",
            "/var/spool/slurmctld",
        ]));

        let stages = [
            ("munged --force --foreground", "munge --no-input"),
            ("slurmctld -D", "scontrol ping"),
            ("slurmd -D -N slurm", "srun --immediate true"),
        ];
        for (daemon, check) in stages {
            let mut daemon = Daemon::start(slurm.command(&super::words(daemon)), root.join("log"));
            poll("Slurm", || {
                assert!(daemon.is_running(), "{}", daemon.log());
                slurm
                    .command(&super::words(check))
                    .output()
                    .unwrap()
                    .status
                    .success()
            });
            slurm.daemons.insert(0, daemon);
        }
        slurm
    }

    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new("chroot");
        command
            .arg(self.root.path())
            .args(words)
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin");
        command
    }

    pub fn srun(&self, words: &[&str]) -> Command {
        self.command(&[&["srun"], words].concat())
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        self.daemons.clear();
        let mounts = SHARED
            .into_iter()
            .chain(["run/docker.sock"])
            .map(|name| self.root.path().join(name));
        let unmounted = Command::new("umount").arg("--lazy").args(mounts).status();
        // With the machine's own /dev still in it, the folder must stay.
        if !unmounted.is_ok_and(|status| status.success()) {
            self.root.disable_cleanup(true);
        }
    }
}
