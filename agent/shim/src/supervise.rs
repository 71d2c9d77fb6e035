//! From the command's start until none of its processes is left.

use std::{
    collections::BTreeSet,
    fs, io,
    path::Path,
    time::{Duration, Instant},
};

use crate::{
    command,
    handoff::{Exit, LOG_FILE, Launch},
    limits,
    output::Copier,
    processes, relay,
    sys::{self, Reaped, SIGCHLD, SIGCONT, SIGKILL, SIGTERM, Signals},
};

/// How often memory and `/dev/shm` are looked at.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// Lets something like the `tee` in `cmd > >(tee file)` finish after the command has.
const LINGER: Duration = Duration::from_millis(500);
/// A finished run should not wait long for a server that it left behind.
const LONGEST_LEFTOVER_GRACE: Duration = Duration::from_secs(5);

pub fn run(control: &Path, launch: &Launch, signals: &Signals) -> io::Result<Exit> {
    sys::become_subreaper()?;
    let confine = || limits::confine_to_cpus(launch.cpu_count, Path::new(&launch.cpu_claims));
    let _cpu_claims = (launch.cpu_count > 0).then(confine).transpose()?;
    let mut command = command::prepare(control, launch)?;
    if launch.tracking {
        command.env("MLFLOW_TRACKING_URI", format!("http://127.0.0.1:{}", relay::start(control)?));
    }
    let (copier, pipe) = Copier::start(&control.join(LOG_FILE))?;
    let main = command.stdout(pipe.try_clone()?).stderr(pipe).spawn()?.id();
    // It holds this end of the pipe, which would then never close.
    drop(command);
    // Where memory runs out, the kernel should choose the job and not the shim or the agent.
    let _ = fs::write(format!("/proc/{main}/oom_score_adj"), "500");
    let exit = wait_for_all(main, launch, signals);
    copier.finish();
    Ok(exit)
}

fn wait_for_all(main: u32, launch: &Launch, signals: &Signals) -> Exit {
    let grace = Duration::from_secs(launch.grace_seconds);
    let (mut exit, mut main_ended) = (Exit::default(), false);
    let (mut term_at, mut kill_at) = (None, None);
    let mut next_watch = Instant::now() + WATCH_INTERVAL;
    let mut killed_for_memory = BTreeSet::new();
    loop {
        match sys::reap() {
            Reaped::Child { pid, code } if pid == main && !main_ended => {
                (exit.code, main_ended) = (code, true);
                term_at = Some(Instant::now() + LINGER).filter(|_| !exit.terminated);
                continue;
            }
            Reaped::Child { .. } => continue,
            Reaped::NoneLeft => break,
            Reaped::NoneEnded => {}
        }
        if signals.wait(WATCH_INTERVAL).is_some_and(|signal| signal != SIGCHLD) && !main_ended && !exit.terminated {
            exit.terminated = true;
            term_at = Some(Instant::now());
        }
        let now = Instant::now();
        if term_at.take_if(|at| *at <= now).is_some() {
            processes::signal_all(&[SIGTERM, SIGCONT]);
            kill_at = Some(now + if exit.terminated { grace } else { grace.min(LONGEST_LEFTOVER_GRACE) });
        } else if kill_at.is_some_and(|at| at <= now) {
            processes::signal_all(&[SIGKILL]);
        }
        if next_watch <= now {
            exit.shm_was_full |= launch.contained && limits::shm_is_full();
            if launch.memory_limit > 0 {
                killed_for_memory.extend(limits::enforce_memory(launch.memory_limit));
            }
            // On a machine with many processes a look is slow, and looking should stay a small part of the time.
            next_watch = now + WATCH_INTERVAL.max(now.elapsed() * 50);
        }
    }
    exit.shm_was_full |= launch.contained && limits::shm_is_full();
    exit.memory_kills =
        if launch.contained { limits::kernel_memory_kills() } else { Some(killed_for_memory.len() as u64) };
    exit
}
