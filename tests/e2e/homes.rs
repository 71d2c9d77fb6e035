//! Backing up, restoring and migrating a home, and homes that other versions wrote.

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command};

use runyard_needs::needs;
use serde_json::{Value, json};

use crate::support::{
    GATE, TestHome, assert_contains, children,
    components::{self, ON_HOST},
    lines,
    services::{Minio, Postgres},
    stdout, text, wait_until,
};

const WITH_DATA: &str =
    "environment: host\ninputs: {data: {type: uri_file, path: 'azureml:numbers:1'}}";

/// Adds a data set, and a finished run `done` with a long log, samples and a file.
fn fill(home: &TestHome) {
    home.write("numbers", lines(1..=2_000_000));
    home.ok("data create -n numbers -t uri_file -p numbers");
    let command = "head -n 50000 '${{inputs.data}}' | tee outputs/copy";
    home.ok(&format!(
        "job create -n done --stream -f {}",
        home.job(command, WITH_DATA)
    ));
}

/// All that can be read of these runs.
fn contents(home: &TestHome, runs: &[&str]) -> Value {
    let describe = |name: &&str| {
        let folder = format!("got-{}", rand::random::<u64>());
        home.ok(&format!("job download --all -n {name} -p {folder}"));
        let files: BTreeMap<_, _> = hashes(home.path(&folder)).into_iter().collect();
        let metrics =
            ["", " --system"].map(|which| home.json(&format!("job metrics -n {name}{which}")));
        json!({"run": home.show(name), "metrics": metrics, "files": files})
    };
    json!({"runs": runs.iter().map(describe).collect::<Value>(), "data": home.json("data list")})
}

fn hashes(root: PathBuf) -> Vec<(String, String)> {
    let listed = stdout(
        Command::new("find")
            .args([".", "-type", "f"])
            .current_dir(&root),
    );
    let hash = |path: &str| runyard_proto::blob::hash(&fs::read(root.join(path)).unwrap());
    let mut all: Vec<_> = listed
        .lines()
        .map(|path| (path.into(), hash(path)))
        .collect();
    all.sort();
    all
}

#[test]
fn a_backup_taken_under_load_restores_whole_and_a_second_copies_only_what_is_new() {
    let home = TestHome::new();
    let restored = TestHome::new();
    fill(&home);
    let command = "echo attempt $RUNYARD_ATTEMPT_NUMBER; while [ $RUNYARD_ATTEMPT_NUMBER = 1 ]; do seq 1000; sleep 0.01; done";
    let live = home.submit(command, ON_HOST);
    home.wait_for_log(&live, "1000");
    assert!(home.json("server backup saved")["bytes"].as_u64().unwrap() > 10 << 20);
    assert!(home.json("server backup saved")["bytes"].as_u64().unwrap() < 10 << 20);
    assert_contains(
        home.refused("server backup home", 1),
        &["neither empty nor a backup"],
    );
    assert_contains(
        home.refused("server restore saved", 1),
        &["already running"],
    );

    let saved = home.path("saved");
    let before = hashes(home.path("saved"));
    assert_contains(
        restored.refused("server restore .", 1),
        &["no finished backup"],
    );

    stdout(restored.command("server restore").arg(&saved));
    let again = restored
        .command("server restore")
        .arg(&saved)
        .output()
        .unwrap();
    assert_contains(text(&again.stderr), &["already holds"]);
    assert_eq!(hashes(saved), before);
    assert_eq!(contents(&restored, &["done"]), contents(&home, &["done"]));

    restored.ok("server resume");
    assert_eq!(
        restored.complete("tail -n 1 '${{inputs.data}}'", WITH_DATA),
        "2000000\n"
    );
    // Its node is not in the new home, so it is retried there. The original is not disturbed.
    restored.expect(&live, "Completed");
    assert_eq!(restored.logs(&live), "attempt 2\n");
    assert_eq!(home.show(&live)["status"], "Running");
}

#[needs(postgres, minio)]
#[test]
fn a_home_moves_to_postgres_and_s3_under_a_running_job_and_comes_back_through_a_backup() {
    let postgres = Postgres::start();
    let minio = Minio::start();
    let home = TestHome::with_config("# mine\nmax_attempts = 2");
    fill(&home);
    let live = home.submit(&format!("seq 5000; {GATE}; seq 5001 9000"), ON_HOST);
    home.wait_for_log(&live, "\n5000\n");
    let before = contents(&home, &["done"]);
    let migrate = format!(
        "server migrate --store {} --blobs {}",
        postgres.url(),
        minio.url()
    );
    assert_contains(home.refused(&migrate, 1), &["--keep-nodes"]);
    home.ok("server stop --keep-nodes");

    let config = home.read("home/config.toml");
    home.write(
        "home/config.toml",
        format!("store = '{}'\n{config}", postgres.url()),
    );
    assert_contains(home.refused("job list", 1), &["runyard server migrate"]);
    assert_eq!(home.json(&migrate)["runs"], 2);
    let edited = home.read("home/config.toml");
    assert_contains(edited, &config.lines().collect::<Vec<_>>());
    assert!(!home.path("home/runyard.db").exists());
    assert_contains(home.refused(&migrate, 1), &["already"]);

    // As if the migration had died just short of its end.
    fs::rename(
        home.path("home/runyard.db.migrated"),
        home.path("home/runyard.db"),
    )
    .unwrap();
    home.ok("server migrate");
    fs::remove_dir_all(home.path("home/blobs")).unwrap();

    home.open_gates();
    home.expect(&live, "Completed");
    assert!(home.logs(&live) == lines(1..=9000));
    assert_eq!(home.attempts(&live).len(), 1);
    assert_eq!(contents(&home, &["done"]), before);

    let restored = TestHome::new();
    home.ok("server backup saved");
    restored.configure(&format!("blobs = '{}'", minio.url()));
    let into_live_bucket = restored
        .command("server restore")
        .arg(home.path("saved"))
        .output()
        .unwrap();
    assert_contains(text(&into_live_bucket.stderr), &["--reuse-blobs"]);

    restored.configure("");
    stdout(restored.command("server restore").arg(home.path("saved")));
    assert_eq!(
        contents(&restored, &["done", &live]),
        contents(&home, &["done", &live])
    );
    home.assert_nothing_is_left();
}

