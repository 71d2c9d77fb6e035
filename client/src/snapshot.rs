//! A local file or folder as a manifest.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    fs, io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use prost::Message;
use runyard_proto::{ContentRole, File, Manifest, blob, text};
use walkdir::WalkDir;

use crate::{
    BlobSource,
    hashes::{Hashed, KnownHashes},
};

const LARGE_CODE_BYTES: u64 = 100 << 20;
/// Not worth a thread.
const FEW_FILES: usize = 64;
const MOST_THREADS: usize = 8;

#[derive(Default)]
pub struct Snapshot {
    pub manifest: Manifest,
    /// The manifest's hash.
    pub hash: String,
    pub warnings: Vec<String>,
    encoded: Bytes,
    /// What the manifest's paths are relative to.
    folder: PathBuf,
}

/// Each thread gets a stretch of the items. Returns the first error, in their order.
fn in_parallel<T: Send, U: Send>(
    items: &mut [T],
    work: impl Fn(&mut T) -> anyhow::Result<U> + Sync,
) -> anyhow::Result<Vec<U>> {
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_THREADS));
    let work_on = |stretch: &mut [T]| stretch.iter_mut().map(&work).collect::<anyhow::Result<Vec<_>>>();
    if items.len() < FEW_FILES {
        return work_on(items);
    }
    std::thread::scope(|scope| {
        let stretches = items.chunks_mut(items.len().div_ceil(threads));
        let running: Vec<_> = stretches.map(|stretch| scope.spawn(|| work_on(stretch))).collect();
        let mut all = Vec::new();
        for thread in running {
            all.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(all)
    })
}

fn look_at(source: &Path) -> anyhow::Result<fs::Metadata> {
    let metadata = fs::metadata(source).with_context(|| format!("cannot read {}", source.display()))?;
    ensure!(metadata.is_file(), "{} is a socket, pipe or device; save its content to a file", source.display());
    if metadata.len() > blob::MAX_FILE_BYTES {
        let (size, limit) = (text::bytes(metadata.len()), text::bytes(blob::MAX_FILE_BYTES));
        bail!("{} is {size}, and a file may be at most {limit}; split it", source.display());
    }
    Ok(metadata)
}

/// Returns its hash and size.
pub fn hash_file(file: impl io::Read) -> io::Result<(String, u64)> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(file)?;
    Ok((hasher.finalize().to_hex().to_string(), hasher.count()))
}

impl Snapshot {
    /// Links are followed. `.git` is left out, and so is what the folder's ignore file names.
    /// `memory` is a folder in which hashes are kept for the next time.
    pub fn take(root: &Path, role: &ContentRole, memory: Option<&Path>) -> anyhow::Result<Self> {
        let name = root.file_name().filter(|_| !root.is_dir());
        let folder = root.parent().filter(|_| name.is_some()).unwrap_or(root).to_owned();
        let mut snapshot = Self { folder, ..Self::default() };
        match name {
            Some(name) => snapshot.add_file(utf8(Path::new(name))?)?,
            None => snapshot.add_folder(root, &Exclusions::read(root, role)?)?,
        }
        snapshot.hash_files(KnownHashes::of(root, memory))?;
        snapshot.manifest.files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        if matches!(role, ContentRole::Code | ContentRole::ComponentCode) {
            snapshot.warn_if_large(root);
        }
        snapshot.encoded = snapshot.manifest.encode_to_vec().into();
        snapshot.hash = blob::hash(&snapshot.encoded);
        Ok(snapshot)
    }

    /// Every file and the manifest itself, by hash.
    pub fn blobs(&self) -> BTreeMap<String, BlobSource> {
        let source = |file: &File| BlobSource::File { path: self.folder.join(&file.path), size: file.size };
        let files = self.manifest.files.iter().map(|file| (file.hash.clone(), source(file)));
        files.chain([(self.hash.clone(), BlobSource::Memory(self.encoded.clone()))]).collect()
    }

    /// Nothing is read until all is known to be within the limits.
    fn hash_files(&mut self, known: KnownHashes) -> anyhow::Result<()> {
        let (folder, files) = (&self.folder, &mut self.manifest.files);
        let recalled = in_parallel(files, |file| {
            let metadata = look_at(&folder.join(&file.path))?;
            file.executable = metadata.permissions().mode() & 0o100 != 0;
            Ok(known.recall(&metadata))
        })?;
        let has_news = recalled.iter().any(Option::is_none);
        let hashed = in_parallel(&mut files.iter_mut().zip(recalled).collect::<Vec<_>>(), |(file, recalled)| {
            let read = || {
                let path = folder.join(&file.path);
                Hashed::read(&path).with_context(|| format!("cannot read {}", path.display()))
            };
            let hashed = recalled.take().map_or_else(read, Ok)?;
            (file.hash, file.size) = (hashed.hash.to_hex().as_str().into(), hashed.size);
            Ok(hashed)
        })?;
        let _ = known.save(&hashed, has_news);
        Ok(())
    }

    fn add_folder(&mut self, root: &Path, exclusions: &Exclusions) -> anyhow::Result<()> {
        // Comparing them part by part would cost as much as the walk.
        let start = root.join("").as_os_str().len();
        let relative = |path: &Path| {
            PathBuf::from(OsStr::from_bytes(path.as_os_str().as_bytes().get(start..).unwrap_or_default()))
        };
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
                self.add_file(path)?;
            } else {
                self.warnings.push(format!("{} was left out: it is a socket, pipe or device", entry.path().display()));
            }
        }
        self.manifest.empty_folders = empty_folders.into_iter().collect();
        Ok(())
    }

    fn add_file(&mut self, path: String) -> anyhow::Result<()> {
        if self.manifest.files.len() == blob::MAX_FILES {
            let (limit, source) = (blob::MAX_FILES, self.folder.join(path));
            bail!(
                "a folder may have at most {limit} files, and {} is one more; pack them into archives",
                source.display()
            );
        }
        self.manifest.files.push(File { path, ..File::default() });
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
    if path.as_os_str().len() > blob::MAX_PATH_BYTES {
        let (start, limit) = (text::shorten(&path.to_string_lossy(), 80).into_owned(), blob::MAX_PATH_BYTES);
        bail!("the path {start} is longer than {limit} bytes; shorten it, or list it in .amlignore");
    }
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
            ContentRole::Code | ContentRole::ComponentCode => &[".amlignore", ".gitignore"],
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
        lines.extend((*role == ContentRole::ComponentCode).then(|| "__pycache__/".into()));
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
        Snapshot::take(folder.path(), &role, None).unwrap().manifest.files.into_iter().map(|file| file.path).collect()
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
        let snapshot = Snapshot::take(folder.path(), &ContentRole::Code, None).unwrap();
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
