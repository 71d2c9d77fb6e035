//! The shell blocks of a page of the manual, one after another.

use std::{collections::VecDeque, fs, path::Path, process::Command};

use super::{Daemon, TestHome, components, stdout};

/// What stands on the page, and what a reader would put in its place.
type Changes<'a> = &'a [(&'a str, &'a str)];

/// A test that opens a page must run or skip each of its blocks.
pub struct Page {
    path: String,
    blocks: VecDeque<String>,
}

pub fn shell_blocks(path: impl AsRef<Path>) -> VecDeque<String> {
    let text = fs::read_to_string(components::repository().join(path)).unwrap();
    text.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(|block| block.strip_prefix("sh\n"))
        .map(Into::into)
        .collect()
}

impl Page {
    pub fn open(path: &str) -> Self {
        Self {
            path: path.into(),
            blocks: shell_blocks(path),
        }
    }

    /// Makes each line a block.
    pub fn by_line(mut self) -> Self {
        self.blocks = self
            .blocks
            .iter()
            .flat_map(|block| block.lines())
            .map(Into::into)
            .collect();
        self
    }

    #[track_caller]
    pub fn next(&mut self, changes: Changes) -> String {
        let mut block = self
            .blocks
            .pop_front()
            .unwrap_or_else(|| panic!("{} has no more blocks", self.path));
        for (shown, meant) in changes {
            assert!(block.contains(shown), "{shown:?} is not in:\n{block}");
            block = block.replace(shown, meant);
        }
        block
    }

    /// The block must contain `part`, so that a new block is not skipped in its place.
    #[track_caller]
    pub fn skip(&mut self, part: &str, _why: &str) -> &mut Self {
        self.next(&[(part, part)]);
        self
    }

    /// Returns its standard output.
    #[track_caller]
    pub fn run(&mut self, home: &TestHome, changes: Changes) -> String {
        home.sh(&self.next(changes))
    }

    /// For a block whose last command stays in the foreground.
    #[track_caller]
    pub fn start(&mut self, home: &TestHome, changes: Changes) -> Daemon {
        let block = self.next(changes);
        let last_line_start = block.trim_end().rfind('\n').map_or(0, |at| at + 1);
        let (before, last) = block.split_at(last_line_start);
        Daemon::start(
            home.shell(&format!("{before}exec env {last}")),
            home.path("foreground.log"),
        )
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        assert!(
            self.blocks.is_empty() || std::thread::panicking(),
            "{} also has {:#?}",
            self.path,
            self.blocks
        );
    }
}

impl TestHome {
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        stdout(&mut self.shell(script))
    }

    /// A shell that finds `runyard` by that name, and stops at the first command that fails.
    pub fn shell(&self, script: &str) -> Command {
        let model = self.command("");
        let mut shell = Command::new("bash");
        super::copy_variables(&model, &mut shell);
        let folder = Path::new(model.get_program()).parent().unwrap();
        shell
            .args([
                "-euo",
                "pipefail",
                "-c",
                &format!("PATH=$0:$PATH\n{script}"),
            ])
            .arg(folder);
        shell
            .env("NO_PROXY", "127.0.0.1,localhost")
            .current_dir(self.path(""));
        shell
    }
}
