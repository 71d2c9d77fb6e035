//! The shim's descendants, found through `/proc`, so that `setsid` hides none.

use std::ffi::c_int;

use crate::{sys, usage};

pub fn descendants() -> Vec<u32> {
    usage::descendants_of(std::process::id())
}

pub fn signal_all(signals: &[c_int]) {
    for pid in descendants() {
        signals.iter().for_each(|signal| sys::send(pid, *signal));
    }
}
