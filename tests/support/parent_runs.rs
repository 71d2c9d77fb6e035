//! Parent runs, such as sweeps and pipelines, and their children.

use rustix::process::Signal;
use serde_json::Value;

use super::{TestHome, services::Postgres, signal, wait_for, wait_until};

impl TestHome {
    pub fn on(postgres: &Postgres) -> Self {
        Self::with_config(&format!("store = '{}'", postgres.url()))
    }

    /// Creates a cluster in which each node takes one run at a time.
    pub fn cluster(&self, name: &str, nodes: u32) {
        self.ok(&format!(
            "compute create --name {name} --size Standard_D1_v2 --max-instances {nodes}"
        ));
    }

    /// Submits `yaml` as the run `name`.
    #[track_caller]
    pub fn create(&self, name: &str, yaml: &str) {
        self.write(&format!("{name}.yml"), yaml);
        self.ok(&format!("job create -n {name} -f {name}.yml"));
    }

    /// One field of each child, in the order in which the parent lists them.
    pub fn of_children(&self, parent: &str, field: &str) -> Value {
        self.json(&format!("job show -n {parent} --query children[].{field}"))
    }

    #[track_caller]
    pub fn wait_for_child(&self, name: &str) {
        wait_until(&format!("{name} to be made"), || {
            self.output(&format!("job show -n {name}")).status.success()
        });
    }

    #[track_caller]
    pub fn wait_for_child_log(&self, name: &str, part: &str) {
        self.wait_for_child(name);
        self.wait_for_log(name, part);
    }

    /// Lets commands past [`super::GATE`] as they start, until the run has ended.
    pub fn open_gates_until_end(&self, name: &str) -> Value {
        wait_for(&format!("{name} to end"), || {
            self.open_gates();
            Some(self.show(name)).filter(|run| !run["ended_at"].is_null())
        })
    }

    /// The next command starts another scheduler.
    pub fn crash_scheduler(&self) {
        let pid = self.server_pid();
        signal(pid, Signal::KILL);
        // A process loses its memory, by which it is found, before it closes its files and its port.
        let lock = std::fs::File::open(self.path("home/server.lock")).unwrap();
        wait_until("the scheduler to die", || lock.try_lock_shared().is_ok());
    }

    /// `path` is below `named-outputs`.
    #[track_caller]
    pub fn output_file(&self, run: &str, path: &str) -> String {
        self.downloaded(run, &format!("named-outputs/{path}"))
    }

    #[track_caller]
    pub fn artifact(&self, run: &str, path: &str) -> String {
        self.downloaded(run, &format!("artifacts/{path}"))
    }

    #[track_caller]
    fn downloaded(&self, run: &str, path: &str) -> String {
        let folder = format!("got-{}", rand::random::<u64>());
        self.ok(&format!("job download --all -n {run} -p {folder}"));
        self.read(&format!("{folder}/{path}"))
    }
}
