//! The command line and the environment that the user's script gets.

use std::{
    env, fs, io,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::{handoff::Launch, sys};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Packages set variables such as `JAVA_HOME` in these. The script then gets a shell of its own, so that its
/// line numbers and errors are not mixed up with this.
const ACTIVATE: &str =
    r#"for hook in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ -f "$hook" ] && . "$hook"; done; exec "$@""#;

pub fn prepare(control: &Path, launch: &Launch) -> io::Result<Command> {
    let inherited = env::var("PATH").unwrap_or(DEFAULT_PATH.into());
    let shell = find_shell(&inherited)?;
    let mut command = Command::new(&shell);
    if !launch.prefix.is_empty() && !launch.contained {
        // The node's own Python packages would shadow the environment's.
        command.env_remove("PYTHONPATH").env_remove("PYTHONHOME").env("PYTHONNOUSERSITE", "1");
    }
    command.envs(launch.variables.iter().map(|(name, value)| (name, value)));
    let path = launch.variables.iter().rfind(|(name, _)| name == "PATH").map_or(&inherited, |(_, path)| path);
    if launch.prefix.is_empty() {
        command.env("PATH", path);
    } else {
        command.env("PATH", format!("{}/bin:{path}", launch.prefix)).env("CONDA_PREFIX", &launch.prefix);
        if Path::new(&launch.prefix).join("etc/conda/activate.d").is_dir() {
            command.args(["-c", ACTIVATE, "activate"]).arg(&shell);
        }
    }
    command.arg("-c").arg(&launch.script).arg(shell.file_name().unwrap_or_default()).args(&launch.arguments);
    // In a group of its own, a script's `kill 0` does not reach the shim.
    command.current_dir(&launch.folder).env("PWD", &launch.folder).stdin(Stdio::null()).process_group(0);
    if launch.as_owner && sys::is_root() {
        let owner = fs::metadata(control)?;
        command.uid(owner.uid()).gid(owner.gid());
    }
    sys::unblock_signals_in(&mut command);
    Ok(command)
}

fn find_shell(path: &str) -> io::Result<PathBuf> {
    let folders = || path.split(':').chain(["/bin"]);
    let mut candidates =
        ["bash", "sh"].into_iter().flat_map(|shell| folders().map(move |folder| Path::new(folder).join(shell)));
    let shell = candidates.find(|candidate| candidate.is_absolute() && candidate.is_file());
    shell.ok_or_else(|| io::Error::other("there is no bash or sh to run it; use an image that has a shell"))
}
