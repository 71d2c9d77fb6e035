//! The shim as a pod's main container. The agent is in another container, so all that passes between them is files.

use std::{
    fs, io,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use runyard_shim_protocol::{
    protocol::{ALIVE_FILE, START_FILE, STOP_FILE, USAGE_FILE},
    usage::Usage,
};
use rustix::process::Signal;

use crate::{
    processes,
    signals::{self, Signals},
};

const START_POLL_INTERVAL: Duration = Duration::from_millis(10);
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(100);
const USAGE_INTERVAL: Duration = Duration::from_millis(500);

pub fn serve(control: &Path, signals: &Signals) -> io::Result<u8> {
    // The file is locked before it gets its name, so that it never looks like a dead shim's.
    let partial = control.join("alive.partial");
    let lock = fs::File::create(&partial)?;
    lock.lock()?;
    fs::rename(partial, control.join(ALIVE_FILE))?;

    while !control.join(START_FILE).exists() {
        if signals.wait(START_POLL_INTERVAL) == Some(Signal::TERM) {
            return Ok(128 + Signal::TERM.as_raw() as u8);
        }
    }

    let folder = control.to_owned();
    thread::spawn(move || report_usage_until_stopped(folder));
    let code = crate::run(control, signals)?;

    // Kubernetes ends a sidecar soon after the main container, and the agent may have much to store.
    // After TERM the shim must not stay, since a kubelet does not shorten a grace period that has begun.
    signals.wait_for_term();
    Ok(code)
}

/// The agent cannot see or signal the command's processes, so the shim samples them, and signals itself when told to stop.
fn report_usage_until_stopped(control: PathBuf) {
    let mut next_sample = Instant::now();
    while !control.join(STOP_FILE).exists() {
        if next_sample <= Instant::now() {
            let _ = write_usage(&control);
            next_sample = Instant::now() + USAGE_INTERVAL;
        }
        thread::sleep(STOP_POLL_INTERVAL);
    }
    signals::send_to_self(Signal::INT);
}

fn write_usage(control: &Path) -> io::Result<()> {
    let mut pids = processes::descendants();
    pids.push(std::process::id());
    let partial = control.join("usage.partial");
    fs::write(&partial, Usage::of(pids).encode())?;
    fs::rename(partial, control.join(USAGE_FILE))
}
