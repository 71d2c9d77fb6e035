//! The paths of a snapshot, and the patterns that leave some out.

use std::{
    collections::BTreeSet,
    fs,
    path::{Component, Path},
};

use arbitrary::{Result, Unstructured};
use runyard_client::Snapshot;
use runyard_proto::{ContentRole, blob};
use runyard_spec::uri::relative_path;

use crate::random_text;

const PATH: &str = "/¦/¦a¦a¦b¦.¦..¦\\¦ ¦é¦*¦!¦\n";
const PATTERNS: &str = "/¦a¦b¦*¦**¦?¦!¦[¦]¦{¦}¦\\¦#¦ ¦.¦\n¦\r\n¦\u{feff}";

pub fn holds(random: &mut Unstructured) -> Result<()> {
    let paths = (0..6)
        .map(|_| random_text(random, PATH, 6))
        .collect::<Result<Vec<_>>>()?;
    for path in &paths {
        let stays_inside = Path::new(path)
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        assert!(stays_inside || !blob::is_contained_path(path), "{path:?}");
        if let Ok(plain) = relative_path(path) {
            assert!(
                plain.is_empty() || blob::is_contained_path(&plain),
                "{path:?}"
            );
            assert_eq!(relative_path(&plain).as_ref(), Ok(&plain));
        }
    }
    let contained: Vec<_> = paths
        .iter()
        .filter(|path| blob::is_contained_path(path))
        .collect();
    if let [folder, path, ..] = contained[..] {
        assert_eq!(
            blob::below(folder, &blob::join(folder, path)),
            Some(path.as_str())
        );
        assert_eq!(
            blob::below(folder, path).is_some(),
            Path::new(path).starts_with(folder),
            "{folder:?} {path:?}"
        );
    }
    if random.ratio(1, 4)? {
        a_snapshot_has_what_the_folder_has(random, &contained)
    } else {
        Ok(())
    }
}

fn a_snapshot_has_what_the_folder_has(random: &mut Unstructured, paths: &[&String]) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let mut written = BTreeSet::new();
    for &path in paths.iter().filter(|path| !path.contains(".git")) {
        let file = folder.path().join(path);
        // One path may need a folder where another has a file.
        if fs::create_dir_all(file.parent().unwrap()).is_ok() && fs::write(file, path).is_ok() {
            written.insert(path.clone());
        }
    }

    let take = |role| {
        let manifest = Snapshot::take(folder.path(), &role, None).ok()?.manifest;
        manifest.check().unwrap();
        let mut kept = BTreeSet::new();
        for file in manifest.files {
            if !file.path.ends_with("ignore") {
                assert_eq!(file.hash, blob::hash(file.path.as_bytes()));
                kept.insert(file.path);
            }
        }
        Some(kept)
    };
    assert_eq!(take(ContentRole::Code).as_ref(), Some(&written));

    let patterns = random_text(random, PATTERNS, 10)?;
    let context = ContentRole::BuildContext {
        dockerfile: "Dockerfile".into(),
    };
    for (name, role) in [
        (".amlignore", ContentRole::Code),
        (".dockerignore", context),
    ] {
        // The last line that matches counts.
        fs::write(folder.path().join(name), format!("{patterns}\n**")).unwrap();
        assert!(
            take(role.clone()).is_none_or(|kept| kept.is_empty()),
            "{patterns:?}"
        );
        fs::write(folder.path().join(name), format!("{patterns}\n!**")).unwrap();
        assert!(
            take(role).is_none_or(|kept| kept == written),
            "{patterns:?}"
        );
    }
    Ok(())
}
