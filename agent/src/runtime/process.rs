//! The shim as a plain process. It holds a lock for as long as it lives, which is how any agent can tell.

use std::{fs, io::Read, process::Stdio, time::Duration};

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process};

use crate::{
    attempt::Folder,
    files,
    protocol::PID_FILE,
    usage::{self, Usage},
};

/// Out of a container's reach, or a job could pass any process of the machine off as its shim, and have it killed.
const LOCK_FILE: &str = "shim.lock";
/// Marks every process of an attempt, for when the shim is not there to end them.
const MARKER: &str = "RUNYARD_ATTEMPT";
/// The agent's and its user's credentials. MLflow's client would also prefer these to the job's own token.
const CREDENTIAL_VARIABLES: [&str; 5] = [
    "RUNYARD_JOIN",
    "RUNYARD_TOKEN",
    "RUNYARD_SERVER",
    "MLFLOW_TRACKING_USERNAME",
    "MLFLOW_TRACKING_PASSWORD",
];
/// Set by the notebook that may have started the scheduler. With the first, a job cannot import matplotlib.
const NOTEBOOK_VARIABLES: [&str; 4] = [
    "MPLBACKEND",
    "FORCE_COLOR",
    "CLICOLOR_FORCE",
    "JPY_PARENT_PID",
];

pub(super) fn start(shim: &std::path::Path, folder: &Folder) -> anyhow::Result<()> {
    // Taken before the shim exists and handed over as its standard input, the lock has no gap.
    let path = folder.root.join(LOCK_FILE);
    let _ = fs::remove_file(&path);
    let lock = fs::File::create(path)?;
    lock.try_lock()?;
    let mut command = tokio::process::Command::new(shim);
    command
        .arg("run")
        .arg(folder.control())
        .env(MARKER, &folder.name)
        .process_group(0);
    for name in CREDENTIAL_VARIABLES.iter().chain(&NOTEBOOK_VARIABLES) {
        command.env_remove(name);
    }
    // Slurm's variables describe the node's own batch job of one task, and Open MPI and Lightning would keep to that.
    let is_of_batch_job =
        |name: &str| name.starts_with("SLURM_") && !name.starts_with("SLURM_CONF");
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_of_batch_job))
    {
        command.env_remove(name);
    }
    let mut child = command
        .stdin(lock)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot start the shim")?;
    tokio::spawn(async move { child.wait().await });
    Ok(())
}

pub(super) fn shim_is_alive(folder: &Folder) -> bool {
    files::is_locked(&folder.root.join(LOCK_FILE))
}

pub(super) fn shim_pid(folder: &Folder) -> Option<Pid> {
    let mut text = String::new();
    files::open_without_following(&folder.control().join(PID_FILE))
        .ok()?
        .take(32)
        .read_to_string(&mut text)
        .ok()?;
    let pid: i32 = text.strip_suffix('\n')?.parse().ok()?;
    if pid > 0 { Pid::from_raw(pid) } else { None }
}

fn live_shim_pid(folder: &Folder) -> Option<Pid> {
    let pid = shim_pid(folder)?;
    shim_is_alive(folder).then_some(pid)
}

pub(super) fn signal_shim(folder: &Folder, force: bool) -> anyhow::Result<()> {
    match live_shim_pid(folder) {
        Some(pid) => Ok(kill_process(
            pid,
            if force { Signal::KILL } else { Signal::INT },
        )?),
        None => Ok(()),
    }
}

/// Kills whatever is left of an attempt's plain processes, the shim last.
pub(crate) async fn kill_all(folder: &Folder) {
    if !folder.root.join(LOCK_FILE).exists() {
        return;
    }
    let marker = format!("{MARKER}={}", folder.name);
    // A process stuck in the kernel cannot be killed, and must not hold the agent up for ever.
    for _ in 0..500 {
        let shim = live_shim_pid(folder);
        let marker = marker.clone();
        let find = move || {
            let is_marked = |pid: &Pid| {
                usage::read(number(*pid), "environ")
                    .split('\0')
                    .any(|variable| variable == marker)
            };
            let mut pids: Vec<_> = all_pids()
                .filter(is_marked)
                .chain(shim.map(process_tree).unwrap_or_default())
                .collect();
            if pids.iter().any(|pid| Some(*pid) != shim) {
                pids.retain(|pid| Some(*pid) != shim);
            }
            Ok(pids)
        };
        let pids = files::blocking(find).await.unwrap_or_default();
        if pids.is_empty() {
            return;
        }
        for pid in pids {
            let _ = kill_process(pid, Signal::KILL);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub(super) async fn usage(folder: &Folder) -> Option<Usage> {
    let shim = live_shim_pid(folder)?;
    files::blocking(move || Ok(Usage::of(process_tree(shim).into_iter().map(number))))
        .await
        .ok()
}

fn number(pid: Pid) -> u32 {
    pid.as_raw_pid().unsigned_abs()
}

fn all_pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// A process and all its descendants.
fn process_tree(root: Pid) -> Vec<Pid> {
    let descendants = usage::descendants_of(number(root)).into_iter();
    [root]
        .into_iter()
        .chain(descendants.filter_map(|pid| Pid::from_raw(pid as i32)))
        .collect()
}
