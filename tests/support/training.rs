//! A run whose log and metrics show any gap, repeat or restart, made with a real MLflow client.

use super::{TestHome, components, lines, wait_until};

pub struct Training {
    pub name: String,
}

impl Training {
    /// Submits the run to `pool`, and returns once it is under way.
    pub fn start(home: &TestHome) -> Self {
        let code = components::repository().join("tests/fixtures/log_steadily.py");
        let rest = format!(
            "{}\ncompute: pool\nresources: {{cpu: 1}}\ncode: {}",
            components::ON_HOST,
            code.display()
        );
        let python = components::tool("python-mlflow3");
        let name = home.submit(&format!("'{}' log_steadily.py", python.display()), &rest);
        home.wait_for_log(&name, "\n10\n");
        Self { name }
    }

    /// Reads the node's disk, so it needs neither agent nor scheduler. Only a step whose call succeeded is there.
    pub fn wait_for_more_steps(home: &TestHome) {
        let size = |folder: &std::path::PathBuf| {
            folder
                .join("control/log")
                .metadata()
                .map_or(0, |log| log.len())
        };
        let length = || home.attempt_folders().iter().map(size).max().unwrap_or(0);
        let before = length();
        wait_until("the training to go on", || length() > before + 100);
    }

    /// Returns its log.
    #[track_caller]
    pub fn finish(self, home: &TestHome) -> String {
        home.open_gates();
        home.expect(&self.name, "Completed");
        assert_eq!(home.attempts(&self.name).len(), 1);

        let log = home.logs(&self.name);
        let steps = log.lines().count() as u64;
        assert!(log == lines(1..=steps), "{log}");

        let logged = home.list(&format!("job metrics -n {} --query step[].step", self.name));
        assert!(
            logged
                .iter()
                .map(|step| step.as_u64().unwrap())
                .eq(1..=steps),
            "{logged:?}"
        );
        log
    }
}
