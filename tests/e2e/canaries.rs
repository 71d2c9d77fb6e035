//! A marker in every kind of private thing, and a search for it wherever it must not be.

use std::process::Command;

use runyard_needs::needs;
use runyard_proto::{BlobChunk, FindMissingBlobsRequest, blob};
use serde_json::json;

use crate::support::{
    GATE, TestHome, assert_contains,
    components::{self, IN_CONTAINER},
    stdout,
    team::Team,
    text,
    web::Recorder,
};

const CUSTOM_CONTAINER: &str = "resources: {requests: {cpu: 0.1}}
readiness_probe: {timeout: 60}
environment:
  build: {path: server}
  inference_config:
    liveness_route: {port: 8501, path: /score}
    readiness_route: {port: 8501, path: /score}
    scoring_route: {port: 8501, path: /cgi-bin/score}";

/// An endpoint `web` whose deployment `blue` answers every request with `answer`, on port 8501 of its own network.
pub fn deploy(home: &TestHome, answer: &str, rest: &str) {
    home.write("server/score", format!("#!/bin/sh\necho\necho {answer}\n"));
    let steps = "COPY score /www/\nCOPY --chmod=755 score /www/cgi-bin/\nCMD [\"httpd\", \"-f\", \"-p\", \"8501\", \"-h\", \"/www\"]";
    home.write(
        "server/Dockerfile",
        format!("FROM {}\n{steps}", components::IMAGE),
    );
    home.write(
        "deployment.yml",
        format!("name: blue\nendpoint_name: web\n{CUSTOM_CONTAINER}\n{rest}"),
    );
    home.ok("online-endpoint create -n web");
    home.ok("online-deployment create -f deployment.yml --all-traffic");
}

/// Each line of `text` that has a marker with this prefix, around the marker.
fn found(text: &str, prefix: &str) -> Vec<String> {
    let around = |line: &str| {
        let at = line.find(prefix)?;
        Some(format!("{:.40} … {:.60}", line, &line[at..]))
    };
    text.lines().filter_map(around).take(10).collect()
}

const PRIVATE: [&str; 19] = [
    "code",
    "input",
    "output",
    "artifact",
    "log",
    "parameter",
    "title",
    "variable",
    "experiment",
    "data",
    "model",
    "about_model",
    "context",
    "upload",
    "bucket",
    "schedule",
    "deployment",
    "live_run",
    "instance",
];

/// Returns the name of the run that is still going.
fn plant_private_things(ana: &TestHome) -> String {
    for (path, kind) in [
        ("code/a", "code"),
        ("in/a", "input"),
        ("data/a", "data"),
        ("model/a", "model"),
        ("up/a", "upload"),
    ] {
        ana.write(path, format!("private_{kind}"));
    }

    ana.write("context/note", "private_context");
    ana.write(
        "context/Dockerfile",
        format!("FROM {}\nCOPY note /note", components::IMAGE),
    );
    let command = r#"say() { echo private_$1; }; say log; say output >${{outputs.o}}/a; say artifact >outputs/file
        wget -qO- --header "Authorization: Bearer $MLFLOW_TRACKING_TOKEN" $MLFLOW_TRACKING_URI/api/2.0/mlflow/runs/log-parameter \
            --post-data "{\"run_id\": \"$MLFLOW_RUN_ID\", \"key\": \"a\", \"value\": \"$(say parameter)\"}""#;
    let rest = "name: done\ncode: code\ndisplay_name: private_title\nexperiment_name: private_experiment
environment_variables: {A: private_variable}\nenvironment: {build: {path: context}}\nresources: {cpu: 0.1}
inputs: {i: {type: uri_folder, path: in}}\noutputs: {o: {type: uri_folder}}";
    ana.complete(command, rest);

    ana.ok("data create -n thing -p data");
    ana.ok("model create -n thing -p model --description private_about_model");
    ana.ok("datastore upload -n workspaceblobstore --path up --target-path up");
    ana.write(
        "store.yml",
        "name: thing\ntype: s3\nbucket: bucket\nprefix: private_bucket",
    );
    ana.ok("datastore create -f store.yml");

    let job = format!("{{command: echo private_schedule, {IN_CONTAINER}}}");
    ana.write(
        "s.yml",
        format!("name: thing\ntrigger: {{type: cron, expression: 0 0 1 1 *}}\ncreate_job: {job}"),
    );
    ana.ok("schedule create -f s.yml");
    deploy(ana, "private_deployment", "");
    ana.write(
        "desk.yml",
        format!("name: desk\ntype: computeinstance\ndescription: private_instance\n{IN_CONTAINER}"),
    );
    ana.ok("compute create --no-wait -f desk.yml");

    let live = ana.submit(
        &format!("echo up; {GATE}"),
        &format!("name: private_live_run\n{IN_CONTAINER}\nresources: {{cpu: 0.1}}"),
    );
    ana.wait_for_log(&live, "up");
    live
}

