//! Trees of files, links and folders: their names, their modes, and taking a part of one.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    ops::Bound,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use crate::{File, FileType, Manifest, blob};

/// A byte that is not UTF-8 is written as the private-use character this far above it.
const ESCAPE_BASE: u32 = 0x10_FE00;
/// As in Linux.
pub const MAX_LINK_HOPS: usize = 40;

const FILE_MODE: u32 = 0o644;
const EXECUTABLE_MODE: u32 = 0o755;

/// Any path as text, which [`local_path`] turns back into the same bytes.
pub fn path_text(path: &Path) -> String {
    let escape = |byte: &u8| char::from_u32(ESCAPE_BASE + u32::from(*byte));
    let mut text = String::new();
    for chunk in path.as_os_str().as_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            if escaped_byte(character).is_some() {
                text.extend(character.to_string().as_bytes().iter().filter_map(escape));
            } else {
                text.push(character);
            }
        }
        text.extend(chunk.invalid().iter().filter_map(escape));
    }
    text
}

pub fn local_path(text: &str) -> PathBuf {
    let mut bytes = Vec::with_capacity(text.len());
    for character in text.chars() {
        match escaped_byte(character) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    OsString::from_vec(bytes).into()
}

/// The byte is never `/`, `.` or NUL, so text that stays inside a folder stands for a path that does.
fn escaped_byte(character: char) -> Option<u8> {
    let offset = u32::from(character).checked_sub(ESCAPE_BASE)?;
    u8::try_from(offset).ok().filter(|byte| !byte.is_ascii())
}

/// For a message: a byte that is not UTF-8 shows as U+FFFD.
pub fn shown(path: &str) -> String {
    let readable = runyard_text::printable(&local_path(path).to_string_lossy());
    runyard_text::shorten(&readable, 200).into()
}

/// Whether a link at `path` stays in its tree, wherever the other links there lead.
///
/// That holds if it climbs only at its start, where every step is a real folder, and not above the top.
pub fn is_contained_link(path: &str, target: &str) -> bool {
    let steps = || target.split('/').filter(|step| !matches!(*step, "" | "."));
    let climbs = steps().take_while(|step| *step == "..").count();
    let is_relative = !target.is_empty() && !target.starts_with('/') && !target.contains('\0');
    is_relative
        && target.len() <= blob::MAX_PATH_BYTES
        && climbs <= path.matches('/').count()
        && steps().skip(climbs).all(|step| step != "..")
}

/// The target by which a link at `from` names `to`. Both are paths in one tree.
pub fn relative_target(from: &str, to: &str) -> String {
    let mut folder: Vec<_> = from.split('/').collect();
    folder.pop();
    let to: Vec<_> = to.split('/').filter(|step| !step.is_empty()).collect();
    let shared = folder
        .iter()
        .zip(&to)
        .take_while(|(ours, theirs)| ours == theirs)
        .count();
    let mut steps = vec![".."; folder.len() - shared];
    steps.extend(&to[shared..]);
    if steps.is_empty() {
        ".".into()
    } else {
        steps.join("/")
    }
}

/// The folders that `path` lies in, outermost first.
pub fn parents(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(end, _)| &path[..end])
}

/// `path` with a word before its extension, as in `scores.node-1.csv`.
pub fn with_word(path: &str, word: &str) -> String {
    let name_start = path.rfind('/').map_or(0, |slash| slash + 1);
    match path.rfind('.').filter(|dot| *dot > name_start) {
        Some(dot) => format!("{}.{word}{}", &path[..dot], &path[dot..]),
        None => format!("{path}.{word}"),
    }
}

impl File {
    pub fn link(path: impl Into<String>, target: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            r#type: FileType::Link.into(),
            target: target.into(),
            ..Self::default()
        }
    }

    pub fn empty_folder(path: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            r#type: FileType::EmptyFolder.into(),
            ..Self::default()
        }
    }

    pub fn is_regular(&self) -> bool {
        self.r#type() == FileType::Regular
    }

    pub fn is_link(&self) -> bool {
        self.r#type() == FileType::Link
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.r#type(), FileType::Folder | FileType::EmptyFolder)
    }

    pub fn permissions(&self) -> u32 {
        if self.mode == 0 {
            self.usual_permissions()
        } else {
            self.mode & 0o777
        }
    }

    /// The owner can always read the entry. The usual modes are left out, so that equal trees have equal manifests.
    pub fn set_permissions(&mut self, mode: u32) {
        let needed = if self.is_folder() { 0o500 } else { 0o400 };
        let mode = mode & 0o777 | needed;
        self.executable = self.is_regular() && mode & 0o100 != 0;
        self.mode = if mode == self.usual_permissions() {
            0
        } else {
            mode
        };
    }

    fn usual_permissions(&self) -> u32 {
        if self.executable || self.is_folder() {
            EXECUTABLE_MODE
        } else {
            FILE_MODE
        }
    }

    pub fn check(&self) -> Result<(), String> {
        let problem = match self.r#type() {
            _ if !blob::is_contained_path(&self.path) => "is too long, or leaves its folder",
            FileType::Regular if !blob::is_hash(&self.hash) => "has no hash",
            FileType::Link if !is_contained_link(&self.path, &self.target) => {
                "is a link that leaves its folder"
            }
            _ => return Ok(()),
        };
        Err(format!("the path {:?} {problem}", shown(&self.path)))
    }
}

