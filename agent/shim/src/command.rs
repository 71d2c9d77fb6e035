//! The command line and the environment that the user's script gets.

use std::{
    env, fs, io,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::{protocol::Launch, sys};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Packages set variables such as `JAVA_HOME` in these. The script then gets a shell of its own, so that its
/// line numbers and errors are not mixed up with this.
const ACTIVATE: &str = r#"for hook in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ -f "$hook" ] && . "$hook"; done; exec "$@""#;

/// The job's own variables override `beneath`.
pub fn prepare(
    control: &Path,
    launch: &Launch,
    script: &str,
    beneath: &[(String, String)],
) -> io::Result<Command> {
    let inherited = env::var("PATH").unwrap_or(DEFAULT_PATH.into());
    let (mut command, shell) = match (script, &launch.arguments[..]) {
        ("", [program, arguments @ ..]) if launch.prefix.is_empty() => {
            let mut command = Command::new(program);
            command.args(arguments);
            (command, None)
        }
        _ => find_shell(&inherited).map(|shell| (Command::new(&shell), Some(shell)))?,
    };
    if !launch.prefix.is_empty() && !launch.contained {
        // The node's own Python packages would shadow the environment's.
        command
            .env_remove("PYTHONPATH")
            .env_remove("PYTHONHOME")
            .env("PYTHONNOUSERSITE", "1");
    }
    command.envs(
        beneath
            .iter()
            .chain(&launch.variables)
            .map(|(name, value)| (name, value)),
    );
    if !launch.python_path.is_empty() {
        let given = command
            .get_envs()
            .find(|(name, _)| *name == "PYTHONPATH")
            .map(|(_, value)| value.map(Into::into));
        let mut folders = given
            .unwrap_or_else(|| env::var_os("PYTHONPATH"))
            .unwrap_or_default();
        folders.push(if folders.is_empty() { "" } else { ":" });
        folders.push(&launch.python_path);
        command.env("PYTHONPATH", folders);
    }
    let path = launch
        .variables
        .iter()
        .rfind(|(name, _)| name == "PATH")
        .map_or(&inherited, |(_, path)| path);
    let path = if launch.tools.is_empty() {
        path.clone()
    } else {
        format!("{path}:{}", launch.tools)
    };
    if launch.prefix.is_empty() {
        command.env("PATH", path);
    } else {
        command
            .env("PATH", format!("{}/bin:{path}", launch.prefix))
            .env("CONDA_PREFIX", &launch.prefix);
    }
    if let Some(shell) = shell {
        if !launch.prefix.is_empty()
            && Path::new(&launch.prefix)
                .join("etc/conda/activate.d")
                .is_dir()
        {
            command.args(["-c", ACTIVATE, "activate"]).arg(&shell);
        }
        let script = if script.is_empty() {
            r#"exec "$@""#
        } else {
            script
        };
        command
            .arg("-c")
            .arg(script)
            .arg(shell.file_name().unwrap_or_default())
            .args(&launch.arguments);
    }
    // In a group of its own, a script's `kill 0` does not reach the shim.
    command
        .current_dir(&launch.folder)
        .env("PWD", &launch.folder)
        .stdin(Stdio::null())
        .process_group(0);
    if launch.as_owner && sys::is_root() {
        let owner = fs::metadata(control)?;
        command.uid(owner.uid()).gid(owner.gid());
    }
    sys::run_as(&mut command, &launch.account);
    sys::unblock_signals_in(&mut command);
    Ok(command)
}

/// The shim's own program, by a path with no space in it.
pub fn own_path(launch: &Launch) -> io::Result<String> {
    Ok(if launch.contained {
        env::current_exe()?.display().to_string()
    } else {
        format!("/proc/{}/exe", std::process::id())
    })
}

pub fn find_shell(path: &str) -> io::Result<PathBuf> {
    let folders = || path.split(':').chain(["/bin"]);
    let mut candidates = ["bash", "sh"]
        .into_iter()
        .flat_map(|shell| folders().map(move |folder| Path::new(folder).join(shell)));
    let shell = candidates.find(|candidate| candidate.is_absolute() && candidate.is_file());
    shell.ok_or_else(|| {
        io::Error::other("there is no bash or sh to run it; use an image that has a shell")
    })
}
