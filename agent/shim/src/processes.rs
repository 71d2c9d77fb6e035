//! The shim's descendants, found through `/proc`, so that `setsid` hides none.

use std::{ffi::c_int, os::unix::process::ExitStatusExt, process::ExitStatus};

use crate::{sys, usage};

pub fn descendants() -> Vec<u32> {
    usage::descendants_of(std::process::id())
}

pub fn signal_all(signals: &[c_int]) {
    for pid in descendants() {
        for signal in signals {
            sys::send(pid, *signal);
        }
    }
}

/// 128+N for signal N, as in a shell.
pub fn exit_code(status: ExitStatus) -> u8 {
    let code_of_signal = 128 + status.signal().unwrap_or_default();
    status.code().unwrap_or(code_of_signal) as u8
}
