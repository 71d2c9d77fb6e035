//! Sweeps. The arithmetic of sampling and stopping is tested in `runyard_control`.

use std::collections::BTreeSet;

use runyard_needs::needs;
use serde_json::{Value, json};

use crate::support::{GATE, TestHome, assert_contains, services::Postgres, text, wait_until};

/// `report NAME VALUE` logs a metric.
const REPORT: &str = r#"report() {
    curl -sSf -o /dev/null "$MLFLOW_TRACKING_URI/api/2.0/mlflow/runs/log-metric" \
        -H "authorization: Bearer $MLFLOW_TRACKING_TOKEN" \
        -d "{\"run_id\": \"$MLFLOW_RUN_ID\", \"key\": \"$1\", \"value\": $2, \"timestamp\": 1}"
}
x=${{search_space.x}}"#;

fn sweep(script: &str, rest: &str) -> String {
    let command = Value::from(format!("{REPORT}\n{script}"));
    format!(
        "type: sweep\ncompute: c\ntrial: {{command: {command}, environment: host}}
objective: {{goal: maximize, primary_metric: score}}\n{rest}"
    )
}

fn grid(values: &str, at_once: u32) -> String {
    format!(
        "search_space: {{x: {{type: choice, values: [{values}]}}}}\nsampling_algorithm: grid
limits: {{max_total_trials: 100, max_concurrent_trials: {at_once}}}\n"
    )
}

fn the_best_trial_gives_the_sweep_its_results(home: &TestHome) {
    home.cluster("c", 2);
    let script = "report score $x; echo $x > '${{outputs.model}}/weights'; [ $x != 9 ]";
    home.create(
        "s",
        &sweep(
            script,
            &(grid("3, 9, 7, 5", 2) + "outputs: {model: {type: custom_model, name: best}}"),
        ),
    );
    assert_eq!(
        home.expect("s", "Completed"),
        "Trials: 3 completed, 0 stopped, 1 failed. The best is s_2, with score 7."
    );
    assert_eq!(home.show("s")["best_child"], "s_2");
    assert_eq!(
        home.of_children("s", "detail"),
        json!(["x=9", "x=7", "x=5", "x=3"])
    );
    assert_eq!(home.output_file("s", "model/weights"), "7\n");
    assert_eq!(
        home.json("job metrics -n s --query score[].value"),
        json!([7.0])
    );
    assert_eq!(
        home.json("model list -n best --query [].version"),
        json!(["1"])
    );
    assert_eq!(home.json("job list --query [].name"), json!(["s"]));
    assert_eq!(home.list("job list -p s").len(), 4);
    assert_contains(
        home.logs("s"),
        &["Submitted s_0: x=3\n", "Completed s_2: 7\n", "Failed s_1: "],
    );

    home.ok("job delete -n s");
    assert_contains(home.refused("job show -n s_0", 1), &["s_0"]);
    home.ok("model download -n best -v 1 -p kept");
    assert_eq!(home.read("kept/best/weights"), "7\n");
}

#[test]
fn a_grid_is_run_once_through_and_its_best_completed_trial_counts() {
    the_best_trial_gives_the_sweep_its_results(&TestHome::new());
}

#[needs(postgres)]
#[test]
fn on_postgresql_too() {
    let postgres = Postgres::start();
    the_best_trial_gives_the_sweep_its_results(&TestHome::on(&postgres));
}

#[test]
fn each_policy_stops_a_laggard_on_the_report_that_shows_it() {
    let home = TestHome::new();
    home.cluster("c", 1);
    // The last trial would never end by itself.
    let script =
        format!("report score $x; report score $x; [ $x -gt 1 ] || {{ echo waiting; {GATE}; }}");
    for (name, policy) in [
        ("bandit", "bandit, slack_factor: 0.5"),
        ("median", "median_stopping"),
        (
            "truncation",
            "truncation_selection, truncation_percentage: 40",
        ),
    ] {
        let policy = format!("early_termination: {{type: {policy}, delay_evaluation: 2}}");
        home.create(name, &sweep(&script, &(grid("8, 9, 1", 1) + &policy)));
        assert_contains(
            home.expect(name, "Completed"),
            &["2 completed, 1 stopped", &format!("best is {name}_1")],
        );
        assert_contains(
            home.expect(&format!("{name}_2"), "Canceled"),
            &[name, "score"],
        );
    }
}

