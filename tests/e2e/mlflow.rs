//! Real MLflow clients, in an unmodified script.

use runyard_needs::needs;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    TestHome, assert_contains,
    components::{self, ON_HOST},
    signal, wait_until,
};

fn submit(home: &TestHome, python: &str, arguments: &str) -> String {
    let code = components::repository().join("tests/fixtures/log_with_mlflow.py");
    let python = components::tool(python);
    let command = format!("'{}' log_with_mlflow.py {arguments}", python.display());
    home.submit(&command, &format!("{ON_HOST}\ncode: {}", code.display()))
}

fn values(home: &TestHome, name: &str, metric: &str) -> Value {
    home.json(&format!("job metrics -n {name}"))[metric]
        .as_array()
        .into_iter()
        .flatten()
        .map(|point| json!([point["step"], point["value"]]))
        .collect()
}

#[needs(mlflow2, mlflow3)]
#[test]
fn what_a_script_logs_lands_on_its_run_while_it_trains() {
    let home = TestHome::new();
    for python in ["python-mlflow2", "python-mlflow3"] {
        let name = submit(&home, python, "");
        home.wait_for_log(
            &name,
            "refused: INVALID_PARAMETER_VALUE\nread back: {'rate': '0.1'}",
        );
        wait_until("the artifact", || {
            home.file_paths(&name)
                .contains(&"reports/é report.txt".into())
        });
        let run = home.show(&name);
        assert_eq!(run["status"], "Running");
        assert_eq!(run["parameters"], json!({"rate": "0.1"}));
        assert_eq!(run["tags"]["note"], "it's <b>");
        let losses = json!([[0, 0.9], [1, 0.1 + 0.2], [2, "NaN"], [3, "Infinity"]]);
        assert_eq!(values(&home, &name, "train loss"), losses);

        // The next call finds no agent, and is held until there is one.
        signal(home.agent_pid("serverless-1"), Signal::KILL);
        home.open_gates();
        home.expect(&name, "Completed");
        assert_eq!(values(&home, &name, "train loss"), losses);
        assert_eq!(values(&home, &name, "accuracy"), json!([[0, 0.75]]));
    }
}

#[needs(mlflow3)]
#[test]
fn a_script_that_raises_fails_although_its_client_reports_finished() {
    let home = TestHome::new();
    let name = submit(&home, "python-mlflow3", "raise");
    home.wait_for_log(&name, "read back");
    home.open_gates();
    assert_contains(
        home.expect(&name, "Failed"),
        &["code 1", "RuntimeError: the loss diverged"],
    );
    assert_eq!(values(&home, &name, "accuracy"), json!([[0, 0.75]]));
}

#[test]
fn the_tracking_port_needs_the_jobs_token_and_keeps_artifacts_within_the_run() {
    let home = TestHome::new();
    let script = r#"
        call() { printf '%s HTTP/1.0\r\nAuthorization: Bearer %s\r\nContent-Length: 0\r\n\r\n' "$1" "$2" >&3; head -1 <&3; } 3<>/dev/tcp/127.0.0.1/${MLFLOW_TRACKING_URI##*:}
        call "GET /api/2.0/mlflow/runs/get?run_id=$MLFLOW_RUN_ID" wrong
        call "GET /api/2.0/mlflow/runs/get?run_id=$MLFLOW_RUN_ID" $MLFLOW_TRACKING_TOKEN
        call "GET /api/2.0/mlflow/runs/get?run_id=another" $MLFLOW_TRACKING_TOKEN
        call "PUT /api/2.0/mlflow-artifacts/artifacts/$MLFLOW_EXPERIMENT_ID/$MLFLOW_RUN_ID/artifacts/..%2Fout" $MLFLOW_TRACKING_TOKEN"#;
    let log = home.complete(script, ON_HOST);
    assert!(
        log.lines()
            .map(|line| line.split(' ').nth(1).unwrap())
            .eq(["401", "200", "404", "400"]),
        "{log}"
    );
}

#[test]
fn a_job_that_names_its_own_server_keeps_it() {
    let rest =
        format!("{ON_HOST}\nenvironment_variables: {{MLFLOW_TRACKING_URI: 'http://127.0.0.1:1'}}");
    assert_eq!(
        TestHome::new().complete(
            "echo $MLFLOW_TRACKING_URI$MLFLOW_RUN_ID$MLFLOW_TRACKING_TOKEN",
            &rest
        ),
        "http://127.0.0.1:1\n"
    );
}
