//! Acting as the command's user. An `account` is a uid, a gid and further groups, or empty for the shim's own user.
#![allow(unsafe_code)]

use std::{os::unix::process::CommandExt, process::Command};

use rustix::thread::{
    Gid, Uid, set_no_new_privs, set_thread_gid, set_thread_groups, set_thread_uid,
};

/// The command cannot become root again, not even through `sudo`.
pub fn run_as(command: &mut Command, account: &[u32]) {
    let [uid, gid, ..] = *account else { return };
    let groups: Vec<_> = account[1..].iter().copied().map(Gid::from_raw).collect();
    // Only the calling thread survives exec, so its ids become the process's.
    let switch_user = move || {
        set_thread_groups(&groups)?;
        set_thread_gid(Gid::from_raw(gid))?;
        set_thread_uid(Uid::from_raw(uid))?;
        set_no_new_privs(true)?;
        Ok(())
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(switch_user) };
}

/// Runs `action` with that user's access to files, on this thread alone.
/// In a container, root may not see the open files of another user's processes, but that user may.
pub fn with_file_access_of<T>(account: &[u32], action: impl FnOnce() -> T) -> T {
    let [uid, gid, ..] = *account else {
        return action();
    };
    let own_gid = set_fs_gid(gid);
    let own_uid = set_fs_uid(uid);
    let result = action();
    set_fs_uid(own_uid);
    set_fs_gid(own_gid);
    result
}

/// Returns the previous id.
fn set_fs_uid(uid: u32) -> u32 {
    // SAFETY: the call takes an integer, and touches no memory.
    unsafe { libc::setfsuid(uid) as u32 }
}

/// Returns the previous id.
fn set_fs_gid(gid: u32) -> u32 {
    // SAFETY: the call takes an integer, and touches no memory.
    unsafe { libc::setfsgid(gid) as u32 }
}