#[needs(docker)]
#[test]
fn a_member_of_another_workspace_finds_nothing_with_every_name_and_hash() {
    let Team {
        ana,
        vic,
        ben,
        admin,
        ..
    } = &Team::new();
    plant_private_things(ana);
    let names = ["done", "thing", "web", "desk", "serverless"];

    // This shows that the survey would find each of them.
    let allowed = admin.survey(&vic.new_token(), &names);
    let missed: Vec<_> = PRIVATE
        .into_iter()
        .filter(|kind| !allowed.contains(&format!("private_{kind}")))
        .collect();
    assert_eq!(missed, [""; 0]);

    assert_knowing_a_hash_gives_nothing(admin, ben);

    let mut seen = admin.survey(&ben.new_token(), &names);
    ben.write(
        "context/Dockerfile",
        format!("FROM {}\nRUN ls /", components::IMAGE),
    );
    let search = "grep -rs private_ /runyard /opt /tmp /www /note || true; env";
    seen += &ben.complete(
        search,
        "environment: {build: {path: context}}\nresources: {cpu: 0.1}",
    );
    let image = &ana.show("done")["used"]["image"];
    ben.write(
        "from/Dockerfile",
        format!(
            "FROM {}\nCOPY --from={} /note /note",
            components::IMAGE,
            image["name"].as_str().unwrap()
        ),
    );
    for environment in [
        json!({"image": image["name"]}),
        json!({"image": image["id"]}),
        json!({"build": {"path": "from"}}),
    ] {
        let name = ben.submit(
            "cat /note",
            &format!("environment: {environment}\nresources: {{cpu: 0.1}}"),
        );
        assert_contains(ben.expect(&name, "Failed"), &["not for this workspace"]);
    }

    seen.extend(ben.builds().iter().map(|build| ben.logs(build)));
    seen += &ben.ok("top --once");
    // His own command has the prefix, and no marker.
    let seen = seen.replace("private_ ", "");
    assert_eq!(found(&seen, "private_"), [""; 0]);

    admin.ok("user grant -n vic --role viewer -w speech");
    admin.ok("user grant -n vic --role none -w vision");
    let seen = admin.survey(&vic.new_token(), &names);
    let seen = seen.replace("private_ ", "");
    assert_eq!(found(&seen, "private_"), [""; 0]);
    admin.ok("server stop --force");
}
/// To `outsider`, every stored blob counts as missing, and none can be the base of an upload.
fn assert_knowing_a_hash_gives_nothing(admin: &TestHome, outsider: &TestHome) {
    let hashes = admin.blob_hashes();
    let connection = admin.connection_with(&outsider.new_token());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let connection = connection();
        let request = FindMissingBlobsRequest {
            hashes: hashes.clone(),
            verify: false,
        };
        let missing = connection.blobs().find_missing_blobs(request).await;
        assert_eq!(missing.unwrap().into_inner().hashes, hashes);

        // The whole of another blob as the start of one's own.
        let hash = blob::hash(b"private_code");
        let size = b"private_code".len() as u64;
        let chunk = BlobChunk {
            base: hash.clone(),
            hash,
            offset: size,
            size,
            last: true,
            ..BlobChunk::default()
        };
        let chunks = futures::stream::iter([chunk]);
        assert!(connection.blobs().upload_blobs(chunks).await.is_err());
    });
}

