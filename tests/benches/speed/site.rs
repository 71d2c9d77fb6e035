//! A scheduler and one attached machine, as a team would run them: every commit is synced to disk.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use runyard_client::{Connection, Target};
use runyard_proto::{
    CommandJob, EnvironmentSpec, JobEnvironment, JobResources, JobSpec, SubmitRunRequest, job_spec,
};

use crate::support::{Daemon, TestHome, stdout};

pub const CONFIG: &str = "max_calls_per_second = 1000000";
pub const ON_HOST: &str = "environment: host\ncompute: pool";

pub struct Site {
    pub agent: Daemon,
    pub server: Daemon,
    pub home: TestHome,
}

impl Site {
    pub fn start() -> Self {
        let home = TestHome::with_config(CONFIG);
        let server = home.serve("127.0.0.1:0");
        Self {
            agent: home.attach("a", &home.pool()),
            server,
            home,
        }
    }

    /// `runyard job create --stream`.
    pub fn job(&self, command: &str, rest: &str) -> Command {
        self.home.command(&format!(
            "job create --stream -f {}",
            self.home.job(command, rest)
        ))
    }

    pub fn shell(&self, script: &str) -> String {
        stdout(
            Command::new("sh")
                .args(["-c", script])
                .current_dir(self.home.path("")),
        )
    }

    /// A run is cleared away after it has ended, which must not slow whoever is timed next.
    pub fn wait_for_clean_up(&self) {
        poll("the clean-up", || self.home.attempt_folders().is_empty());
    }
}

pub fn target(home: &TestHome) -> Target {
    Target {
        addresses: vec![home.json("server status")["url"].as_str().unwrap().into()],
        ..Target::default()
    }
}

/// Must be called within a runtime.
pub fn connect(home: &TestHome) -> Connection {
    Connection::new(&target(home), &home.read("home/token")).unwrap()
}

/// The job `true` on `pool`, as the command line would send it.
pub fn no_op(image: Option<&str>, resources: JobResources) -> SubmitRunRequest {
    let spec = image.map(|image| EnvironmentSpec {
        image: image.into(),
        ..EnvironmentSpec::default()
    });
    let environment = Some(JobEnvironment {
        host: spec.is_none(),
        spec,
        ..JobEnvironment::default()
    });
    let command = CommandJob {
        command: "true".into(),
        environment,
        resources: Some(resources),
        ..CommandJob::default()
    };
    let job = JobSpec {
        compute: "pool".into(),
        r#type: Some(job_spec::Type::Command(command)),
        ..JobSpec::default()
    };
    let idempotency_key = format!(
        "{:012x}{:020x}",
        runyard_proto::unix_millis(),
        rand::random::<u128>() >> 48
    );
    SubmitRunRequest {
        job: Some(job),
        idempotency_key,
        ..SubmitRunRequest::default()
    }
}

/// Sleeps for a hundredth of the time so far, so that polling adds little to a measurement.
#[track_caller]
pub fn poll(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(
            began.elapsed().as_secs() < 900,
            "gave up waiting for {what}"
        );
        std::thread::sleep((began.elapsed() / 100).max(Duration::from_millis(2)));
    }
}
