//! Pipelines: order, bindings and settings.

use runyard_needs::needs;
use serde_json::json;

use crate::support::{
    GATE, TestHome, assert_contains, components::IN_CONTAINER, services::Postgres,
};

const GREET: &str = "name: greet
environment: host
command: echo ${{inputs.word}} $[[${{inputs.more}}]] > '${{outputs.text}}'
inputs: {word: {type: string, default: hello}, more: {type: string, optional: true}}
outputs: {text: {type: uri_file}}";

const SHOUT: &str = "type: pipeline
name: shout
inputs: {text: {type: uri_file}}
outputs: {loud: {type: uri_file}}
jobs:
  upper:
    environment: host
    command: tr a-z A-Z < '${{inputs.text}}' > '${{outputs.loud}}'
    inputs: {text: '${{parent.inputs.text}}'}
    outputs: {loud: '${{parent.outputs.loud}}'}";

const WHOLE: &str = r#"type: pipeline
settings: {default_compute: 'azureml:one'}
inputs: {who: "it's $USER", elsewhere: two, note: {type: uri_file, path: note.txt}}
outputs: {all: {type: uri_folder, name: greetings}}
jobs:
  join:
    environment: host
    command: >-
      cat '${{inputs.plain}}' '${{inputs.loud}}' '${{inputs.note}}' '${{inputs.side}}/outputs/left' > '${{outputs.all}}/all';
      echo "$WHO" >> '${{outputs.all}}/all'
    environment_variables: {WHO: '${{parent.inputs.who}}'}
    inputs:
      plain: ${{parent.jobs.plain.outputs.text}}
      loud: ${{parent.jobs.nested.outputs.loud}}
      note: ${{parent.inputs.note}}
      side: ${{parent.jobs.side.outputs.artifacts}}
    outputs: {all: '${{parent.outputs.all}}'}
  plain: {component: ./greet.yml}
  named:
    component: azureml:greet@latest
    compute: ${{parent.inputs.elsewhere}}
    inputs: {word: hi, more: there}
  nested:
    type: pipeline
    component: ./shout.yml
    inputs: {text: '${{parent.jobs.named.outputs.text}}'}
  side: {environment: host, command: echo aside > outputs/left, outputs: {artifacts: }}"#;

fn every_kind_of_step_gets_what_is_bound_to_it(home: &TestHome) {
    home.cluster("one", 2);
    home.cluster("two", 1);
    for (path, content) in [
        ("greet.yml", GREET),
        ("shout.yml", SHOUT),
        ("note.txt", "a note\n"),
    ] {
        home.write(path, content);
    }

    home.ok("component create -f greet.yml");
    home.create("p", WHOLE);
    assert_eq!(home.expect("p", "Completed"), "5 steps completed.");
    assert_eq!(
        home.output_file("p", "all/all"),
        "hello\nHI THERE\na note\naside\nit's $USER\n"
    );
    assert_eq!(
        ["p_named", "p_nested_upper"].map(|step| home.show(step)["compute"].take()),
        ["two", "one"]
    );
    assert_eq!(
        home.json("data list -n greetings --query [].version"),
        json!(["1"])
    );

    home.ok("job create -n again -f p.yml --set inputs.who=nobody");
    home.expect("again", "Completed");
    assert_eq!(
        home.of_children("again", "reused"),
        json!([false, true, true, false, true])
    );
    assert_eq!(home.show("again_nested_upper")["reused"], true);
    assert_eq!(
        home.output_file("again", "all/all"),
        "hello\nHI THERE\na note\naside\nnobody\n"
    );
}

#[test]
fn inline_steps_files_registered_components_and_nested_pipelines_are_bound_together() {
    every_kind_of_step_gets_what_is_bound_to_it(&TestHome::new());
}

#[needs(postgres)]
#[test]
fn on_postgresql_too() {
    let postgres = Postgres::start();
    every_kind_of_step_gets_what_is_bound_to_it(&TestHome::on(&postgres));
}

/// `left` and `right` wait at the gate, and `last` needs `left`.
fn fork(settings: &str, left_ends: &str) -> String {
    format!(
        "type: pipeline\ncompute: c\nsettings: {{{settings}}}\njobs:
  left: {{environment: host, command: 'echo began; {left_ends}', outputs: {{out: }}}}
  right: {{environment: host, command: 'echo began; {GATE}'}}
  last: {{environment: host, command: echo, inputs: {{x: '${{{{parent.jobs.left.outputs.out}}}}'}}}}"
    )
}

