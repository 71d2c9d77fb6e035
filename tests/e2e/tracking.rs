//! The whole of MLflow, in jobs and from outside them, beside a real MLflow server. Also Azure ML's first SDK.

use std::process::Command;

use runyard_needs::needs;
use serde_json::{Value, json};

use crate::support::{
    Background, TestHome, assert_contains,
    components::{self, ON_HOST},
    services::{Minio, Postgres},
    stdout, text, wait_for,
};

const QUIET: [(&str, &str); 2] = [("MLFLOW_DISABLE_TELEMETRY", "true"), ("DO_NOT_TRACK", "1")];

fn fixture(path: &str) -> String {
    components::repository()
        .join("tests/fixtures")
        .join(path)
        .display()
        .to_string()
}

fn python(client: &str, script: &str) -> Command {
    let mut command = Command::new(components::tool(client));
    command.arg(fixture(script)).envs(QUIET);
    command
}

/// As a notebook that uses the workspace `dev` would run it.
fn outside(home: &TestHome, client: &str, script: &str) -> Command {
    let uri = home.json("workspace create -n dev")["mlflow_tracking_uri"].take();
    let mut command = python(client, script);
    command
        .env("MLFLOW_TRACKING_URI", uri.as_str().unwrap())
        .env("MLFLOW_TRACKING_TOKEN", home.read("home/token").trim());
    command
}

fn in_job(client: &str, script: &str) -> String {
    format!(
        "'{}' '{}'",
        components::tool(client).display(),
        fixture(script)
    )
}

fn differences(path: &str, real: &Value, ours: &Value) -> Vec<String> {
    match (real, ours) {
        (Value::Object(fields), Value::Object(others)) => {
            let keys = fields
                .keys()
                .chain(others.keys().filter(|key| !fields.contains_key(*key)));
            keys.flat_map(|key| differences(&format!("{path}/{key}"), &real[key], &ours[key]))
                .collect()
        }
        _ if real == ours => Vec::new(),
        _ => vec![format!("{path}: MLflow's {real}, but ours {ours}")],
    }
}

/// `ours` runs the scenario with the prefix `p`, and returns what it prints.
fn assert_like_the_real_server(client: &str, ours: impl FnOnce() -> String) {
    assert_alike_with(client, &[], ours);
}

fn assert_alike_with(client: &str, flags: &[&str], ours: impl FnOnce() -> String) {
    let folder = tempfile::tempdir().unwrap();
    let server = Background::start(python("python-mlflow3", "mlflow/server.py").arg(folder.path()));
    let ours: Value = serde_json::from_str(&ours()).unwrap();
    let url = wait_for("MLflow's server", || {
        text(&server.stdout.so_far())
            .strip_suffix('\n')
            .map(String::from)
    });
    let real = stdout(
        python(client, "mlflow/scenario.py")
            .arg("p")
            .args(flags)
            .env("MLFLOW_TRACKING_URI", url),
    );
    let differences = differences("", &serde_json::from_str(&real).unwrap(), &ours);
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!(
        ours.as_object().unwrap().len() > 8,
        "{}",
        differences.join("\n")
    );
}

fn scenario_from_outside(home: &TestHome, client: &str) -> String {
    let output = outside(home, client, "mlflow/scenario.py")
        .arg("p")
        .output()
        .unwrap();
    text(&output.stdout)
}

#[needs(mlflow1, mlflow3)]
#[test]
fn a_notebook_with_mlflow_1_gets_what_a_real_server_gives() {
    let home = TestHome::new();
    assert_like_the_real_server("python-mlflow1", || {
        scenario_from_outside(&home, "python-mlflow1")
    });
    assert_ne!(home.json("model list -w dev"), json!([]));
    assert_eq!(home.json("model list"), json!([]));
    assert_eq!(home.json("job list --type mlflow"), json!([]));
}

