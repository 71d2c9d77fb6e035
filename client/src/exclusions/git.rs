//! Git's verdict: every `.gitignore` from the repository's top down, its other lists, and the files that it tracks.

use std::{
    collections::BTreeSet,
    env,
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, bail};
use gix_ignore::glob::{Pattern, pattern::Case};

use super::{Verdict, matches, patterns_in, read_text};

pub(super) struct Git {
    root: PathBuf,
    /// The repositories that the walk is in, the innermost last.
    repositories: Vec<Repository>,
}

/// A git repository, or a plain folder that has only `.gitignore` files. Every path here is absolute.
#[derive(Default)]
struct Repository {
    top: PathBuf,
    /// The patterns of each ignore file, with the folder that they are relative to. The last pattern that matches decides.
    lists: Vec<(PathBuf, Vec<Pattern>)>,
    case: Case,
    /// The tracked paths, read from git when they are first needed.
    tracked: Option<BTreeSet<PathBuf>>,
    /// The outermost ignored folder that the walk is in.
    ignored_folder: Option<PathBuf>,
}

impl Git {
    pub fn at(root: &Path) -> anyhow::Result<Self> {
        let root = root
            .canonicalize()
            .with_context(|| format!("cannot read {}", root.display()))?;
        let mut repository = match root.ancestors().find(|folder| is_top(folder)) {
            Some(top) => Repository::open(top)?,
            None => Repository {
                top: root.clone(),
                tracked: Some(BTreeSet::new()),
                ..Repository::default()
            },
        };
        let folders: Vec<_> = root
            .ancestors()
            .take_while(|folder| folder.starts_with(&repository.top))
            .collect();
        for folder in folders.iter().rev() {
            repository.enter(folder)?;
        }
        repository.unignore_root(&folders)?;
        Ok(Self {
            root,
            repositories: vec![repository],
        })
    }

    pub fn judge(&mut self, path: &Path, is_folder: bool) -> anyhow::Result<Verdict> {
        let path = self.root.join(path);
        self.repositories
            .retain(|repository| path.starts_with(&repository.top));
        let repository = self
            .repositories
            .last_mut()
            .context("the walk has left its folder")?;
        let verdict = repository.judge(&path, is_folder)?;
        if is_folder && verdict == Verdict::Keep {
            if is_top(&path) {
                let mut inner = Repository::open(&path)?;
                inner.enter(&path)?;
                self.repositories.push(inner);
            } else {
                repository.enter(&path)?;
            }
        }
        Ok(verdict)
    }
}

fn is_top(folder: &Path) -> bool {
    let git = folder.join(".git");
    git.is_file() || git.join("HEAD").exists()
}

impl Repository {
    fn open(top: &Path) -> anyhow::Result<Self> {
        let settings = run_git(
            top,
            &[
                "config",
                "-z",
                "--path",
                "--get-regexp",
                r"^core\.(excludesfile|ignorecase)$",
            ],
        );
        let settings = settings.unwrap_or_default();
        let setting = |name: &str| {
            settings
                .rsplit(|byte| *byte == 0)
                .find_map(|entry| entry.strip_prefix(name.as_bytes()))
        };
        let user_excludes = setting("core.excludesfile\n")
            .map(|path| top.join(OsStr::from_bytes(path)))
            .or_else(default_excludes_file);
        let case = if setting("core.ignorecase\n") == Some(b"true") {
            Case::Fold
        } else {
            Case::Sensitive
        };
        let mut repository = Self {
            top: top.into(),
            case,
            ..Self::default()
        };
        if let Some(file) = user_excludes {
            repository.add_list(top, &file)?;
        }
        repository.add_list(top, &info_exclude_file(top))?;
        Ok(repository)
    }

    fn add_list(&mut self, folder: &Path, file: &Path) -> anyhow::Result<()> {
        if let Some(text) = read_text(file)? {
            self.lists.push((folder.into(), patterns_in(&text)));
        }
        Ok(())
    }

    fn enter(&mut self, folder: &Path) -> anyhow::Result<()> {
        self.lists.retain(|(start, _)| folder.starts_with(start));
        self.add_list(folder, &folder.join(".gitignore"))
    }

