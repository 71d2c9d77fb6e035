//! The files through which the agent and the shim talk.

mod exit;
mod launch;
mod open_files;
mod records;

pub use self::{
    exit::Exit,
    launch::{Launch, Process},
    open_files::{OpenFile, OpenFiles},
};

pub const LAUNCH_FILE: &str = "launch";
pub const PID_FILE: &str = "pid";
pub const LOG_FILE: &str = "log";
pub const MPI_LOG_FILE: &str = "log-mpi";
/// Exists once the node's own work is done, and what still runs serves other nodes.
pub const SERVING_FILE: &str = "serving";
/// Created in the job's folder before TERM. A script that traps TERM can then save its work, although its `sleep` has failed.
pub const STOPPING_FILE: &str = "stopping";
/// The agent asks which files are being written. The shim lets it read the outputs, writes the answer, and then removes
/// the question.
pub const QUESTION_FILE: &str = "question";
pub const ANSWER_FILE: &str = "answer";
/// The files that were being written when the shim sent TERM or KILL.
pub const UNFINISHED_FILE: &str = "unfinished";
pub const EXIT_FILE: &str = "exit";
pub const RESERVE_FILE: &str = "reserve";
pub const TRACKING_SOCKET: &str = "tracking.sock";
/// The shim listens here. A caller sends a port in two bytes, or 0 for a shell, and gets one byte: 0 on success.
pub const CONTROL_SOCKET: &str = "door.sock";
/// In a pod the shim starts before the command is ready, and keeps this file locked while it lives.
pub const ALIVE_FILE: &str = "alive";
/// In a pod, the agent creates this file to start the command.
pub const START_FILE: &str = "start";
/// In a pod, the agent creates this file to stop the command.
pub const STOP_FILE: &str = "stop";
/// In a pod, the shim keeps the command's usage in this file.
pub const USAGE_FILE: &str = "usage";
/// A variable that says where shells start, if not in the command's folder.
pub const SHELL_FOLDER: &str = "RUNYARD_SHELL_FOLDER";
/// A variable that tells the shell of a Dockerfile's step that it already runs behind the firewall.
pub const BEHIND_FIREWALL: &str = "RUNYARD_BEHIND_FIREWALL";
/// The shim's own exit code when it could not use these files.
pub const SHIM_FAILED: u8 = 125;

/// The name of a process's log, by its index in [`Launch::processes`].
pub fn log_file(index: usize) -> String {
    if index == 0 {
        LOG_FILE.into()
    } else {
        format!("{LOG_FILE}-{index}")
    }
}
