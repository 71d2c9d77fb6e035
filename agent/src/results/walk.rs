//! Listing the trees that a command has written.
//!
//! A link that stays in its tree is listed as a link. One that leads to an input or to another file of the job is
//! listed as what it leads to. Nothing else is read, whatever a link says.

use std::{
    ffi::OsString,
    fs, io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use runyard_proto::{
    File, FileType, blob, pod,
    tree::{self, MAX_LINK_HOPS, path_text},
};
use rustix::fs::{Mode, OFlags};
use walkdir::{DirEntry, WalkDir};

use super::upload_index::Stamp;
use crate::attempt_folder::Folder;

/// A folder to keep, and where its files go among the run's.
#[derive(Clone)]
pub(super) struct Tree {
    /// Within the folder that the command shares with the agent.
    pub folder: PathBuf,
    pub output: String,
    pub prefix: &'static str,
}

#[derive(Clone, PartialEq)]
pub(super) struct Entry {
    pub output: String,
    /// Without its hash.
    pub file: File,
    /// With no link in it.
    pub source: PathBuf,
    pub stamp: Stamp,
}

#[derive(Default)]
pub(super) struct Listing {
    pub entries: Vec<Entry>,
    /// Each says what cannot be kept as it is, and why.
    pub problems: Vec<String>,
    /// Modes kept the agent from reading some of it.
    pub was_denied: bool,
    /// There were too many files to list them all.
    pub is_cut: bool,
    /// Files are missing from it, for one of those reasons or another. A stray link or socket is no gap.
    pub has_gaps: bool,
}

#[derive(Clone)]
pub(super) struct Walker {
    /// With links resolved.
    pub root: PathBuf,
    /// The paths by which a command can know the root.
    aliases: [PathBuf; 3],
}

struct Walk<'a> {
    walker: &'a Walker,
    tree: &'a Tree,
    /// If set, links that leave the tree are not followed, and the entries that it picks are skipped.
    skips: Option<fn(&DirEntry) -> bool>,
    /// The folders that are being listed, outermost first, each with its path in the result.
    open: Vec<(PathBuf, String)>,
    /// The first of the entries that count against the limit.
    counted_from: usize,
    listing: Listing,
}

impl Tree {
    pub fn of_artifacts(name: &'static str) -> Self {
        Self {
            folder: Path::new("job/work").join(name),
            output: String::new(),
            prefix: name,
        }
    }

    pub fn of_output(name: &str) -> Self {
        Self {
            folder: Path::new("job/outputs").join(name),
            output: name.into(),
            prefix: "",
        }
    }

    pub fn holds(&self, output: &str, path: &str) -> bool {
        self.output == output && blob::below(self.prefix, path).is_some()
    }
}

impl Entry {
    pub fn shown(&self) -> String {
        shown(&self.output, &self.file.path)
    }
}

/// As `job files` names it.
fn shown(output: &str, path: &str) -> String {
    let folder = if output.is_empty() || output.starts_with('.') {
        ""
    } else {
        &format!("named-outputs/{output}")
    };
    tree::shown(&blob::join(folder, path))
}

impl Walker {
    pub fn new(folder: &Folder) -> io::Result<Self> {
        let root = folder.shared.canonicalize()?;
        Ok(Self {
            aliases: [
                root.clone(),
                folder.shared.clone(),
                pod::SHARED_MOUNT.into(),
            ],
            root,
        })
    }

    pub fn list(&self, trees: &[Tree]) -> Listing {
        let mut listing = Listing::default();
        for tree in trees {
            listing = Walk {
                walker: self,
                tree,
                skips: None,
                open: Vec::new(),
                counted_from: 0,
                listing,
            }
            .run();
        }
        listing
    }

    pub fn list_without_following(&self, tree: &Tree, skips: fn(&DirEntry) -> bool) -> Listing {
        Walk {
            walker: self,
            tree,
            skips: Some(skips),
            open: Vec::new(),
            counted_from: 0,
            listing: Listing::default(),
        }
        .run()
    }

