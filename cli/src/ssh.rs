//! Running a script on another machine with the user's own `ssh`, and so with their keys, agent, jump hosts and known hosts.

use std::process::{Output, Stdio};

use runyard_proto::SshHost;
use runyard_text as text;
use tokio::{io::AsyncWriteExt, process::Command};

use crate::{
    error::{bad_input, refused},
    terminal,
};

/// What `ssh` exits with when it is at fault, and not the script.
const SSH_FAILED: i32 = 255;

/// Returns the script's standard output. On standard input, the script is in no process list.
pub async fn run(host: &SshHost, script: &str) -> anyhow::Result<String> {
    let SshHost {
        destination,
        port,
        identity_file,
        ..
    } = host;
    runyard_spec::names::ssh_destination(destination)
        .map_err(|rule| bad_input(rule, "give a port with `--ssh-port`"))?;

    let mut command = Command::new("ssh");
    command.args([
        "-T",
        "-o",
        "ConnectTimeout=20",
        "-o",
        "ServerAliveInterval=15",
    ]);
    if *port > 0 {
        command.arg(format!("-p{port}"));
    }
    if !identity_file.is_empty() {
        command.arg(format!("-i{identity_file}"));
    }
    command
        .args(["--", destination, "sh"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());

    let mut child = command.kill_on_drop(true).spawn().map_err(|error| {
        refused(
            format!("cannot run ssh: {error}"),
            "install OpenSSH's client",
        )
    })?;
    if let Some(mut stdin) = child.stdin.take() {
        // If the script is not read, the exit status says why.
        let _ = stdin.write_all(script.as_bytes()).await;
    }
    let output = child.wait_with_output().await?;
    read_result(destination, &output)
}

fn read_result(destination: &str, output: &Output) -> anyhow::Result<String> {
    let stderr = text::printable(&String::from_utf8_lossy(&output.stderr));
    let marked = |mark: &'static str| {
        stderr
            .lines()
            .filter_map(move |line| line.strip_prefix(mark))
    };
    for warning in marked("warning: ") {
        terminal::warn(format!("{destination}: {warning}"));
    }
    let last_line = stderr
        .lines()
        .rfind(|line| !line.trim().is_empty())
        .unwrap_or("it said nothing");
    match output.status.code() {
        Some(0) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Some(SSH_FAILED) | None => Err(refused(
            format!("{destination}: connecting over SSH: {last_line}"),
            ConnectFailure::classify(last_line).remedy(destination),
        )),
        Some(_) => {
            let hint = marked("hint: ")
                .next_back()
                .unwrap_or("`runyard doctor` on that machine checks it");
            let cause = marked("error: ").next_back().unwrap_or(last_line);
            Err(refused(format!("{destination}: {cause}"), hint))
        }
    }
}

/// Why `ssh` could not connect.
#[derive(Clone, Copy)]
enum ConnectFailure {
    UntrustedHostKey,
    AuthenticationRefused,
    Other,
}

impl ConnectFailure {
    /// `ssh` has one exit status for all of these, so only its message tells them apart.
    fn classify(message: &str) -> Self {
        if message.contains("Host key verification") {
            Self::UntrustedHostKey
        } else if message.contains("Permission denied") {
            Self::AuthenticationRefused
        } else {
            Self::Other
        }
    }

    fn remedy(self, destination: &str) -> String {
        match self {
            Self::UntrustedHostKey => {
                format!("run `ssh {destination}` once, and check the key that it shows")
            }
            Self::AuthenticationRefused => format!(
                "add your key with `ssh-copy-id {destination}`, or name one with `--ssh-private-key-file`"
            ),
            Self::Other => format!(
                "`ssh {destination}` must work from here; ports and jump hosts can go in ~/.ssh/config"
            ),
        }
    }
}
