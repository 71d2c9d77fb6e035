//! The API, from a client that knows nothing of Runyard.

use std::process::{Command, Output};

use runyard_needs::needs;
use serde_json::{Value, json};

use crate::support::{TestHome, assert_contains, components, text};

fn grpcurl(home: &TestHome, token: Option<&str>, request: Option<Value>, method: &str) -> Output {
    let mut command = Command::new(components::tool("grpcurl"));
    command.arg("-plaintext");
    if let Some(token) = token {
        command.args(["-H", &format!("authorization: Bearer {}", token.trim())]);
    }
    if let Some(request) = request {
        command.args(["-d", &request.to_string()]);
    }

    let url = home.json("server status")["url"]
        .as_str()
        .unwrap()
        .to_owned();
    command
        .args([url.trim_start_matches("http://"), method])
        .output()
        .unwrap()
}

fn call(home: &TestHome, method: &str, request: Value) -> Result<Vec<Value>, String> {
    let output = grpcurl(home, Some(&home.read("home/token")), Some(request), method);
    let replies = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter()
        .map(Result::unwrap);
    if output.status.success() {
        Ok(replies.collect())
    } else {
        Err(text(&output.stderr))
    }
}

fn started() -> TestHome {
    let home = TestHome::new().with_variable("RUNYARD_LOG", "trace");
    home.ok("compute list");
    home
}

#[needs(grpcurl)]
#[test]
fn grpcurl_can_submit_a_run_and_follow_it() {
    let home = started();
    let services = grpcurl(&home, Some(&home.read("home/token")), None, "list");
    assert_contains(
        text(&services.stdout),
        &[
            "runyard.v1.Runs",
            "runyard.v1.Agents",
            "grpc.health.v1.Health",
        ],
    );

    let health = call(
        &home,
        "grpc.health.v1.Health/Check",
        json!({"service": "runyard.v1.Runs"}),
    );
    assert_eq!(health.unwrap()[0]["status"], "SERVING");

    let command = json!({"command": "echo hi", "environment": {"host": true}, "environment_variables": {"KEY": "hunter2"}});
    let submit = || {
        let request = json!({"job": {"command": command}, "idempotency_key": "once"});
        let replies = call(&home, "runyard.v1.Runs/SubmitRun", request).unwrap();
        replies[0]["name"].clone()
    };
    let name = submit();
    assert_eq!(submit(), name);
    assert_eq!(home.list("job list").len(), 1);

    let events = call(&home, "runyard.v1.Runs/FollowRun", json!({"name": name})).unwrap();
    assert!(
        events.iter().any(|event| event["log"]["data"] == "aGkK"),
        "`hi` is in {events:?}"
    );
    assert_eq!(
        events.last().unwrap()["run"]["status"],
        "RUN_STATUS_COMPLETED"
    );

    let logged = home.read("home/server.log") + &home.read("home/agents.log");
    assert!(!logged.contains(home.read("home/token").trim()));
    assert!(!logged.contains("hunter2"));
}

#[needs(grpcurl)]
#[test]
fn every_call_needs_a_token_of_the_right_kind() {
    let home = started();
    for token in [None, Some("wrong")] {
        assert_contains(
            text(&grpcurl(&home, token, None, "list").stderr),
            &["Unauthenticated"],
        );
    }
    let refused = home
        .command("job list")
        .env("RUNYARD_TOKEN", "wrong")
        .output()
        .unwrap();
    assert_eq!(refused.status.code(), Some(1));
    assert_contains(text(&refused.stderr), &["the token is not valid"]);
    assert_contains(
        call(&home, "runyard.v1.Agents/GetWork", json!({})).unwrap_err(),
        &["PermissionDenied"],
    );
}

#[needs(grpcurl)]
#[test]
fn the_scheduler_checks_what_the_command_line_would_have() {
    let home = started();
    let host = json!({"host": true});
    for (command, complaint) in [
        (json!({"command": "true"}), "no `environment`"),
        (
            json!({"command": "echo ${{inputs.x}}", "environment": host}),
            "names no input",
        ),
        (
            json!({"command": "true", "environment": host, "code": {"local_path": "/etc"}}),
            "cannot read the client's paths",
        ),
        (
            json!({"command": "true", "environment": host, "code": {"manifest": "../token"}}),
            "is not a BLAKE3 hash",
        ),
        (
            json!({"command": "true", "environment": host, "outputs": {"../x": {}}}),
            "cannot be the name",
        ),
        (
            json!({"command": "true", "environment": host, "resources": {"cpus": "NaN"}}),
            "`cpus` must be",
        ),
        (
            json!({"command": "true", "environment": {"spec": {"image": "a/../../b"}}}),
            "cannot be an image's name",
        ),
    ] {
        let request = json!({"job": {"command": command}});
        let error = call(&home, "runyard.v1.Runs/SubmitRun", request).unwrap_err();
        assert_contains(error, &[complaint]);
    }
    assert!(home.list("job list").is_empty());
}
