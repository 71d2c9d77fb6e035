//! Which builds share downloaded packages.
//!
//! A build's folder is made of hard links into its cache, so whatever runs in one build could change all that share it.
//! So they share it only if they trust the same code, and a package's build script runs apart from it.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

use runyard_proto::{EnvironmentSpec, Work, blob};
use walkdir::WalkDir;

/// For the base image, whose packages are Runyard's choice.
pub(super) const OF_BASE: &str = "base";

/// The name of the cache for published packages. It is equal for the builds of a workspace that have the same image,
/// channels and indexes.
pub(super) fn of_published(work: &Work, spec: &EnvironmentSpec) -> String {
    let conda = spec.conda.clone().unwrap_or_default();
    let options = conda
        .pip
        .iter()
        .filter(|line| line.starts_with('-') && !is_source(line));
    let origins = conda
        .dependencies
        .iter()
        .filter_map(|package| Some(package.rsplit_once([':', '/'])?.0));
    let mut sources: Vec<_> = conda
        .channels
        .iter()
        .chain(options)
        .map(String::as_str)
        .chain(origins)
        .collect();
    sources.sort();
    sources.dedup();
    name(&[&work.workspace, &spec.image, &sources.join("\n")])
}

/// The name of the cache for build scripts. It holds no file that an environment links to.
pub(super) fn of_sources(work: &Work) -> String {
    name(&[&work.workspace, &work.owner])
}

fn name(parts: &[&str]) -> String {
    blob::hash(parts.join("\0").as_bytes())[..16].into()
}

/// Whether a line for pip names a folder, a file or a URL, and not a package in an index.
pub(super) fn is_source(line: &str) -> bool {
    match line.strip_prefix('-') {
        Some(option) => option.starts_with("e ") || option.starts_with("-editable"),
        None => line.starts_with('.') || line.contains(['/', '@']),
    }
}

/// Gives each file a copy of its own, so that writing to it changes no other folder.
pub(super) fn break_links(folder: &Path) -> io::Result<()> {
    let spare = folder.with_extension("copy");
    for entry in WalkDir::new(folder)
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?
    {
        let metadata = entry.metadata()?;
        if metadata.is_file() && metadata.nlink() > 1 {
            fs::copy(entry.path(), &spare)?;
            // Python's bytecode is good only for a source of the same time.
            fs::File::open(&spare)?.set_modified(metadata.modified()?)?;
            fs::rename(&spare, entry.path())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use runyard_proto::CondaSpec;

    use super::*;

    fn cache(workspace: &str, image: &str, dependency: &str, pip: &str) -> String {
        let conda = CondaSpec {
            dependencies: vec![dependency.into()],
            pip: vec![pip.into()],
            ..CondaSpec::default()
        };
        let spec = EnvironmentSpec {
            image: image.into(),
            conda: Some(conda),
            ..EnvironmentSpec::default()
        };
        let work = Work {
            workspace: workspace.into(),
            ..Work::default()
        };
        of_published(&work, &spec)
    }

    #[test]
    fn only_builds_that_trust_the_same_code_share_packages() {
        let first = cache("vision", "a", "python", "six");
        assert_eq!(first, cache("vision", "a", "numpy", "-e ./own"));
        assert_ne!(first, cache("speech", "a", "python", "six"));
        assert_ne!(first, cache("vision", "b", "python", "six"));
        assert_ne!(first, cache("vision", "a", "mine::python", "six"));
        assert_ne!(
            first,
            cache("vision", "a", "python", "--extra-index-url https://mine")
        );
    }
}
