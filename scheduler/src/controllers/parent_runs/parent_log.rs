//! A parent's log: a line when a child starts, and one when it ends.

use std::collections::HashSet;

use runyard_control::Child;
use runyard_planner::RunId;
use runyard_proto::{Board, LogStream, RunStatus};
use runyard_store::{LogKey, logs::Logs};
use runyard_text as text;

use crate::error::Error;

const MAX_LINE_LENGTH: usize = 400;

pub(super) struct ParentLog {
    key: LogKey,
    length: u64,
    /// The first two words of each line, or the whole of a warning. So a restart repeats nothing.
    logged: HashSet<String>,
}

fn topic(line: &str) -> String {
    if line.starts_with("Warning: ") {
        line.into()
    } else {
        line.split([' ', ':']).take(2).collect::<Vec<_>>().join(" ")
    }
}

impl ParentLog {
    pub async fn open(logs: &Logs, run: RunId) -> Result<Self, Error> {
        let key = LogKey::new(run, 1, 0, LogStream::User);
        let mut log = Vec::new();
        loop {
            let more = logs.read(key, log.len() as u64).await?;
            if more.is_empty() {
                break;
            }
            log.extend(more);
        }
        Ok(Self {
            key,
            length: log.len() as u64,
            logged: String::from_utf8_lossy(&log).lines().map(topic).collect(),
        })
    }

    pub fn has_logged_end_of(&self, child: &Child) -> bool {
        self.logged
            .contains(&format!("{} {}", child.status.name(), child.name))
    }

    pub async fn record(
        &mut self,
        logs: &Logs,
        children: &[Child],
        board: &Board,
    ) -> Result<(), Error> {
        let mut lines = Vec::new();
        for child in children
            .iter()
            .filter(|child| !self.has_logged_end_of(child))
        {
            let row = board
                .rows
                .iter()
                .find(|row| row.name == child.name)
                .cloned()
                .unwrap_or_default();
            let line = |event: &str, detail: &str| {
                let separator = if detail.is_empty() { "" } else { ": " };
                format!("{event} {}{separator}{detail}", child.name)
            };
            if !row.reused {
                lines.push(line("Submitted", &row.detail));
            }
            if child.status.is_final() {
                let shows_reason = child.status != RunStatus::Completed || row.reused;
                let detail = if shows_reason {
                    child.reason.clone()
                } else {
                    row.score.map(text::number).unwrap_or_default()
                };
                lines.push(line(child.status.name(), &detail));
            }
        }
        lines.extend(
            board
                .warnings
                .iter()
                .map(|warning| format!("Warning: {warning}")),
        );

        let mut new = String::new();
        for line in lines {
            let one_line = line.replace('\n', " ");
            let printable = text::printable(&one_line);
            let line = text::shorten(&printable, MAX_LINE_LENGTH);
            let is_new = self.logged.insert(topic(&line));
            if is_new {
                new.push_str(&line);
                new.push('\n');
            }
        }
        if !new.is_empty() {
            self.length = logs
                .append(self.key, self.length, new.as_bytes(), true)
                .await?
                .stored;
        }
        Ok(())
    }
}
