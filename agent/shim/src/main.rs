//! The small static program that every command runs under, as PID 1 of its container or as a subreaper.
//!
//! It copies the command's output to a file, passes on a request to stop, ends every descendant, and records how
//! the command ended. It needs nothing from the agent, which is why a dead agent harms no run.

mod account;
mod build_step;
mod children;
mod command;
mod control_socket;
mod exec_shell;
#[allow(dead_code)]
mod firewall;
mod listeners;
// The agent compiles this file too, and each side uses half of it.
mod limits;
mod links;
mod mask;
mod mpi;
mod open_files;
mod output;
mod ownership;
mod pod;
mod processes;
#[allow(dead_code)]
mod protocol;
mod relay;
mod seccomp;
mod share;
#[path = "../../../proto/src/shell.rs"]
mod shell;
mod sockets;
mod supervise;
mod sys;
#[allow(dead_code)]
mod usage;

use std::{
    env, fs,
    io::{self, Write},
    os::unix::{
        fs::{FileExt, MetadataExt},
        process::CommandExt,
    },
    path::Path,
    process::{Command, ExitCode},
};

use crate::{
    protocol::{Exit, Launch},
    sys::Signals,
};

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let result = match &arguments[..] {
        [mode, control] if mode == "run" => {
            Signals::block().and_then(|signals| run(control.as_ref(), &signals))
        }
        [mode, control] if mode == "pod" => {
            Signals::block().and_then(|signals| pod::serve(control.as_ref(), &signals))
        }
        [mode, folder] if mode == "reclaim" => ownership::reclaim(Path::new(folder)).map(|()| 0),
        [mode, folders @ ..] if mode == "create" => folders
            .iter()
            .try_for_each(|it| account::create_folder(it.as_ref()))
            .map(|()| 0),
        [mode, folder, program, arguments @ ..] if mode == "as-owner-of" => {
            let owner = fs::metadata(folder);
            owner.and_then(|it| {
                Err(Command::new(program)
                    .args(arguments)
                    .uid(it.uid())
                    .gid(it.gid())
                    .exec())
            })
        }
        [mode, step, path, other, detail, account @ ..] if mode == "share" => {
            share::run([step, path, other, detail], account).map(|()| 0)
        }
        [mode, rules, command @ ..] if mode == "behind" => {
            build_step::run_behind_firewall(rules.as_ref(), command)
        }
        [mode, ticket] if mode == "redeem" => {
            build_step::fetch_secret(Path::new(ticket)).map(|()| 0)
        }
        [mode, arguments @ ..] if mode == "mpi-launch" => mpi::launch_daemon(arguments),
        [mode] if mode == "mpi-process" => mpi::stand_in_for_process(),
        [mode] if mode == "attend" => exec_shell::exec_shell().map(|()| 0),
        _ => Err(io::Error::other(
            "usage: shim run|pod CONTROL_FOLDER | reclaim FOLDER | create FOLDER... | as-owner-of FOLDER COMMAND... | redeem TICKET \
             | behind FIREWALL [COMMAND...] | share STEP PATH OTHER DETAIL [UID GID...] | mpi-launch HOST COMMAND... \
             | mpi-process | attend",
        )),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        eprintln!("runyard shim: {error}");
        protocol::SHIM_FAILED
    }))
}

fn run(control: &Path, signals: &Signals) -> io::Result<u8> {
    // Whoever starts the container a second time must not run the command a second time.
    let mut pid_file = fs::File::create_new(control.join(protocol::PID_FILE))?;
    pid_file.write_all(format!("{}\n", std::process::id()).as_bytes())?;
    // Its space is taken now, so that a job which fills the disk does not lose its exit status.
    let partial = control.join("exit.partial");
    let mut exit_file = fs::File::create(&partial)?;
    exit_file.write_all(&[0; 4096])?;
    let launch = Launch::decode(&fs::read_to_string(control.join(protocol::LAUNCH_FILE))?);
    sys::allow_many_files();
    let exit = supervise::run(control, &launch, signals).unwrap_or_else(|error| Exit {
        code: 127,
        start_error: error.to_string(),
        ..Exit::default()
    });
    links::replace_with_copies(&launch);
    if !launch.reclaim.is_empty() {
        // The agent has another way, and the exit status matters more.
        let _ = ownership::reclaim(Path::new(&launch.reclaim));
    }
    exit_file.write_all_at(exit.encode().as_bytes(), 0)?;
    // The rename makes it appear whole.
    fs::rename(partial, control.join(protocol::EXIT_FILE))?;
    Ok(exit.code as u8)
}
