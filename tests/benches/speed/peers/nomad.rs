//! One Nomad agent that is both server and client, with its log on disk. It is called over HTTP, with no command line.

use std::{fs, process::Command};

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::AT_ONCE;
use crate::{
    site::poll,
    support::{Daemon, components, services::tool},
};

const CONFIG: &str = r#"
bind_addr = "127.0.0.1"
advertise { http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }
log_level = "warn"
disable_update_check = true
limits { http_max_conns_per_client = 0 }
consul { auto_advertise = false, server_auto_join = false, client_auto_join = false }
server { enabled = true, bootstrap_expect = 1 }
client {
  enabled = true
  network_interface = "lo"
  cpu_total_compute = 1600
  gc_max_allocs = 100000
  options { "fingerprint.denylist" = "env_aws,env_azure,env_digitalocean,env_gce,consul,vault" }
}
plugin "raw_exec" { config { enabled = true } }
plugin "docker" { config { gc { image = false } } }
"#;

pub struct Nomad {
    pub agent: Daemon,
    client: reqwest::Client,
    runtime: Runtime,
    folder: TempDir,
}

impl Nomad {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("nomad.hcl"), CONFIG).unwrap();
        let mut command = Command::new(tool("nomad"));
        command
            .args(["agent", "-config", "nomad.hcl", "-data-dir"])
            .arg(folder.path().join("data"));
        command
            .current_dir(folder.path())
            .env("CHECKPOINT_DISABLE", "1");
        let agent = Daemon::start(command, folder.path().join("log"));
        runyard_client::tls::install_provider();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let mut nomad = Self {
            agent,
            client,
            runtime: Runtime::new().unwrap(),
            folder,
        };

        poll("Nomad's node", || {
            assert!(nomad.agent.is_running(), "{}", nomad.agent.log());
            let nodes = nomad
                .runtime
                .block_on(nomad.call("nodes", None))
                .unwrap_or_default()
                .0;
            nodes[0]["Status"] == "ready" && nodes[0]["Drivers"]["docker"]["Healthy"] == true
        });
        nomad
    }

    /// Returns the answer and its index.
    async fn call(&self, path: &str, body: Option<Value>) -> Option<(Value, String)> {
        let url = format!("http://127.0.0.1:4646/v1/{path}");
        let request = match body {
            Some(body) => self.client.post(&url).body(body.to_string()),
            None => self.client.get(&url),
        };
        let response = request.send().await.ok()?.error_for_status().ok()?;
        let index = response
            .headers()
            .get("x-nomad-index")?
            .to_str()
            .ok()?
            .into();
        let body = response.bytes().await.ok()?;
        Some((serde_json::from_slice(&body).ok()?, index))
    }

    /// Submits a job, and waits with blocking queries until it has the status.
    async fn run_until(&self, command: &[&str], in_container: bool, status: &str) {
        let id = format!("{:x}", rand::random::<u64>());
        let mut config = json!({"command": command[0], "args": command[1..]});
        if in_container {
            config["image"] = components::IMAGE.into();
            config["network_mode"] = "host".into();
        }
        let driver = if in_container { "docker" } else { "raw_exec" };
        let task = json!({"Name": "task", "Driver": driver, "Config": config, "Resources": {"CPU": 50, "MemoryMB": 64},
                          "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1}});
        let group = json!({"Name": "group", "Tasks": [task], "EphemeralDisk": {"SizeMB": 10}});
        let job = json!({"Job": {"ID": id, "Type": "batch", "TaskGroups": [group]}});

        let (_, mut index) = self.call("jobs", Some(job)).await.unwrap();
        loop {
            let (allocations, next) = self
                .call(&format!("job/{id}/allocations?index={index}"), None)
                .await
                .unwrap();
            assert!(
                allocations[0]["ClientStatus"] != "failed",
                "{allocations:#}"
            );
            if allocations[0]["ClientStatus"] == status {
                return;
            }
            index = next;
        }
    }

    pub fn run_no_ops(&self, count: u64, in_container: bool) {
        let run = |_| self.run_until(&["true"], in_container, "complete");
        self.runtime
            .block_on(stream::iter(0..count).for_each_concurrent(AT_ONCE, run));
    }

    /// Returns a function that ends the job.
    pub fn start_waiting_job(&self) -> impl FnOnce() {
        let gate = self.folder.path().join("gate");
        crate::support::stdout(Command::new("mkfifo").args(["-m", "666"]).arg(&gate));
        self.runtime
            .block_on(self.run_until(&["cat", gate.to_str().unwrap()], false, "running"));
        move || fs::write(gate, "").unwrap()
    }
}

impl Drop for Nomad {
    fn drop(&mut self) {
        // Each task has a tmpfs, which would keep the folder from being removed.
        self.agent.end(rustix::process::Signal::INT);
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        let own = mounts.lines().filter_map(|line| line.split(' ').nth(1));
        let _ = Command::new("umount")
            .args(own.filter(|path| path.starts_with(self.folder.path().to_str().unwrap())))
            .output();
    }
}
