//! Several users on one scheduler.

use runyard_needs::needs;
use serde_json::json;

use crate::support::{GATE, TestHome, assert_contains, services::Postgres, text};

const ON_SHARED: &str = "environment: host\ncompute: shared";

fn with_shared_compute(home: TestHome) -> TestHome {
    home.ok("compute create -n shared --set allow_host_environment=true");
    home
}

fn members_change_only_what_they_own(home: &TestHome) {
    let ana = home.user("ana", "");
    let ben = home.user("ben", "");
    let lead = home.user("lead", "--role admin");
    assert_eq!(
        ana.json("whoami --query [name,roles]"),
        json!(["ana", {"default": "member"}])
    );

    let run = ana.submit(&format!("echo up; {GATE}"), ON_SHARED);
    ben.wait_for_log(&run, "up");
    for own in [&ana, &ben] {
        own.write("s.yml", "name: nightly\ntrigger: {type: cron, expression: 0 0 1 1 *}\ncreate_job: {command: 'true', environment: host, compute: shared}");
        own.write("store.yml", "name: lake\ntype: s3\nbucket: lake");
    }
    for command in [
        "schedule create -f s.yml",
        "data create -n table -p s.yml -t uri_file",
        "datastore create -f store.yml",
    ] {
        ana.ok(command);
    }

    ana.piped("secret set -n KEY", "hunter2");
    for command in [
        &format!("job cancel -n {run}"),
        &format!("job archive -n {run}"),
        &format!("job delete -n {run}"),
        "schedule create -f s.yml",
        "schedule trigger -n nightly",
        "schedule disable -n nightly",
        "schedule delete -n nightly",
        "data archive -n table",
        "data update -n table -v 1 --set description=mine",
        "datastore create -f store.yml",
        "datastore delete -n lake",
        "secret share -n KEY --with ben",
        "secret delete -n KEY",
    ] {
        assert_contains(ben.refused(command, 1), &["belongs to ana"]);
    }

    lead.ok(&format!("job cancel -n {run}"));
    assert_eq!(ana.wait(&run)["owner"], "ana");
    lead.write("root.yml", "name: root\ntype: folder\npath: /etc");
    assert_contains(
        lead.refused("datastore create -f root.yml", 1),
        &["only the server's admins"],
    );
    assert_contains(
        ana.refused(
            &format!(
                "job create -f {}",
                ana.job("true", "environment: host\ncompute: local")
            ),
            1,
        ),
        &["does not allow"],
    );

    let audit = lead.list("audit --since 1h --query [].[user,action,target,outcome]");
    for entry in [
        ["lead", "CancelRun", &run, "done"],
        ["ben", "CancelRun", &run, "denied"],
        ["ana", "SubmitRun", &run, "done"],
    ] {
        assert!(
            audit.contains(&json!(entry)),
            "{entry:?} is not in {audit:?}"
        );
    }
    assert!(home.ok("audit").contains("CreateToken"));
    assert!(!lead.ok("audit").contains("CreateToken"));
    assert_eq!(ben.json("usage --by user --query [].name"), json!(["ana"]));

    // All of it is in the store.
    home.crash_scheduler();
    home.ok("compute list");
    assert_contains(
        ben.refused("schedule delete -n nightly", 1),
        &["belongs to ana"],
    );
    assert_eq!(
        ana.complete(
            "echo $K | tr a-z A-Z",
            &format!("{ON_SHARED}\nenvironment_variables: {{K: '${{{{secrets.KEY}}}}'}}")
        ),
        "HUNTER2\n"
    );
}

#[test]
fn members_change_only_what_they_own_and_the_audit_list_has_it() {
    members_change_only_what_they_own(&with_shared_compute(TestHome::new()));
}

#[needs(postgres)]
#[test]
fn on_postgresql_too() {
    let postgres = Postgres::start();
    members_change_only_what_they_own(&with_shared_compute(TestHome::on(&postgres)));
}

#[test]
fn a_role_is_for_one_workspace_and_goes_with_it() {
    let home = TestHome::new();
    home.ok("workspace create -n vision");
    let ana = home.user("ana", "-w vision --role admin");
    assert_eq!(
        ana.json("workspace list --query [].name"),
        json!(["vision"])
    );
    assert_contains(
        ana.refused("job list", 1),
        &[
            "ana has no role in the workspace default",
            "runyard user grant",
        ],
    );
    assert_contains(
        ana.refused("user grant -n ana --role admin", 1),
        &["no role"],
    );
    assert_contains(ana.refused("workspace create -n another", 1), &["no role"]);
    assert_contains(ana.refused("server stop", 1), &["runyard logout"]);

    home.ok("workspace delete -n vision");
    home.ok("workspace create -n vision");
    ana.refused("job list -w vision", 1);
    ana.ok("logout");
    assert_contains(
        ana.refused("server status", 1),
        &["no scheduler is running"],
    );
    assert_contains(
        text(&ana.try_piped("login", "runyard_cut").stderr),
        &["not a whole login"],
    );
}

