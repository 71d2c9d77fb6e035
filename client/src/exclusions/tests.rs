use std::process::Command;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tempfile::TempDir;

use super::*;
use crate::Snapshot;

fn tree(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (path, content) in files {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

fn git(folder: &Path, arguments: &[&str]) -> String {
    let output = Command::new("git")
        .args(arguments)
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

fn snapshot_paths(root: &Path, role: ContentRole) -> Vec<String> {
    let manifest = Snapshot::take(root, &role, None).unwrap().manifest;
    let folders = manifest.empty_folders.into_iter().map(|path| path + "/");
    manifest
        .files
        .into_iter()
        .map(|file| file.path)
        .chain(folders)
        .collect()
}

fn build_context() -> ContentRole {
    ContentRole::BuildContext {
        dockerfile: "Dockerfile".into(),
    }
}

#[test]
fn amlignore_replaces_gitignore_and_can_reach_into_an_excluded_folder() {
    let folder = tree(&[
        (
            ".amlignore",
            "\u{feff}!data/big\r\ndata/\r\nlogs\r\n!data/keep\r\n!*.md\r\n.*ignore\r\n*.{py,c}\r\n.venv\\\r\n",
        ),
        (".gitignore", "*.py"),
        (".git/HEAD", ""),
        ("a.py", ""),
        ("data/big", ""),
        ("data/keep", ""),
        ("data/deep/notes.md", ""),
        ("logs/old/a", ""),
    ]);
    assert_eq!(
        snapshot_paths(folder.path(), ContentRole::Code),
        ["a.py", "data/deep/notes.md", "data/keep"]
    );
}

#[test]
fn dockerignore_matches_from_the_root_and_spares_the_dockerfile() {
    let lines = "*.md\nDockerfile\n.dockerignore";
    let folder = tree(&[
        (".dockerignore", lines),
        ("Dockerfile", ""),
        ("a.md", ""),
        ("docs/b.md", ""),
    ]);
    assert_eq!(
        snapshot_paths(folder.path(), build_context()),
        ["Dockerfile", "docs/b.md"]
    );

    let folder = tree(&[
        (".dockerignore", "*\n!**/*.py"),
        ("Dockerfile", ""),
        ("a/b/c.py", ""),
        ("a/d.txt", ""),
    ]);
    assert_eq!(
        snapshot_paths(folder.path(), build_context()),
        ["Dockerfile", "a/b/c.py"]
    );

    let folder = tree(&[
        (".gitignore", "docker/"),
        ("docker/Dockerfile", ""),
        ("docker/key", ""),
    ]);
    let role = ContentRole::BuildContext {
        dockerfile: "docker/Dockerfile".into(),
    };
    assert_eq!(
        snapshot_paths(folder.path(), role),
        [".gitignore", "docker/Dockerfile"]
    );
}

#[test]
fn a_folder_that_is_itself_ignored_is_taken_without_its_secrets() {
    for lines in [
        "build/\n.env",
        ".env\nbuild/**",
        "/build/src/*\n.env",
        "*\n.env",
    ] {
        let files = [
            (".gitignore", lines),
            ("build/src/.env", ""),
            ("build/src/lib/a.py", ""),
            ("build/src/b.py", ""),
        ];
        let folder = tree(&files);
        git(folder.path(), &["init"]);
        assert_eq!(
            snapshot_paths(&folder.path().join("build/src"), ContentRole::Code),
            ["b.py", "lib/a.py"],
            "{lines}"
        );
    }
}

#[test]
fn a_repository_within_another_has_rules_of_its_own() {
    let folder = tree(&[
        (".gitignore", "*.json"),
        ("a.json", ""),
        ("local", ""),
        ("vendor/.gitignore", "*.tmp"),
        ("vendor/b.json", ""),
        ("vendor/c.tmp", ""),
        ("z.tmp", ""),
    ]);
    git(folder.path(), &["init"]);
    git(&folder.path().join("vendor"), &["init"]);
    fs::create_dir_all(folder.path().join(".git/info")).unwrap();
    fs::write(folder.path().join(".git/info/exclude"), "local\n.gitignore").unwrap();
    assert_eq!(
        snapshot_paths(folder.path(), ContentRole::Code),
        ["vendor/.gitignore", "vendor/b.json", "z.tmp"]
    );
    assert_eq!(snapshot_paths(folder.path(), ContentRole::Data).len(), 7);
}

#[test]
fn git_and_the_snapshot_agree_on_random_repositories() {
    const FOLDERS: [&str; 6] = [
        "",
        "src/",
        "src/lib/",
        "src/data/",
        "src/data/raw/",
        "src/{a,b}/",
    ];
    const NAMES: [&str; 7] = [
        ".env",
        "a.csv",
        "a.{csv,tmp}",
        "b c.py",
        "é.json",
        "[x]",
        "keep",
    ];
    const LINES: [&str; 20] = [
        ".env",
        "*.{csv,tmp}",
        "*.csv",
        "!a.csv",
        "lib/",
        "/lib",
        "data/*",
        "!data/raw",
        "**/raw/**",
        "!keep",
        "*.json ",
        ".venv\\",
        "{a,b}/",
        "[x",
        "\\[x]",
        "src/lib/*.py",
        "b\\ c.py",
        "# keep",
        "raw",
        "[a-c]*.py",
    ];
    for seed in 0..40 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut files = vec![("src/main".to_owned(), String::new())];
        for folder in FOLDERS {
            let line_end = ["\n", "\r\n"][random.random_range(0..2)];
            let lines: Vec<_> = LINES.sample(&mut random, 3).copied().collect();
            files.push((
                format!("{folder}.gitignore"),
                lines.join(line_end) + line_end,
            ));
            files.extend(NAMES.map(|name| (format!("{folder}{name}"), String::new())));
        }
        let borrowed: Vec<_> = files
            .iter()
            .map(|(path, content)| (path.as_str(), content.as_str()))
            .collect();
        let folder = tree(&borrowed);
        git(folder.path(), &["init"]);
        let forced = files.sample(&mut random, 4).map(|(path, _)| path.as_str());
        let mut add = vec!["--literal-pathspecs", "add", "-f"];
        add.extend(forced);
        git(folder.path(), &add);

        for root in [folder.path().to_owned(), folder.path().join("src")] {
            let listed = git(
                &root,
                &[
                    "ls-files",
                    "-z",
                    "--cached",
                    "--others",
                    "--exclude-standard",
                ],
            );
            let mut expected: Vec<_> = listed.split_terminator('\0').collect();
            expected.sort_unstable();
            let mut found = snapshot_paths(&root, ContentRole::Code);
            found.retain(|path| !path.ends_with('/'));
            assert_eq!(found, expected, "seed {seed}");
        }
    }
}
