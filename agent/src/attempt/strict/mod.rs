//! Ending a command at its first failure, as `set -e` does, and also at one that `set -e` passes over.
//!
//! `pipefail` will not do for pipes. It would take the SIGPIPE of `yes | head` for a failure, turn `if ls | grep -q x`
//! false at random, and outlast `set +e`. So the script is parsed, and each pipe gets the status of its first real failure.

mod rewrite;
mod syntax;

use std::{fs, io::Read, path::Path};

use runyard_text as text;

use crate::{attempt_folder::Folder, files};

const FUNCTIONS: &str = include_str!("functions.sh");
/// In the attempt's folder: the script as it was written.
const SCRIPT_FILE: &str = "script";
/// In the job's folder, where the command can reach it, with a shell's process id after it.
const FAILURE_PREFIX: &str = "failed.";

/// The script to run in place of `written`, with the same line numbers. `job` is the job's folder as the command sees it.
pub(super) fn prepare(folder: &Folder, written: String, job: &Path) -> std::io::Result<String> {
    let Some(checked) = rewrite::add_checks(&written) else {
        return Ok(written);
    };
    fs::write(folder.root.join(SCRIPT_FILE), written)?;
    let lines = FUNCTIONS
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    let functions = lines.collect::<Vec<_>>().join(" ");
    Ok(format!(
        "_runyard_job={}; {functions} {checked}",
        text::shell_word(&job.to_string_lossy())
    ))
}

/// A sentence, if a check has ended the command.
pub(super) fn failed_line(folder: &Folder) -> Option<String> {
    let script = fs::read_to_string(folder.root.join(SCRIPT_FILE)).ok()?;
    let entries = fs::read_dir(folder.job()).ok()?.flatten();
    let notes = entries.filter(|entry| {
        entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(FAILURE_PREFIX.as_bytes())
    });
    let first = notes.min_by_key(|entry| {
        entry
            .metadata()
            .and_then(|metadata| metadata.modified())
            .ok()
    })?;
    let mut note = String::new();
    files::open_without_following(&first.path())
        .ok()?
        .take(64)
        .read_to_string(&mut note)
        .ok()?;
    let number: usize = note.split_whitespace().nth(1)?.parse().ok()?;
    let line = text::printable(script.lines().nth(number.checked_sub(1)?)?.trim());
    Some(format!(
        "Line {number} failed: `{}`. To go on after a line or a stage of a pipe has failed, put `set +e` before it.",
        text::shorten(&line, 200)
    ))
}

#[cfg(test)]
mod tests;
