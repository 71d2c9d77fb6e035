//! The shim's descendants, found through `/proc`, so that `setsid` hides none.

use std::{collections::BTreeMap, ffi::c_int, fs};

use crate::{sys, usage};

pub fn descendants() -> Vec<u32> {
    let mut children = BTreeMap::<u32, Vec<u32>>::new();
    let pids =
        fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for pid in pids {
        if let Some(parent) = parent_of(pid) {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut found = children.remove(&std::process::id()).unwrap_or_default();
    let mut next = 0;
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    found
}

fn parent_of(pid: u32) -> Option<u32> {
    usage::stat(pid).get(1)?.parse().ok()
}

pub fn signal_all(signals: &[c_int]) {
    for pid in descendants() {
        signals.iter().for_each(|signal| sys::send(pid, *signal));
    }
}
