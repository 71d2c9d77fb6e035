//! The shim's descendants, found through `/proc`, so that `setsid` hides none.

use std::{io, os::unix::process::ExitStatusExt, process::ExitStatus};

use runyard_shim_protocol::usage;
use rustix::process::{Signal, WaitOptions, getpid, set_child_subreaper, wait};

use crate::signals;

/// Orphans then become the shim's children, so that none escapes it.
pub fn become_subreaper() -> io::Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

pub fn descendants() -> Vec<u32> {
    usage::descendants_of(std::process::id())
}

pub fn signal_all(sequence: &[Signal]) {
    for pid in descendants() {
        for signal in sequence {
            signals::send(pid, *signal);
        }
    }
}

pub enum Reaped {
    Child { pid: u32, code: i32 },
    NoneEnded,
    NoneLeft,
}

/// Never blocks.
pub fn reap() -> Reaped {
    match wait(WaitOptions::NOHANG) {
        Ok(Some((pid, status))) => Reaped::Child {
            pid: pid.as_raw_pid() as u32,
            code: exit_code(ExitStatus::from_raw(status.as_raw())).into(),
        },
        Ok(None) => Reaped::NoneEnded,
        Err(_) => Reaped::NoneLeft,
    }
}

/// 128+N for signal N, as in a shell.
pub fn exit_code(status: ExitStatus) -> u8 {
    let code_of_signal = 128 + status.signal().unwrap_or_default();
    status.code().unwrap_or(code_of_signal) as u8
}
