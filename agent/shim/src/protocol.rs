//! The files through which the agent and the shim talk.
//!
//! Both formats are `key=value` records that end in NUL. Unknown keys are ignored, because a shim that is still
//! running may be older than the agent that adopts it.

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
pub const DOOR_SOCKET: &str = "door.sock";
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

/// Paths are as the shim sees them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Launch {
    pub script: String,
    /// `$1` and on. With no script, a program and its arguments.
    pub arguments: Vec<String>,
    pub folder: String,
    pub variables: Vec<(String, String)>,
    /// An environment to activate.
    pub prefix: String,
    /// A folder for the end of `PATH`.
    pub tools: String,
    /// Scripts that run beside the command. They have no log, and how they end does not count.
    pub helpers: Vec<String>,
    /// Goes at the end of `PYTHONPATH`, which may be the image's.
    pub python_path: String,
    pub grace_seconds: u64,
    /// Relay a loopback port to the tracking socket, and give it to the command as `MLFLOW_TRACKING_URI`.
    pub tracking: bool,
    /// `/dev/shm` and the control group are the command's own.
    pub contained: bool,
    /// Run the command as the owner of the control folder.
    pub as_owner: bool,
    /// Run the command as this user, who gets what is in `reclaim`: a uid, a gid, and further groups.
    pub account: Vec<u32>,
    /// Folders that become that user's, without what they hold.
    pub handed_over: Vec<String>,
    /// The ports that the command listens on through Runyard, which are then closed to other commands.
    pub ports: Vec<u16>,
    /// An encoded `Firewall`. If empty, the command may connect to anything.
    pub firewall: String,
    /// Identifies the workspace that the container belongs to. Empty for a plain process.
    pub workspace: String,
    /// Secrets to mask in the log.
    pub hidden: Vec<String>,
    /// At the end, everything in this folder is given to the folder's owner.
    pub reclaim: String,
    /// Limits for the shim to enforce, where no container does. 0 means none.
    pub memory_limit: u64,
    pub cpu_count: u64,
    /// A folder in which the shims of a machine claim CPUs.
    pub cpu_claims: String,
    /// The folder whose files may be asked about.
    pub watched: String,
    /// The folders in `watched` that are kept with the run.
    pub outputs: Vec<String>,
    /// The folder that holds the inputs.
    pub inputs: String,
    /// The command is ended as soon as one of its processes is killed for lack of memory.
    pub ends_on_memory_kill: bool,
    /// Empty means a single process.
    pub processes: Vec<Process>,
    /// Other nodes need this node until they have ended.
    pub serves_peers: bool,
    /// If not empty, the processes start when MPI asks for them at this address, with this key.
    pub mpi_address: String,
    pub mpi_key: String,
    /// The script that runs `mpirun`. Empty on the other nodes.
    pub mpi_script: String,
}

/// One of several processes that each run the script, with a log of their own.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Process {
    pub rank: u32,
    /// The node's work can be done while this process still runs.
    pub is_server: bool,
    pub variables: Vec<(String, String)>,
}

/// The name of a process's log, by its index in [`Launch::processes`].
pub fn log_file(index: usize) -> String {
    if index == 0 {
        LOG_FILE.into()
    } else {
        format!("{LOG_FILE}-{index}")
    }
}

/// Files that are open for writing, each by its path within [`Launch::watched`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OpenFiles(pub std::collections::BTreeMap<String, OpenFile>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OpenFile {
    pub inode: u64,
    /// The file is open for reading too, as a database is.
    pub is_read_write: bool,
}

impl OpenFiles {
    pub fn encode(&self) -> String {
        encode(self.0.iter().map(|(path, file)| {
            let key = if file.is_read_write {
                "read_write"
            } else {
                "file"
            };
            (key, format!("{} {path}", file.inode))
        }))
    }

