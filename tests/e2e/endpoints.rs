//! Online endpoints, on Azure's own inference server.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use runyard_needs::needs;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    TestHome, assert_contains, components, serving::Caller, signal, stdout, wait_until,
};

const SCRIPT: &str = "import json, os, time
def init():
    global weight
    weight = int(open(os.path.join(os.environ['AZUREML_MODEL_DIR'], 'model', 'weight')).read())
def run(body):
    request = json.loads(body)
    print('scoring', request, flush=True)
    while 'gate' in request and not os.path.exists(request['gate']):
        time.sleep(0.02)
    # A worker whose server was killed gets another parent.
    return {'y': weight * request['x'], 'server': int(os.environ.setdefault('FIRST_PARENT', str(os.getppid())))}";
const LONG_TIMEOUTS: &str =
    "request_settings: {max_queue_wait_ms: 200000, request_timeout_ms: 200000}";

/// A home with the endpoint `web`, and a file for its deployment `blue`.
fn home_with_endpoint(settings: &str) -> TestHome {
    let home = TestHome::new().with_serving_python();
    home.write("src/score.py", SCRIPT);
    home.write("model/weight", "2");
    let program = "environment: host\ncode_configuration: {code: src, scoring_script: score.py}";
    let share = "resources: {requests: {cpu: 0.25}}";
    home.write(
        "d.yml",
        format!(
            "name: blue\nendpoint_name: web\nmodel: {{path: model}}\n{program}\n{share}\n{settings}"
        ),
    );
    home.ok("online-endpoint create -n web");
    home
}

fn finish(home: &TestHome) {
    home.ok("online-endpoint delete -n web");
    home.assert_nothing_is_left();
}

/// Returns the statuses and the answers that three callers got meanwhile. `work` can wait for an answer.
fn under_load(
    home: &TestHome,
    work: impl FnOnce(&dyn Fn(&dyn Fn(&Value) -> bool)),
) -> Vec<(u16, Value)> {
    struct SetOnDrop<'a>(&'a AtomicBool);
    impl Drop for SetOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    let answers = Mutex::new(Vec::new());
    let call = |caller: Caller| {
        while !is_over.load(Relaxed) {
            let answer = caller.post(r#"{"x": 1}"#);
            let body = serde_json::from_str(&answer.body).unwrap_or(Value::from(answer.body));
            answers.lock().unwrap().push((answer.status, body));
        }
    };

    thread::scope(|scope| {
        let _stop_callers = SetOnDrop(&is_over);
        for caller in [(); 3].map(|()| home.caller("web")) {
            scope.spawn(|| call(caller));
        }
        work(&|is_wanted| {
            let from = answers.lock().unwrap().len();
            wait_until("an answer", || {
                answers.lock().unwrap()[from..]
                    .iter()
                    .any(|(_, body)| is_wanted(body))
            });
        });
    });
    answers.into_inner().unwrap()
}

