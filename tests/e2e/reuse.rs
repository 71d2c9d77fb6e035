//! Steps that are not run again, and why the others are.

use serde_json::json;

use crate::{
    needs,
    support::{Yard, assert_contains},
};

const CHAIN: &str = r#"type: pipeline
experiment_name: chain
jobs:
  count:
    environment: host
    code: src
    command: sh count.sh '${{inputs.text}}' > '${{outputs.count}}'; echo counted
    inputs: {text: {type: uri_file, path: text.txt}}
    outputs: {count: {type: uri_file}}
  report:
    environment: host
    command: cat '${{inputs.count}}'; exit ${{inputs.code}}
    inputs: {count: '${{parent.jobs.count.outputs.count}}', code: 0}"#;

/// Runs the chain from a folder of its own, and returns what each step says.
#[track_caller]
fn run_from_clone(yard: &Yard, name: &str, text: &str, status: &str, options: &str) -> [String; 2] {
    for (path, content) in [("job.yml", CHAIN), ("src/count.sh", "wc -w < \"$1\""), ("text.txt", text)] {
        yard.write(&format!("{name}/{path}"), content);
    }
    yard.ok(&format!("job create -n {name} -f {name}/job.yml {options}"));
    yard.expect(name, status);
    ["count", "report"].map(|step| yard.show(&format!("{name}_{step}"))["reuse_reason"].as_str().unwrap().into())
}

#[test]
fn a_fresh_clone_is_reused_and_a_changed_byte_or_a_deleted_output_is_run_again() {
    let yard = Yard::new();
    let run = |name, text| run_from_clone(&yard, name, text, "Completed", "");
    assert_eq!(run("first", "a b c"), ["Not reused: no step like it has run before."; 2]);

    let [count, report] = run("clone", "a b c");
    assert!(count.starts_with("Reused first_count") && report.starts_with("Reused first_report"), "{count} {report}");
    assert_eq!(
        yard.json("job list -p clone --query [].[reused,length(attempts[?node])]"),
        json!([[true, 0], [true, 0]])
    );
    assert_eq!((yard.logs("clone_count").as_str(), yard.logs("clone_report").as_str()), ("counted\n", "3\n"));

    // The count is the same, so the step that reads it need not run.
    let [count, report] = run("byte", "a b d");
    assert_eq!(count, "Not reused: the input text changed since clone_count.");
    assert_contains(report, &["Reused first_report"]);

    yard.ok("job delete -n first");
    let [count, _] = run("deleted", "a b c");
    assert_eq!(count, "Not reused: first_count was the same, but it has been deleted with its outputs.");
    assert_eq!(
        (yard.output_file("clone_count", "count/count"), yard.logs("clone_count")),
        ("3\n".into(), "counted\n".into())
    );
}

#[test]
fn a_failed_pipeline_goes_on_from_the_step_that_failed() {
    let yard = Yard::new();
    let failing = "--set jobs.report.inputs.code=1";
    run_from_clone(&yard, "first", "a", "Failed", failing);
    let [count, report] = run_from_clone(&yard, "same", "a", "Failed", failing);
    assert_contains(count + &report, &["Reused first_count", "first_report was the same, but ended Failed"]);
    let [count, report] = run_from_clone(&yard, "mended", "a", "Completed", "");
    assert_contains(count + &report, &["Reused first_count", "the input code changed since same_report"]);
}

#[test]
fn a_step_that_may_have_seen_something_else_is_not_reused() {
    needs!("curl");
    let yard = Yard::new();
    yard.write("shared/table.csv", "1,2\n");
    yard.write("store.yml", format!("name: shared\ntype: folder\npath: {}", yard.path("shared").display()));
    yard.ok("datastore create -f store.yml");
    yard.ok("data create -n table -t uri_file -p azureml://datastores/shared/paths/table.csv");
    yard.write("dice.yml", "name: dice\nenvironment: host\ncommand: date\nis_deterministic: false");
    let pipeline = r#"type: pipeline
jobs:
  registry:
    environment: host
    command: >-
      curl -sSf "$MLFLOW_TRACKING_URI/api/2.0/mlflow/registered-models/search" -H "authorization: Bearer $MLFLOW_TRACKING_TOKEN"
  remote: {environment: host, command: echo, inputs: {x: {type: uri_file, path: 'azureml://datastores/shared/paths/table.csv'}}}
  dice: {component: ./dice.yml}
  versioned: {environment: host, command: echo, inputs: {x: {type: uri_file, path: 'azureml:table@latest'}}}"#;
    for name in ["p", "q"] {
        yard.create(name, pipeline);
        yard.expect(name, "Completed");
    }
    assert_eq!(yard.of_children("q", "reused"), json!([false, false, false, true]));
    let reasons = ["it used the model registry", "table.csv, which may have changed", "`is_deterministic: false`"];
    assert_contains(yard.of_children("q", "detail").to_string(), &reasons);
}