    pub fn decode(text: &str) -> Self {
        let files = decode(text).filter_map(|(key, value)| {
            let (inode, path) = value.split_once(' ')?;
            Some((
                path.into(),
                OpenFile {
                    inode: inode.parse().ok()?,
                    is_read_write: key == "read_write",
                },
            ))
        });
        Self(files.collect())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exit {
    /// 128+N for signal N.
    pub code: i32,
    /// The shim was asked to stop while the command ran.
    pub terminated: bool,
    /// The request to stop did not come from the agent, which uses SIGINT.
    pub from_outside: bool,
    /// How many processes were killed for lack of memory, if that is known.
    pub memory_kills: Option<u64>,
    pub shm_was_full: bool,
    /// The command was stopped while its last output waited for room on the disk.
    pub log_is_cut: bool,
    /// Why the output could not be written, if not for lack of room.
    pub log_error: String,
    /// The last address that the firewall refused.
    pub refused_address: String,
    /// Why the command never started.
    pub start_error: String,
    /// The name of the log of the process that exited with `code`.
    pub failed_log: String,
    /// When the command first failed, in Unix milliseconds.
    pub failed_at: i64,
}

fn encode(records: impl IntoIterator<Item = (&'static str, String)>) -> String {
    records
        .into_iter()
        .map(|(key, value)| format!("{key}={}\0", value.replace('\0', "")))
        .collect()
}

fn decode(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split('\0').filter_map(|record| record.split_once('='))
}

impl Launch {
    pub fn encode(&self) -> String {
        let single = [
            ("script", self.script.clone()),
            ("folder", self.folder.clone()),
            ("prefix", self.prefix.clone()),
            ("tools", self.tools.clone()),
            ("python_path", self.python_path.clone()),
            ("grace_seconds", self.grace_seconds.to_string()),
            ("tracking", self.tracking.to_string()),
            ("contained", self.contained.to_string()),
            ("as_owner", self.as_owner.to_string()),
            ("reclaim", self.reclaim.clone()),
            ("memory_limit", self.memory_limit.to_string()),
            ("cpu_count", self.cpu_count.to_string()),
            ("cpu_claims", self.cpu_claims.clone()),
            ("watched", self.watched.clone()),
            ("inputs", self.inputs.clone()),
            ("ends_on_memory_kill", self.ends_on_memory_kill.to_string()),
            ("serves_peers", self.serves_peers.to_string()),
            ("mpi_address", self.mpi_address.clone()),
            ("mpi_key", self.mpi_key.clone()),
            ("mpi_script", self.mpi_script.clone()),
            ("firewall", self.firewall.clone()),
            ("workspace", self.workspace.clone()),
        ];
        let lists = [
            ("argument", &self.arguments),
            ("handed_over", &self.handed_over),
            ("hidden", &self.hidden),
            ("helper", &self.helpers),
            ("output", &self.outputs),
        ];
        let lists = lists
            .into_iter()
            .flat_map(|(key, list)| list.iter().map(move |item| (key, item.clone())));
        let account = self.account.iter().map(|id| ("account", id.to_string()));
        let ports = self.ports.iter().map(|port| ("port", port.to_string()));
        let variables = self
            .variables
            .iter()
            .map(|(name, value)| ("variable", format!("{name}={value}")));
        let processes = self.processes.iter().flat_map(|process| {
            let own = process
                .variables
                .iter()
                .map(|(name, value)| ("own_variable", format!("{name}={value}")));
            [(
                if process.is_server {
                    "server"
                } else {
                    "worker"
                },
                process.rank.to_string(),
            )]
            .into_iter()
            .chain(own)
        });
        encode(
            single
                .into_iter()
                .chain(lists)
                .chain(account)
                .chain(ports)
                .chain(variables)
                .chain(processes),
        )
    }

    pub fn decode(text: &str) -> Self {
        let mut launch = Self::default();
        for (key, value) in decode(text) {
            match key {
                "script" => launch.script = value.into(),
                "argument" => launch.arguments.push(value.into()),
                "account" => launch.account.extend(value.parse::<u32>()),
                "handed_over" => launch.handed_over.push(value.into()),
                "port" => launch.ports.extend(value.parse::<u16>()),
                "workspace" => launch.workspace = value.into(),
                "firewall" => launch.firewall = value.into(),
                "hidden" => launch.hidden.push(value.into()),
                "helper" => launch.helpers.push(value.into()),
                "tools" => launch.tools = value.into(),
                "folder" => launch.folder = value.into(),
                "variable" => launch.variables.extend(
                    value
                        .split_once('=')
                        .map(|(name, value)| (name.into(), value.into())),
                ),
                "prefix" => launch.prefix = value.into(),
                "python_path" => launch.python_path = value.into(),
                "grace_seconds" => launch.grace_seconds = value.parse().unwrap_or_default(),
                "tracking" => launch.tracking = value == "true",
                "contained" => launch.contained = value == "true",
                "as_owner" => launch.as_owner = value == "true",
                "reclaim" => launch.reclaim = value.into(),
                "memory_limit" => launch.memory_limit = value.parse().unwrap_or_default(),
                "cpu_count" => launch.cpu_count = value.parse().unwrap_or_default(),
                "cpu_claims" => launch.cpu_claims = value.into(),
                "watched" => launch.watched = value.into(),
                "output" => launch.outputs.push(value.into()),
                "inputs" => launch.inputs = value.into(),
                "ends_on_memory_kill" => launch.ends_on_memory_kill = value == "true",
                "serves_peers" => launch.serves_peers = value == "true",
                "mpi_address" => launch.mpi_address = value.into(),
                "mpi_key" => launch.mpi_key = value.into(),
                "mpi_script" => launch.mpi_script = value.into(),
                "worker" | "server" => {
                    let rank = value.parse().unwrap_or_default();
                    launch.processes.push(Process {
                        rank,
                        is_server: key == "server",
                        variables: Vec::new(),
                    });
                }
                "own_variable" => {
                    if let Some((process, (name, value))) =
                        launch.processes.last_mut().zip(value.split_once('='))
                    {
                        process.variables.push((name.into(), value.into()));
                    }
                }
                _ => {}
            }
        }
        launch
    }
}

impl Exit {
    pub fn encode(&self) -> String {
        encode([
            ("code", self.code.to_string()),
            ("terminated", self.terminated.to_string()),
            ("from_outside", self.from_outside.to_string()),
            (
                "memory_kills",
                self.memory_kills
                    .map(|count| count.to_string())
                    .unwrap_or_default(),
            ),
            ("shm_was_full", self.shm_was_full.to_string()),
            ("log_is_cut", self.log_is_cut.to_string()),
            ("log_error", self.log_error.clone()),
            ("refused_address", self.refused_address.clone()),
            ("start_error", self.start_error.clone()),
            ("failed_log", self.failed_log.clone()),
            ("failed_at", self.failed_at.to_string()),
        ])
    }

    /// `None` without a code, as in a file that a power cut left empty.
    pub fn decode(text: &str) -> Option<Self> {
        let value = |wanted: &str| {
            decode(text)
                .find(|(key, _)| *key == wanted)
                .map_or("", |(_, value)| value)
        };
        Some(Self {
            code: value("code").parse().ok()?,
            terminated: value("terminated") == "true",
            from_outside: value("from_outside") == "true",
            memory_kills: value("memory_kills").parse().ok(),
            shm_was_full: value("shm_was_full") == "true",
            log_is_cut: value("log_is_cut") == "true",
            log_error: value("log_error").into(),
            refused_address: value("refused_address").into(),
            start_error: value("start_error").into(),
            failed_log: value("failed_log").into(),
            failed_at: value("failed_at").parse().unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awkward_text_survives_and_an_empty_exit_is_not_a_success() {
        let variables = vec![
            ("A".into(), "b=c\nd".into()),
            ("EMPTY".into(), String::new()),
        ];
        let processes = vec![
            Process::default(),
            Process {
                rank: 3,
                is_server: true,
                variables: variables.clone(),
            },
        ];
        let launch = Launch {
            script: "x=1\necho 'é'".into(),
            variables,
            processes,
            memory_limit: 7,
            ..Launch::default()
        };
        assert_eq!(Launch::decode(&launch.encode()), launch);
        let exit = Exit {
            code: 137,
            memory_kills: Some(1),
            ..Exit::default()
        };
        assert_eq!(Exit::decode(&exit.encode()), Some(exit));
        assert_eq!(Exit::decode(""), None);
    }
}
