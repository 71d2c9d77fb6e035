//! Real Azure ML files, with the official loader's verdicts. They are not part of this repository.

use std::path::Path;

use runyard_spec::{Draft, Kind, Paths};

#[test]
fn every_accepted_file_of_a_kind_that_runyard_reads_is_valid() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/corpus");
    let Ok(verdicts) = std::fs::read_to_string(corpus.join("expected.jsonl")) else {
        // Written past the test harness, which would hide it.
        let notice = format!("skipped: there is no corpus at {}\n", corpus.display());
        return std::io::Write::write_all(&mut std::io::stderr(), notice.as_bytes()).unwrap();
    };
    let (mut checked, mut failures) = (0, Vec::new());
    for verdict in verdicts.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()) {
        let (kind, type_name) = (verdict["kind"].as_str().unwrap(), verdict["type"].as_str());
        let is_read = matches!(
            (kind, type_name),
            ("environment" | "data", _) | ("job", Some("command")) | (_, Some("amlcompute"))
        );
        if verdict["accepted"] != true || !is_read {
            continue;
        }
        checked += 1;
        let found = Draft::from_file(&corpus.join(verdict["path"].as_str().unwrap())).and_then(|draft| {
            let kind = draft.kind()?;
            Ok((kind, draft.validate(kind, Paths::Unchecked)?.definition.type_name()))
        });
        match found {
            Ok(found) if found == (kind.parse::<Kind>().unwrap(), type_name) => {}
            Ok(found) => failures.push(format!("{}: read as {found:?}", verdict["path"])),
            Err(error) => failures.push(error.summary()),
        }
    }
    assert!(checked > 0 && failures.is_empty(), "of {checked} files:\n{}", failures.join("\n"));
}
