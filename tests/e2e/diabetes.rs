//! The README's first command.

use runyard_needs::needs;
use serde_json::Value;

use crate::support::{TestHome, assert_contains, example::Example, wait_until};

fn assert_trained(run: &Value, rate: &str, r2: f64) {
    assert_eq!(run["status"].as_str(), Some("Completed"));
    assert_eq!(run["compute"].as_str(), Some("cpu-cluster"));
    assert_eq!(run["parameters"]["regularization_rate"], rate);
    assert_eq!(run["tags"]["model"], "ridge");
    assert_eq!(run["metrics"]["fold_r2"].as_array().unwrap().len(), 5);
    assert!(
        (run["metrics"]["r2"][0]["value"].as_f64().unwrap() - r2).abs() < 0.005,
        "{run:#}"
    );
    assert_contains(
        run["files"].to_string(),
        &[
            "predictions.png",
            "named-outputs/model/model.joblib",
            "user_logs/std_log.txt",
        ],
    );
}

fn trains_once_built_and_releases_its_node(home: &TestHome, runtime: &str, also_shown: &[&str]) {
    let mut example = Example::open(home, "diabetes");
    let (first, shown) = example.run_job();
    assert_trained(&first, "0.1", 0.491);
    assert_contains(&shown, also_shown);

    let stages = [
        "Started a scheduler",
        "Created cluster cpu-cluster, of 0 to 2 nodes",
        "Registered environment diabetes-sklearn:1",
        "Registered data diabetes:1",
        "Queued Waiting for node cpu-cluster-1 to start",
        "to build its environment",
        "==> Installing pip packages",
        "Running on cpu-cluster-1",
        "Held out: R2",
        "Completed",
    ];
    let mut rest = shown.as_str();
    for stage in stages {
        let Some((_, after)) = rest.split_once(stage) else {
            panic!("no {stage:?} in order in:\n{shown}")
        };
        rest = after;
    }

    let (second, shown) = example.run_job();
    assert_trained(&second, "0.5", 0.483);
    assert_contains(
        &shown,
        &[
            "Found cluster",
            "Found environment diabetes-sklearn:1",
            "Found data diabetes:1",
        ],
    );

    let [build] = &home.builds()[..] else {
        panic!("the second run built again")
    };
    home.ok(&format!("job download -n {build} --download-path build"));
    assert_contains(
        home.read("build/artifacts/outputs/pip-packages.txt"),
        &["scikit-learn=="],
    );

    example.run(&[("NAME", first["name"].as_str().unwrap())]);
    assert_contains(example.read("results/artifacts/predictions.png"), &["PNG"]);
    assert_contains(
        example.read("results/named-outputs/model/model.joblib"),
        &["Ridge"],
    );

    let [node] = &home.list("compute list-nodes -n cpu-cluster")[..] else {
        panic!("expected one node")
    };
    assert_eq!(node["state"].as_str(), Some("idle"));
    assert_eq!(node["runtime"].as_str(), Some(runtime));
    home.ok("compute update -n cpu-cluster --idle-time-before-scale-down 3");
    wait_until("the node's release", || {
        home.list("compute list-nodes -n cpu-cluster").is_empty()
    });
    assert_eq!(home.processes().len(), 1, "only the scheduler is left");
    home.assert_nothing_is_left();
}

#[needs(docker, micromamba)]
#[test]
fn on_docker() {
    trains_once_built_and_releases_its_node(
        &TestHome::new(),
        "docker",
        &["Assembling the base image"],
    );
}

#[needs(micromamba)]
#[test]
fn where_no_engine_answers() {
    let shown = ["nothing isolates it", "Installing conda packages"];
    trains_once_built_and_releases_its_node(&TestHome::new().without_docker(), "process", &shown);
}

#[needs(pypi)]
#[test]
fn with_neither_an_engine_nor_micromamba() {
    let home = TestHome::new().without_docker().without_micromamba();
    trains_once_built_and_releases_its_node(&home, "process", &["Making a virtual environment"]);
}
