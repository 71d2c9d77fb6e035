//! A run whose log and metrics show any gap, repeat or restart, made with a real MLflow client.

use super::{Yard, bed, lines, wait_until};

pub struct Training {
    pub name: String,
}

impl Training {
    /// On `pool`. Returns once it is under way.
    pub fn start(yard: &Yard) -> Self {
        let code = bed::repository().join("tests/fixtures/log_steadily.py");
        let rest = format!(
            "{}\ncompute: pool\nresources: {{cpu: 1}}\ncode: {}",
            bed::ON_HOST,
            code.display()
        );
        let name = yard.submit(
            &format!(
                "'{}' log_steadily.py",
                bed::tool("python-mlflow3").display()
            ),
            &rest,
        );
        yard.wait_for_log(&name, "\n10\n");
        Self { name }
    }

    /// Reads the node's disk, so it needs neither agent nor scheduler. Only a step whose call succeeded is there.
    pub fn wait_for_more_steps(yard: &Yard) {
        let size = |folder: &std::path::PathBuf| {
            folder
                .join("control/log")
                .metadata()
                .map_or(0, |log| log.len())
        };
        let length = || yard.attempt_folders().iter().map(size).max().unwrap_or(0);
        let before = length();
        wait_until("the training to go on", || length() > before + 100);
    }

    /// Returns its log.
    #[track_caller]
    pub fn finish(self, yard: &Yard) -> String {
        yard.open_gates();
        yard.expect(&self.name, "Completed");
        assert_eq!(yard.attempts(&self.name).len(), 1);
        let log = yard.logs(&self.name);
        let steps = log.lines().count() as u64;
        assert!(log == lines(1..=steps), "{log}");
        let logged = yard.list(&format!("job metrics -n {} --query step[].step", self.name));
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