#[test]
fn independent_steps_run_side_by_side_through_a_crash_and_are_cancelled_together() {
    let home = TestHome::new();
    home.cluster("c", 2);
    let start = |name: &str| {
        home.create(name, &fork("force_rerun: true", GATE));
        home.wait_for_child_log(&format!("{name}_left"), "began");
        home.wait_for_child_log(&format!("{name}_right"), "began");
    };

    start("p");
    assert_eq!(home.of_children("p", "detail")[2], "It needs left.");
    home.crash_scheduler();
    home.open_gates();
    home.expect("p", "Completed");
    assert_eq!(
        home.json("job list -p p --query [].length(attempts)"),
        json!([1, 1, 1])
    );

    start("q");
    assert_contains(
        home.show("q_left")["reuse_reason"].to_string(),
        &["`force_rerun`"],
    );
    home.ok("job cancel -n q");
    home.expect("q", "Canceled");
    assert_eq!(
        home.json("job list -p q --query [].status"),
        json!(["Canceled", "Canceled"])
    );
    home.assert_nothing_is_left();
}

#[test]
fn a_failed_step_stops_the_others_only_if_the_settings_say_so() {
    let home = TestHome::new();
    home.cluster("c", 2);
    home.create("stops", &fork("continue_on_step_failure: false", "exit 3"));
    assert_contains(
        home.expect("stops", "Failed"),
        &["stops_left failed", "Not run: last."],
    );
    assert_eq!(home.show("stops_right")["status"], "Canceled");

    home.create("goes", &fork("", "exit 3"));
    home.wait_for_log("goes", "Failed goes_left");
    home.wait_for_child_log("goes_right", "began");
    home.open_gates();
    home.expect("goes", "Failed");
    assert_eq!(home.show("goes_right")["status"], "Completed");
}

#[test]
fn a_step_that_cannot_run_refuses_the_whole_pipeline_at_once() {
    let home = TestHome::new();
    home.cluster("c", 1);
    home.write(
        "p.yml",
        fork("", "true").replace("last: {", "last: {compute: absent, "),
    );
    assert_contains(home.refused("job create -f p.yml", 1), &["last", "absent"]);

    home.write(
        "p.yml",
        fork("", "true").replace("outputs.out}", "outputs.oat}"),
    );
    assert_contains(
        home.refused("job create -f p.yml", 2),
        &["p.yml:7", "`oat`", "one of: out"],
    );
    assert_eq!(home.json("job list"), json!([]));
}

#[test]
fn a_sweep_step_hands_on_its_best_trials_output() {
    let home = TestHome::new();
    home.write(
        "trial.yml",
        r#"name: trial
environment: host
inputs: {x: {type: integer}}
outputs: {model: {type: uri_folder}}
command: >-
  echo ${{inputs.x}} > '${{outputs.model}}/x';
  curl -sSf "$MLFLOW_TRACKING_URI/api/2.0/mlflow/runs/log-metric" -H "authorization: Bearer $MLFLOW_TRACKING_TOKEN"
  -d '{"run_id": "'$MLFLOW_RUN_ID'", "key": "loss", "value": ${{inputs.x}}, "timestamp": 1}'"#,
    );
    let pipeline = "type: pipeline\njobs:
  search:
    type: sweep
    trial: ./trial.yml
    search_space: {x: {type: choice, values: [5, 2, 8]}}
    sampling_algorithm: grid
    objective: {goal: minimize, primary_metric: loss}
    limits: {max_total_trials: 3}
  use: {environment: host, command: \"cat '${{inputs.m}}/x'\", inputs: {m: '${{parent.jobs.search.outputs.model}}'}}";
    for name in ["p", "q"] {
        home.create(name, pipeline);
        home.expect(name, "Completed");
        assert_eq!(home.logs(&format!("{name}_use")), "2\n");
    }
    assert_eq!(home.of_children("q", "reused"), json!([true, true]));
}

#[needs(docker)]
#[test]
fn an_output_that_is_on_the_node_is_not_fetched_again() {
    let home = TestHome::new();
    home.cluster("c", 1);
    home.create(
        "p",
        &format!(
            "type: pipeline\ncompute: c\njobs:
  make:
    {IN_CONTAINER}
    command: seq 3000000 > ${{{{outputs.big}}}}/numbers; stat -c %i ${{{{outputs.big}}}}/numbers
    outputs: {{big: }}
  read:
    {IN_CONTAINER}
    command: stat -c %i ${{{{inputs.big}}}}/numbers; tail -n 1 ${{{{inputs.big}}}}/numbers
    inputs: {{big: '${{{{parent.jobs.make.outputs.big}}}}'}}"
        ),
    );
    home.expect("p", "Completed");
    assert_eq!(
        home.logs("p_read"),
        home.logs("p_make") + "3000000\n",
        "the very same file"
    );
}