    /// `source` is an entry's.
    pub fn open(&self, source: &Path) -> io::Result<fs::File> {
        let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = fs::File::from(rustix::fs::open(source, flags, Mode::empty())?);
        // A running command could have swapped a folder for a link in the meantime.
        let is_unchanged =
            fs::read_link(descriptor_path(&file))? == source && file.metadata()?.is_file();
        if is_unchanged {
            Ok(file)
        } else {
            Err(io::Error::other("it was moved while being read"))
        }
    }

    /// Follows links as the command would. Both paths are within the root, and the result need not exist.
    fn resolve(&self, path: &Path) -> Result<PathBuf, &'static str> {
        const OUTSIDE: &str =
            "it is a link to something outside the job that is missing or cannot be copied";
        let steps_of = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let mut unvisited = steps_of(path);
        let mut real = PathBuf::new();
        let mut hops = 0;
        while let Some(step) = unvisited.pop() {
            if step == ".." {
                real = real.parent().ok_or(OUTSIDE)?.into();
                continue;
            }
            if step == "." {
                continue;
            }
            real.push(step);
            let Ok(target) = fs::read_link(self.root.join(&real)) else {
                continue;
            };
            hops += 1;
            if hops > MAX_LINK_HOPS {
                return Err("its links go in a circle");
            }
            real.pop();
            if target.is_relative() {
                unvisited.extend(steps_of(&target));
            } else {
                let within = self
                    .aliases
                    .iter()
                    .find_map(|root| target.strip_prefix(root).ok())
                    .ok_or(OUTSIDE)?;
                real.clear();
                unvisited.extend(steps_of(within));
            }
        }
        if real.starts_with("job") || real.starts_with("inputs") {
            Ok(real)
        } else {
            Err(OUTSIDE)
        }
    }
}

