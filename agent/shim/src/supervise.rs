//! From the command's start until none of its processes is left.

use std::{
    collections::BTreeSet,
    fs, io,
    path::Path,
    time::{Duration, Instant, UNIX_EPOCH},
};

use crate::{
    account,
    children::Children,
    firewall::{self, Firewall},
    limits, open_files, output, processes,
    protocol::{Exit, Launch, OpenFiles, RESERVE_FILE, SERVING_FILE, STOPPING_FILE},
    seccomp,
    sys::{self, Reaped, SIGCHLD, SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM, Signals},
};

/// How often memory and `/dev/shm` are looked at.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
const MAX_WATCH_INTERVAL: Duration = Duration::from_secs(5);
/// Lets something like the `tee` in `cmd > >(tee file)` finish after the command has.
const LINGER: Duration = Duration::from_millis(500);
/// A finished run should not wait long for a server that it left behind.
const MAX_LEFTOVER_GRACE: Duration = Duration::from_secs(5);

pub fn run(control: &Path, launch: &Launch, signals: &Signals) -> io::Result<Exit> {
    sys::become_subreaper()?;
    let confine = || limits::confine_to_cpus(launch.cpu_count, Path::new(&launch.cpu_claims));
    let _cpu_claims = (launch.cpu_count > 0).then(confine).transpose()?;
    let _port_claims = launch
        .ports
        .iter()
        .map(|port| firewall::claim_port(*port))
        .collect::<io::Result<Vec<_>>>()?;
    let _container_claims =
        (!launch.workspace.is_empty()).then(|| firewall::claim_container(&launch.workspace));
    if !launch.firewall.is_empty() {
        seccomp::enforce(Firewall::decode(&launch.firewall))?;
    }
    account::prepare(launch)?;
    let mut children =
        Children::start(control, launch).inspect_err(|_| processes::signal_all(&[SIGKILL]))?;
    let mut exit = wait_for_all(control, &mut children, launch, signals);
    let _ = fs::remove_file(control.join(RESERVE_FILE));
    let mut is_stopped = exit.terminated;
    for copier in children.copiers {
        exit.log_is_cut |= copier.finish(|| {
            is_stopped |= signals
                .wait(Duration::ZERO)
                .is_some_and(|signal| signal != SIGCHLD);
            is_stopped
        });
    }
    exit.log_error = output::write_error().unwrap_or_default().into();
    exit.refused_address = seccomp::last_refused()
        .map(|address| address.to_string())
        .unwrap_or_default();
    Ok(exit)
}

/// How whatever is left is being ended.
struct Ending {
    term_at: Option<Instant>,
    kill_at: Instant,
    /// The command has not done its work, so what it is writing will not be whole.
    is_cut_short: bool,
    unfinished: OpenFiles,
}

impl Ending {
    fn cutting_short(launch: &Launch) -> Self {
        Self {
            is_cut_short: true,
            ..Self::after(Duration::ZERO, Duration::from_secs(launch.grace_seconds))
        }
    }

    /// The delay lets a shell whose child was killed say so.
    fn after_memory_kill(launch: &Launch) -> Self {
        Self {
            is_cut_short: true,
            ..Self::after(LINGER, Duration::from_secs(launch.grace_seconds))
        }
    }

    fn of_leftovers(launch: &Launch) -> Self {
        Self::after(
            LINGER,
            Duration::from_secs(launch.grace_seconds).min(MAX_LEFTOVER_GRACE),
        )
    }

    fn after(delay: Duration, grace: Duration) -> Self {
        let term_at = Instant::now() + delay;
        Self {
            term_at: Some(term_at),
            kill_at: term_at + grace,
            is_cut_short: false,
            unfinished: OpenFiles::default(),
        }
    }

