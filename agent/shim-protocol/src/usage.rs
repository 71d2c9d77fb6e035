//! What a command's processes use, as `/proc` tells it.

use std::{collections::BTreeMap, fs, time::Duration};

/// The unit of the times in `/proc`, whatever the kernel's own clock does.
const TICKS_PER_SECOND: u64 = 100;

/// Totals since the command's start, and its memory now.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub cpu_time: Duration,
    pub memory: u64,
    pub disk_read: u64,
    pub disk_written: u64,
}

/// One of a process's files in `/proc`. Empty if the process has ended.
pub fn read(pid: u32, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The fields after the program's name, starting with the state. The name is in parentheses, and may hold anything.
fn stat(pid: u32) -> Vec<String> {
    match read(pid, "stat").rsplit_once(')') {
        Some((_, fields)) => fields.split_whitespace().map(Into::into).collect(),
        None => Vec::new(),
    }
}

/// User and system time, of the process and of the children that it has reaped.
fn cpu_time(pid: u32) -> Duration {
    let ticks: u64 = stat(pid)
        .iter()
        .skip(11)
        .take(4)
        .filter_map(|field| field.parse::<u64>().ok())
        .sum();
    Duration::from_millis(ticks * 1000 / TICKS_PER_SECOND)
}

/// The number after `key` at the start of a line, or 0.
fn value_of(text: &str, key: &str) -> u64 {
    text.lines()
        .filter_map(|line| line.strip_prefix(key))
        .find_map(|rest| rest.split_whitespace().next()?.parse().ok())
        .unwrap_or(0)
}

impl Usage {
    /// The kernel adds a child's totals to its parent's when it is reaped, so short-lived processes count too.
    pub fn of(pids: impl IntoIterator<Item = u32>) -> Self {
        let mut total = Self::default();
        for pid in pids {
            total.cpu_time += cpu_time(pid);
            let status = read(pid, "status");
            total.memory += (value_of(&status, "RssAnon:") + value_of(&status, "RssShmem:")) * 1024;
            let transfers = read(pid, "io");
            total.disk_read += value_of(&transfers, "read_bytes:");
            total.disk_written += value_of(&transfers, "write_bytes:");
        }
        total
    }

    pub fn encode(&self) -> String {
        format!(
            "{} {} {} {}",
            self.cpu_time.as_millis(),
            self.memory,
            self.disk_read,
            self.disk_written
        )
    }

    pub fn decode(text: &str) -> Option<Self> {
        let mut numbers = text.split(' ').map(|number| number.parse().ok());
        Some(Self {
            cpu_time: Duration::from_millis(numbers.next()??),
            memory: numbers.next()??,
            disk_read: numbers.next()??,
            disk_written: numbers.next()??,
        })
    }
}

pub fn descendants_of(root: u32) -> Vec<u32> {
    let mut children = BTreeMap::<u32, Vec<u32>>::new();
    for pid in all_pids() {
        if let Some(parent) = parent_of(pid) {
            children.entry(parent).or_default().push(pid);
        }
    }

    let mut found = children.remove(&root).unwrap_or_default();
    let mut next = 0;
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    found
}

fn all_pids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn parent_of(pid: u32) -> Option<u32> {
    stat(pid).get(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usage_file_is_that_of_release_0_1_0() {
        let file = "1500 2097152 4096 8192";
        let usage = Usage {
            cpu_time: Duration::from_millis(1500),
            memory: 2_097_152,
            disk_read: 4096,
            disk_written: 8192,
        };
        assert_eq!(Usage::decode(file), Some(usage));
        assert_eq!(usage.encode(), file);
    }
}
