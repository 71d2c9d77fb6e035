//! The machine's pip.conf files.
//!
//! The INI crates take every indented line for more of the last value, and would silently lose an
//! `index-url`. Python does so only for a line that is indented deeper than its key.

use std::{collections::HashMap, env, fs};

/// The last value of each setting, in any section.
#[derive(Default)]
pub(super) struct PipConf(HashMap<String, String>);

impl PipConf {
    pub fn read() -> Self {
        let in_home = |path| env::home_dir().map(|home| home.join(path));
        // In rising order of priority.
        let files = [
            Some("/etc/pip.conf".into()),
            in_home(".pip/pip.conf"),
            in_home(".config/pip/pip.conf"),
            env::var_os("PIP_CONFIG_FILE").map(Into::into),
        ];
        let mut conf = Self::default();
        for file in files.into_iter().flatten() {
            if let Ok(text) = fs::read_to_string(file) {
                conf.add(&text);
            }
        }
        conf
    }

    /// The value on one line.
    pub fn get(&self, setting: &str) -> Option<String> {
        let words: Vec<_> = self.0.get(setting)?.split_whitespace().collect();
        Some(words.join(" "))
    }

    fn add(&mut self, text: &str) {
        let mut last_key: Option<(String, usize)> = None;
        for line in text.lines() {
            let content = line.trim_start();
            let indent = line.len() - content.len();
            if content.is_empty() || content.starts_with(['#', ';']) {
                continue;
            }

            if let Some((key, key_indent)) = &last_key
                && indent > *key_indent
            {
                self.0.entry(key.clone()).or_default().push_str(line);
            } else if content.starts_with('[') {
                last_key = None;
            } else if let Some((key, value)) = content.split_once(['=', ':']) {
                let key = key.trim_end().to_lowercase().replace('_', "-");
                self.0.insert(key.clone(), value.into());
                last_key = Some((key, indent));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setting(files: &[&str], name: &str) -> Option<String> {
        let mut conf = PipConf::default();
        for text in files {
            conf.add(text);
        }
        conf.get(name)
    }

    #[test]
    fn a_value_may_span_lines() {
        let text = "[global]\nindex-url = http://a\nextra_index_url =\n    http://b\n    http://c\n\
                    # index-url = no\n";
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
    fn indents_comments_and_colons_are_read_as_python_reads_them() {
        for text in [
            "[global]\n  timeout = 5\n  index-url = http://a\n  trusted-host = a\n",
            "[global]\n  timeout=60\n  index-url=http://a",
            "[global]\n  # mirror\n  index-url = http://a",
            "[global]  # note\nindex-url = http://a",
            "[global]\nIndex-URL: http://a",
        ] {
            assert_eq!(setting(&[text], "index-url").unwrap(), "http://a", "{text}");
        }
    }
}
