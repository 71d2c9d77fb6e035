//! What followed runs look like: their stages and builds on standard error, and their own output untouched.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    io::{self, IsTerminal, Write},
    os::unix::fs::MetadataExt,
};

use console::{Color, style};
use runyard_proto::{LogPosition, LogStream, Progress, Run, RunStatus};
use runyard_text as text;

use super::{lines::Lines, start_of};
use crate::{
    output::board,
    terminal::{self, StatusLine},
};

const MAX_BOARD_ROWS: usize = 12;

#[derive(Clone, Copy, PartialEq)]
pub enum LogTarget {
    Stdout,
    Stderr,
}

pub struct Display {
    target: LogTarget,
    shows_stages: bool,
    /// Several runs share the screen, so each line says whose it is.
    is_shared: bool,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    /// Each run's status as last shown, and the lines shown since the run entered that status.
    stages: HashMap<String, (RunStatus, HashSet<String>)>,
    /// How much of each log is shown. Runs that wait for one build all get its log.
    logs: HashMap<LogPosition, (u64, Lines)>,
    /// Present while a run waits for something, and never while its command has the screen.
    status_line: Option<StatusLine>,
    /// A parent's children, which take the place of the status line.
    board: Vec<String>,
    /// The command's output has stopped in the middle of a line.
    is_mid_line: bool,
}

impl State {
    fn show_board(&mut self) {
        if !self.board.is_empty() && !self.is_mid_line {
            self.status_line
                .get_or_insert_with(StatusLine::new)
                .show_lines(&self.board);
        }
    }
}

impl Display {
    pub fn with_stages(target: LogTarget, run_count: usize) -> Self {
        Self {
            target,
            shows_stages: true,
            is_shared: run_count > 1,
            state: RefCell::default(),
        }
    }

    pub fn log_alone() -> Self {
        Self {
            shows_stages: false,
            ..Self::with_stages(LogTarget::Stdout, 1)
        }
    }

    pub fn notice(&self, line: &str) {
        self.say(&mut self.state.borrow_mut(), line);
    }

    pub fn show_run(&self, run: &Run) {
        let state = &mut *self.state.borrow_mut();
        let status = run.status();
        if status.is_final() {
            state.status_line = None;
            let unfinished = state
                .logs
                .iter_mut()
                .filter(|(log, _)| log.run == run.name && log.stream() == LogStream::User);
            for line in unfinished.filter_map(|(_, (_, lines))| lines.finish()) {
                let _ = self.write_labelled(&run.name, &line);
            }
        }
        if !self.shows_stages {
            return;
        }

        let board = board::lines(run, MAX_BOARD_ROWS);
        if status.is_final() && !board.is_empty() {
            self.say(state, &format!("\n{}\n", board[1..].join("\n")));
        }
        // On a terminal the board has the reason, which begins with its summary and changes with every child.
        state.board = if status.is_final() || self.is_shared || !io::stderr().is_terminal() {
            Vec::new()
        } else {
            board
        };
        match state.board.first_mut() {
            Some(summary) => *summary = text::printable(&run.reason).replace('\n', " "),
            None => self.show_stage(state, run),
        }
        state.show_board();
    }

