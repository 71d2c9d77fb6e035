//! What a command's processes use, as `/proc` tells it.

use std::{collections::BTreeMap, fs, time::Duration};

/// Of the times in `/proc`, whatever the kernel's own clock does.
const TICKS_A_SECOND: u64 = 100;

/// Totals since the command's start, and its memory now.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub cpu_time: Duration,
    pub memory: u64,
    pub disk_read: u64,
    pub disk_written: u64,
}

pub fn read(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default())
        .into_owned()
}

/// The fields after the program's name, starting with the state. The name is in parentheses, and may hold anything.
pub fn stat(pid: u32) -> Vec<String> {
    let text = read(pid, "stat");
    text.rsplit_once(')')
        .map(|(_, fields)| fields.split_whitespace().map(Into::into).collect())
        .unwrap_or_default()
}

impl Usage {
    /// The kernel adds a child's totals to its parent's when it is reaped, so short-lived processes count too.
    pub fn of(pids: impl IntoIterator<Item = u32>) -> Self {
        let value = |text: &str, key: &str| {
            text.lines()
                .find_map(|line| {
                    line.strip_prefix(key)?
                        .split_whitespace()
                        .next()?
                        .parse()
                        .ok()
                })
                .unwrap_or(0u64)
        };
        pids.into_iter().fold(Self::default(), |total, pid| {
            let ticks: u64 = stat(pid)
                .iter()
                .skip(11)
                .take(4)
                .filter_map(|field| field.parse::<u64>().ok())
                .sum();
            let (memory, transfers) = (read(pid, "status"), read(pid, "io"));
            Self {
                cpu_time: total.cpu_time + Duration::from_millis(ticks * 1000 / TICKS_A_SECOND),
                memory: total.memory
                    + (value(&memory, "RssAnon:") + value(&memory, "RssShmem:")) * 1024,
                disk_read: total.disk_read + value(&transfers, "read_bytes:"),
                disk_written: total.disk_written + value(&transfers, "write_bytes:"),
            }
        })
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
    let pids = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for pid in pids {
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

fn parent_of(pid: u32) -> Option<u32> {
    stat(pid).get(1)?.parse().ok()
}
