//! Limits that the shim enforces for plain processes, and those that it only observes in a container.

use std::{fs, io, path::Path};

use crate::{processes, sys};

/// Confines the shim, and so all that it starts, to `count` of the CPUs that other runs use least.
/// The returned locks are its claim on them.
pub fn confine_to_cpus(count: u64, claims: &Path) -> io::Result<Vec<fs::File>> {
    let current = sys::affinity()?;
    let mut candidates: Vec<_> = (0..1024)
        .filter(|cpu| current[cpu / 64] >> (cpu % 64) & 1 == 1)
        .collect();
    let (mut chosen, mut locks) = (sys::BitSet::default(), Vec::new());
    // A CPU is claimed a second time only when every one has been claimed once.
    for turn in 0.. {
        if locks.len() == count as usize || candidates.is_empty() {
            break;
        }
        for cpu in std::mem::take(&mut candidates) {
            let lock = fs::File::create(claims.join(format!("cpu-{cpu}-{turn}")))?;
            match lock.try_lock() {
                Ok(()) => {
                    chosen[cpu / 64] |= 1 << (cpu % 64);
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
    sys::set_affinity(&chosen).map(|()| locks)
}

/// Kills the largest descendant if together they are over the limit, as the kernel would. Returns which.
pub fn enforce_memory(limit: u64) -> Option<u32> {
    let pids = processes::descendants();
    let measure = |file, keys: &[&str]| {
        pids.iter()
            .map(|pid| (sum_of(&format!("/proc/{pid}/{file}"), keys) * 1024, *pid))
            .collect()
    };
    let exceeds = |sizes: &Vec<(u64, u32)>| sizes.iter().map(|(size, _)| size).sum::<u64>() > limit;
    // The cheap figure counts pages that forked workers share once for each, so the exact one has the last word.
    let sizes = Some(measure("status", &["RssAnon:", "RssShmem:"])).filter(exceeds);
    let sizes = sizes
        .map(|_| measure("smaps_rollup", &["Pss_Anon:", "Pss_Shmem:"]))
        .filter(exceeds)?;
    let (_, largest) = sizes.into_iter().max()?;
    sys::send(largest, sys::SIGKILL);
    Some(largest)
}

fn sum_of(path: &str, keys: &[&str]) -> u64 {
    keys_in(
        &String::from_utf8_lossy(&fs::read(path).unwrap_or_default()),
        keys,
    )
    .sum()
}

fn keys_in(text: &str, keys: &[&str]) -> impl Iterator<Item = u64> {
    text.lines().filter_map(move |line| {
        let mut words = line.split_whitespace();
        words.next().filter(|key| keys.contains(key))?;
        words.next()?.parse().ok()
    })
}

/// From the container's control group, version 2 or 1. Docker's own flag can miss a kill.
pub fn kernel_memory_kills() -> Option<u64> {
    let files = [
        "/sys/fs/cgroup/memory.events",
        "/sys/fs/cgroup/memory/memory.oom_control",
    ];
    files
        .iter()
        .find_map(|file| keys_in(&fs::read_to_string(file).ok()?, &["oom_kill"]).next())
}

pub fn shm_is_full() -> bool {
    sys::blocks(c"/dev/shm").is_ok_and(|(free, total)| total > 0 && free <= total / 50)
}
