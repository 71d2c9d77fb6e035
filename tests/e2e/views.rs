//! What the page asks of the store, on both databases. tests/clients has the page itself.

use runyard_needs::needs;
use serde_json::{Value, json};

use crate::support::{
    TestHome, assert_contains, components::ON_HOST, services::Postgres, wait_for,
};

fn track(home: &TestHome, name: &str, losses: &[Value], rate: &str) -> String {
    let post = |route: &str, body: Value| {
        let path = format!("/api/2.0/mlflow/runs/{route}");
        let (status, reply) = home.http(
            home.read("home/token").trim(),
            "POST",
            &path,
            &body.to_string(),
        );
        assert_eq!(status, 200, "{reply}");
        serde_json::from_str::<Value>(&reply).unwrap()
    };
    let created = post("create", json!({"experiment_id": "0", "run_name": name}));
    let run = &created["run"]["info"]["run_id"];

    let point =
        |(step, value)| json!({"key": "loss", "value": value, "step": step, "timestamp": step});
    let mut metrics: Vec<_> = losses.iter().enumerate().map(point).collect();
    metrics.push(json!({"key": "épochs", "value": 1, "step": 0, "timestamp": 0}));
    post(
        "log-batch",
        json!({"run_id": run, "metrics": metrics, "params": [{"key": "rate", "value": rate}]}),
    );
    run.as_str().unwrap().into()
}

fn runs_are_found_sorted_and_charted(home: &TestHome) {
    home.ok("compute create --name brief --idle-time-before-scale-down 0");
    let failed = home.submit(
        "exit 1",
        &format!("{ON_HOST}\ncompute: brief\ndisplay_name: job\ntags: {{team: 100%}}"),
    );
    home.expect(&failed, "Failed");
    let first = track(home, "Ärger", &[json!(9), json!(-2)], "1e-3");
    track(home, "b_1", &[json!(10)], "0.02");
    track(home, "b-2", &[json!(-0.5)], "10");
    track(home, "nan", &[json!("NaN")], "auto");

    let loss = |operator, value| json!({"field": "RUN_FIELD_METRIC", "key": "loss", "operator": operator, "value": value});
    let rate =
        json!({"field": "RUN_FIELD_PARAMETER", "key": "rate", "operator": "!=", "value": "10"});

    for (request, expected) in [
        (json!({}), "nan b-2 b_1 Ärger job"),
        (
            json!({"offset": 1, "page_size": 2, "ascending": true}),
            "Ärger b_1",
        ),
        (
            json!({"order_by": "RUN_FIELD_METRIC", "order_key": "loss"}),
            "b_1 b-2 Ärger nan job",
        ),
        (
            json!({"order_by": "RUN_FIELD_METRIC", "order_key": "loss", "ascending": true}),
            "Ärger b-2 b_1 nan job",
        ),
        (
            json!({"order_by": "RUN_FIELD_PARAMETER", "order_key": "rate"}),
            "b-2 b_1 Ärger nan job",
        ),
        (
            json!({"order_by": "RUN_FIELD_DISPLAY_NAME", "words": ["b"], "conditions": [rate.clone(), loss(">", "9")]}),
            "b_1",
        ),
        (
            json!({"order_by": "RUN_FIELD_DURATION", "type": "RUN_TYPE_MLFLOW"}),
            "Ärger b_1 b-2 nan",
        ),
        (
            json!({"order_by": "RUN_FIELD_STATUS", "page_size": 1}),
            "job",
        ),
        (json!({"words": ["äRG"]}), "Ärger"),
        (json!({"words": ["b_1"]}), "b_1"),
        (json!({"words": ["%"]}), "job"),
        (json!({"words": ["'\u{0}"]}), ""),
        (json!({"statuses": ["RUN_STATUS_FAILED"]}), "job"),
        (json!({"conditions": [loss("<=", "-0.5")]}), "b-2 Ärger"),
        (json!({"conditions": [rate]}), "nan b_1 Ärger"),
    ] {
        assert_eq!(home.searched(&request).join(" "), expected, "{request}");
    }

    let experiments = home.page_call("Views/ListExperiments", &json!({}));
    let counts = experiments["experiments"]
        .as_array()
        .unwrap()
        .iter()
        .map(|experiment| json!([experiment["runs"], experiment["live_runs"]]));
    assert_eq!(counts.collect::<Value>(), json!([[4, 4], [1, 0]]));

    assert_eq!(
        home.page_call("Views/ListMetrics", &json!({"name": first}))["names"],
        json!(["loss", "épochs"])
    );
    let chart = |marks: &Value| {
        let request = json!({"name": first, "charts": [{"metric": "loss", "marks": marks}]});
        home.page_call("Views/ReadCharts", &request)["charts"][0].clone()
    };
    let whole = chart(&json!([]));
    assert_eq!(whole["count"], 2);
    assert_eq!(whole["points"][1]["value"], json!(-2.0));
    assert_eq!(chart(&whole["marks"])["points"], json!([]));

    let node = wait_for("the node to go", || {
        let history = home.page_call("Computes/ListNodeHistory", &json!({"compute": "brief"}));
        Some(history["nodes"][0].clone()).filter(|node| node["gone_at"] != 0)
    });
    assert_contains(node["reason"].as_str().unwrap(), &["idle"]);
}

#[test]
fn on_sqlite() {
    runs_are_found_sorted_and_charted(&TestHome::new());
}

#[needs(postgres)]
#[test]
fn on_postgresql() {
    let postgres = Postgres::start();
    runs_are_found_sorted_and_charted(&TestHome::on(&postgres));
}