#[needs(serving)]
#[test]
fn under_steady_load_an_update_fails_no_request_and_a_killed_replica_is_replaced() {
    let home = home_with_endpoint(&format!("instance_count: 2\n{LONG_TIMEOUTS}"));
    home.ok("online-deployment create -f d.yml --all-traffic");
    let first = home.wait_for_replicas("blue", 2);
    let known = RefCell::new(BTreeSet::new());
    let answers = under_load(&home, |wait_for_answer| {
        wait_for_answer(&|answer| answer["y"] == 2);
        home.write("model/weight", "3");
        home.ok("online-deployment update -f d.yml");
        // From both new replicas, so that any other server is a replacement.
        wait_for_answer(&|answer| {
            if answer["y"] == 3
                && let Some(server) = answer["server"].as_u64()
            {
                known.borrow_mut().insert(server);
            }
            known.borrow().len() == 2
        });
    });
    assert_eq!(
        answers.iter().find(|(status, _)| *status != 200),
        None,
        "of {}",
        answers.len()
    );

    let second = home.wait_for_replicas("blue", 2);
    assert!(
        second.iter().all(|name| !first.contains(name)),
        "{first:?} {second:?}"
    );

    let counts = home.json("online-deployment show -e web -n blue --query requests_last_hour");
    assert_eq!(counts["count"], json!(answers.len()));
    assert_eq!(counts["failed"], 0);

    let known = known.into_inner();
    let answers = under_load(&home, |wait_for_answer| {
        signal(*known.first().unwrap() as u32, Signal::KILL);
        wait_for_answer(&|answer| {
            answer["server"]
                .as_u64()
                .is_some_and(|server| !known.contains(&server))
        });
    });
    // What the replica had in hand may have had an effect, and is not sent again.
    let failed: Vec<_> = answers
        .iter()
        .filter(|(status, _)| *status != 200)
        .collect();
    assert!(matches!(failed[..], [] | [(502, _)]), "{failed:?}");
    let third = home.wait_for_replicas("blue", 2);
    assert_eq!(third.iter().filter(|name| second.contains(name)).count(), 1);

    home.crash_scheduler();
    assert_eq!(home.caller("web").post(r#"{"x": 2}"#).json()["y"], 6);
    assert_eq!(home.wait_for_replicas("blue", 2), third);
    assert!(third.iter().all(|name| home.attempts(name).len() == 1));
    finish(&home);
}

#[needs(serving)]
#[test]
fn the_old_replica_serves_on_through_a_crash_of_the_scheduler_in_mid_update() {
    let home = home_with_endpoint(LONG_TIMEOUTS);
    home.ok("online-deployment create -f d.yml --all-traffic");
    let old = home.wait_for_replicas("blue", 1);
    let gate = format!(
        "print('loading', flush=True)\nwhile not os.path.exists({}): time.sleep(0.05)",
        json!(home.path("go"))
    );
    home.write("src/score.py", format!("{SCRIPT}\n{gate}"));
    home.write("model/weight", "3");
    home.ok("online-deployment update -f d.yml --no-wait");
    wait_until("the new one to load", || {
        home.ok("online-deployment get-logs -e web -n blue")
            .contains("loading")
    });
    home.crash_scheduler();
    let caller = home.caller("web");
    assert_eq!(caller.post(r#"{"x": 1}"#).json()["y"], 2);
    assert_eq!(home.show(&old[0])["status"], "Running");

    home.write("go", "");
    wait_until("the new one to answer", || {
        caller.post(r#"{"x": 1}"#).json()["y"] == 3
    });
    home.expect(&old[0], "Canceled");
    finish(&home);
}

#[needs(serving)]
#[test]
fn a_replica_is_listed_only_once_its_run_can_be_asked_for() {
    let home = home_with_endpoint("compute: pool\ninstance_count: 40");
    // The pool has no machine, so the replicas stay queued.
    home.pool();
    let named = |name: &str| json!({"workspace": "default", "name": name});
    let creating = home.start("online-deployment create -f d.yml --no-wait");
    let are_all_listed = |_| {
        let endpoint = home.page_call("Endpoints/GetEndpoint", &named("web"));
        let replicas = endpoint["deployments"][0]["replicas"]
            .as_array()
            .into_iter()
            .flatten();
        let names: Vec<_> = replicas
            .filter_map(|replica| replica["name"].as_str())
            .collect();
        for name in &names {
            assert_eq!(
                home.page_call("Runs/GetRun", &named(name))["job"]["name"],
                *name
            );
        }
        names.len() == 40
    };

    // Submitting them all takes less than a pause between two polls.
    wait_until("every replica", || (0..100).any(are_all_listed));
    assert!(creating.finish().status.success());
    finish(&home);
}

#[needs(serving)]
#[test]
fn keys_traffic_mirroring_and_the_header_decide_who_answers() {
    let home = home_with_endpoint(LONG_TIMEOUTS);
    home.ok("online-deployment create -f d.yml");
    let mut caller = home.caller("web");
    let ask = |caller: &Caller, deployment| caller.post_to(deployment, r#"{"x": 7}"#);
    assert_contains(ask(&caller, "").body, &["No deployment of web has traffic"]);
    assert_eq!(ask(&caller, "blue").json()["y"], 14);
    assert_eq!(ask(&caller, "red").status, 404);

    home.write("model/weight", "3");
    home.ok("online-deployment create -f d.yml -n green");
    assert_contains(
        home.refused(
            "online-endpoint update -n web --traffic blue=60,green=60",
            2,
        ),
        &["add up to 120"],
    );

    home.ok("online-endpoint update -n web --traffic blue=50,green=50");
    let answers = (0..60)
        .map(|_| ask(&caller, ""))
        .map(|answer| format!("{} {}", answer.deployment, answer.json()["y"]));
    assert_eq!(
        answers.collect::<BTreeSet<_>>(),
        ["blue 14".into(), "green 21".into()].into()
    );
    assert_contains(
        home.refused("online-deployment delete -e web -n green", 1),
        &["50% of the traffic"],
    );

    home.ok("online-endpoint update -n web --traffic blue=100 --mirror-traffic green=50");
    wait_until("a copy to reach green", || {
        assert_eq!(caller.post(r#"{"x": 99}"#).json()["y"], 198);
        home.ok("online-deployment get-logs -e web -n green")
            .contains("scoring {'x': 99}")
    });

    let keys = home.json("online-endpoint regenerate-keys -n web");
    assert_eq!(ask(&caller, "").status, 401);
    for name in ["primaryKey", "secondaryKey"] {
        caller.key = keys[name].as_str().unwrap().into();
        assert_eq!(ask(&caller, "").status, 200);
        assert_eq!(home.files_with("home", &caller.key), "");
    }
    home.ok("online-endpoint update -n web --auth-mode aml_token");
    assert_eq!(ask(&caller, "").status, 401);
    assert_eq!(ask(&home.caller("web"), "").status, 200);

    let viewer = home.user("vera", "--role viewer");
    home.write("request.json", "\u{feff}{\"x\": 4}\r\n");
    assert_eq!(
        home.json("online-endpoint invoke -n web -r request.json -d green")["y"],
        12
    );
    assert_eq!(
        viewer.json("online-endpoint show -n web --query traffic"),
        json!({"blue": 100, "green": 0})
    );

    for verb in ["get-credentials", "invoke", "delete"] {
        assert_contains(
            viewer.refused(&format!("online-endpoint {verb} -n web"), 1),
            &["member"],
        );
    }
    finish(&home);
}

#[needs(serving)]
#[test]
fn a_failed_init_shows_its_traceback_and_takes_no_traffic() {
    let home = home_with_endpoint(LONG_TIMEOUTS);
    let traceback = [
        "Traceback",
        "score.py\", line 4, in init",
        "invalid literal for int() with base 10: 'heavy'",
    ];
    home.write("model/weight", "heavy");
    assert_contains(
        home.refused("online-deployment create -f d.yml --all-traffic", 1),
        &traceback,
    );
    assert_contains(
        home.ok("online-deployment get-logs -e web -n blue"),
        &traceback,
    );
    assert_eq!(
        home.json("online-endpoint show -n web --query traffic"),
        json!({"blue": 0})
    );
    assert_contains(
        home.refused("online-endpoint update -n web --traffic blue=100", 1),
        &["not ready for traffic"],
    );
    assert_eq!(home.caller("web").post_to("blue", "{}").status, 503);

    home.write("model/weight", "2");
    home.ok("online-deployment create -f d.yml --all-traffic");
    let good = home.wait_for_replicas("blue", 1);
    home.write("model/weight", "heavy");
    assert_contains(
        home.refused("online-deployment update -f d.yml", 1),
        &["'heavy'", "what ran before goes on"],
    );
    assert_eq!(home.caller("web").post(r#"{"x": 1}"#).json()["y"], 2);
    assert_eq!(home.wait_for_replicas("blue", 1), good);
    finish(&home);
}

#[needs(serving)]
#[test]
fn a_full_queue_answers_429_and_a_slow_or_failing_model_408_and_424() {
    let home =
        home_with_endpoint("request_settings: {max_queue_wait_ms: 50, request_timeout_ms: 200000}");
    home.ok("online-deployment create -f d.yml --all-traffic");
    let caller = home.caller("web");
    let gated = |gate| json!({"x": 1, "gate": home.path(gate)}).to_string();
    assert_eq!(caller.post("{}").status, 424);
    assert_contains(
        home.refused("online-endpoint invoke -n web", 1),
        &["424", "get-logs"],
    );

    thread::scope(|scope| {
        let slow = scope.spawn(|| home.caller("web").post(&gated("first")).status);
        wait_until("the replica to be busy", || {
            home.ok("online-deployment get-logs -e web -n blue")
                .contains("first")
        });
        let turned_away = caller.post(r#"{"x": 1}"#).status;
        home.write("first", "");
        assert_eq!(turned_away, 429);
        assert_eq!(slow.join().unwrap(), 200);
    });
    let replicas = home.wait_for_replicas("blue", 1);
    home.ok(
        "online-deployment update -e web -n blue --set request_settings.request_timeout_ms=100",
    );
    assert_eq!(caller.post(&gated("second")).status, 408);
    home.write("second", "");
    assert_eq!(
        home.wait_for_replicas("blue", 1),
        replicas,
        "a setting of the gateway's replaces no replica"
    );
    finish(&home);
}

#[needs(serving)]
#[test]
fn replicas_follow_the_load_on_a_cluster_and_come_back_from_zero() {
    let scaling = "scale_settings: {type: target_utilization, min_instances: 0, max_instances: 2, scale_down_delay: 2}";
    let home = home_with_endpoint(&format!(
        "compute: azureml:cpus\n{scaling}\n{LONG_TIMEOUTS}"
    ));
    home.ok("compute create -n cpus --size Standard_D1_v2 --max-instances 2 --idle-time-before-scale-down 1");
    let too_many = "online-deployment create -f d.yml --set resources=null scale_settings=null instance_count=3";
    assert_contains(home.refused(too_many, 1), &["3 nodes at once", "only 2"]);

    home.ok("online-deployment create -f d.yml --all-traffic");
    home.wait_for_replicas("blue", 0);
    assert_contains(
        home.ok("online-deployment show -e web -n blue"),
        &["scaled to zero"],
    );

    wait_until("the cluster to shrink", || {
        home.list("compute list-nodes -n cpus").is_empty()
    });
    let answers = under_load(&home, |_| {
        home.wait_for_replicas("blue", 2);
    });
    assert!(!answers.is_empty());
    assert!(
        answers.iter().all(|(status, _)| *status == 200),
        "{:?}",
        answers.first()
    );
    home.wait_for_replicas("blue", 0);
    finish(&home);
}

/// Writes an MLflow model that gives 2 a + b to the folder `table`, and one that doubles tensors to `tensors`.
pub fn save_mlflow_models(home: &TestHome) {
    let script = "import mlflow.pyfunc, numpy as np
from mlflow.types import ColSpec, Schema, TensorSpec
def save(folder, function, *inputs):
    class Model(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input):
            return function(model_input)
    signature = mlflow.models.ModelSignature(Schema(list(inputs)))
    mlflow.pyfunc.save_model(folder, python_model=Model(), signature=signature, pip_requirements=[])
save('table', lambda given: 2 * given['a'] + given['b'], ColSpec('double', 'a'), ColSpec('long', 'b'))
save('tensors', lambda given: {'twice': 2 * given['pixels']}, TensorSpec(np.dtype('float32'), (-1, 2), 'pixels'))";
    let mut python = std::process::Command::new(crate::support::services::tool("python-serving"));
    stdout(
        python
            .args(["-c", script])
            .env("MLFLOW_DISABLE_TELEMETRY", "true")
            .current_dir(home.path("")),
    );
}

#[needs(serving)]
#[test]
fn an_mlflow_model_needs_no_script_on_an_attached_machine_or_a_part_of_one() {
    let home = home_with_endpoint("").without_docker();
    let _machine = home.attach("box", &home.pool());
    save_mlflow_models(&home);
    home.ok("compute create -n carved --size Standard_D1_v2 --set provider=pool allow_host_environment=true");
    for (model, compute) in [("table", "pool"), ("tensors", "carved")] {
        let rest = format!(
            "environment: host\ncompute: azureml:{compute}\nresources: {{limits: {{cpu: 0.5}}}}\n{LONG_TIMEOUTS}"
        );
        home.write(
            "m.yml",
            format!("endpoint_name: web\nmodel: {{type: mlflow_model, path: {model}}}\n{rest}"),
        );
        home.ok(&format!("online-deployment create -f m.yml -n {model}"));
    }

    let caller = home.caller("web");
    let ask = |deployment, data: Value| {
        caller.post_to(deployment, &json!({"input_data": data}).to_string())
    };
    assert_eq!(
        ask(
            "table",
            json!({"columns": ["b", "a"], "data": [[1, 2], [0, 4]]})
        )
        .json(),
        json!([5.0, 8.0])
    );
    assert_eq!(ask("table", json!([[1.5, 1]])).json(), json!([4.0]));
    assert_eq!(
        ask("tensors", json!({"pixels": [[1, 2.5]]})).json(),
        json!({"twice": [[2.0, 5.0]]})
    );

    let misfit = ask("table", json!({"columns": ["c"], "data": [[1]]}));
    assert_eq!(misfit.status, 400);
    assert_contains(misfit.body, &["does not fit the model"]);
    assert_contains(caller.post_to("table", "{}").body, &["no input_data"]);
    assert!(
        !home
            .ok("online-deployment get-logs -e web -n tensors")
            .contains("Traceback")
    );
    home.ok("online-endpoint delete -n web");
}

#[needs(docker)]
#[test]
fn a_custom_container_has_its_own_routes_and_is_replaced_when_its_probe_fails() {
    let home = TestHome::new();
    home.write("model/weight", "42");
    let serve = "mkdir -p /tmp/www/cgi-bin && cd /tmp/www && echo ok >alive && cp /predict cgi-bin && exec httpd -f -p 8501";
    let predict = "#!/bin/sh\necho; body=$(head -c $CONTENT_LENGTH); echo $body $(cat /models/sums/3/model/weight)
[ $body != die ] || rm /tmp/www/alive";
    home.write("image/predict", predict);
    let steps = format!("COPY predict /\nRUN chmod +x /predict\nCMD [\"sh\", \"-c\", \"{serve}\"]");
    home.write(
        "image/Dockerfile",
        format!("FROM {}\n{steps}", components::IMAGE),
    );
    let deployment = "name: blue\nendpoint_name: web\nmodel: {name: sums, version: 3, path: model}
model_mount_path: /models
liveness_probe: {period: 1, failure_threshold: 3, initial_delay: 200}
environment:
  build: {path: image}
  inference_config:
    liveness_route: {port: 8501, path: /alive}
    readiness_route: {port: 8501, path: /alive}
    scoring_route: {port: 8501, path: /cgi-bin/predict}";
    home.write(
        "d.yml",
        format!("{deployment}\nreadiness_probe: {{timeout: 60}}\n{LONG_TIMEOUTS}"),
    );
    home.ok("online-endpoint create -n web");
    home.ok("online-deployment create -f d.yml --all-traffic");
    let caller = home.caller("web");
    let first = home.wait_for_replicas("blue", 1);
    assert_eq!(caller.post("hello").body, "hello 42\n");

    caller.post("die");
    assert_contains(
        home.expect(&first[0], "Canceled"),
        &["liveness probe failed", "404"],
    );
    assert_eq!(caller.post("again").body, "again 42\n");
    finish(&home);
}
