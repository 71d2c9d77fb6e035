use std::{fs, path::Path};

use runyard_spec::key_reference;

/// `UPDATE_EXPECT=1 cargo test` writes it anew.
#[test]
fn the_reference_is_the_grammar() {
    expect_test::expect_file!["../../../docs/yaml.md"].assert_eq(&key_reference());
}

#[test]
fn no_table_is_left_out_of_the_reference() {
    let reference = key_reference().to_lowercase();
    let files =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src/grammar/keys")).unwrap();
    let sources: String = files
        .map(|file| fs::read_to_string(file.unwrap().path()).unwrap())
        .collect();
    let titles = sources
        .split("Object::new(")
        .skip(1)
        .map(|rest| rest.split('"').nth(1).unwrap());
    let mut left_out: Vec<_> = titles
        .filter(|title| !reference.contains(&format!("### {}\n", title.to_lowercase())))
        .collect();
    left_out.sort_unstable();
    let have_no_keys = ["Bayesian sampling", "default scaling", "grid sampling"];
    let cannot_be_used = [
        "a OneLake datastore",
        "a Synapse Spark pool",
        "a file datastore",
        "a first-generation data lake",
        "an AutoML job for images or text",
    ];
    left_out.retain(|title| !have_no_keys.contains(title));
    assert_eq!(left_out, cannot_be_used);
}
