//! What the shim does within a Dockerfile's `RUN` steps.

use std::{
    ffi::{OsStr, OsString},
    fs,
    io::{self, Write},
    net::TcpStream,
    os::unix::{
        ffi::OsStrExt,
        process::{ExitStatusExt, parent_id},
    },
    path::Path,
    process::Command,
};

use crate::{
    firewall::{CLOSED_ADDRESS, Firewall},
    protocol::BEHIND_FIREWALL,
    seccomp,
};

/// Prints what the agent hands over for a ticket, which is an address and a password.
pub fn fetch_secret(ticket: &Path) -> io::Result<()> {
    let ticket = fs::read_to_string(ticket)?;
    let (address, password) = ticket.split_once(' ').unwrap_or_default();
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(password.as_bytes())?;
    io::copy(&mut stream, &mut io::stdout()).map(drop)
}

/// With no command, that of the step's shell, which has called the shim before it did anything else.
pub fn run_behind_firewall(rules: &Path, command: &[OsString]) -> io::Result<u8> {
    let mut words = command.to_vec();
    if command.is_empty() {
        let line = fs::read(format!("/proc/{}/cmdline", parent_id()))?;
        let line = line.strip_suffix(b"\0").unwrap_or(&line);
        words = line
            .split(|byte| *byte == 0)
            .map(|word| OsStr::from_bytes(word).into())
            .collect();
    }
    seccomp::enforce(Firewall::decode(&fs::read_to_string(rules)?))?;
    let marker = command.is_empty().then_some((BEHIND_FIREWALL, "1"));
    let status = Command::new(&words[0])
        .args(&words[1..])
        .envs(marker)
        .status()?;
    if let Some(address) = seccomp::last_refused() {
        eprintln!("The step could not connect to {address}: {CLOSED_ADDRESS}.");
    }
    Ok(status
        .code()
        .unwrap_or(128 + status.signal().unwrap_or_default()) as u8)
}
