//! Which commit a job's code comes from.

use std::{
    collections::BTreeMap,
    path::Path,
    process::{Child, Command, Stdio},
};

use runyard_text as text;

/// The code's git properties, named as in Azure ML. Empty outside a repository, and without git.
pub fn properties(code: &Path) -> BTreeMap<String, String> {
    let code = std::path::absolute(code).unwrap_or_default();
    let Some(folder) = code.ancestors().find(|path| path.is_dir()) else {
        return BTreeMap::new();
    };
    let real_folder = folder.canonicalize().unwrap_or_default();
    if !real_folder
        .ancestors()
        .any(|folder| folder.join(".git").exists())
    {
        return BTreeMap::new();
    }

    // Both commands run at the same time.
    let status = spawn_git(folder, &["status", "--porcelain=v2", "--branch", "."]);
    let origin = spawn_git(folder, &["remote", "get-url", "origin"]);
    let status = status.and_then(output_of);
    let origin = origin.and_then(output_of);
    let Some(status) = status else {
        return BTreeMap::new();
    };

    // A missing commit or branch is a word in parentheses.
    let header = |name| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .filter(|value| !value.starts_with('('))
            .map(Into::into)
    };
    let is_dirty = status.lines().any(|line| !line.starts_with('#'));
    let all = [
        ("mlflow.source.git.commit", header("# branch.oid ")),
        ("mlflow.source.git.branch", header("# branch.head ")),
        (
            "mlflow.source.git.repoURL",
            origin.map(|url| text::without_secrets(url.trim())),
        ),
        (
            "azureml.git.dirty",
            Some(if is_dirty { "True" } else { "False" }.into()),
        ),
    ];
    all.into_iter()
        .filter_map(|(name, value)| Some((name.into(), value?)))
        .collect()
}

fn spawn_git(folder: &Path, arguments: &[&str]) -> Option<Child> {
    Command::new("git")
        .arg("--no-optional-locks")
        .args(arguments)
        .current_dir(folder)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .ok()
}

/// `None` if git fails.
fn output_of(git: Child) -> Option<String> {
    let output = git.wait_with_output().ok()?;
    output
        .status
        .success()
        .then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}
