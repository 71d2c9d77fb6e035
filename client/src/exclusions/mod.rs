//! What an upload leaves out. Each ignore file is read as the tool that it belongs to reads it.

mod git;
mod listed;

use std::{
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use gix_ignore::glob::{Pattern, pattern::Case, wildmatch};
use runyard_proto::ContentRole;

use self::{git::Git, listed::Listed};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verdict {
    Keep,
    Skip,
    /// A folder that is left out, but may hold something that is kept.
    Search,
}

pub(crate) struct Exclusions {
    source: Source,
    dockerfile: Option<PathBuf>,
    skips_bytecode: bool,
}

enum Source {
    Listed(Listed),
    Git(Git),
}

impl Exclusions {
    pub fn of(root: &Path, role: &ContentRole) -> anyhow::Result<Self> {
        let dockerfile = match role {
            ContentRole::BuildContext { dockerfile } => {
                Some(Path::new(dockerfile.trim_start_matches("./")).into())
            }
            _ => None,
        };
        let source = if dockerfile.is_some()
            && let Some(text) = read_text(&root.join(".dockerignore"))?
        {
            Source::Listed(Listed::from_dockerignore(&text))
        } else if let Some(text) = read_text(&root.join(".amlignore"))? {
            Source::Listed(Listed::from_amlignore(&text))
        } else if *role == ContentRole::Data {
            // Data is what a .gitignore usually lists.
            Source::Listed(Listed::default())
        } else {
            Source::Git(Git::at(root)?)
        };
        Ok(Self {
            source,
            dockerfile,
            skips_bytecode: *role == ContentRole::ComponentCode,
        })
    }

    /// `path` is relative to the root. A folder is asked about right before what is in it.
    pub fn judge(&mut self, path: &Path, is_folder: bool) -> anyhow::Result<Verdict> {
        if path.ends_with(".git")
            || (self.skips_bytecode && is_folder && path.ends_with("__pycache__"))
        {
            return Ok(Verdict::Skip);
        }
        let verdict = match &mut self.source {
            Source::Listed(listed) => listed.judge(path, is_folder),
            Source::Git(git) => git.judge(path, is_folder)?,
        };
        let leads_to_dockerfile = self
            .dockerfile
            .as_ref()
            .is_some_and(|dockerfile| dockerfile.starts_with(path));
        Ok(match verdict {
            Verdict::Skip if leads_to_dockerfile && is_folder => Verdict::Search,
            Verdict::Skip if leads_to_dockerfile => Verdict::Keep,
            verdict => verdict,
        })
    }
}

/// `None` if there is no such file.
fn read_text(file: &Path) -> anyhow::Result<Option<String>> {
    use io::ErrorKind::{IsADirectory, NotADirectory, NotFound};
    match fs::read(file) {
        Ok(bytes) => Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into())),
        Err(error) if matches!(error.kind(), NotFound | IsADirectory | NotADirectory) => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", file.display())),
    }
}

fn patterns_in(text: &str) -> Vec<Pattern> {
    gix_ignore::parse(text.as_bytes(), false)
        .map(|(pattern, ..)| pattern)
        .collect()
}

/// `path` is relative to the folder of the pattern's file.
fn matches(pattern: &Pattern, path: &Path, is_folder: bool, case: Case) -> bool {
    let path = path.as_os_str().as_bytes();
    let name_start = path
        .iter()
        .rposition(|byte| *byte == b'/')
        .map(|slash| slash + 1);
    let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
    pattern.matches_repo_relative_path(path.into(), name_start, Some(is_folder), case, mode)
}

#[cfg(test)]
mod tests;