#[test]
fn a_manifest_gives_no_file_that_its_sender_could_not_read() {
    let Team {
        ana, ben, admin, ..
    } = &Team::new();
    ana.write("data/a", "private");
    ana.ok("data create -n thing -p data");
    let file = runyard_proto::File {
        path: "a".into(),
        hash: blob::hash(b"private"),
        size: 7,
        ..Default::default()
    };
    let manifest = prost::Message::encode_to_vec(&runyard_proto::Manifest {
        files: vec![file],
        ..Default::default()
    });

    // As a plain file, so that his workspace has the manifest's own bytes.
    ben.write("list/list", &manifest);
    ben.ok("data create -n list -p list");
    let asset = json!({"name": "taken", "data": {"content": {"manifest": blob::hash(&manifest)}}});
    let request = json!({"workspace": "speech", "asset": asset}).to_string();
    let (_, reply) = admin.http(
        &ben.new_token(),
        "POST",
        "/ui/call/Assets/CreateAsset",
        &request,
    );
    assert_contains(reply, &["there is no blob"]);

    // With the content itself he may, and it is stored once.
    let before = admin.blob_hashes().len();
    ben.write("data/a", "private");
    ben.ok("data create -n thing -p data");
    assert_eq!(admin.blob_hashes().len(), before);
}

#[needs(docker)]
#[test]
fn no_credential_is_in_the_store_a_backup_a_log_or_a_reply() {
    let web = Recorder::answering(200);
    let url = |kind: &str| url_with_credential(&web, kind);
    let admin = TestHome::new()
        .with_variable("PIP_EXTRA_INDEX_URL", url("of_node"))
        .with_variable("http_proxy", "");
    let Team {
        ana,
        cat,
        vic,
        admin,
        ..
    } = &Team::of(admin);
    plant_credentials(admin, ana, &web);

    ana.write(
        "context/Dockerfile",
        format!("FROM {}\nRUN env", components::IMAGE),
    );
    // The secret also comes one byte to a write, and between bytes that are not text.
    let command = format!(
        r#"env; echo {}; for letter in $(echo $KEY | sed 's/./& /g'); do printf $letter; usleep 2000; done
           printf '\377%s\376cred' $KEY; echo $KEY$DB | wc -c"#,
        url("in_command")
    );
    let rest = format!(
        "name: done\ncompute: shared\nenvironment: {{build: {{path: context}}, secrets: [KEY]}}
environment_variables: {{KEY: '${{{{secrets.KEY}}}}', DB: '{}'}}
inputs: {{a: {{type: uri_file, path: 'azureml:thing:1'}}, b: {{type: uri_file, path: '{}'}}}}",
        url("in_variable"),
        url("of_input")
    );

    ana.complete(&command, &rest);
    let log = vic.output("job logs -n done").stdout;
    let whole = "credential_secret".len() + url("in_variable").len() + 1;
    assert!(
        log.ends_with(&[b"****\xff****\xfecred", format!("{whole}\n").as_bytes()].concat()),
        "{}",
        vic.logs("done")
    );
    assert_contains(
        vic.logs("done"),
        &[
            "MLFLOW_TRACKING_TOKEN=****\n",
            "WANDB_API_KEY=****\n",
            "PIP_EXTRA_INDEX_URL=http://127",
        ],
    );
    assert!(
        web.received()
            .iter()
            .any(|request| request.head.contains("?sig=credential_of_data"))
    );
    ana.ok("secret share -n KEY --with cat");
    assert_contains(cat.refused("job rerun -n done", 1), &["belongs to ana"]);

    let builds = ana.builds();
    let mut names = vec!["done", "thing", "web", "desk", "shared", "KEY", "hook"];
    names.extend([builds[0].as_str(), builds[1].as_str()]);
    let mut seen = admin.survey(&vic.new_token(), &names);
    seen += &admin.survey(&cat.new_token(), &names);
    seen += &admin.ok("audit --user ana");
    assert_eq!(found(&seen, "credential_"), [""; 0]);

    admin.ok("server backup saved");
    admin.ok("server stop --force");
    let holders =
        admin.files_with("home", "credential_") + &admin.files_with("saved", "credential_");
    assert_eq!(holders, "");
}

fn url_with_credential(web: &Recorder, kind: &str) -> String {
    format!("http://user:credential_{kind}@{}/x", web.address)
}