    /// A new stage gets a line of its own. On a terminal, what changes within a stage is redrawn in place.
    fn show_stage(&self, state: &mut State, run: &Run) {
        let status = run.status();
        let label = if status == RunStatus::CancelRequested {
            "Canceling"
        } else {
            status.name()
        };
        let reason = self.stage_reason(run, label);
        let progress = if status == RunStatus::Running {
            None
        } else {
            run.progress.clone()
        };

        let mut shown = match state.stages.remove(&run.name) {
            Some((before, shown)) if before == status => shown,
            _ => HashSet::new(),
        };
        let has_moved_in_queue = status == RunStatus::Queued
            && !shown.is_empty()
            && !shown.contains(&reason)
            && io::stderr().is_terminal();
        // Storing the results is worth a line only if it takes time.
        let is_quiet =
            has_moved_in_queue || (status == RunStatus::Finalizing && progress.is_none());
        let waits =
            matches!(status, RunStatus::Queued | RunStatus::Preparing) || progress.is_some();
        if !waits {
            state.status_line = None;
        }
        if !is_quiet && shown.insert(reason.clone()) {
            let color = match status {
                RunStatus::Failed | RunStatus::Canceled => Color::Red,
                _ => Color::Green,
            };
            self.say(state, &terminal::step_line(label, color, &reason));
        }
        state.stages.insert(run.name.clone(), (status, shown));

        if waits {
            self.end_line(state);
            let Progress {
                activity,
                done_bytes,
                total_bytes,
            } = progress.unwrap_or_default();
            let message = if has_moved_in_queue {
                reason
            } else {
                text::printable(&activity)
            };
            state.status_line.get_or_insert_with(StatusLine::new).show(
                &message,
                done_bytes,
                total_bytes,
            );
        }
    }

    /// The run's reason, without what the label and the status line already show.
    fn stage_reason(&self, run: &Run, label: &str) -> String {
        let prefix = if self.is_shared {
            format!("{}: ", run.name)
        } else {
            String::new()
        };
        let reason = run
            .reason
            .strip_prefix(label)
            .and_then(|rest| rest.strip_prefix(' '))
            .unwrap_or(&run.reason);
        let indented = text::printable(reason).replace('\n', "\n           ");
        let reason = format!("{prefix}{indented}");
        match &run.progress {
            Some(progress) if run.status() == RunStatus::Running || io::stderr().is_terminal() => {
                reason.replace(&format!(": {}.", progress.activity), ".")
            }
            _ => reason,
        }
    }

    pub fn show_log(&self, followed: &str, position: &LogPosition, data: &[u8]) -> io::Result<()> {
        let state = &mut *self.state.borrow_mut();
        let is_own_output = position.run == followed
            && !matches!(position.stream(), LogStream::System | LogStream::Mpi);
        if is_own_output && !self.is_shared {
            state.status_line = None;
            if let Some(last) = data.last() {
                state.is_mid_line = *last != b'\n';
            }
            self.write(data)?;
            state.show_board();
            return Ok(());
        }

        let (shown, lines) = state.logs.entry(start_of(position)).or_default();
        let new = data
            .get(shown.saturating_sub(position.offset) as usize..)
            .unwrap_or_default();
        *shown += new.len() as u64;
        for line in lines.push(new) {
            if is_own_output {
                state.status_line = None;
                self.write_labelled(followed, &line)?;
            } else if !line.trim().is_empty() {
                let line = format!("{:>10} {}", "|", text::printable(&line));
                self.say(state, &style(line).dim().for_stderr().to_string());
            }
        }
        Ok(())
    }

    fn write_labelled(&self, run: &str, line: &str) -> io::Result<()> {
        self.write(format!("{run} | {line}\n").as_bytes())
    }

    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        match self.target {
            LogTarget::Stdout => io::stdout()
                .write_all(bytes)
                .and_then(|()| io::stdout().flush()),
            LogTarget::Stderr => io::stderr().write_all(bytes),
        }
    }

    fn say(&self, state: &mut State, line: &str) {
        self.end_line(state);
        match &state.status_line {
            Some(status_line) => status_line.say_above(line),
            None => terminal::say(line),
        }
    }

    fn end_line(&self, state: &mut State) {
        let was_mid_line = std::mem::take(&mut state.is_mid_line);
        if was_mid_line && (self.target == LogTarget::Stderr || stdout_is_stderr()) {
            terminal::say("");
        }
    }
}

/// Whether standard output and standard error go to the same terminal, pipe or file.
fn stdout_is_stderr() -> bool {
    let identity = |path| {
        std::fs::metadata(path)
            .map(|file| (file.dev(), file.ino()))
            .ok()
    };
    identity("/dev/stdout") == identity("/dev/stderr")
}
