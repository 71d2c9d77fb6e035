//! Sending signals, and waiting for them. rustix has no signal masks, so those come from libc.
#![allow(unsafe_code)]

use std::{
    cell::Cell, io, mem::MaybeUninit, os::unix::process::CommandExt, process::Command, ptr,
    time::Duration,
};

use rustix::process::{Pid, Signal, getpid, kill_process, kill_process_group};

/// The signals that the shim waits for. Blocking them is also what lets PID 1 receive them at all.
pub struct Signals {
    set: libc::sigset_t,
    has_had_term: Cell<bool>,
}

impl Signals {
    /// Must come before any thread is started.
    pub fn block() -> io::Result<Self> {
        let set = signal_set(&[Signal::HUP, Signal::INT, Signal::TERM, Signal::CHILD]);
        change_mask(libc::SIG_BLOCK, &set)?;
        Ok(Self {
            set,
            has_had_term: Cell::new(false),
        })
    }

    /// `None` if the time passes first.
    pub fn wait(&self, timeout: Duration) -> Option<Signal> {
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos() as _,
        };
        // SAFETY: the set and the timeout are references, and the pointer for the signal's details may be null.
        let number = unsafe { libc::sigtimedwait(&self.set, ptr::null_mut(), &timeout) };
        let signal = Signal::from_named_raw(number)?;
        if signal == Signal::TERM {
            self.has_had_term.set(true);
        }
        Some(signal)
    }

    /// Returns at once if an earlier wait has seen TERM.
    pub fn wait_for_term(&self) {
        while !self.has_had_term.get() {
            self.wait(Duration::from_secs(3600));
        }
    }
}

/// A child would otherwise inherit the shim's mask, and never see TERM.
pub fn unblock_in(command: &mut Command) {
    let empty = signal_set(&[]);
    // SAFETY: sigprocmask may be called between fork and exec, and the closure allocates nothing.
    unsafe { command.pre_exec(move || change_mask(libc::SIG_SETMASK, &empty)) };
}

fn signal_set(signals: &[Signal]) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: the pointer is to a whole sigset_t, which holds only integers and so is valid when zeroed.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal.as_raw());
        }
        set.assume_init()
    }
}

fn change_mask(how: libc::c_int, set: &libc::sigset_t) -> io::Result<()> {
    // SAFETY: the set is a reference, and the pointer for the old mask may be null.
    if unsafe { libc::sigprocmask(how, set, ptr::null_mut()) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// It is no error if the process has ended.
pub fn send(pid: u32, signal: Signal) {
    if let Some(pid) = Pid::from_raw(pid as i32) {
        let _ = kill_process(pid, signal);
    }
}

pub fn send_to_group(leader: u32, signal: Signal) {
    if let Some(leader) = Pid::from_raw(leader as i32) {
        let _ = kill_process_group(leader, signal);
    }
}

/// How another thread wakes the main one from [`Signals::wait`].
pub fn send_to_self(signal: Signal) {
    let _ = kill_process(getpid(), signal);
}
