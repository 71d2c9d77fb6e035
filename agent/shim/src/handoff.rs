//! The files through which the agent and the shim talk.
//!
//! Both formats are `key=value` records that end in NUL. Unknown keys are ignored, because a shim that is still
//! running may be older than the agent that adopts it.

pub const LAUNCH_FILE: &str = "launch";
pub const PID_FILE: &str = "pid";
pub const LOG_FILE: &str = "log";
pub const EXIT_FILE: &str = "exit";
pub const TRACKING_SOCKET: &str = "tracking.sock";
/// The shim's own exit code when it could not use these files.
pub const SHIM_FAILED: u8 = 125;

/// Paths are as the shim sees them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Launch {
    pub script: String,
    /// `$1` and on.
    pub arguments: Vec<String>,
    pub folder: String,
    pub variables: Vec<(String, String)>,
    /// An environment to activate.
    pub prefix: String,
    pub grace_seconds: u64,
    /// Relay a loopback port to the tracking socket, and give it to the command as `MLFLOW_TRACKING_URI`.
    pub tracking: bool,
    /// `/dev/shm` and the control group are the command's own.
    pub contained: bool,
    /// Run the command as the owner of the control folder.
    pub as_owner: bool,
    /// At the end, everything in this folder is given to the folder's owner.
    pub reclaim: String,
    /// Limits for the shim to enforce, where no container does. 0 means none.
    pub memory_limit: u64,
    pub cpu_count: u64,
    /// A folder in which the shims of a machine claim CPUs.
    pub cpu_claims: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exit {
    /// 128+N for signal N.
    pub code: i32,
    /// The shim was asked to stop while the command ran.
    pub terminated: bool,
    /// How many processes were killed for lack of memory, if that is known.
    pub memory_kills: Option<u64>,
    pub shm_was_full: bool,
    /// Why the command never started.
    pub start_error: String,
}

fn encode(records: impl IntoIterator<Item = (&'static str, String)>) -> String {
    records.into_iter().map(|(key, value)| format!("{key}={}\0", value.replace('\0', ""))).collect()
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
            ("grace_seconds", self.grace_seconds.to_string()),
            ("tracking", self.tracking.to_string()),
            ("contained", self.contained.to_string()),
            ("as_owner", self.as_owner.to_string()),
            ("reclaim", self.reclaim.clone()),
            ("memory_limit", self.memory_limit.to_string()),
            ("cpu_count", self.cpu_count.to_string()),
            ("cpu_claims", self.cpu_claims.clone()),
        ];
        let arguments = self.arguments.iter().map(|argument| ("argument", argument.clone()));
        let variables = self.variables.iter().map(|(name, value)| ("variable", format!("{name}={value}")));
        encode(single.into_iter().chain(arguments).chain(variables))
    }

    pub fn decode(text: &str) -> Self {
        let mut launch = Self::default();
        for (key, value) in decode(text) {
            match key {
                "script" => launch.script = value.into(),
                "argument" => launch.arguments.push(value.into()),
                "folder" => launch.folder = value.into(),
                "variable" => {
                    launch.variables.extend(value.split_once('=').map(|(name, value)| (name.into(), value.into())))
                }
                "prefix" => launch.prefix = value.into(),
                "grace_seconds" => launch.grace_seconds = value.parse().unwrap_or_default(),
                "tracking" => launch.tracking = value == "true",
                "contained" => launch.contained = value == "true",
                "as_owner" => launch.as_owner = value == "true",
                "reclaim" => launch.reclaim = value.into(),
                "memory_limit" => launch.memory_limit = value.parse().unwrap_or_default(),
                "cpu_count" => launch.cpu_count = value.parse().unwrap_or_default(),
                "cpu_claims" => launch.cpu_claims = value.into(),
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
            ("memory_kills", self.memory_kills.map(|count| count.to_string()).unwrap_or_default()),
            ("shm_was_full", self.shm_was_full.to_string()),
            ("start_error", self.start_error.clone()),
        ])
    }

    /// `None` without a code, as in a file that a power cut left empty.
    pub fn decode(text: &str) -> Option<Self> {
        let value = |wanted: &str| decode(text).find(|(key, _)| *key == wanted).map_or("", |(_, value)| value);
        Some(Self {
            code: value("code").parse().ok()?,
            terminated: value("terminated") == "true",
            memory_kills: value("memory_kills").parse().ok(),
            shm_was_full: value("shm_was_full") == "true",
            start_error: value("start_error").into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awkward_text_survives_and_an_empty_exit_is_not_a_success() {
        let variables = vec![("A".into(), "b=c\nd".into()), ("EMPTY".into(), String::new())];
        let launch = Launch { script: "x=1\necho 'é'".into(), variables, memory_limit: 7, ..Launch::default() };
        assert_eq!(Launch::decode(&launch.encode()), launch);
        let exit = Exit { code: 137, memory_kills: Some(1), ..Exit::default() };
        assert_eq!(Exit::decode(&exit.encode()), Some(exit));
        assert_eq!(Exit::decode(""), None);
    }
}
