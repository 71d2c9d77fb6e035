//! Notices and progress, on standard error.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::{Arc, OnceLock},
    time::Duration,
};

use console::{Color, style};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use runyard_client::OnProgress;

/// A closed standard error is no reason to fail.
pub fn say(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn warn(message: impl Display) {
    say(format!(
        "{} {}",
        style("warning:").yellow().bold().for_stderr(),
        runyard_text::printable(&message.to_string())
    ));
}

/// One step of what a command is doing, under a label that names it.
pub fn step(label: &str, message: impl Display) {
    say(step_line(label, Color::Green, message));
}

pub fn step_line(label: &str, color: Color, message: impl Display) -> String {
    let label = style(format!("{label:>10}")).fg(color).bold().for_stderr();
    format!("{label} {message}")
}

/// The bottom line of a terminal: a spinner, how long it has been there, and what is under way.
/// It is cleared when dropped, and draws nothing unless standard error is a terminal.
pub struct StatusLine(ProgressBar);

impl StatusLine {
    pub fn new() -> Self {
        let line = Self(ProgressBar::no_length().with_finish(ProgressFinish::AndClear));
        if !line.0.is_hidden() {
            line.show("", 0, 0);
            line.0.enable_steady_tick(Duration::from_millis(100));
        }
        line
    }

    /// A `total` of 0 is unknown. With no `done` either, only the message shows.
    pub fn show(&self, message: &str, done: u64, total: u64) {
        if self.0.is_hidden() {
            return;
        }
        let amount = match (done, total) {
            (0, 0) => "",
            (_, 0) => " {binary_bytes}",
            _ => " [{bar:20}] {binary_bytes}/{binary_total_bytes}",
        };
        let template = ["{elapsed:>8} {spinner:.green} {wide_msg}", amount].concat();
        if let Ok(style) = ProgressStyle::with_template(&template) {
            self.0.set_style(style.progress_chars("=> "));
        }
        self.0.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        self.0.set_message(message.to_owned());
    }

    /// Each line is cut to the terminal's width, and the spinner is before the first.
    pub fn show_lines(&self, lines: &[String]) {
        if let Ok(style) = ProgressStyle::with_template("\n{spinner:.green} {msg}") {
            self.0.set_style(style);
        }
        let width = usize::from(console::Term::stderr().size().1).saturating_sub(3);
        let lines: Vec<_> = lines
            .iter()
            .map(|line| console::truncate_str(line, width, "…"))
            .collect();
        self.0.set_message(lines.join("\n  "));
    }

    pub fn say_above(&self, line: &str) {
        self.0.suspend(|| say(line));
    }
}

/// A bar that appears with the first bytes, and goes when the last clone is dropped.
pub fn transfer(message: String) -> OnProgress {
    let line = OnceLock::new();
    Arc::new(move |done, total| {
        line.get_or_init(StatusLine::new)
            .show(&message, done, total)
    })
}
