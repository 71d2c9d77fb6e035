//! The shim as a pod's main container. The agent is in another container, so all that passes between them is files.

use std::{
    fs, io,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use crate::{
    processes,
    protocol::{ALIVE_FILE, START_FILE, STOP_FILE, USAGE_FILE},
    sys::{self, SIGINT, SIGTERM, Signals},
    usage::Usage,
};

const START_POLL_INTERVAL: Duration = Duration::from_millis(10);
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(100);
const USAGE_INTERVAL: Duration = Duration::from_millis(500);

pub fn serve(control: &Path, signals: &Signals) -> io::Result<u8> {
    // Locked before it has its name, it never looks like a dead shim's.
    let (partial, alive) = (control.join("alive.partial"), control.join(ALIVE_FILE));
    let lock = fs::File::create(&partial)?;
    lock.lock()?;
    fs::rename(partial, alive)?;
    while !control.join(START_FILE).exists() {
        if signals.wait(START_POLL_INTERVAL) == Some(SIGTERM) {
            return Ok(128 + SIGTERM as u8);
        }
    }
    let folder = control.to_owned();
    thread::spawn(move || stand_in_for_agent(folder));
    let code = crate::run(control, signals)?;
    // Kubernetes ends a sidecar soon after the main container, and the agent may have much to store.
    // After TERM it must not stay, since a kubelet does not shorten a grace period that has begun.
    signals.wait_for_term();
    Ok(code)
}

/// Does what an agent does for itself where it can see the command's processes.
fn stand_in_for_agent(control: PathBuf) {
    let mut next_sample = Instant::now();
    while !control.join(STOP_FILE).exists() {
        if next_sample <= Instant::now() {
            let usage = Usage::of(
                processes::descendants()
                    .into_iter()
                    .chain([std::process::id()]),
            );
            let partial = control.join("usage.partial");
            let _ = fs::write(&partial, usage.encode())
                .and_then(|()| fs::rename(partial, control.join(USAGE_FILE)));
            next_sample = Instant::now() + USAGE_INTERVAL;
        }
        thread::sleep(STOP_POLL_INTERVAL);
    }
    sys::send(std::process::id(), SIGINT);
}