#[needs(mlflow2, mlflow3)]
#[test]
fn a_job_with_mlflow_2_gets_what_a_real_server_gives() {
    let home = TestHome::new();
    let scenario = in_job("python-mlflow2", "mlflow/scenario.py");
    let command = format!(
        "unset MLFLOW_RUN_ID MLFLOW_EXPERIMENT_NAME MLFLOW_EXPERIMENT_ID; {scenario} p --as-a-job 2>logs/errors || :"
    );
    assert_alike_with("python-mlflow2", &["--as-a-job"], || {
        home.complete(&command, ON_HOST)
    });
}

#[needs(mlflow3, postgres, minio)]
#[test]
fn a_notebook_with_mlflow_3_gets_what_a_real_server_gives_on_postgresql_and_s3() {
    let postgres = Postgres::start();
    let minio = Minio::start();
    let home = TestHome::with_config(&format!(
        "store = '{}'\nblobs = '{}'",
        postgres.url(),
        minio.url()
    ));
    assert_like_the_real_server("python-mlflow3", || {
        scenario_from_outside(&home, "python-mlflow3")
    });
}

#[needs(mlflow1, mlflow2, mlflow3)]
#[test]
fn a_model_that_a_script_registers_while_the_scheduler_is_down_is_an_asset_that_outlives_its_run() {
    let home = TestHome::new();
    for (client, version) in ["python-mlflow1", "python-mlflow2", "python-mlflow3"]
        .into_iter()
        .zip(1..)
    {
        let name = home.submit(
            &format!("{} line", in_job(client, "mlflow/train.py")),
            ON_HOST,
        );
        home.wait_for_log(&name, "trained\n");
        home.crash_scheduler();
        home.open_gates();
        let log = home.attempt_folders().pop().unwrap().join("control/log");
        wait_for("the script to go on", || {
            std::fs::read_to_string(&log)
                .ok()
                .filter(|log| log.contains("registering"))
        });
        home.expect(&name, "Completed");
        assert_contains(home.logs(&name), &["predicts 6"]);

        let run = home.show(&name);
        let metrics = home.json(&format!("job metrics -n {name}"));
        assert_eq!(run["display_name"], "named by the script");
        assert_eq!(run["parameters"]["fit_intercept"], "True");
        assert_eq!(
            ["loss", "training_score"].map(|metric| metrics[metric].as_array().map(Vec::len)),
            [Some(1); 2],
            "{client}"
        );

        let children = home.json(&format!(
            "job list --parent-job-name {name} --query [].[display_name,status,type]"
        ));
        assert_eq!(children, json!([["fold", "Completed", "mlflow"]]));
        assert!(home.file_paths(&name).contains(&"model/MLmodel".into()));

        let model = home.json("model show -n line --query [version,type,job_name]");
        assert_eq!(model, json!([version.to_string(), "mlflow_model", name]));
        home.ok(&format!(
            "model create -n copy -t mlflow_model -p azureml://jobs/{name}/outputs/artifacts/paths/model"
        ));
        home.ok(&format!("job delete -n {name}"));
        home.assert_attempts_are_gone();
    }

    home.ok("server gc");
    let inputs = "inputs: {model: {type: mlflow_model, path: 'azureml:line@latest'}}";
    assert_contains(
        home.complete("ls ${{inputs.model}}", &format!("{ON_HOST}\n{inputs}")),
        &["MLmodel", "model.pkl"],
    );
}

#[needs(mlflow3)]
#[test]
fn every_script_of_a_job_can_choose_an_experiment_and_still_logs_to_the_jobs_run() {
    let home = TestHome::new();
    home.write(
        "log.py",
        "import mlflow, sys\nmlflow.set_experiment('other')\nwith mlflow.start_run(): mlflow.log_param(sys.argv[1], 1)",
    );
    let python = format!("'{}' log.py", components::tool("python-mlflow3").display());
    let name = home.submit(
        &format!("{python} first && {python} second"),
        &format!("{ON_HOST}\ncode: log.py"),
    );
    home.expect(&name, "Completed");
    assert_eq!(
        home.show(&name)["parameters"],
        json!({"first": "1", "second": "1"})
    );
}

