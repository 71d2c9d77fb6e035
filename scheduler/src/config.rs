//! `config.toml`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use runyard_planner::Settings;
use serde::Deserialize;

/// Each key is described in docs/configuration.md.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) node_lost_after_seconds: u64,
    pub(crate) node_start_timeout_seconds: u64,
    pub(crate) cancel_grace_seconds: u32,
    pub(crate) build_timeout_seconds: u64,
    pub(crate) max_attempts: u32,
    pub(crate) sample_seconds: u32,
    pub(crate) serverless_max_nodes: u32,
    pub(crate) serverless_idle_seconds: u64,
    pub(crate) exit_after_quiet_seconds: u64,
    pub(crate) cache_dir: Option<PathBuf>,
    pub(crate) images: BTreeMap<String, String>,
    pub(crate) channels: BTreeMap<String, String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            node_lost_after_seconds: 300,
            node_start_timeout_seconds: 600,
            cancel_grace_seconds: 30,
            build_timeout_seconds: 3600,
            max_attempts: 3,
            sample_seconds: 10,
            serverless_max_nodes: 4,
            serverless_idle_seconds: 120,
            exit_after_quiet_seconds: 3600,
            cache_dir: None,
            images: BTreeMap::new(),
            channels: BTreeMap::new(),
        }
    }
}

impl Config {
    /// A missing file means the defaults.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let text = match std::fs::read_to_string(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        Self::parse(&text).with_context(|| format!("{} is not valid", path.display()))
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        // The parser's own report quotes the line, which may hold a password.
        let config: Self = toml::from_str(text).map_err(|error| {
            let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            let mut quoted = error.message().split('`').skip(1).step_by(2);
            match quoted.next().filter(|_| error.message().starts_with("unknown field")) {
                Some(key) => {
                    anyhow::anyhow!("line {line}: `{key}` is not a key ({})", runyard_spec::suggest(key, quoted))
                }
                None => anyhow::anyhow!("line {line}: {}", error.message()),
            }
        })?;
        for (key, value) in [
            ("node_lost_after_seconds", config.node_lost_after_seconds),
            ("node_start_timeout_seconds", config.node_start_timeout_seconds),
            ("build_timeout_seconds", config.build_timeout_seconds),
            ("exit_after_quiet_seconds", config.exit_after_quiet_seconds),
            ("max_attempts", config.max_attempts.into()),
            ("sample_seconds", config.sample_seconds.into()),
            ("serverless_max_nodes", config.serverless_max_nodes.into()),
        ] {
            ensure!((1..=u32::MAX.into()).contains(&value), "`{key}` must be from 1 to {}", u32::MAX);
        }
        for image in config.images.values() {
            runyard_spec::names::image(image).map_err(anyhow::Error::msg)?;
        }
        Ok(config)
    }

    pub(crate) fn planner_settings(&self) -> Settings {
        Settings {
            node_lost_after_seconds: self.node_lost_after_seconds,
            node_start_timeout_seconds: self.node_start_timeout_seconds,
            build_timeout_seconds: self.build_timeout_seconds,
            max_attempts: self.max_attempts,
        }
    }

    /// Short enough that silence is noticed well within the time after which a node is lost.
    pub(crate) fn heartbeat(&self) -> Duration {
        Duration::from_secs((self.node_lost_after_seconds / 6).clamp(1, 10))
    }
}

#[cfg(test)]
mod tests {
    use super::Config;

    #[test]
    fn a_mistake_names_its_line_and_the_valid_keys_but_not_its_value() {
        let error = Config::parse("max_attempts = 2\nstroe = \"postgres://u:hunter2@db\"").unwrap_err().to_string();
        assert!(
            error.starts_with("line 2: `stroe` is not a key (use one of: ") && !error.contains("hunter2"),
            "{error}"
        );
        assert!(Config::parse("sample_seconds = 0").unwrap_err().to_string().contains("must be from 1"));
    }
}
