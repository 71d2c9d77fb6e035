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
use prost::Message;
use runyard_proto::{ContentRole, File, Manifest, blob, tree};
use runyard_text as text;
use walkdir::WalkDir;

use crate::{
    BlobSource,
    exclusions::{Exclusions, Verdict},
    hashes::{Hashed, KnownHashes},
};

const LARGE_CODE_BYTES: u64 = 100 << 20;
/// Fewer files than this are not worth a thread.
const MIN_PARALLEL_FILES: usize = 64;
const MAX_THREADS: usize = 8;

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

/// Each thread gets a chunk of the items. Returns the first error, in their order.
fn in_parallel<T: Send, U: Send>(
    items: &mut [T],
    work: impl Fn(&mut T) -> anyhow::Result<U> + Sync,
) -> anyhow::Result<Vec<U>> {
    let threads =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
    let work_on = |chunk: &mut [T]| {
        chunk
            .iter_mut()
            .map(&work)
            .collect::<anyhow::Result<Vec<_>>>()
    };
    if items.len() < MIN_PARALLEL_FILES {
        return work_on(items);
    }
    std::thread::scope(|scope| {
        let chunks = items.chunks_mut(items.len().div_ceil(threads));
        let running: Vec<_> = chunks.map(|chunk| scope.spawn(|| work_on(chunk))).collect();
        let mut all = Vec::new();
        for thread in running {
            let results = thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            all.extend(results?);
        }
        Ok(all)
    })
}

fn checked_metadata(source: &Path) -> anyhow::Result<fs::Metadata> {
    let metadata =
        fs::metadata(source).with_context(|| format!("cannot read {}", source.display()))?;
    ensure!(
        metadata.is_file(),
        "{} is a socket, pipe or device; save its content to a file",
        source.display()
    );
    if metadata.len() > blob::MAX_FILE_BYTES {
        let size = text::bytes(metadata.len());
        let limit = text::bytes(blob::MAX_FILE_BYTES);
        bail!(
            "{} is {size}, and a file may be at most {limit}; split it",
            source.display()
        );
    }
    Ok(metadata)
}

/// Returns the file's hash and size.
pub fn hash_file(file: impl io::Read) -> io::Result<(String, u64)> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(file)?;
    Ok((hasher.finalize().to_hex().to_string(), hasher.count()))
}

impl Snapshot {
    /// Links are followed. `.git` is left out, and so is what its ignore files name.
    /// `cache_folder` is a folder in which hashes are kept for the next time.
    pub fn take(
        root: &Path,
        role: &ContentRole,
        cache_folder: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let name = if root.is_dir() {
            None
        } else {
            root.file_name()
        };
        let folder = match root.parent() {
            Some(parent) if name.is_some() => parent.to_owned(),
            _ => root.to_owned(),
        };
        let mut snapshot = Self {
            folder,
            ..Self::default()
        };
        match name {
            Some(name) => snapshot.add_file(utf8(Path::new(name))?)?,
            None => snapshot.add_folder(root, role)?,
        }

        snapshot.hash_files(KnownHashes::of(root, cache_folder))?;
        snapshot
            .manifest
            .files
            .sort_unstable_by(|a, b| a.path.cmp(&b.path));
        if matches!(role, ContentRole::Code | ContentRole::ComponentCode) {
            snapshot.warn_if_large(root);
        }
        snapshot.encoded = snapshot.manifest.encode_to_vec().into();
        snapshot.hash = blob::hash(&snapshot.encoded);
        Ok(snapshot)
    }

    /// Every file and the manifest itself, by hash.
    pub fn blobs(&self) -> BTreeMap<String, BlobSource> {
        let source = |file: &File| BlobSource::File {
            path: self.folder.join(&file.path),
            size: file.size,
        };
        let files = self
            .manifest
            .files
            .iter()
            .map(|file| (file.hash.clone(), source(file)));
        files
            .chain([(self.hash.clone(), BlobSource::Memory(self.encoded.clone()))])
            .collect()
    }

    /// Nothing is read until all is known to be within the limits.
    fn hash_files(&mut self, known: KnownHashes) -> anyhow::Result<()> {
        let folder = &self.folder;
        let files = &mut self.manifest.files;
        let cached = in_parallel(files, |file| {
            let metadata = checked_metadata(&folder.join(&file.path))?;
            file.executable = metadata.permissions().mode() & 0o100 != 0;
            Ok(known.get(&metadata))
        })?;
        let has_new_hashes = cached.iter().any(Option::is_none);

        let mut pending: Vec<_> = files.iter_mut().zip(cached).collect();
        let hashed = in_parallel(&mut pending, |(file, cached)| {
            let hashed = match cached.take() {
                Some(hashed) => hashed,
                None => {
                    let path = folder.join(&file.path);
                    Hashed::read(&path)
                        .with_context(|| format!("cannot read {}", path.display()))?
                }
            };
            file.hash = hashed.hash.to_hex().as_str().into();
            file.size = hashed.size;
            Ok(hashed)
        })?;
        let _ = known.save(&hashed, has_new_hashes);
        Ok(())
    }

