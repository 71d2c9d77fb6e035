//! A local file or folder as a manifest.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, bail};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use prost::Message;
use runyard_proto::{ContentRole, File, Manifest, blob, text};
use walkdir::WalkDir;

use crate::BlobSource;

const LARGE_CODE_BYTES: u64 = 100 << 20;

pub struct Snapshot {
    pub manifest: Manifest,
    /// The manifest's hash.
    pub hash: String,
    /// Every file and the manifest itself, by hash.
    pub blobs: BTreeMap<String, BlobSource>,
    pub warnings: Vec<String>,
}

/// Returns its hash and size.
pub fn hash_file(file: impl io::Read) -> io::Result<(String, u64)> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(file)?;
    Ok((hasher.finalize().to_hex().to_string(), hasher.count()))
}

impl Snapshot {
    /// Links are followed. `.git` is left out, and so is what the folder's ignore file names.
    pub fn take(root: &Path, role: &ContentRole) -> anyhow::Result<Self> {
        let mut snapshot =
            Self { manifest: Manifest::default(), hash: String::new(), blobs: BTreeMap::new(), warnings: Vec::new() };
        match root.file_name().filter(|_| !root.is_dir()) {
            Some(name) => snapshot.add_file(root, utf8(Path::new(name))?)?,
            None => snapshot.add_folder(root, &Exclusions::read(root, role)?)?,
        }
        snapshot.manifest.files.sort_by(|a, b| a.path.cmp(&b.path));
        if *role == ContentRole::Code {
            snapshot.warn_if_large(root);
        }
        let encoded = snapshot.manifest.encode_to_vec();
        snapshot.hash = blob::hash(&encoded);
        snapshot.blobs.insert(snapshot.hash.clone(), BlobSource::Memory(encoded.into()));
        Ok(snapshot)
    }

    fn add_folder(&mut self, root: &Path, exclusions: &Exclusions) -> anyhow::Result<()> {
        let relative = |path: &Path| path.strip_prefix(root).unwrap_or(path).to_owned();
        let walk = WalkDir::new(root).min_depth(1).follow_links(true).into_iter();
        let mut empty_folders = BTreeSet::new();
        for entry in
            walk.filter_entry(|entry| !exclusions.excludes(&relative(entry.path()), entry.file_type().is_dir()))
        {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) if error.path().is_some_and(|path| exclusions.excludes(&relative(path), false)) => continue,
                Err(ref error) if let Some(link) = error.path().filter(|path| path.is_symlink()) => {
                    self.warnings
                        .push(format!("{} was left out: the link is broken, or leads in a circle", link.display()));
                    continue;
                }
                Err(error) => {
                    bail!("cannot read all of {}: {error}; make it readable, or list it in .amlignore", root.display())
                }
            };
            let path = utf8(&relative(entry.path()))?;
            empty_folders.remove(path.rsplit_once('/').map_or("", |(parent, _)| parent));
            if entry.file_type().is_dir() {
                empty_folders.insert(path);
            } else if entry.file_type().is_file() {
                self.add_file(entry.path(), path)?;
            } else {
                self.warnings.push(format!("{} was left out: it is a socket, pipe or device", entry.path().display()));
            }
        }
        self.manifest.empty_folders = empty_folders.into_iter().collect();
        Ok(())
    }

    fn add_file(&mut self, source: &Path, path: String) -> anyhow::Result<()> {
        let failed = || format!("cannot read {}", source.display());
        let metadata = fs::metadata(source).with_context(failed)?;
        anyhow::ensure!(
            metadata.is_file(),
            "{} is a socket, pipe or device; save its content to a file",
            source.display()
        );
        let (hash, size) = fs::File::open(source).and_then(hash_file).with_context(failed)?;
        self.blobs.insert(hash.clone(), BlobSource::File { path: source.into(), size });
        self.manifest.files.push(File { path, size, hash, executable: metadata.permissions().mode() & 0o100 != 0 });
        Ok(())
    }

    fn warn_if_large(&mut self, root: &Path) {
        let mut sizes = BTreeMap::<_, u64>::new();
        for file in &self.manifest.files {
            *sizes.entry(file.path.split('/').next().unwrap_or_default()).or_default() += file.size;
        }
        let total: u64 = sizes.values().sum();
        if total > LARGE_CODE_BYTES {
            let mut sizes: Vec<_> = sizes.into_iter().collect();
            sizes.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
            let largest = text::some_of(sizes.iter().map(|(path, size)| format!("{path} ({})", text::bytes(*size))));
            let (root, total) = (root.display(), text::bytes(total));
            self.warnings.push(format!(
                "the code in {root} is {total}: {largest}. List what the job does not need in .amlignore"
            ));
        }
    }
}

fn utf8(path: &Path) -> anyhow::Result<String> {
    path.to_str()
        .map(Into::into)
        .with_context(|| format!("the name {} is not UTF-8; rename it, or list it in .amlignore", path.display()))
}

