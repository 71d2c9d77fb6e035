//! Limits that the shim enforces for plain processes, and those that it only observes in a container.

use std::{fs, io, path::Path};

use runyard_shim_protocol::usage;
use rustix::{
    fs::statvfs,
    process::{Resource, Rlimit, Signal, getrlimit, setrlimit},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

use crate::{processes, signals};

/// systemd and Docker 29 start a process with 1,024 open files, which a data loader's workers soon use up.
pub fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if limit.current == Some(1024) {
        let raised = limit.maximum.unwrap_or(u64::MAX).min(1 << 20);
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: Some(raised),
                ..limit
            },
        );
    }
}

/// Confines the shim, and so all that it starts, to `count` of the CPUs that other runs use least.
/// The returned locks are its claim on them.
pub fn confine_to_cpus(count: u64, claims: &Path) -> io::Result<Vec<fs::File>> {
    let allowed = sched_getaffinity(None)?;
    let mut candidates: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|cpu| allowed.is_set(*cpu))
        .collect();
    let mut chosen = CpuSet::new();
    let mut locks = Vec::new();
    // A CPU is claimed a second time only when every one has been claimed once.
    for round in 0.. {
        if locks.len() == count as usize || candidates.is_empty() {
            break;
        }
        for cpu in std::mem::take(&mut candidates) {
            let lock = fs::File::create(claims.join(format!("cpu-{cpu}-{round}")))?;
            match lock.try_lock() {
                Ok(()) => {
                    chosen.set(cpu);
                    locks.push(lock);
                }
                Err(fs::TryLockError::WouldBlock) => candidates.push(cpu),
                Err(fs::TryLockError::Error(error)) => return Err(error),
            }
            if locks.len() == count as usize {
                break;
            }
        }
    }
    sched_setaffinity(None, &chosen)?;
    Ok(locks)
}

/// Kills the largest descendant if together they are over the limit, as the kernel would. Returns its process id.
pub fn enforce_memory(limit: u64) -> Option<u32> {
    let pids = processes::descendants();
    // RSS is cheap to read, but counts pages that forked workers share once for each. So PSS decides.
    let rss: u64 = pids
        .iter()
        .map(|pid| memory_of(*pid, "status", &["RssAnon:", "RssShmem:"]))
        .sum();
    if rss <= limit {
        return None;
    }
    let pss: Vec<_> = pids
        .iter()
        .map(|pid| memory_of(*pid, "smaps_rollup", &["Pss_Anon:", "Pss_Shmem:"]))
        .collect();
    if pss.iter().sum::<u64>() <= limit {
        return None;
    }

    let (_, largest) = pss.into_iter().zip(pids).max()?;
    signals::send(largest, Signal::KILL);
    Some(largest)
}

/// In bytes: the sum of these keys in one of the process's files in `/proc`.
fn memory_of(pid: u32, file: &str, keys: &[&str]) -> u64 {
    let kibibytes: u64 = values_of(&usage::read(pid, file), keys).sum();
    kibibytes * 1024
}

fn values_of(text: &str, keys: &[&str]) -> impl Iterator<Item = u64> {
    text.lines().filter_map(move |line| {
        let mut words = line.split_whitespace();
        if !keys.contains(&words.next()?) {
            return None;
        }
        words.next()?.parse().ok()
    })
}

/// From the container's control group, version 2 or 1. Docker's own flag can miss a kill.
pub fn kernel_memory_kills() -> Option<u64> {
    let files = [
        "/sys/fs/cgroup/memory.events",
        "/sys/fs/cgroup/memory/memory.oom_control",
    ];
    files.iter().find_map(|file| {
        let text = fs::read_to_string(file).ok()?;
        values_of(&text, &["oom_kill"]).next()
    })
}

pub fn shm_is_full() -> bool {
    statvfs("/dev/shm").is_ok_and(|shm| shm.f_blocks > 0 && shm.f_bfree <= shm.f_blocks / 50)
}