#[test]
fn blobs_that_were_copied_by_hand_are_completed_and_a_lost_store_is_restored_beside_its_blobs() {
    let home = TestHome::new();
    fill(&home);
    stdout(
        Command::new("cp")
            .args(["-R", "home/blobs", "moved"])
            .current_dir(home.path("")),
    );
    let later = home.submit("seq 77 >outputs/later", ON_HOST);
    home.expect(&later, "Completed");
    let before = contents(&home, &["done", &later]);
    home.ok("server backup saved");
    home.ok("server stop");
    stdout(
        home.command("server migrate --blobs")
            .arg(format!("file://{}", home.path("moved").display())),
    );
    fs::remove_dir_all(home.path("home/blobs")).unwrap();
    assert_eq!(contents(&home, &["done", &later]), before);

    home.ok("server stop");
    fs::remove_file(home.path("home/runyard.db")).unwrap();
    assert_contains(home.refused("job list", 1), &["is empty", "server restore"]);
    let in_backup = home
        .command("job list")
        .env("RUNYARD_HOME", home.path("saved"))
        .output()
        .unwrap();
    assert_contains(text(&in_backup.stderr), &["is a backup"]);
    assert_eq!(home.json("server restore saved --reuse-blobs")["blobs"], 0);
    assert_eq!(contents(&home, &["done", &later]), before);
}

#[test]
fn a_home_that_a_newer_version_wrote_is_refused_untouched() {
    let home = TestHome::new();
    home.ok("compute create --name kept");
    home.ok("server stop");
    wait_until("the scheduler to exit", || home.processes().is_empty());
    let script = "import sqlite3; db = sqlite3.connect('runyard.db'); db.execute('UPDATE _sqlx_migrations SET version = version + 900'); db.commit(); db.close()";
    stdout(
        Command::new("python3")
            .args(["-c", script])
            .current_dir(home.path("home")),
    );
    let before = hashes(home.path("home"));
    for command in [
        "job list",
        "server",
        "server backup saved",
        "server migrate --blobs file:///nowhere",
    ] {
        assert_contains(home.refused(command, 1), &["newer Runyard", "untouched"]);
    }
    assert_eq!(hashes(home.path("home")), before);
}

/// tests/fixtures/homes/README.md says how one is made.
#[test]
fn the_home_of_every_format_opens_whole_and_its_queued_run_runs() {
    let fixtures: Vec<_> = children(components::repository().join("tests/fixtures/homes"))
        .filter(|path| path.is_dir())
        .collect();
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        let home = TestHome::new();
        stdout(
            Command::new("cp")
                .arg("-R")
                .arg(fixture.join("home/."))
                .arg(home.path("home")),
        );
        let expected: BTreeMap<String, Value> =
            serde_json::from_slice(&fs::read(fixture.join("expected.json")).unwrap()).unwrap();
        for (command, value) in expected {
            assert_includes(&home.json(&command), &value, &command);
        }
        let search = serde_json::json!({"words": ["fixture"], "statuses": ["RUN_STATUS_FAILED"]});
        assert_eq!(home.searched(&search), ["failed"]);
        home.ok("job download --all -n completed -p got");
        assert!(home.read("got/artifacts/user_logs/std_log.txt") == lines(1..=9000));
        assert_eq!(home.read("got/named-outputs/model/weights"), "1,2\n");

        home.expect("interrupted", "Completed");
        let _agent = crate::support::Daemon::start(
            home.agent_command("new", home.ok("compute join-token -n pool").trim()),
            home.path("new.log"),
        );
        home.expect("queued", "Completed");
        assert_eq!(home.logs("queued"), "from the code\n1,2\n");
        let owner = home.ok("token create --user admin --query token -o tsv");
        let job = home.job(
            "echo $WORD | tr a-z A-Z",
            "environment: host\nenvironment_variables: {WORD: '${{secrets.WORD}}'}",
        );
        assert_eq!(
            stdout(
                home.command(&format!("job create --stream -f {job}"))
                    .env("RUNYARD_TOKEN", owner)
            ),
            "KEPT\n"
        );
        home.ok("batch-endpoint invoke -n bulk --input azureml:table:1 --job-name scored --stream");
        assert_eq!(home.output_file("scored", "score/predictions.csv"), "1,2\n");
        home.expect("halfway", "Completed");
        assert_eq!(home.logs("halfway_read"), "kept\n");
    }
}

/// Later versions may add fields.
#[track_caller]
fn assert_includes(actual: &Value, expected: &Value, path: &str) {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => {
            for (key, value) in fields {
                assert_includes(&actual[key], value, &format!("{path}.{key}"));
            }
        }
        (Value::Array(all), Value::Array(items)) if all.len() == items.len() => {
            for (actual, expected) in all.iter().zip(items) {
                assert_includes(actual, expected, path);
            }
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}
