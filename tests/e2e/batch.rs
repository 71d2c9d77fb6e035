//! Batch endpoints.

use runyard_needs::needs;
use serde_json::json;

use crate::{
    endpoints::save_mlflow_models,
    support::{TestHome, assert_contains, wait_until},
};

#[needs(serving)]
#[test]
fn an_mlflow_model_scores_files_on_a_cluster_that_grows_for_it_and_shrinks_again() {
    let home = TestHome::new().with_serving_python();
    save_mlflow_models(&home);
    home.ok("compute create -n cpus --size Standard_D1_v2 --max-instances 2 --idle-time-before-scale-down 1");
    home.ok("model create -n sums -t mlflow_model -p table");
    home.write("data/first.csv", "a,b\n1,1\n2,0\n");
    home.write("data/more, too.csv", "\u{feff}b;a\r\n3;0,5\r\n");
    let deployment = "name: sums\nendpoint_name: bulk\nmodel: azureml:sums@latest\nenvironment: host
compute: azureml:cpus\nresources: {instance_count: 2}\nmini_batch_size: 1\nretry_settings: {timeout: 200}";
    home.write("d.yml", deployment);
    home.ok("batch-endpoint create -n bulk");
    assert_contains(
        home.refused("batch-endpoint invoke -n bulk --input data", 1),
        &["no default deployment"],
    );
    home.ok("batch-deployment create -f d.yml --set-default");
    assert!(home.list("compute list-nodes -n cpus").is_empty());

    home.ok("batch-endpoint invoke -n bulk --input data --job-name all");
    home.expect("all", "Completed");
    let expected = "0,3.0,first.csv\n1,4.0,first.csv\n0,4.0,\"more, too.csv\"\n";
    assert_eq!(home.output_file("all", "score/predictions.csv"), expected);

    let one_file = "--input data/first.csv --input-type uri_file --set output_file_name=one.csv";
    home.ok(&format!(
        "batch-endpoint invoke -n bulk {one_file} --job-name one --stream"
    ));
    assert_eq!(
        home.output_file("one", "score/one.csv"),
        "0,3.0,first.csv\n1,4.0,first.csv\n"
    );
    assert_eq!(
        home.json("batch-endpoint list-jobs -n bulk --query [].name"),
        json!(["one", "all"])
    );
    assert_contains(
        home.refused("batch-endpoint invoke -n bulk", 2),
        &["takes one input"],
    );

    wait_until("the cluster to shrink", || {
        home.list("compute list-nodes -n cpus").is_empty()
    });
    home.assert_nothing_is_left();
}

#[test]
fn a_pipeline_deployment_takes_its_inputs_from_each_call() {
    let home = TestHome::new();
    home.cluster("cpus", 1);
    let component = r#"name: greet
type: pipeline
inputs: {names: {type: uri_file}, word: {type: string, default: Hello}}
outputs: {greetings: {type: uri_file}}
jobs:
  say:
    command: sed "s/^/${{inputs.word}} /" "${{inputs.names}}" >"${{outputs.said}}"
    environment: host
    inputs: {names: "${{parent.inputs.names}}", word: "${{parent.inputs.word}}"}
    outputs: {said: "${{parent.outputs.greetings}}"}"#;
    home.write("greet.yml", component);
    home.write(
        "d.yml",
        "name: first\nendpoint_name: bulk\ntype: pipeline\ncomponent: greet.yml\nsettings: {default_compute: cpus}",
    );
    home.write("names", "Ada\n");
    home.write(
        "inputs.yml",
        "inputs: {names: {type: uri_file, path: names}}",
    );

    home.ok("batch-endpoint create -n bulk");
    home.ok("batch-deployment create -f d.yml --set-default");
    home.crash_scheduler();

    for (name, change, greeting) in [
        ("usual", "", "Hello Ada\n"),
        ("other", "--set inputs.word=Hi", "Hi Ada\n"),
    ] {
        home.ok(&format!(
            "batch-endpoint invoke -n bulk -f inputs.yml {change} --job-name {name} --stream"
        ));
        assert_eq!(home.output_file(name, "greetings/greetings"), greeting);
    }

    assert_contains(home.refused("batch-endpoint invoke -n bulk", 2), &["names"]);
    home.ok("batch-endpoint delete -n bulk");
    assert!(home.list("batch-endpoint list").is_empty());
}
