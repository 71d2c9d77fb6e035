//! What is under test: one scheduler on SQLite or two on PostgreSQL and S3, a cluster, and two attached machines.

use std::fs;

use crate::support::{
    Daemon, TestHome, children,
    components::SecondDocker,
    proxy::Proxy,
    services::{Minio, Postgres, free_port, http_status},
    wait_for, wait_until,
};

/// Longer than any outage but the one that is meant to lose a node.
const SETTINGS: &str = "node_lost_after_seconds = 25\ncancel_grace_seconds = 1\nmax_attempts = 10\nsave_outputs_seconds = 1\nrun_jobs_here = true";
pub const MACHINES: [&str; 2] = ["a", "b"];

pub struct Scheduler {
    pub daemon: Daemon,
    /// Clients and attached machines come through it.
    pub proxy: Proxy,
    pub home: TestHome,
    port: u16,
}

/// The fields are dropped in this order.
pub struct Site {
    pub agents: Vec<Daemon>,
    pub schedulers: Vec<Scheduler>,
    pub engine: SecondDocker,
    pub services: Option<(Postgres, Minio)>,
}

impl Site {
    /// Also returns a home that is a client of the schedulers.
    pub fn start(on_postgres: bool) -> (TestHome, Self) {
        let engine = SecondDocker::start(&[]);
        let services = on_postgres.then(|| (Postgres::start(), Minio::start()));
        let storage = services.as_ref().map(|(postgres, minio)| {
            format!("store = '{}'\nblobs = '{}'", postgres.url(), minio.url())
        });
        let start_scheduler = |_| {
            let port = free_port();
            let proxy = Proxy::to(port);
            let config = format!(
                "{SETTINGS}\naddresses = ['https://127.0.0.1:{}']\n{}",
                proxy.port,
                storage.clone().unwrap_or_default()
            );
            let home = TestHome::with_config(&config).with_variable("DOCKER_HOST", &engine.host);
            Scheduler {
                daemon: home.serve(&format!("127.0.0.1:{port}")),
                proxy,
                home,
                port,
            }
        };
        let schedulers: Vec<_> = (0..1 + usize::from(on_postgres))
            .map(start_scheduler)
            .collect();

        let first = &schedulers[0].home;
        let status = wait_for("the leader to know its standby", || {
            Some(first.json("server status"))
                .filter(|status| status["addresses"][schedulers.len() - 1].is_string())
        });
        first.ok("compute create -n cluster --provider local --size machine --max-instances 3 --idle-time-before-scale-down 1 --set allow_host_environment=true");
        let token = first.pool();
        let agents = MACHINES
            .iter()
            .map(|name| first.attach(name, &token))
            .collect();

        let addresses: Vec<_> = status["addresses"]
            .as_array()
            .unwrap()
            .iter()
            .map(|address| address.as_str().unwrap())
            .collect();
        let client = TestHome::new()
            .with_variable("DOCKER_HOST", &engine.host)
            .with_variable("RUNYARD_SERVER", addresses.join(","))
            .with_variable("RUNYARD_TOKEN", first.read("home/token"))
            .with_variable(
                "RUNYARD_FINGERPRINT",
                status["fingerprint"].as_str().unwrap(),
            );
        let site = Self {
            agents,
            schedulers,
            engine,
            services,
        };
        (client, site)
    }

    /// Waits for a leader, and returns its index.
    pub fn leader(&mut self) -> usize {
        wait_for("a leader", || {
            for scheduler in &mut self.schedulers {
                assert!(scheduler.daemon.is_running(), "a scheduler has exited");
            }
            self.schedulers.iter().position(Scheduler::leads)
        })
    }

    pub fn wait_for_successor(&self, of: usize) {
        wait_until("the standby to take over", || {
            self.schedulers[1 - of].leads()
        });
    }

    pub fn keep_logs(&self) {
        let kept = tempfile::Builder::new()
            .prefix("runyard-soak-")
            .tempdir()
            .unwrap()
            .keep();
        for (number, Scheduler { home, .. }) in self.schedulers.iter().enumerate() {
            let files = children(home.path("")).chain(children(home.path("home")));
            for log in
                files.filter(|path| path.extension().is_some_and(|extension| extension == "log"))
            {
                fs::copy(
                    &log,
                    kept.join(format!("{number}-{}", log.file_name().unwrap().display())),
                )
                .unwrap();
            }
        }
        println!("The logs are in {}", kept.display());
    }
}

impl Scheduler {
    pub fn wait_until_started(&mut self) {
        wait_until("a scheduler to answer", || {
            http_status(self.port, "/healthz") == Some(200)
        });
    }

    fn leads(&self) -> bool {
        http_status(self.port, "/readyz") == Some(200)
    }
}