    /// Whoever names an ignored folder wants it, so the lines that ignore all of it are dropped. Others, such as
    /// `.env`, still count. `folders` are that folder and those around it.
    fn unignore_root(&mut self, folders: &[&Path]) -> anyhow::Result<()> {
        let root = folders[0];
        let mut is_ignored = folders.iter().any(|folder| self.ignores(folder, true));
        if !is_ignored {
            let entries =
                fs::read_dir(root).with_context(|| format!("cannot read {}", root.display()))?;
            let mut paths = entries
                .flatten()
                .map(|entry| entry.path())
                .filter(|path| !path.ends_with(".git"));
            is_ignored =
                paths.all(|path| self.ignores(&path, path.is_dir())) && !self.tracks(root)?;
        }
        if is_ignored {
            // Only a wildcard can match this name.
            let any_file = root.join("\n");
            let case = self.case;
            for (start, patterns) in &mut self.lists {
                let whole = folders
                    .iter()
                    .map(|folder| (*folder, true))
                    .chain([(&*any_file, false)]);
                let whole: Vec<_> = whole
                    .filter_map(|(path, is_folder)| Some((below(start, path)?, is_folder)))
                    .collect();
                patterns.retain(|pattern| {
                    !whole
                        .iter()
                        .any(|(path, is_folder)| matches(pattern, path, *is_folder, case))
                });
            }
        }
        Ok(())
    }

    fn judge(&mut self, path: &Path, is_folder: bool) -> anyhow::Result<Verdict> {
        self.ignored_folder
            .take_if(|folder| !path.starts_with(folder));
        if self.ignored_folder.is_none() && !self.ignores(path, is_folder) {
            return Ok(Verdict::Keep);
        }
        let is_tracked = self.tracked()?.contains(path);
        // A tracked folder is a link, or a submodule.
        if is_tracked {
            return Ok(Verdict::Keep);
        }
        if is_folder {
            self.ignored_folder.get_or_insert_with(|| path.into());
        }
        Ok(if is_folder && self.tracks(path)? {
            Verdict::Search
        } else {
            Verdict::Skip
        })
    }

    fn ignores(&self, path: &Path, is_folder: bool) -> bool {
        let mut lists = self
            .lists
            .iter()
            .rev()
            .filter_map(|(start, patterns)| Some((below(start, path)?, patterns)));
        let last = lists.find_map(|(path, patterns)| {
            patterns
                .iter()
                .rfind(|pattern| matches(pattern, path, is_folder, self.case))
        });
        last.is_some_and(|pattern| !pattern.is_negative())
    }

    /// Whether anything in the folder is tracked.
    fn tracks(&mut self, folder: &Path) -> anyhow::Result<bool> {
        Ok(self
            .tracked()?
            .range(folder.to_owned()..)
            .next()
            .is_some_and(|next| next.starts_with(folder)))
    }

    fn tracked(&mut self) -> anyhow::Result<&BTreeSet<PathBuf>> {
        let tracked = match self.tracked.take() {
            Some(tracked) => tracked,
            None => {
                let listed = run_git(&self.top, &["ls-files", "-z"])?;
                let paths = listed
                    .split(|byte| *byte == 0)
                    .filter(|path| !path.is_empty());
                paths
                    .map(|path| self.top.join(OsStr::from_bytes(path)))
                    .collect()
            }
        };
        Ok(self.tracked.insert(tracked))
    }
}

fn below<'a>(folder: &Path, path: &'a Path) -> Option<&'a Path> {
    path.strip_prefix(folder)
        .ok()
        .filter(|rest| !rest.as_os_str().is_empty())
}

/// What `core.excludesFile` is by default.
fn default_excludes_file() -> Option<PathBuf> {
    let given = env::var_os("XDG_CONFIG_HOME")
        .filter(|folder| !folder.is_empty())
        .map(PathBuf::from);
    let config = given.or_else(|| Some(env::home_dir()?.join(".config")))?;
    Some(config.join("git/ignore"))
}

/// The repository's `info/exclude`, which a worktree or a submodule keeps outside its folder.
fn info_exclude_file(top: &Path) -> PathBuf {
    if top.join(".git").is_dir() {
        return top.join(".git/info/exclude");
    }
    let path = run_git(top, &["rev-parse", "--git-path", "info/exclude"]).unwrap_or_default();
    top.join(OsStr::from_bytes(path.trim_ascii_end()))
}

/// Empty on a machine without git.
fn run_git(top: &Path, arguments: &[&str]) -> anyhow::Result<Vec<u8>> {
    let mut git = Command::new("git");
    // A hook that submits a job has these set for its own repository.
    git.env_remove("GIT_DIR")
        .env_remove("GIT_WORK_TREE")
        .env_remove("GIT_INDEX_FILE");
    git.args(arguments).current_dir(top).stdin(Stdio::null());
    match git.output() {
        Ok(output) if output.status.success() => Ok(output.stdout),
        Ok(output) => bail!(
            "git cannot say which files it tracks in {}, so mend that, or put an .amlignore in the code folder: {}",
            top.display(),
            String::from_utf8_lossy(&output.stderr).trim()
        ),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error).context("cannot run git"),
    }
}