fn plant_credentials(admin: &TestHome, ana: &TestHome, web: &Recorder) {
    let url = |kind: &str| url_with_credential(web, kind);
    admin.ok(
        "compute create -n shared --set environment_variables.WANDB_API_KEY=credential_of_compute",
    );
    admin.ok(&format!(
        "webhook create -n hook -w vision --url http://{}/credential_of_webhook",
        web.address
    ));
    ana.piped("secret set -n KEY", "credential_secret");

    let keys = "credentials: {access_key_id: id, secret_access_key: credential_of_datastore}";
    ana.write(
        "store.yml",
        format!(
            "name: thing\ntype: s3\nbucket: bucket\nendpoint: {}\n{keys}",
            url("of_endpoint")
        ),
    );
    ana.ok("datastore create -f store.yml");

    ana.write(
        "data.yml",
        format!(
            "name: thing\ntype: uri_file\npath: http://{}/a?sig=credential_of_data",
            web.address
        ),
    );
    ana.ok("data create -f data.yml");

    let conda = json!({"channels": ["https://localhost:1/t/credential_of_channel/c"], "dependencies": [{"pip": [format!("--extra-index-url {}", url("of_index")), "six"]}]});
    ana.write("env.yml", format!("name: thing\nconda_file: {conda}"));
    ana.ok("environment create -f env.yml");

    let job = format!("{{command: 'echo {}', {IN_CONTAINER}}}", url("of_schedule"));
    ana.write(
        "s.yml",
        format!("name: thing\ntrigger: {{type: cron, expression: 0 0 1 1 *}}\ncreate_job: {job}"),
    );
    ana.ok("schedule create -f s.yml");
    deploy(
        ana,
        "ok",
        &format!("environment_variables: {{DB: '{}'}}", url("of_deployment")),
    );
    ana.write(
        "desk.yml",
        format!(
            "name: desk\ntype: computeinstance\nenvironment_variables: {{A: credential_of_instance}}\n{IN_CONTAINER}"
        ),
    );
    ana.ok("compute create --no-wait -f desk.yml");
}

#[test]
fn a_teams_home_of_format_7_gives_each_workspace_its_own_files_and_keeps_no_credential_in_the_clear()
 {
    let home = TestHome::new();
    let fixture = components::repository().join("tests/fixtures/team-home");
    stdout(
        Command::new("cp")
            .arg("-R")
            .arg(fixture.join("home/."))
            .arg(home.path("home")),
    );
    assert_ne!(home.files_with("home", "credential_of_lake"), "");

    let contents = [
        "data of both",
        "data of vision",
        "output of vision",
        "data of speech",
        "output of speech",
    ];
    for (workspace, expected) in [
        ("vision", [true, true, true, false, false]),
        ("speech", [true, false, false, true, true]),
    ] {
        let token = home.ok(&format!(
            "token create --user of-{workspace} --query token -o tsv"
        ));
        let can_read = |content: &str| {
            let request = json!({"hashes": [blob::hash(content.as_bytes())]}).to_string();
            let (_, body) = home.http(
                token.trim(),
                "POST",
                "/ui/call/Blobs/DownloadBlobs",
                &request,
            );
            body.contains("reply")
        };
        assert_eq!(contents.map(can_read), expected, "{workspace}");
        let length = "https://user:credential_in_job@localhost\n".len();
        assert_eq!(
            home.ok(&format!("job rerun -n counted -w {workspace} --stream")),
            format!("{length}\n")
        );
    }
    assert_eq!(
        home.json("compute show -n shared")["environment_variables"]["API_KEY"],
        "credential_of_compute"
    );

    // With no deployment, whoever gets in finds nothing.
    let key = std::fs::read_to_string(fixture.join("endpoint-key")).unwrap();
    let status = || {
        home.http(key.trim(), "POST", "/endpoints/vision/web/score", "{}")
            .0
    };
    home.ok("user disable -n of-speech");
    assert_eq!(status(), 404);
    assert_contains(
        text(&home.output("user disable -n of-vision").stderr),
        &["web that of-vision has read end in 1 h"],
    );
    home.ok("online-endpoint regenerate-keys -n web -w vision");
    assert_eq!(status(), 401);

    home.ok("server stop --force");
    assert_eq!(home.files_with("home", "credential_"), "");
}
