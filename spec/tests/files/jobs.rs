use runyard_proto::input;
use runyard_spec::Definition;

use crate::{command, job, load, load_with};

const MINIMAL: &str = "command: echo hi\nenvironment: host\n";

#[test]
fn numbers_stay_as_typed_and_booleans_are_pythons() {
    let yaml = format!(
        "{MINIMAL}inputs: {{a: 1.10, b: 007, c: 25921e05, d: yes, e: off, f: 'true', g: {{value: 1e-3}}}}"
    );
    let values: Vec<_> = command(load(&yaml))
        .inputs
        .into_values()
        .map(|input| input.value.unwrap())
        .collect();
    let expected = ["1.10", "007", "25921e05", "True", "False", "true", "1e-3"];
    assert_eq!(
        values,
        expected.map(|text| input::Value::Literal(text.into()))
    );
}

#[test]
fn set_edits_the_document_before_it_is_validated() {
    let overrides = [
        "environment=host",
        "inputs.rate=0.10",
        "resources.memory=64m",
        "limits.timeout=30",
        "compute=null",
    ];
    let job = job(load_with(
        &[(
            "job.yml",
            b"command: echo ${{inputs.rate}}\ncompute: azureml:cpu",
        )],
        &overrides,
    ));
    let command = job.command().unwrap();
    assert_eq!(
        command.inputs["rate"].value,
        Some(input::Value::Literal("0.10".into()))
    );
    assert_eq!(command.resources.as_ref().unwrap().memory, 64 << 20);
    assert_eq!(command.timeout_seconds, 30);
    assert_eq!(job.compute, "");
}

#[test]
fn set_does_not_descend_into_a_reference() {
    let error = load_with(
        &[("job.yml", MINIMAL.as_bytes())],
        &["environment.image=python"],
    )
    .err()
    .unwrap();
    assert_eq!(
        error.to_string(),
        "--set environment.image: `environment` is not `key: value` pairs, so it has no `image`"
    );
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = "command: |\n  echo é\n  echo 2\nenvironment: host\n";
    let utf16 = |order: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(order)
            .collect::<Vec<_>>()
    };
    let saved = [
        format!("\u{feff}{text}").into_bytes(),
        text.replace('\n', "\r\n").into_bytes(),
        format!("---\n{text}---\n").into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    for bytes in saved {
        assert_eq!(job(load_with(&[("job.yml", &bytes)], &[])), job(load(text)));
    }
}

#[test]
fn merge_keys_yield_to_the_mappings_own_keys() {
    let yaml = format!(
        "{MINIMAL}tags: &shared {{A: one, B: two}}\nenvironment_variables: {{B: mine, <<: *shared}}"
    );
    let document = load(&yaml).unwrap();
    assert!(document.warnings.is_empty());
    let variables = command(Ok(document)).environment_variables;
    assert_eq!(variables["A"], "one");
    assert_eq!(variables["B"], "mine");
}

#[test]
fn azures_own_keys_get_one_notice_and_unsupported_ones_are_named() {
    let yaml = format!(
        "{MINIMAL}identity: {{type: managed}}\nresources: {{locations: [x], docker_args: --privileged}}"
    );
    let document = load(&yaml).unwrap();
    let messages = |all: &[runyard_spec::Diagnostic]| {
        all.iter()
            .map(|note| note.message.clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        messages(&document.warnings),
        ["ignored, as meaningful only inside Azure: `identity`, `locations`"]
    );
    assert_eq!(
        messages(&document.unsupported),
        [
            "`docker_args` cannot have `--privileged`: it can have -v, --ipc, --ulimit, --device, --cap-add and --shm-size"
        ]
    );
}

#[test]
fn a_cluster_has_azures_defaults() {
    let Definition::Compute(compute) = load("name: cpu\ntype: AmlCompute").unwrap().definition
    else {
        panic!()
    };
    assert_eq!(compute.size, "Standard_DS3_v2");
    assert_eq!(compute.min_instances, 0);
    assert_eq!(compute.max_instances, 4);
    assert_eq!(compute.idle_seconds_before_scale_down, 120);
}

#[test]
fn quotes_and_brackets_may_go_on_at_any_indentation_as_in_azure() {
    let yaml = "environment: host\ninputs:\n  a: 'it''s\n  \"two\"\nlines'\ntags: {\nx: y\n}\ncommand: \"echo \\\"a\\\"\nb\\\nc\"";
    let read = job(load(yaml));
    let command = read.command().unwrap();
    assert_eq!(command.command, "echo \"a\" bc");
    assert_eq!(read.tags["x"], "y");
    assert_eq!(
        command.inputs["a"].value,
        Some(runyard_proto::input::Value::Literal(
            "it's \"two\" lines".into()
        ))
    );
    assert!(
        load("environment: host\ncommand: \"echo\ncode: .")
            .err()
            .unwrap()
            .to_string()
            .contains("not valid YAML")
    );
}
