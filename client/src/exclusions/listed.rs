//! `.amlignore` and `.dockerignore`. Unlike in git, a `!` line can reach into a folder that is left out.

use std::{os::unix::ffi::OsStrExt, path::Path};

use gix_ignore::glob::{
    Pattern,
    pattern::{Case, Mode},
};

use super::{Verdict, matches, patterns_in};

#[derive(Default)]
pub(super) struct Listed(Vec<Pattern>);

impl Listed {
    pub fn from_amlignore(text: &str) -> Self {
        Self(patterns_in(text))
    }

    /// Docker's patterns start at the root, where git's match at any depth.
    pub fn from_dockerignore(text: &str) -> Self {
        let anchored = |line: &str| {
            let (sign, pattern) = line
                .strip_prefix('!')
                .map_or(("", line), |pattern| ("!", pattern.trim()));
            format!(
                "{sign}/{}\n",
                pattern.trim_start_matches("./").trim_matches('/')
            )
        };
        let lines = text
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(str::trim)
            .filter(|line| !line.is_empty());
        Self(patterns_in(&lines.map(anchored).collect::<String>()))
    }

    /// The last line that matches the path, or a folder around it, decides.
    pub fn judge(&self, path: &Path, is_folder: bool) -> Verdict {
        let applies = |pattern: &Pattern| {
            let mut folders = path
                .ancestors()
                .skip(1)
                .filter(|folder| !folder.as_os_str().is_empty());
            matches(pattern, path, is_folder, Case::Sensitive)
                || folders.any(|folder| matches(pattern, folder, true, Case::Sensitive))
        };
        match self.0.iter().rposition(applies) {
            Some(last) if !self.0[last].is_negative() => {
                let has_exception = is_folder
                    && self.0[last..]
                        .iter()
                        .any(|later| may_keep_within(later, path));
                if has_exception {
                    Verdict::Search
                } else {
                    Verdict::Skip
                }
            }
            _ => Verdict::Keep,
        }
    }
}

fn may_keep_within(pattern: &Pattern, folder: &Path) -> bool {
    let matches_anywhere =
        pattern.mode.contains(Mode::NO_SUB_DIR) && !pattern.mode.contains(Mode::ABSOLUTE);
    let fixed_start = &pattern.text[..pattern.first_wildcard_pos.unwrap_or(pattern.text.len())];
    let folder = folder.join("");
    let folder = folder.as_os_str().as_bytes();
    let reaches_in = pattern.text.contains(&b'/')
        && (fixed_start.starts_with(folder) || folder.starts_with(fixed_start));
    pattern.is_negative() && (matches_anywhere || reaches_in || pattern.text.starts_with(b"**"))
}