#[test]
fn a_misspelt_metric_is_named_while_the_first_trial_runs() {
    let home = TestHome::new();
    home.cluster("c", 1);
    home.create(
        "s",
        &sweep(
            &format!("report loss 1; report Score 1; {GATE}"),
            &grid("1, 2", 1),
        ),
    );
    home.wait_for_log(
        "s",
        "They have logged `Score`, `loss`; did you mean `Score`?",
    );
    assert_contains(
        home.show("s")["warnings"].to_string(),
        &["no trial has logged the primary metric `score`"],
    );
    assert_contains(
        home.open_gates_until_end("s")["reason"].to_string(),
        &["None has a result for `score`"],
    );
}

#[test]
fn a_crash_of_the_scheduler_neither_loses_nor_repeats_a_trial() {
    let home = TestHome::new();
    home.cluster("c", 2);
    let rest = "search_space: {x: {type: uniform, min_value: 0, max_value: 1}}\nsampling_algorithm: bayesian
limits: {max_total_trials: 8, max_concurrent_trials: 2}";
    home.create(
        "s",
        &sweep(&format!("echo began; {GATE}; report score $x"), rest),
    );
    for pair in [["s_0", "s_1"], ["s_2", "s_3"]] {
        for trial in pair {
            home.wait_for_child_log(trial, "began");
        }
        home.crash_scheduler();
        home.open_gates();
    }
    assert_contains(
        home.open_gates_until_end("s")["reason"].to_string(),
        &["8 completed"],
    );

    let trials = home.list("job list -p s");
    let values: BTreeSet<_> = trials
        .iter()
        .map(|trial| trial["search_space"]["x"].as_str())
        .collect();
    assert_eq!(values.len(), 8);
    assert_eq!(trials.len(), 8);
    for trial in &trials {
        assert_eq!(trial["attempts"].as_array().unwrap().len(), 1);
    }
    assert_eq!(home.logs("s").lines().count(), 16, "{}", home.logs("s"));
}

#[test]
fn cancelling_ends_every_trial_and_starts_no_more() {
    let home = TestHome::new();
    home.cluster("c", 1);
    home.create(
        "s",
        &sweep(&format!("echo began; {GATE}"), &grid("1, 2, 3", 2)),
    );
    home.wait_for_child_log("s_0", "began");
    home.wait_for_child("s_1");
    let follower = home.start("job stream -n s");
    follower.stdout.wait_for("Submitted s_1");
    home.ok("job cancel -n s");
    home.expect("s", "Canceled");
    assert_eq!(
        home.of_children("s", "status"),
        json!(["Canceled", "Canceled"])
    );
    assert_contains(
        text(&follower.finish().stdout),
        &["Canceled s_0", "Canceled s_1"],
    );
    home.assert_nothing_is_left();
}

#[test]
fn time_limits_end_a_trial_and_the_sweep_and_a_broken_script_is_not_tried_for_ever() {
    let home = TestHome::new();
    home.cluster("c", 2);
    let limited =
        |limit: &str| grid("1, 2", 2).replace("limits: {", &format!("limits: {{{limit}: 1, "));
    home.create("trial", &sweep(GATE, &limited("trial_timeout")));
    home.wait_for_child("trial_0");
    assert_contains(home.wait("trial_0")["reason"].to_string(), &["time limit"]);
    home.create("whole", &sweep(GATE, &limited("timeout")));
    assert_contains(home.expect("whole", "Canceled"), &["limits.timeout"]);

    let many = "search_space: {x: {type: randint, upper: 999}}\nlimits: {max_total_trials: 999, max_concurrent_trials: 1}";
    home.create("broken", &sweep("echo no such file >&2; exit 2", many));
    assert_contains(
        home.expect("broken", "Failed"),
        &["10 trials failed", "broken_0 failed", "no such file"],
    );
    wait_until("all to end", || {
        home.list("job list")
            .iter()
            .all(|run| !run["ended_at"].is_null())
    });
}