#[needs(mlflow3)]
#[test]
fn odd_values_and_many_names_are_all_kept_in_a_job_and_outside() {
    let home = TestHome::new();
    let name = home.submit(&in_job("python-mlflow3", "mlflow/extremes.py"), ON_HOST);
    home.expect(&name, "Completed");

    let from_outside = stdout(&mut outside(&home, "python-mlflow3", "mlflow/extremes.py"));
    let other = home.ok("job list -w dev --type mlflow --query [0].name -o tsv");
    for (printed, run) in [
        (home.logs(&name), name),
        (from_outside, format!("{} -w dev", other.trim())),
    ] {
        assert_contains(printed, &["1000 502 3000\nnan nan inf -inf\n"]);
        let metrics = home.json(&format!("job metrics -n {run}"));
        let odd: Vec<_> = metrics["odd"]
            .as_array()
            .unwrap()
            .iter()
            .map(|point| &point["value"])
            .collect();
        assert_eq!(odd, ["NaN", "NaN", "Infinity", "-Infinity"]);
        assert_eq!(metrics.as_object().unwrap().len(), 502);
        assert_eq!(metrics["long"][2999]["value"], json!(2999.0));
        assert_eq!(
            home.show(&run)["parameters"].as_object().unwrap().len(),
            1000
        );
    }
}

#[test]
fn the_schedulers_mlflow_routes_need_a_users_token() {
    let home = TestHome::new();
    let join_token = home.pool();
    let url = home.ok("workspace show --query mlflow_tracking_uri -o tsv");
    let ask = |token: &str, path: &str| {
        let header = format!("authorization: Bearer {token}");
        stdout(Command::new("curl").args([
            "-s",
            "--noproxy",
            "*",
            "-H",
            &header,
            &format!("{}{path}", url.trim()),
        ]))
    };

    let route = "/api/2.0/mlflow/experiments/get?experiment_id=0";
    let token = home.read("home/token");
    assert_contains(
        ask("wrong", route),
        &["UNAUTHENTICATED", "MLFLOW_TRACKING_TOKEN"],
    );

    let of_machines = runyard_proto::JoinToken::from_text(&join_token)
        .unwrap()
        .secret;
    assert_contains(
        ask(&of_machines, route),
        &["PERMISSION_DENIED", "a user's token"],
    );
    assert_contains(ask(token.trim(), route), &["Default"]);
    assert_contains(
        ask(token.trim(), &format!("/workspaces/none{route}")),
        &["runyard workspace create"],
    );
    assert_contains(
        ask(
            token.trim(),
            "/api/2.0/mlflow/experiments/delete?experiment_id=0",
        ),
        &["ENDPOINT_NOT_FOUND"],
    );
}

#[needs(mlflow1, mlflow3)]
#[test]
fn a_script_of_the_first_sdk_records_its_results_on_python_3_7_and_later() {
    let home = TestHome::new();
    home.write("table.csv", "x,y\n1,2\n2,4\n3,6\n");
    let rest = format!("{ON_HOST}\ninputs: {{training_data: {{type: uri_file, path: table.csv}}}}");
    for (client, version) in [("python-mlflow1", 1), ("python-mlflow3", 2)] {
        let name = home.submit(&in_job(client, "sdk_v1/train.py"), &rest);
        home.expect(&name, "Completed");
        let registered = format!("registered: v1-model {version}");
        assert_contains(
            home.logs(&name),
            &[
                "header: x,y\nrows: 3",
                &registered,
                "refused: Workspace.from_config is not available",
            ],
        );

        let values = home.json(&format!(
            "job metrics -n {name} --query [loss,scores,diverged,\"curve.y\",\"classes.count\"][*][*].value"
        ));
        assert_eq!(
            values,
            json!([
                [0.5, 0.25, 0.125],
                [1.0, 2.0, 3.0],
                ["NaN"],
                [0.5, 1.5],
                [3.0, 4.0]
            ])
        );
        assert_eq!(home.show(&name)["tags"]["classes.label.1"], "dog");
        assert_contains(
            home.file_paths(&name).join(" "),
            &["images/fit.png", "reports/notes.txt", "reports/stream.txt"],
        );
    }

    home.ok("model download -n v1-model -p got");
    assert_contains(home.read("got/v1-model/model.json"), &["\"slope\": 2.0"]);
}