    fn go_on(&mut self, now: Instant, control: &Path, launch: &Launch) {
        let signals = match self.term_at.take_if(|at| *at <= now) {
            Some(_) => {
                let _ = std::fs::File::create_new(Path::new(&launch.watched).join(STOPPING_FILE));
                [SIGTERM, SIGCONT].as_slice()
            }
            None if self.kill_at <= now => &[SIGKILL],
            None => return,
        };
        if self.is_cut_short {
            processes::signal_all(&[SIGSTOP]);
            open_files::note_unfinished(control, launch, &mut self.unfinished);
        }
        processes::signal_all(signals);
    }
}

fn wait_for_all(
    control: &Path,
    children: &mut Children,
    launch: &Launch,
    signals: &Signals,
) -> Exit {
    let (mut exit, mut ending, mut is_serving) = (Exit::default(), None, false);
    let mut next_watch = Instant::now() + WATCH_INTERVAL;
    let mut killed_for_memory = BTreeSet::new();
    let earlier_kills = if launch.contained {
        limits::kernel_memory_kills().unwrap_or(0)
    } else {
        0
    };
    let memory_kills = |own: &BTreeSet<u32>| {
        if launch.contained {
            limits::kernel_memory_kills().map(|kills| kills.saturating_sub(earlier_kills))
        } else {
            Some(own.len() as u64)
        }
    };
    loop {
        if ending.is_none() && !children.is_at_work() {
            if !launch.serves_peers {
                ending = Some(Ending::of_leftovers(launch));
            } else if !is_serving {
                is_serving = fs::write(control.join(SERVING_FILE), "").is_ok();
            }
        }
        match sys::reap() {
            Reaped::Child { pid, code } => {
                // The first failure stands. A server that is stopped once the work is done has not failed.
                let counts = code != 0 && exit.code == 0 && !(is_serving && ending.is_some());
                if let Some(log) = children.note_exit(pid, code).filter(|_| counts) {
                    exit.code = code;
                    exit.failed_log = log;
                    note_failure(&mut exit);
                    ending.get_or_insert(if children.is_empty() {
                        Ending::of_leftovers(launch)
                    } else {
                        Ending::cutting_short(launch)
                    });
                }
                continue;
            }
            Reaped::NoneLeft if ending.is_some() => break,
            Reaped::NoneLeft | Reaped::NoneEnded => {}
        }
        if let Some(signal) = signals
            .wait(WATCH_INTERVAL)
            .filter(|signal| *signal != SIGCHLD && ending.is_none())
        {
            (exit.terminated, exit.from_outside) = (!is_serving, signal != SIGINT);
            ending = Some(if is_serving {
                Ending::of_leftovers(launch)
            } else {
                Ending::cutting_short(launch)
            });
        }
        if let Some(Err(error)) = ending.is_none().then(|| children.serve_requests()) {
            (exit.start_error, ending) = (error.to_string(), Some(Ending::cutting_short(launch)));
        }
        if ending.is_none() {
            children.attend_visitors();
        }
        let now = Instant::now();
        ending
            .iter_mut()
            .for_each(|ending| ending.go_on(now, control, launch));
        if next_watch <= now {
            open_files::answer_if_asked(control, launch);
            exit.shm_was_full |= launch.contained && limits::shm_is_full();
            if launch.memory_limit > 0 {
                killed_for_memory.extend(limits::enforce_memory(launch.memory_limit));
            }
            if ending.is_none()
                && launch.ends_on_memory_kill
                && memory_kills(&killed_for_memory) > Some(0)
            {
                note_failure(&mut exit);
                ending = Some(Ending::after_memory_kill(launch));
            }
            if ending.is_none() && output::write_error().is_some() {
                ending = Some(Ending::cutting_short(launch));
            }
            // On a machine with many processes a look is slow, and looking should stay a small part of the time.
            next_watch = now + (now.elapsed() * 50).clamp(WATCH_INTERVAL, MAX_WATCH_INTERVAL);
        }
    }
    exit.shm_was_full |= launch.contained && limits::shm_is_full();
    exit.memory_kills = memory_kills(&killed_for_memory);
    exit
}

fn note_failure(exit: &mut Exit) {
    if exit.failed_at == 0 {
        exit.failed_at = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
    }
}