impl Manifest {
    pub fn from_entries(mut entries: Vec<File>) -> Self {
        entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        let mut manifest = Self::default();
        for entry in entries {
            match entry.r#type() {
                FileType::Regular => manifest.files.push(entry),
                FileType::EmptyFolder if entry.mode == 0 => manifest.empty_folders.push(entry.path),
                _ => manifest.others.push(entry),
            }
        }
        manifest
    }

    pub fn into_entries(self) -> Vec<File> {
        let mut entries = self.files;
        entries.extend(self.empty_folders.into_iter().map(File::empty_folder));
        entries.extend(self.others);
        entries
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.empty_folders.is_empty() && self.others.is_empty()
    }

    /// Whether it can be laid out, with nothing written outside its folder.
    pub fn check(&self) -> Result<(), String> {
        if self.files.iter().any(|file| !file.is_regular())
            || self.others.iter().any(File::is_regular)
        {
            return Err("`files` is for regular files alone, and `others` for the rest".into());
        }
        for entry in self.files.iter().chain(&self.others) {
            entry.check()?;
        }
        for path in &self.empty_folders {
            File::empty_folder(path).check()?;
        }

        let links: BTreeSet<_> = self
            .others
            .iter()
            .filter(|entry| entry.is_link())
            .map(|link| link.path.as_str())
            .collect();
        if links.is_empty() {
            return Ok(());
        }
        let paths = self
            .files
            .iter()
            .chain(&self.others)
            .map(|file| &file.path)
            .chain(&self.empty_folders);
        match paths
            .flat_map(|path| parents(path))
            .find(|folder| links.contains(folder))
        {
            Some(link) => Err(format!("{:?} is both a link and a folder", shown(link))),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Links {
    /// Only a link that leads out of the selected part is replaced by what it leads to.
    Keep,
    /// For a reader that knows no links.
    Follow,
}

/// The entry at `path` and those below it, as a program that opens `path` finds them.
///
/// A link that has to be followed is left out if it leads nowhere, or to a folder that holds it.
pub fn select(entries: &[File], path: &str, links: Links) -> Result<Vec<File>, String> {
    let by_path = entries
        .iter()
        .map(|entry| (entry.path.as_str(), entry))
        .collect();
    let mut selection = Selection {
        by_path,
        links,
        being_followed: Vec::new(),
        visited: 0,
        found: Vec::new(),
    };
    if let Some(real) = selection.resolve(path) {
        selection.add(path, &real)?;
    }
    selection.found.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(selection.found)
}

struct Selection<'a> {
    by_path: BTreeMap<&'a str, &'a File>,
    links: Links,
    being_followed: Vec<&'a str>,
    visited: usize,
    found: Vec<File>,
}

impl<'a> Selection<'a> {
    /// `path` with no link in it. `None` if its links go in a circle.
    fn resolve(&self, path: &str) -> Option<String> {
        let mut unvisited: Vec<_> = path.rsplit('/').collect();
        let mut steps = Vec::new();
        let mut hops = 0;
        while let Some(step) = unvisited.pop() {
            match step {
                "" | "." => {}
                ".." => {
                    steps.pop()?;
                }
                name => steps.push(name),
            }
            if let Some(link) = self.by_path.get(steps.join("/").as_str())
                && link.is_link()
            {
                hops += 1;
                if hops > MAX_LINK_HOPS {
                    return None;
                }
                steps.pop();
                unvisited.extend(link.target.rsplit('/'));
            }
        }
        Some(steps.join("/"))
    }

    /// Adds what is at `real`, as if it were at `shown`.
    fn add(&mut self, shown: &str, real: &str) -> Result<(), String> {
        let from_here = self
            .by_path
            .range::<str, _>((Bound::Included(real), Bound::Unbounded))
            .take_while(|(path, _)| path.starts_with(real));
        for entry in from_here.map(|(_, entry)| *entry).collect::<Vec<_>>() {
            let Some(rest) = blob::below(real, &entry.path) else {
                continue;
            };
            self.visited += 1;
            if self.visited > self.by_path.len() + blob::MAX_FILES {
                return Err(format!(
                    "its links lead to more than {} files",
                    blob::MAX_FILES
                ));
            }
            let path = blob::join(shown, rest);
            let can_stay = self.links == Links::Keep && is_contained_link(rest, &entry.target);
            if !entry.is_link() || can_stay {
                self.found.push(File {
                    path,
                    ..entry.clone()
                });
                continue;
            }
            let Some(target) = self.resolve(&entry.path) else {
                continue;
            };
            self.being_followed.push(&entry.path);
            let is_cycle = self
                .being_followed
                .iter()
                .any(|link| blob::below(&target, link).is_some());
            if !is_cycle {
                self.add(&path, &target)?;
            }
            self.being_followed.pop();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use super::*;

    fn file(path: &str) -> File {
        File {
            path: path.into(),
            hash: blob::hash(path.as_bytes()),
            ..File::default()
        }
    }

    #[test]
    fn every_name_has_a_text_of_its_own_and_comes_back_as_it_was() {
        let looks_escaped = path_text(Path::new(OsStr::from_bytes(b"a\xff")));
        let names: [&[u8]; 6] = [
            b"a\xff",
            b"a\xfe",
            b"a\xc3",
            "a\u{fffd}".as_bytes(),
            looks_escaped.as_bytes(),
            b"a\\\n",
        ];
        let texts = names.map(|name| path_text(Path::new(OsStr::from_bytes(name))));
        assert_eq!(BTreeSet::from(texts.clone()).len(), names.len());
        assert!(
            texts
                .iter()
                .map(|text| local_path(text).into_os_string().into_vec())
                .eq(names)
        );
        assert_eq!(path_text(Path::new("é/100%.csv")), "é/100%.csv");
    }

    #[test]
    fn no_link_of_a_manifest_leads_out_and_nothing_lies_below_one() {
        for (path, target) in [
            ("a", "b"),
            ("a", "."),
            ("a/b", "../c/"),
            ("a/b/c", "./../../d"),
        ] {
            assert!(is_contained_link(path, target), "{path} -> {target}");
        }
        for (path, target) in [
            ("a", ".."),
            ("a", "/etc"),
            ("a", ""),
            ("a/b", "../.."),
            ("a", "here/../b"),
        ] {
            assert!(!is_contained_link(path, target), "{path} -> {target}");
        }
        let through_link = Manifest::from_entries(vec![File::link("a", "b"), file("a/c")]);
        assert_eq!(
            through_link.check(),
            Err("\"a\" is both a link and a folder".into())
        );
    }

    #[test]
    fn a_part_of_a_tree_keeps_its_own_links_and_gets_the_content_of_the_others() {
        let tree = [
            file("blobs/h"),
            file("step-9/config"),
            File::link("step-9/alias", "config"),
            File::link("step-9/weights", "../blobs/h"),
            File::link("step-9/top", ".."),
            File::link("latest", "step-9"),
        ];
        let moved = |from: &str, to: &str| File {
            path: to.into(),
            ..file(from)
        };
        let config = moved("step-9/config", "latest/config");
        let weights = moved("blobs/h", "latest/weights");
        assert_eq!(
            select(&tree, "latest", Links::Keep).unwrap(),
            [
                File::link("latest/alias", "config"),
                config.clone(),
                weights.clone()
            ]
        );
        assert_eq!(
            select(&tree, "latest", Links::Follow).unwrap(),
            [
                moved("step-9/config", "latest/alias"),
                config,
                weights.clone()
            ]
        );
        assert_eq!(
            select(&tree, "latest/weights", Links::Keep).unwrap(),
            [weights]
        );
        assert_eq!(select(&tree, "", Links::Keep).unwrap().len(), tree.len());
        assert_eq!(select(&tree, "step", Links::Keep).unwrap(), []);
    }

    #[test]
    fn links_that_multiply_are_refused() {
        let level = |n: u32| {
            ["a", "b"].map(|name| File::link(format!("{n}/{name}"), format!("../{}", n + 1)))
        };
        let tree: Vec<_> = (0..30).flat_map(level).collect();
        assert!(
            select(&tree, "0", Links::Follow)
                .unwrap_err()
                .contains("more than 1000000")
        );
    }
}