impl Walk<'_> {
    fn run(mut self) -> Listing {
        let tree = self.tree;
        let first = self.listing.entries.len();
        self.counted_from = first;
        if self
            .walker
            .root
            .join(&tree.folder)
            .symlink_metadata()
            .is_ok()
        {
            match self.walker.resolve(&tree.folder) {
                Ok(real) => self.add_content(real, tree.prefix.into()),
                Err(why) => self.note_problem(tree.prefix, why),
            }
        }
        let listed = self.listing.entries.split_off(first);
        self.listing.entries.extend(without_implied_folders(listed));
        self.listing
    }

    /// Adds the file or the whole folder at `real`.
    fn add_content(&mut self, real: PathBuf, path: String) {
        let top = self.walker.root.join(&real);
        let is_whole_tree = self.open.is_empty();
        self.open.push((real.clone(), path.clone()));
        let skips = self.skips;
        let walk = WalkDir::new(&top)
            .follow_root_links(false)
            .sort_by_file_name()
            .into_iter();
        let mut walk = walk
            .filter_entry(|entry| entry.depth() == 0 || !skips.is_some_and(|skips| skips(entry)));
        let mut counted = path.clone();
        while let Some(found) = walk.next() {
            // Each subfolder counts by itself there, so that an unpacked data set does not hide the model beside it.
            if skips.is_some()
                && let Ok(entry) = &found
                && entry.depth() == 1
            {
                self.counted_from = self.listing.entries.len();
                counted = blob::join(&path, &path_text(Path::new(entry.file_name())));
            }
            if self.listing.entries.len() - self.counted_from > blob::MAX_FILES {
                self.note_cut(&counted);
                walk.skip_current_dir();
                continue;
            }
            self.add_found(found, &top, &real, &path, is_whole_tree);
        }
        self.open.pop();
    }

    /// One step of the walk below `top`, which is `real` within the walker's root and `top_path` in the result.
    fn add_found(
        &mut self,
        found: walkdir::Result<DirEntry>,
        top: &Path,
        real: &Path,
        top_path: &str,
        is_whole_tree: bool,
    ) {
        let source = match &found {
            Ok(entry) => entry.path().to_owned(),
            Err(error) => error.path().unwrap_or(top).to_owned(),
        };
        let rest = source.strip_prefix(top).unwrap_or(&source).to_owned();
        let within = path_text(&rest);
        let path = blob::join(top_path, &within);
        let metadata = found.and_then(|entry| entry.metadata());
        match metadata.map_err(io::Error::from) {
            Ok(metadata) if metadata.is_dir() && is_whole_tree && within.is_empty() => {}
            Ok(metadata) if metadata.is_dir() => {
                self.add(File::empty_folder(path), source, &metadata)
            }
            Ok(metadata) if metadata.is_file() => {
                // A file that has taken the place of an output's folder goes by the output's name.
                let path = if path.is_empty() {
                    self.tree.output.clone()
                } else {
                    path
                };
                let file = File {
                    path,
                    size: metadata.len(),
                    ..File::default()
                };
                self.add(file, source, &metadata);
            }
            Ok(metadata) if metadata.is_symlink() => {
                self.add_link(&real.join(rest), &within, path, &metadata)
            }
            Ok(_) => self.note_problem(&path, "it is a socket, pipe or device"),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.note_problem(&path, "it is a link to something that does not exist");
            }
            Err(error) => {
                self.listing.has_gaps = true;
                self.listing.was_denied |= error.kind() == io::ErrorKind::PermissionDenied;
                self.note_problem(&path, &error.kind().to_string());
            }
        }
    }

    /// `within` is the link's path in the innermost open folder.
    fn add_link(&mut self, link: &Path, within: &str, path: String, metadata: &fs::Metadata) {
        let source = self.walker.root.join(link);
        let written = fs::read_link(&source)
            .map(|target| path_text(&target))
            .unwrap_or_default();
        if tree::is_contained_link(within, &written) {
            self.add(File::link(path, written), source, metadata);
            return;
        }
        let real = match self.walker.resolve(link) {
            Ok(real) => real,
            Err(why) => {
                self.note_problem(&path, why);
                return;
            }
        };
        let in_result = self
            .open
            .iter()
            .find_map(|(folder, shown)| Some((shown, real.strip_prefix(folder).ok()?)));
        if let Some((folder, rest)) = in_result {
            let target = tree::relative_target(&path, &blob::join(folder, &path_text(rest)));
            self.add(File::link(path, target), source, metadata);
        } else if self.skips.is_some() {
            self.note_problem(&path, "it is a link that leads elsewhere");
        } else if self.open.len() > MAX_LINK_HOPS
            || self
                .open
                .iter()
                .any(|(folder, _)| folder.starts_with(&real))
        {
            self.note_problem(&path, "it is a link to a folder that holds it");
        } else {
            self.add_content(real, path);
        }
    }

    fn add(&mut self, mut file: File, source: PathBuf, metadata: &fs::Metadata) {
        if !file.is_link() {
            file.set_permissions(metadata.mode());
        }
        if file.path.len() > blob::MAX_PATH_BYTES || file.target.len() > blob::MAX_PATH_BYTES {
            let why = format!("its path is longer than {} bytes", blob::MAX_PATH_BYTES);
            if !file.is_regular() {
                self.note_problem(&file.path, &why);
                return;
            }
            let short = shortened(self.tree.prefix, &file.path);
            self.note_problem(
                &file.path,
                &format!("{why}, so it is kept as {}", tree::shown(&short)),
            );
            file.path = short;
        }
        self.listing.entries.push(Entry {
            output: self.tree.output.clone(),
            file,
            source,
            stamp: Stamp::of(metadata),
        });
    }

    fn note_cut(&mut self, path: &str) {
        if !self.listing.is_cut {
            self.listing.is_cut = true;
            self.note_problem(path, &format!("it has more than {} files", blob::MAX_FILES));
        }
        self.listing.has_gaps = true;
    }

    fn note_problem(&mut self, path: &str, why: &str) {
        self.listing
            .problems
            .push(format!("{} ({why})", shown(&self.tree.output, path)));
    }
}

/// Each folder comes just before what it holds. One that holds something needs an entry only for an unusual mode.
fn without_implied_folders(entries: Vec<Entry>) -> Vec<Entry> {
    let mut needed = Vec::new();
    let mut entries = entries.into_iter().peekable();
    while let Some(mut entry) = entries.next() {
        let holds_next = entries
            .peek()
            .is_some_and(|next| blob::below(&entry.file.path, &next.file.path).is_some());
        if entry.file.is_folder() && holds_next {
            entry.file.set_type(FileType::Folder);
        }
        if entry.file.r#type() != FileType::Folder || entry.file.mode != 0 {
            needed.push(entry);
        }
    }
    needed
}

