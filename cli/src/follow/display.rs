//! What followed runs look like: their stages and builds on standard error, and their own output untouched.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    io::{self, IsTerminal, Write},
};

use console::style;
use indicatif::ProgressBar;
use runyard_proto::{LogPosition, LogStream, Run, RunStatus, text};

use super::{lines::Lines, start_of};
use crate::terminal;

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
    /// Each run's status as last shown, and the lines that it has had since it entered that.
    stages: HashMap<String, (RunStatus, HashSet<String>)>,
    /// How much of each log is shown. Runs that wait for one build all get its log.
    logs: HashMap<LogPosition, (u64, Lines)>,
    bar: Option<ProgressBar>,
    /// The command's output has stopped in the middle of a line.
    is_mid_line: bool,
}

impl Display {
    pub fn with_stages(target: LogTarget, run_count: usize) -> Self {
        Self { target, shows_stages: true, is_shared: run_count > 1, state: RefCell::default() }
    }

    pub fn log_alone() -> Self {
        Self { shows_stages: false, ..Self::with_stages(LogTarget::Stdout, 1) }
    }

    pub fn notice(&self, line: &str) {
        self.say(&mut self.state.borrow_mut(), line);
    }

    pub fn show_run(&self, run: &Run) {
        let (state, status) = (&mut *self.state.borrow_mut(), run.status());
        if status.is_final() {
            let unfinished =
                state.logs.iter_mut().filter(|(log, _)| log.run == run.name && log.stream() == LogStream::User);
            for line in unfinished.filter_map(|(_, (_, lines))| lines.finish()) {
                let _ = self.write_labelled(&run.name, &line);
            }
        }
        let whose = if self.is_shared { format!("{}: ", run.name) } else { String::new() };
        let word = if status == RunStatus::CancelRequested { "Canceling" } else { status.name() };
        let reason = run.reason.strip_prefix(word).and_then(|rest| rest.strip_prefix(' ')).unwrap_or(&run.reason);
        let line =
            terminal::step_line(word, format!("{whose}{}", text::printable(reason).replace('\n', "\n           ")));
        let mut shown = state.stages.remove(&run.name).filter(|(before, _)| *before == status).unwrap_or_default().1;
        let is_redrawn = io::stderr().is_terminal()
            && (run.progress.is_some() || (status == RunStatus::Queued && !shown.is_empty() && !shown.contains(&line)));
        match (status, run.progress) {
            _ if !self.shows_stages => {}
            // The screen is the command's while it runs, and storing its results is worth a word only if it takes time.
            (RunStatus::Running, Some(_)) | (RunStatus::Finalizing, None) => state.bar = None,
            (_, progress) if is_redrawn => {
                self.end_line(state);
                let progress = progress.unwrap_or_default();
                terminal::show_progress(
                    state.bar.get_or_insert_with(terminal::progress_bar),
                    &line,
                    progress.done_bytes,
                    progress.total_bytes,
                );
            }
            _ if shown.insert(line.clone()) => self.say(state, &line),
            _ => state.bar = None,
        }
        state.stages.insert(run.name.clone(), (status, shown));
    }

    pub fn show_log(&self, followed: &str, position: &LogPosition, data: &[u8]) -> io::Result<()> {
        let state = &mut *self.state.borrow_mut();
        let is_own_output = position.run == followed && position.stream() != LogStream::System;
        if is_own_output && !self.is_shared {
            state.bar = None;
            state.is_mid_line = data.last().map_or(state.is_mid_line, |last| *last != b'\n');
            return self.write(data);
        }
        let (shown, lines) = state.logs.entry(start_of(position)).or_default();
        let new = data.get(shown.saturating_sub(position.offset) as usize..).unwrap_or_default();
        *shown += new.len() as u64;
        for line in lines.push(new) {
            if is_own_output {
                state.bar = None;
                self.write_labelled(followed, &line)?;
            } else if !line.trim().is_empty() {
                self.say(
                    state,
                    &style(format!("{:>10} {}", "|", text::printable(&line))).dim().for_stderr().to_string(),
                );
            }
        }
        Ok(())
    }

    fn write_labelled(&self, run: &str, line: &str) -> io::Result<()> {
        self.write(format!("{run} | {line}\n").as_bytes())
    }

    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        match self.target {
            LogTarget::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            LogTarget::Stderr => io::stderr().write_all(bytes),
        }
    }

    fn say(&self, state: &mut State, line: &str) {
        state.bar = None;
        self.end_line(state);
        terminal::say(line);
    }

    fn end_line(&self, state: &mut State) {
        if std::mem::take(&mut state.is_mid_line) && (self.target == LogTarget::Stderr || io::stdout().is_terminal()) {
            terminal::say("");
        }
    }
}
