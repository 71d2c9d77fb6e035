//! Real Azure ML files, with the official loader's verdicts. They are not part of this repository.

use std::path::{Path, PathBuf};

use runyard_needs::needs;
use runyard_spec::{Diagnostic, Draft, Paths};
use serde_json::Value;

/// `RUNYARD_CORPUS` names another folder of the same form.
fn verdicts(pick: impl Fn(&Value) -> bool) -> Vec<(PathBuf, Value)> {
    let default = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/corpus");
    let corpus = std::env::var_os("RUNYARD_CORPUS").map_or(default, PathBuf::from);
    let lines = std::fs::read_to_string(corpus.join("expected.jsonl")).unwrap();
    let picked: Vec<_> = lines
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(pick)
        .map(|verdict| (corpus.join(verdict["path"].as_str().unwrap()), verdict))
        .collect();
    assert!(!picked.is_empty());
    picked
}

fn kind_and_type(path: &Path) -> Result<(&'static str, Option<String>), Diagnostic> {
    let draft = Draft::from_file(path)?;
    let kind = draft.kind()?;
    let document = draft.validate(kind, Paths::Unchecked)?;
    Ok((kind.name(), document.definition.type_name()))
}

#[needs(corpus)]
#[test]
fn every_file_that_the_official_loader_accepts_is_valid_with_its_kind_and_type() {
    let accepted = verdicts(|verdict| verdict["accepted"] == true);
    let failure = |(path, verdict): &(PathBuf, Value)| match kind_and_type(path) {
        Ok((kind, type_name))
            if verdict["kind"] == kind && verdict["type"].as_str() == type_name.as_deref() =>
        {
            None
        }
        Ok(found) => Some(format!("{verdict}: read as {found:?}")),
        Err(error) => Some(error.summary()),
    };
    let failures: Vec<_> = accepted.iter().filter_map(failure).collect();
    assert!(
        failures.is_empty(),
        "{} of {} files:\n{}",
        failures.len(),
        accepted.len(),
        failures.join("\n")
    );
}

#[needs(corpus)]
#[test]
fn the_invalid_files_are_refused_at_the_line_that_is_wrong() {
    for (path, _) in verdicts(|verdict| verdict["why"] == "schema") {
        let excerpt = kind_and_type(&path).unwrap_err().excerpt().unwrap();
        assert!(
            excerpt.contains("< your ") || excerpt.contains("instance_type="),
            "{excerpt}"
        );
    }
}
