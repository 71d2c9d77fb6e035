//! The small static program that every command runs under, as PID 1 of its container or as a subreaper.
//!
//! It copies the command's output to a file, passes on a request to stop, ends every descendant, and records how
//! the command ended. It needs nothing from the agent, which is why a dead agent harms no run.

mod command;
// The agent compiles this file too, and each side uses half of it.
#[allow(dead_code)]
mod handoff;
mod limits;
mod output;
mod ownership;
mod processes;
mod relay;
mod supervise;
mod sys;

use std::{
    env, fs,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::Path,
    process::ExitCode,
};

use crate::handoff::{Exit, Launch};

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let result = match &arguments[..] {
        [mode, control] if mode == "run" => run(Path::new(control)),
        [mode, folder] if mode == "reclaim" => ownership::reclaim(Path::new(folder)).map(|()| 0),
        _ => Err(io::Error::other("usage: shim run CONTROL_FOLDER | shim reclaim FOLDER")),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        eprintln!("runyard shim: {error}");
        handoff::SHIM_FAILED
    }))
}

fn run(control: &Path) -> io::Result<u8> {
    let signals = sys::Signals::block()?;
    fs::write(control.join(handoff::PID_FILE), format!("{}\n", std::process::id()))?;
    // Its space is taken now, so that a job which fills the disk does not lose its exit status.
    let partial = control.join("exit.partial");
    let mut exit_file = fs::File::create(&partial)?;
    exit_file.write_all(&[0; 4096])?;
    let launch = Launch::decode(&fs::read_to_string(control.join(handoff::LAUNCH_FILE))?);
    let exit = supervise::run(control, &launch, &signals).unwrap_or_else(|error| Exit {
        code: 127,
        start_error: error.to_string(),
        ..Exit::default()
    });
    if !launch.reclaim.is_empty() {
        // The agent has another way, and the exit status matters more.
        let _ = ownership::reclaim(Path::new(&launch.reclaim));
    }
    exit_file.write_all_at(exit.encode().as_bytes(), 0)?;
    // The rename makes it appear whole.
    fs::rename(partial, control.join(handoff::EXIT_FILE))?;
    Ok(exit.code as u8)
}
