//! The node's CA bundle, proxy and package index, which containers cannot know by themselves.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use ini::{Ini, ParseOption};
use runyard_proto::credentials;

const CA_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CONDA_SSL_VERIFY",
    "MAMBA_SSL_VERIFY",
];
const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];
const PROXY_VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "no_proxy"];
/// pip's name for each setting in its configuration file, and uv's variable for it.
const INDEX_SETTINGS: [(&str, &str); 3] = [
    ("index-url", "UV_INDEX_URL"),
    ("extra-index-url", "UV_EXTRA_INDEX_URL"),
    ("trusted-host", "UV_INSECURE_HOST"),
];

pub(crate) struct HostNetworkConfig {
    /// Named by a variable, so it is meant to replace whatever an image has.
    pub ca_bundle: Option<PathBuf>,
    /// Proxies and indexes. They may hold passwords.
    variables: Vec<(String, String)>,
}

impl HostNetworkConfig {
    pub fn from_environment() -> Self {
        let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let mut variables = Vec::new();
        for name in PROXY_VARIABLES {
            if let Some(value) = variable(name).or_else(|| variable(&name.to_uppercase())) {
                variables.extend([(name.to_uppercase(), value.clone()), (name.into(), value)]);
            }
        }

        let pip_conf = read_pip_conf();
        for (setting, uv_name) in INDEX_SETTINGS {
            let pip_name = format!("PIP_{}", setting.to_uppercase().replace('-', "_"));
            let value = variable(&pip_name).or_else(|| pip_setting(&pip_conf, setting));
            if let Some(value) = variable(uv_name).or(value.clone()) {
                variables.push((uv_name.into(), value));
            }
            if let Some(value) = value {
                variables.push((pip_name, value));
            }
        }
        let ca_bundle = CA_VARIABLES
            .iter()
            .filter_map(|name| variable(name))
            .map(PathBuf::from)
            .find(|path| path.is_absolute() && path.is_file());
        Self {
            ca_bundle,
            variables,
        }
    }

    /// For installing packages in an image that may have no certificates at all.
    pub fn any_ca_bundle(&self) -> Option<PathBuf> {
        self.ca_bundle.clone().or_else(|| {
            SYSTEM_BUNDLES
                .iter()
                .map(PathBuf::from)
                .find(|path| path.is_file())
        })
    }

    /// What logs must not show.
    pub fn passwords(&self) -> impl Iterator<Item = String> {
        self.variables
            .iter()
            .flat_map(|(_, value)| credentials::to_mask_in(value))
    }

    /// An index's password is for builds alone. Without the proxy's, a job could reach nothing.
    pub fn variables_for_jobs(&self, ca_bundle: Option<&Path>) -> Vec<(String, String)> {
        let mut variables = self.variables_for_builds(ca_bundle);
        for (name, value) in &mut variables {
            if !PROXY_VARIABLES.contains(&name.to_lowercase().as_str()) {
                *value = credentials::removed_from(value);
            }
        }
        variables
    }

    /// `ca_bundle` is the bundle's path as the command will see it.
    pub fn variables_for_builds(&self, ca_bundle: Option<&Path>) -> Vec<(String, String)> {
        let certificates = ca_bundle
            .into_iter()
            .flat_map(|path| CA_VARIABLES.map(|name| (name.into(), path.display().to_string())));
        self.variables.iter().cloned().chain(certificates).collect()
    }
}

/// pip's files, in rising order of priority.
fn read_pip_conf() -> Vec<Ini> {
    let in_home = |path| env::home_dir().map(|home| home.join(path));
    let files = [
        Some("/etc/pip.conf".into()),
        in_home(".pip/pip.conf"),
        in_home(".config/pip/pip.conf"),
        env::var_os("PIP_CONFIG_FILE").map(Into::into),
    ];
    files
        .into_iter()
        .flatten()
        .filter_map(|file| parse_pip_conf(&fs::read_to_string(file).ok()?))
        .collect()
}

/// As Python reads it: quotes and backslashes are text, and an indented line goes on with a value.
fn parse_pip_conf(text: &str) -> Option<Ini> {
    let options = ParseOption {
        enabled_quote: false,
        enabled_escape: false,
        enabled_indented_mutiline_value: true,
        ..ParseOption::default()
    };
    // Python lets a setting be indented too, which the library would take for more of the last value.
    let lines: Vec<_> = text
        .lines()
        .map(|line| {
            if line.contains(" =") {
                line.trim_start()
            } else {
                line
            }
        })
        .collect();
    Ini::load_from_str_opt(&lines.join("\n"), options).ok()
}

/// The last value of a setting in any section, on one line.
fn pip_setting(files: &[Ini], setting: &str) -> Option<String> {
    let sections = files.iter().flat_map(Ini::iter);
    let mut entries = sections.flat_map(|(_, section)| section.iter());
    let (_, value) = entries.rfind(|(name, _)| name.replace('_', "-") == setting)?;
    Some(value.split_whitespace().collect::<Vec<_>>().join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setting(files: &[&str], name: &str) -> Option<String> {
        let files: Vec<_> = files.iter().flat_map(|text| parse_pip_conf(text)).collect();
        pip_setting(&files, name)
    }

    #[test]
    fn pips_settings_may_span_lines() {
        let text = "[global]\nindex-url = http://a\nextra_index_url =\n    http://b\n    http://c\n# index-url = no\n";
        for text in [text.to_owned(), text.replace('\n', "\r\n")] {
            assert_eq!(setting(&[&text], "index-url").unwrap(), "http://a");
            assert_eq!(
                setting(&[&text], "extra-index-url").unwrap(),
                "http://b http://c"
            );
            assert_eq!(setting(&[&text], "trusted-host"), None);
        }
    }

    #[test]
    fn a_value_is_taken_as_it_stands_from_the_last_file_that_has_it() {
        let first = "[global]\nindex-url = http://a\ntimeout = 5";
        let second = "[install]\nindex-url = https://me:p%23;#\\w@b:8080/simple?a=b";
        assert_eq!(
            setting(&[first, second], "index-url").unwrap(),
            "https://me:p%23;#\\w@b:8080/simple?a=b"
        );
        assert_eq!(setting(&[first, second], "timeout").unwrap(), "5");
    }

    #[test]
    fn settings_that_are_all_indented_are_separate() {
        let text = "[global]\n  timeout = 5\n  index-url = http://a\n  trusted-host = a\n";
        assert_eq!(setting(&[text], "index-url").unwrap(), "http://a");
        assert_eq!(setting(&[text], "trusted-host").unwrap(), "a");
    }
}
