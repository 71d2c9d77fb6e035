//! Pseudo-terminals, for shells.

use std::{fs::File, io, os::unix::process::CommandExt, process::Command};

use rustix::{
    fs::{Mode, OFlags},
    process::{ioctl_tiocsctty, setsid},
    pty::{ptsname, unlockpt},
    stdio::stdin,
    termios::{Winsize, tcsetwinsize},
};

/// Returns the master end, which the shim keeps, and the slave end, which the shell gets.
pub fn open() -> io::Result<(File, File)> {
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let master = rustix::fs::open("/dev/ptmx", flags, Mode::empty())?;
    unlockpt(&master)?;
    let slave_path = ptsname(&master, Vec::new())?;
    let slave = rustix::fs::open(slave_path, flags, Mode::empty())?;
    Ok((master.into(), slave.into()))
}

/// Does nothing to a pipe.
pub fn resize(terminal: &File, rows: u16, columns: u16) {
    let size = Winsize {
        ws_row: rows,
        ws_col: columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let _ = tcsetwinsize(terminal, size);
}

/// The command leads a new session. If its standard input is a terminal, that becomes the controlling terminal.
#[allow(unsafe_code)]
pub fn lead_session(command: &mut Command) {
    let start_session = || {
        setsid()?;
        let _ = ioctl_tiocsctty(stdin());
        Ok(())
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(start_session) };
}
