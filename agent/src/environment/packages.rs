//! The exact versions that a build has installed, and installing those again.

use std::{fs, io, path::Path};

use prost::Message;
use runyard_proto::{CondaSpec, Packages};
use runyard_text as text;

use crate::{cache::Cache, files};

/// From the lists that the scripts leave in a build's working folder.
pub(super) fn read_installed(folder: &Path) -> Packages {
    let lines = |name: &str, mark: &str| {
        let list = files::open_without_following(&folder.join("outputs").join(name))
            .and_then(io::read_to_string)
            .unwrap_or_default();
        list.lines()
            .filter(|line| line.contains(mark) && !line.starts_with('#'))
            .map(text::without_secrets)
            .collect()
    };
    let mut pip: Vec<String> = lines("pip-packages.txt", "==");
    let from_git: Vec<String> = lines("git-packages.txt", " @ git+");
    let name = |line: &str| {
        line.split([' ', '='])
            .next()
            .unwrap_or_default()
            .to_lowercase()
            .replace('_', "-")
    };
    pip.retain(|line| from_git.iter().all(|other| name(other) != name(line)));
    Packages {
        conda: lines("conda-packages.txt", "://"),
        pip: [pip, from_git].concat(),
    }
}

pub(super) fn keep(cache: &Cache, key: &str, packages: &Packages) -> io::Result<()> {
    fs::create_dir_all(cache.path("packages"))?;
    files::write_atomically(
        &cache.path("packages").join(key),
        &packages.encode_to_vec(),
        0o644,
    )
}

pub(super) fn kept(cache: &Cache, key: &str) -> Option<Packages> {
    Packages::decode(fs::read(cache.path("packages").join(key)).ok()?.as_slice()).ok()
}

/// Writes the files that hold a build to these versions, and returns micromamba's arguments for its part.
pub(super) fn pin(
    folder: &Path,
    conda: &CondaSpec,
    packages: &Packages,
) -> io::Result<Vec<String>> {
    // As constraints, the versions leave local packages to be installed as the file says.
    let (from_git, versions): (Vec<_>, Vec<_>) = packages
        .pip
        .iter()
        .map(String::as_str)
        .partition(|line| line.contains(" @ git+"));
    fs::write(folder.join("constraints.txt"), versions.join("\n"))?;
    if !from_git.is_empty() {
        let requirements: String = conda
            .pip
            .iter()
            .map(|line| at_commit(line, &from_git) + "\n")
            .collect();
        fs::write(folder.join("requirements.txt"), requirements)?;
    }
    if conda
        .channels
        .iter()
        .any(|channel| text::without_secrets(channel) != *channel)
    {
        // The recorded URLs lack the channel's password.
        return Ok(packages
            .conda
            .iter()
            .map(|url| text::conda_package(url))
            .collect());
    }
    fs::write(
        folder.join("explicit.txt"),
        format!("@EXPLICIT\n{}\n", packages.conda.join("\n")),
    )?;
    Ok(["--file", "explicit.txt"].map(Into::into).into())
}

/// A `git+` requirement's repository, and the `@revision` after it, which may be empty.
fn repository(line: &str) -> Option<(&str, &str)> {
    let url = line.split_once("git+")?.1.split(['#', ' ', ';']).next()?;
    let path = url.split_once("://")?.1.split_once('/')?.1;
    let revision_length = path.find('@').map_or(0, |at| path.len() - at);
    Some(url.split_at(url.len() - revision_length))
}

fn at_commit(line: &str, recorded: &[&str]) -> String {
    let pinned = repository(line).and_then(|(url, revision)| {
        let (_, commit) = recorded
            .iter()
            .filter_map(|other| repository(other))
            .find(|(other, _)| *other == text::without_secrets(url))?;
        Some(line.replacen(&[url, revision].concat(), &[url, commit].concat(), 1))
    });
    pinned.unwrap_or(line.into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_branch_is_replaced_by_the_commit_that_was_installed() {
        let recorded = [
            "a @ git+https://****@host/a.git@abc#subdirectory=s",
            "b @ git+https://host/b@def",
        ];
        let lines = [
            "a[x] @ git+https://u:p@host/a.git@feature/y#subdirectory=s",
            "git+https://host/b",
            "git+https://host/c@v1",
            "d==1",
        ];
        let expected = [
            "a[x] @ git+https://u:p@host/a.git@abc#subdirectory=s",
            "git+https://host/b@def",
            lines[2],
            lines[3],
        ];
        assert_eq!(
            lines.map(|line| super::at_commit(line, &recorded)),
            expected
        );
    }
}
