//! HyperQueue's Python package, whose server and worker run inside the client, and keep no journal.

use std::process::Command;

use crate::support::{components, services::tool, stdout};

pub struct HyperQueue;

impl HyperQueue {
    /// The seconds that each round took, in which `jobs` jobs are submitted singly to a worker with that many cores.
    pub fn run(command: &[&str], cores: usize, jobs: u64, rounds: u64) -> Vec<f64> {
        let folder = tempfile::tempdir().unwrap();
        let script = "tests/benches/speed/peers/run_hyperqueue.py";
        let mut python = Command::new(tool("python-hyperqueue"));
        python
            .arg(components::repository().join(script))
            .current_dir(folder.path());
        let printed = stdout(
            python
                .args([cores as u64, jobs, rounds].map(|number| number.to_string()))
                .args(command),
        );
        serde_json::from_str(printed.lines().last().unwrap()).unwrap()
    }

    pub fn median(command: &[&str], cores: usize, jobs: u64, rounds: u64) -> f64 {
        let mut times = Self::run(command, cores, jobs, rounds);
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    }
}