struct Exclusions {
    patterns: Gitignore,
    /// What the `!` lines name. An excluded folder is walked only if one of these lies in it.
    exceptions: Vec<String>,
    /// Docker also looks in every excluded folder, if an exception such as `!**/*.py` could match there.
    walks_everything: bool,
}

impl Exclusions {
    /// One file applies, and only at the root.
    fn read(root: &Path, role: &ContentRole) -> anyhow::Result<Self> {
        let names: &[_] = match role {
            ContentRole::Code => &[".amlignore", ".gitignore"],
            // Data is what a .gitignore usually lists.
            ContentRole::Data => &[".amlignore"],
            ContentRole::BuildContext { .. } => &[".dockerignore", ".amlignore", ".gitignore"],
        };
        let file = names.iter().map(|name| root.join(name)).find(|file| file.is_file()).unwrap_or_default();
        let bytes = if file.is_file() {
            fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?
        } else {
            Vec::new()
        };
        let (content, ..) = encoding_rs::UTF_8.decode(&bytes);
        let mut lines: Vec<_> = content.lines().map(str::to_owned).collect();
        if file.ends_with(".dockerignore") {
            lines = lines
                .iter()
                .map(|line| line.trim())
                .filter(|line| !line.is_empty() && !line.starts_with('#'))
                .map(anchored)
                .collect();
        }
        if let ContentRole::BuildContext { dockerfile } = role {
            lines.push(format!("!/{dockerfile}"));
        }
        let mut builder = GitignoreBuilder::new("");
        for line in &lines {
            builder
                .add_line(None, line)
                .with_context(|| format!("cannot read the pattern `{line}` in {}", file.display()))?;
        }
        let exceptions =
            lines.iter().filter_map(|line| Some(line.strip_prefix('!')?.trim_start_matches('/').into())).collect();
        let spans_folders = |line: &String| {
            line.starts_with('!') && line.rsplit_once('/').is_some_and(|(folder, _)| folder.contains(['*', '?']))
        };
        let walks_everything = file.ends_with(".dockerignore") && lines.iter().any(spans_folders);
        Ok(Self { patterns: builder.build()?, exceptions, walks_everything })
    }

    fn excludes(&self, path: &Path, is_folder: bool) -> bool {
        let holds_exception = || {
            is_folder
                && (self.walks_everything
                    || self.exceptions.iter().any(|exception| Path::new(exception).starts_with(path)))
        };
        path.ends_with(".git")
            || (self.patterns.matched_path_or_any_parents(path, is_folder).is_ignore() && !holds_exception())
    }
}

/// Docker's patterns start at the root, where git's match at any depth.
fn anchored(line: &str) -> String {
    let (sign, pattern) = line.strip_prefix('!').map_or(("", line), |pattern| ("!", pattern));
    format!("{sign}/{}", pattern.trim_start_matches("./").trim_matches('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(role: ContentRole, files: &[(&str, &str)]) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        for (path, content) in files {
            let path = folder.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        Snapshot::take(folder.path(), &role).unwrap().manifest.files.into_iter().map(|file| file.path).collect()
    }

    #[test]
    fn amlignore_replaces_gitignore_and_can_reach_into_an_excluded_folder() {
        let ignores = [(".amlignore", "\u{feff}data/\r\n!data/keep\r\n.*ignore\r\n"), (".gitignore", "*.py")];
        let files = [(".git/HEAD", ""), ("a.py", ""), ("data/big", ""), ("data/keep", "")];
        assert_eq!(paths(ContentRole::Code, &[&ignores[..], &files].concat()), ["a.py", "data/keep"]);
    }

    #[test]
    fn dockerignore_matches_from_the_root_and_spares_the_dockerfile() {
        let files =
            [(".dockerignore", "*.md\nDockerfile\n.dockerignore"), ("Dockerfile", ""), ("a.md", ""), ("docs/b.md", "")];
        assert_eq!(
            paths(ContentRole::BuildContext { dockerfile: "Dockerfile".into() }, &files),
            ["Dockerfile", "docs/b.md"]
        );
    }

    #[test]
    fn links_that_lead_nowhere_are_left_out_with_a_warning() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("empty")).unwrap();
        fs::write(folder.path().join("file"), "x").unwrap();
        for (link, target) in [("broken", "nowhere"), ("circle", "."), ("good", "file")] {
            std::os::unix::fs::symlink(target, folder.path().join(link)).unwrap();
        }
        let snapshot = Snapshot::take(folder.path(), &ContentRole::Code).unwrap();
        assert!(snapshot.manifest.files.iter().map(|file| &file.path).eq(["file", "good"]));
        assert_eq!((snapshot.manifest.empty_folders, snapshot.warnings.len()), (vec!["empty".into()], 2));
    }

    #[test]
    fn a_dockerignore_exception_can_match_in_any_folder() {
        let files = [(".dockerignore", "*\n!**/*.py"), ("Dockerfile", ""), ("a/b/c.py", ""), ("a/d.txt", "")];
        assert_eq!(
            paths(ContentRole::BuildContext { dockerfile: "Dockerfile".into() }, &files),
            ["Dockerfile", "a/b/c.py"]
        );
    }
}
