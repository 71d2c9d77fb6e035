//! What the shim does within a Dockerfile's `RUN` steps.

use std::{
    ffi::{OsStr, OsString},
    fs,
    io::{self, Write},
    net::TcpStream,
    os::unix::{ffi::OsStrExt, process::parent_id},
    path::Path,
    process::Command,
};

use runyard_shim_protocol::{
    firewall::{CLOSED_ADDRESS, Firewall},
    protocol::BEHIND_FIREWALL,
};

use crate::{processes, seccomp};

/// Prints what the agent hands over for a ticket, which is an address and a password.
pub fn fetch_secret(ticket: &Path) -> io::Result<()> {
    let ticket = fs::read_to_string(ticket)?;
    let (address, password) = ticket.split_once(' ').unwrap_or_default();
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(password.as_bytes())?;
    io::copy(&mut stream, &mut io::stdout())?;
    Ok(())
}

/// With no `command`, it runs the command line of its parent: the step's shell, which calls the shim before anything else.
pub fn run_behind_firewall(rules: &Path, command: &[OsString]) -> io::Result<u8> {
    let reruns_parent = command.is_empty();
    let words = if reruns_parent {
        parent_command_line()?
    } else {
        command.to_vec()
    };
    let firewall = Firewall::decode(&fs::read_to_string(rules)?)?;
    seccomp::enforce(firewall)?;

    let mut step = Command::new(&words[0]);
    step.args(&words[1..]);
    if reruns_parent {
        step.env(BEHIND_FIREWALL, "1");
    }
    let status = step.status()?;

    if let Some(address) = seccomp::last_refused() {
        eprintln!("The step could not connect to {address}: {CLOSED_ADDRESS}.");
    }
    Ok(processes::exit_code(status))
}

fn parent_command_line() -> io::Result<Vec<OsString>> {
    let line = fs::read(format!("/proc/{}/cmdline", parent_id()))?;
    let line = line.strip_suffix(b"\0").unwrap_or(&line);
    let words = line.split(|byte| *byte == 0);
    Ok(words.map(|word| OsStr::from_bytes(word).into()).collect())
}