#[test]
fn disabling_a_user_stops_their_tokens_their_streams_and_their_schedules() {
    let home = with_shared_compute(TestHome::new());
    let ana = home.user("ana", "");
    ana.write("s.yml", "name: nightly\ntrigger: {type: cron, expression: 0 0 1 1 *}\ncreate_job: {command: 'true', environment: host, compute: shared}");
    ana.ok("schedule create -f s.yml");
    let save = r#"curl -fs -H "authorization: Bearer $MLFLOW_TRACKING_TOKEN" -d {} $MLFLOW_TRACKING_URI/api/2.0/mlflow/logged-models"#;
    let run = ana.submit(&format!("echo up; {GATE}; {save}"), ON_SHARED);
    let following = ana.start(&format!("job stream -n {run}"));
    following.stdout.wait_for("up");
    let own = ana.json("token create --expires-in 999d");
    assert_eq!(
        own["expires_at"],
        home.json("token list --user ana")[0]["expires_at"]
    );
    assert_contains(
        ana.refused("token create --user ben", 1),
        &["only the server's admins"],
    );

    let robot = home.user("robot", "--service-account");
    assert_contains(robot.refused("token create", 1), &["service account"]);

    home.ok("user disable -n ana");
    assert_eq!(following.finish().status.code(), Some(1));
    assert_contains(ana.refused("job list", 1), &["the user ana is disabled"]);
    assert_eq!(
        home.json("schedule show -n nightly --query [is_enabled,next_at]"),
        json!([false, null])
    );
    assert_contains(
        home.refused("schedule trigger -n nightly", 1),
        &["disabled"],
    );

    home.open_gates();
    home.expect(&run, "Completed");
    home.ok("user enable -n ana");
    ana.ok("job list");
    let me = home.json("whoami")["name"].as_str().unwrap().to_owned();
    assert_contains(
        home.refused(&format!("user disable -n {me}"), 1),
        &["runs the scheduler"],
    );
    assert_eq!(home.files_with("home", own["token"].as_str().unwrap()), "");
}

#[test]
fn through_mlflow_too_members_change_only_what_they_own() {
    let home = TestHome::new();
    let ana = home.token_of("ana", "");
    let ben = home.token_of("ben", "");
    let post = |token: &str, route: &str, body: serde_json::Value| {
        home.http(
            token,
            "POST",
            &format!("/api/2.0/mlflow/{route}"),
            &body.to_string(),
        )
    };
    let made = |route: &str, body, pointer: &str| {
        let (_, reply) = post(&ana, route, body);
        let reply: serde_json::Value = serde_json::from_str(&reply).unwrap();
        reply.pointer(pointer).unwrap().as_str().unwrap().to_owned()
    };

    let experiment = made("experiments/create", json!({"name": "e"}), "/experiment_id");
    let run = made(
        "runs/create",
        json!({"experiment_id": experiment}),
        "/run/info/run_id",
    );
    let logged = made(
        "logged-models",
        json!({"experiment_id": experiment}),
        "/model/info/model_id",
    );
    let artifact = format!("/api/2.0/mlflow-artifacts/artifacts/0/{run}/artifacts/m/x");
    let (status, _) = home.http(&ana, "PUT", &artifact, "x");
    assert_eq!(status, 200);

    post(&ana, "registered-models/create", json!({"name": "m"}));
    assert_eq!(
        made(
            "model-versions/create",
            json!({"name": "m", "source": format!("runs:/{run}/m")}),
            "/model_version/version"
        ),
        "1"
    );

    for (route, body) in [
        (&*format!("logged-models/{logged}/params"), json!({})),
        (
            "logged-models",
            json!({"experiment_id": experiment, "source_run_id": run}),
        ),
        (
            "model-versions/transition-stage",
            json!({"name": "m", "version": "1", "stage": "Production"}),
        ),
        (
            "registered-models/alias",
            json!({"name": "m", "version": "1", "alias": "best"}),
        ),
        (
            "model-versions/delete",
            json!({"name": "m", "version": "1"}),
        ),
        ("registered-models/delete", json!({"name": "m"})),
        ("runs/delete", json!({"run_id": run})),
        ("experiments/delete", json!({"experiment_id": experiment})),
    ] {
        assert_eq!(
            [&ben, &ana].map(|token| post(token, route, body.clone()).0),
            [403, 200],
            "{route}"
        );
    }
    assert!(
        home.list("audit --query [].[user,action,outcome]")
            .contains(&json!(["ben", "mlflow runs/delete", "denied"]))
    );
}
