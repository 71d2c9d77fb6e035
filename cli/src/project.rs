//! The files that `runyard run` is given, or finds at the top of a folder.

use std::{
    fs,
    path::{Path, PathBuf},
};

use runyard_spec::{Diagnostic, Document, Draft, Kind, Paths};

use crate::{
    error::bad_input,
    load::{self, Overrides},
    terminal,
};

struct Candidate {
    file: PathBuf,
    /// The file was found in a folder and not named, so it may be something else: a conda file, or a script's own settings.
    in_folder: bool,
    kind: Option<Kind>,
    document: Result<Document, Diagnostic>,
}

/// In the order of their kinds, and without the files that another file refers to.
fn find_candidates(paths: &[PathBuf], overrides: &Overrides) -> anyhow::Result<Vec<Candidate>> {
    let mut candidates = Vec::new();
    for path in paths {
        let in_folder = path.is_dir();
        let files = if in_folder {
            yaml_files(path)?
        } else {
            vec![path.clone()]
        };
        candidates.extend(
            files
                .into_iter()
                .map(|file| Candidate::read(file, in_folder, overrides)),
        );
    }

    let valid = candidates.iter().flat_map(|candidate| &candidate.document);
    let referenced: Vec<_> = valid
        .flat_map(|document| &document.referenced_files)
        .flat_map(fs::canonicalize)
        .collect();
    candidates.retain(|candidate| {
        !(candidate.in_folder
            && fs::canonicalize(&candidate.file).is_ok_and(|file| referenced.contains(&file)))
    });
    candidates.sort_by_key(|candidate| candidate.kind);
    Ok(candidates)
}

/// Every file is checked before anything is done. The documents come in the order of their kinds, jobs last.
pub fn load(paths: &[PathBuf], overrides: &Overrides) -> anyhow::Result<Vec<Document>> {
    let candidates = find_candidates(paths, overrides)?;
    let mut documents = Vec::new();
    let mut left_out = Vec::new();
    // A broken job hides what it refers to, which may not be valid alone. So its error comes first.
    for Candidate {
        file,
        in_folder,
        document,
        ..
    } in candidates.into_iter().rev()
    {
        match document {
            Ok(document) => documents.insert(0, document),
            Err(_) if in_folder && !runyard_spec::looks_like_azure_ml(&file) => left_out.push(file),
            Err(error) => return Err(error.into()),
        }
    }

    for file in left_out {
        terminal::step(
            "Skipped",
            format!("{}, which is not a file of Azure ML's", file.display()),
        );
    }
    if documents.is_empty() {
        return Err(bad_input(
            "there is no job, compute, environment or data file to run",
            "`runyard init DIR` writes an example",
        ));
    }
    for document in &documents {
        load::accept(document)?;
    }
    Ok(documents)
}

impl Candidate {
    fn read(file: PathBuf, in_folder: bool, overrides: &Overrides) -> Self {
        let mut kind = None;
        let document = Draft::from_file(&file).and_then(|mut draft| {
            let found = draft.kind()?;
            kind = Some(found);
            if found == Kind::Job {
                overrides.apply(&mut draft)?;
            }
            draft.validate(found, Paths::MustExist)
        });
        Self {
            file,
            in_folder,
            kind,
            document,
        }
    }
}

fn yaml_files(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let unreadable = |error| {
        bad_input(
            format!("cannot read {}: {error}", folder.display()),
            "check its permissions",
        )
    };
    let is_yaml = |name: String| {
        !name.starts_with('.') && (name.ends_with(".yml") || name.ends_with(".yaml"))
    };
    let entries = fs::read_dir(folder).map_err(unreadable)?.flatten();
    let files = entries.filter(|entry| is_yaml(entry.file_name().to_string_lossy().to_lowercase()));
    let mut files: Vec<_> = files
        .map(|entry| entry.path())
        .filter(|path| path.is_file())
        .collect();
    files.sort();
    Ok(files)
}
