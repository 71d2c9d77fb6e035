//! Notices and progress, on standard error.

use std::{
    fmt::Display,
    io::{self, Write},
};

use console::style;
use indicatif::{ProgressBar, ProgressStyle};
use runyard_client::OnProgress;

/// A closed standard error is no reason to fail.
pub fn say(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn warn(message: impl Display) {
    say(format!(
        "{} {}",
        style("warning:").yellow().bold().for_stderr(),
        runyard_proto::text::printable(&message.to_string())
    ));
}

/// One step of what a command is doing, under a word that names it.
pub fn step(word: &str, message: impl Display) {
    say(step_line(word, message));
}

pub fn step_line(word: &str, message: impl Display) -> String {
    let styled = style(format!("{word:>10}")).bold().for_stderr();
    format!("{} {message}", if matches!(word, "Failed" | "Canceled") { styled.red() } else { styled.green() })
}

/// Draws nothing unless standard error is a terminal, and nothing until it is first moved.
pub fn progress_bar() -> ProgressBar {
    ProgressBar::no_length().with_finish(indicatif::ProgressFinish::AndClear)
}

/// A `total` of 0 is unknown. With no `done` either, only the message shows.
pub fn show_progress(bar: &ProgressBar, message: &str, done: u64, total: u64) {
    let template = match (done, total) {
        (0, 0) => "{wide_msg}",
        (_, 0) => "{wide_msg} {binary_bytes}",
        _ => "{wide_msg} [{bar:24}] {binary_bytes}/{binary_total_bytes}",
    };
    if let Ok(style) = ProgressStyle::with_template(template) {
        bar.set_style(style.progress_chars("=> "));
    }
    bar.update(|state| {
        state.set_len(total);
        state.set_pos(done);
    });
    bar.set_message(message.to_owned());
}

/// The bar is cleared when the last clone is dropped.
pub fn transfer(word: &str, what: impl Display) -> OnProgress {
    let (bar, message) = (progress_bar(), step_line(word, what));
    std::sync::Arc::new(move |done, total| {
        if !bar.is_hidden() {
            show_progress(&bar, &message, done, total);
        }
    })
}