fn shortened(prefix: &str, path: &str) -> String {
    let name = path.rsplit('/').next().unwrap_or_default();
    blob::join(
        prefix,
        &format!("long-paths/{:.16}/{name}", blob::hash(path.as_bytes())),
    )
}

pub(super) fn descriptor_path(file: &fs::File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `script` in the working folder, and describes `./outputs`.
    fn list_after(script: &str) -> (Vec<String>, Vec<String>) {
        let root = tempfile::tempdir().unwrap();
        let setup = "umask 022; mkdir -p inputs/data/cats job/work/outputs; echo cat >inputs/data/cats/1.jpg; cd job/work";
        let mut shell = std::process::Command::new("sh");
        shell.arg("-ec").arg(format!("{setup}; {script}"));
        assert!(shell.current_dir(&root).status().unwrap().success());
        let walker = Walker::new(&Folder {
            shared: root.path().into(),
            ..Folder::default()
        })
        .unwrap();
        let listing = walker.list(&[Tree::of_artifacts("outputs")]);
        let describe = |Entry { file, .. }: &Entry| match file.r#type() {
            FileType::Link => format!("{} -> {}", file.path, file.target),
            FileType::Regular => format!(
                "{} {:o}, {} bytes",
                file.path,
                file.permissions(),
                file.size
            ),
            FileType::EmptyFolder | FileType::Folder => {
                format!("{}/ {:o}", file.path, file.permissions())
            }
        };
        (
            listing.entries.iter().map(describe).collect(),
            listing.problems,
        )
    }

    #[test]
    fn links_within_stay_links_and_links_to_the_jobs_other_files_keep_their_content() {
        let (entries, problems) = list_after(
            "mkdir -p outputs/9 outputs/empty vocabulary; echo w >outputs/9/w; chmod 600 outputs/9/w; chmod 700 outputs/9
             echo words >vocabulary/all; ln -s all vocabulary/alias; ln -s $PWD/outputs/9 vocabulary/back
             cd outputs; ln -s 9 latest; ln -s /runyard/job/work/outputs/9/w best; ln -s nothing dangling
             ln -s /runyard/inputs/data/cats cats; ln -s ../vocabulary tokens",
        );
        assert_eq!(problems, [""; 0]);
        assert_eq!(
            entries,
            [
                "outputs/9/ 700",
                "outputs/9/w 600, 2 bytes",
                "outputs/best -> 9/w",
                "outputs/cats/1.jpg 644, 4 bytes",
                "outputs/dangling -> nothing",
                "outputs/empty/ 755",
                "outputs/latest -> 9",
                "outputs/tokens/alias -> all",
                "outputs/tokens/all 644, 6 bytes",
                "outputs/tokens/back -> ../9",
            ]
        );
    }

    #[test]
    fn what_cannot_be_kept_is_named_and_nothing_outside_the_job_is_read() {
        let (entries, problems) = list_after(
            "echo secret >../../token; cd outputs; ln -s ../../../token a; ln -s /etc/passwd b; ln -s .. c
             ln -s /runyard/inputs/data/*.png d; mkfifo e",
        );
        assert_eq!(entries, [""; 0]);
        let causes = [
            "outside the job",
            "outside the job",
            "a folder that holds it",
            "does not exist",
            "pipe",
        ];
        assert_eq!(problems.len(), causes.len());
        assert!(
            problems
                .iter()
                .zip(causes)
                .all(|(problem, cause)| problem.contains(cause)),
            "{problems:?}"
        );
    }

    #[test]
    fn a_file_whose_path_is_too_long_is_a_problem_and_is_kept_all_the_same() {
        let folder = format!("outputs{}", format!("/{}", "d".repeat(200)).repeat(15));
        let (entries, problems) =
            list_after(&format!("mkdir -p {folder}; echo w >{folder}/model.pt"));
        assert!(
            entries
                .iter()
                .any(|entry| entry.starts_with("outputs/long-paths/")
                    && entry.ends_with("/model.pt 644, 2 bytes"))
        );
        assert!(
            problems
                .last()
                .unwrap()
                .contains("longer than 2048 bytes, so it is kept as outputs/long-paths/")
        );
    }
}
