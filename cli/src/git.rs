//! Which commit a job's code comes from.

use std::{
    collections::BTreeMap,
    path::Path,
    process::{Command, Stdio},
};

use runyard_proto::text;

/// By the names that Azure ML gives them. Empty outside a repository, and without git.
pub fn properties(code: &Path) -> BTreeMap<String, String> {
    let code = std::path::absolute(code).unwrap_or_default();
    let Some(folder) = code.ancestors().find(|path| path.is_dir()) else {
        return BTreeMap::new();
    };
    if !folder
        .canonicalize()
        .unwrap_or_default()
        .ancestors()
        .any(|folder| folder.join(".git").exists())
    {
        return BTreeMap::new();
    }
    let questions = [
        &["status", "--porcelain=v2", "--branch", "."][..],
        &["remote", "get-url", "origin"],
    ];
    let start = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.arg("--no-optional-locks")
            .args(arguments)
            .current_dir(folder);
        git.stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
    };
    let [status, origin] = questions.map(start).map(|git| {
        let output = git
            .and_then(|git| git.wait_with_output())
            .ok()
            .filter(|output| output.status.success());
        output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
    });
    let Some(status) = status else {
        return BTreeMap::new();
    };
    // A missing commit or branch is a word in parentheses.
    let header = |name| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .filter(|it| !it.starts_with('('))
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
