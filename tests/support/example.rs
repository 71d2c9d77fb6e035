//! The commands in an example's README, one at a time, on a copy of examples/.

use std::process::Command;

use serde_json::Value;

use super::{TestHome, components, manual::Page, stdout, text};

pub struct Example<'a> {
    home: &'a TestHome,
    folder: String,
    readme: Page,
}

impl<'a> Example<'a> {
    pub fn open(home: &'a TestHome, name: &str) -> Self {
        stdout(
            Command::new("cp")
                .arg("-r")
                .arg(components::repository().join("examples"))
                .arg(home.path("")),
        );
        let folder = format!("examples/{name}");
        Self {
            home,
            readme: Page::open(&format!("{folder}/README.md")).by_line(),
            folder,
        }
    }

    /// Returns its standard output.
    #[track_caller]
    pub fn run(&mut self, changes: &[(&str, &str)]) -> String {
        stdout(&mut self.next(changes))
    }

    /// For a `runyard run`. Returns the run, and what was shown on the way.
    #[track_caller]
    pub fn run_job(&mut self) -> (Value, String) {
        let output = self.next(&[]).output().unwrap();
        assert!(output.status.success(), "{}", text(&output.stderr));
        let mut runs: Value = serde_json::from_slice(&output.stdout).unwrap();
        (runs[0].take(), text(&output.stderr))
    }

    /// A file that a command has left.
    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        self.home.read(&format!("{}/{path}", self.folder))
    }

    #[track_caller]
    fn next(&mut self, changes: &[(&str, &str)]) -> Command {
        let mut shell = self.home.shell(&self.readme.next(changes));
        shell.current_dir(self.home.path(&self.folder));
        shell
    }
}