    fn add_folder(&mut self, root: &Path, role: &ContentRole) -> anyhow::Result<()> {
        let mut exclusions = Exclusions::of(root, role)?;
        // `strip_prefix` compares paths part by part, which would cost as much as the walk.
        let start = root.join("").as_os_str().len();
        let relative = |path: &Path| {
            let bytes = path.as_os_str().as_bytes();
            PathBuf::from(OsStr::from_bytes(bytes.get(start..).unwrap_or_default()))
        };

        let mut walk = WalkDir::new(root)
            .min_depth(1)
            .follow_links(true)
            .into_iter();
        let mut empty_folders = BTreeSet::new();
        while let Some(entry) = walk.next() {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => {
                    let path = error
                        .path()
                        .map(relative)
                        .filter(|path| !path.as_os_str().is_empty());
                    let is_folder =
                        error.loop_ancestor().is_some() || error.path().is_some_and(Path::is_dir);
                    let verdict = match path {
                        Some(path) => exclusions.judge(&path, is_folder)?,
                        None => Verdict::Keep,
                    };
                    if verdict == Verdict::Keep {
                        self.skip_broken_link(&error, role)?;
                    }
                    continue;
                }
            };
            let path = relative(entry.path());
            let is_folder = entry.file_type().is_dir();
            match exclusions.judge(&path, is_folder)? {
                Verdict::Keep => {}
                Verdict::Skip if is_folder => {
                    walk.skip_current_dir();
                    continue;
                }
                Verdict::Skip | Verdict::Search => continue,
            }

            let path = utf8(&path)?;
            for parent in tree::parents(&path) {
                empty_folders.remove(parent);
            }
            if is_folder {
                empty_folders.insert(path);
            } else if entry.file_type().is_file() {
                self.add_file(path)?;
            } else {
                self.warnings.push(format!(
                    "{} was left out: it is a socket, pipe or device",
                    entry.path().display()
                ));
            }
        }
        self.manifest.empty_folders = empty_folders.into_iter().collect();
        Ok(())
    }

    /// Only a link may be left out. In data a broken link stands for a file that is missing, as in git-annex.
    fn skip_broken_link(
        &mut self,
        error: &walkdir::Error,
        role: &ContentRole,
    ) -> anyhow::Result<()> {
        let is_loop = error.loop_ancestor().is_some();
        let is_broken = |path: &&Path| path.is_symlink() && (is_loop || !path.exists());
        let Some(link) = error.path().filter(is_broken).map(Path::display) else {
            bail!(
                "cannot read all of {}: {error}; make it readable, or list it in .amlignore",
                self.folder.display()
            )
        };
        ensure!(
            is_loop || *role != ContentRole::Data,
            "the link {link} is broken; fetch the file that it names, or list it in .amlignore"
        );
        self.warnings.push(format!(
            "{link} was left out: the link is broken, or leads in a circle"
        ));
        Ok(())
    }

    fn add_file(&mut self, path: String) -> anyhow::Result<()> {
        if self.manifest.files.len() == blob::MAX_FILES {
            let limit = blob::MAX_FILES;
            let source = self.folder.join(path);
            bail!(
                "a folder may have at most {limit} files, and {} is one more; pack them into archives",
                source.display()
            );
        }
        self.manifest.files.push(File {
            path,
            ..File::default()
        });
        Ok(())
    }

    fn warn_if_large(&mut self, root: &Path) {
        let mut sizes = BTreeMap::<_, u64>::new();
        for file in &self.manifest.files {
            *sizes
                .entry(file.path.split('/').next().unwrap_or_default())
                .or_default() += file.size;
        }
        let total: u64 = sizes.values().sum();
        if total > LARGE_CODE_BYTES {
            let mut sizes: Vec<_> = sizes.into_iter().collect();
            sizes.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
            let largest = text::some_of(
                sizes
                    .iter()
                    .map(|(path, size)| format!("{path} ({})", text::bytes(*size))),
            );
            let root = root.display();
            let total = text::bytes(total);
            self.warnings.push(format!(
                "the code in {root} is {total}: {largest}. List what the job does not need in .amlignore"
            ));
        }
    }
}

fn utf8(path: &Path) -> anyhow::Result<String> {
    if path.as_os_str().len() > blob::MAX_PATH_BYTES {
        let start = text::shorten(&path.to_string_lossy(), 80).into_owned();
        let limit = blob::MAX_PATH_BYTES;
        bail!(
            "the path {start} is longer than {limit} bytes; shorten it, or list it in .amlignore"
        );
    }
    path.to_str().map(Into::into).with_context(|| {
        format!(
            "the name {} is not UTF-8; rename it, or list it in .amlignore",
            path.display()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_link_is_left_out_of_code_and_refused_in_data() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("empty")).unwrap();
        fs::write(folder.path().join("file"), "x").unwrap();
        for (link, target) in [("broken", "nowhere"), ("circle", "."), ("good", "file")] {
            std::os::unix::fs::symlink(target, folder.path().join(link)).unwrap();
        }
        let snapshot = Snapshot::take(folder.path(), &ContentRole::Code, None).unwrap();
        assert!(
            snapshot
                .manifest
                .files
                .iter()
                .map(|file| &file.path)
                .eq(["file", "good"])
        );
        assert_eq!(snapshot.manifest.empty_folders, ["empty"]);
        assert_eq!(snapshot.warnings.len(), 2);
        let refusal = Snapshot::take(folder.path(), &ContentRole::Data, None)
            .err()
            .unwrap()
            .to_string();
        assert!(refusal.contains("broken is broken"), "{refusal}");
    }
}
