//! Backing up, restoring and migrating a home, and homes that other versions wrote.

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command};

use runyard_needs::needs;
use serde_json::{Value, json};

use crate::support::{
    GATE, Yard, assert_contains,
    bed::{self, ON_HOST},
    children, lines,
    services::{Minio, Postgres},
    stdout, text, wait_until,
};

const WITH_DATA: &str =
    "environment: host\ninputs: {data: {type: uri_file, path: 'azureml:numbers:1'}}";

/// A data set, and a finished run `done` with a long log, samples and a file.
fn fill(yard: &Yard) {
    yard.write("numbers", lines(1..=2_000_000));
    yard.ok("data create -n numbers -t uri_file -p numbers");
    let command = "head -n 50000 '${{inputs.data}}' | tee outputs/copy";
    yard.ok(&format!(
        "job create -n done --stream -f {}",
        yard.job(command, WITH_DATA)
    ));
}

/// All that can be read of these runs.
fn contents(yard: &Yard, runs: &[&str]) -> Value {
    let describe = |name: &&str| {
        let folder = format!("got-{}", rand::random::<u64>());
        yard.ok(&format!("job download --all -n {name} -p {folder}"));
        let files: BTreeMap<_, _> = hashes(yard.path(&folder)).into_iter().collect();
        let metrics =
            ["", " --system"].map(|which| yard.json(&format!("job metrics -n {name}{which}")));
        json!({"run": yard.show(name), "metrics": metrics, "files": files})
    };
    json!({"runs": runs.iter().map(describe).collect::<Value>(), "data": yard.json("data list")})
}

fn hashes(root: PathBuf) -> Vec<(String, String)> {
    let listed = stdout(
        Command::new("find")
            .args([".", "-type", "f"])
            .current_dir(&root),
    );
    let mut all: Vec<_> = listed
        .lines()
        .map(|path| {
            (
                path.into(),
                runyard_proto::blob::hash(&fs::read(root.join(path)).unwrap()),
            )
        })
        .collect();
    all.sort();
    all
}

#[test]
fn a_backup_taken_under_load_restores_whole_and_a_second_copies_only_what_is_new() {
    let (yard, restored) = (Yard::new(), Yard::new());
    fill(&yard);
    let command = "echo attempt $RUNYARD_ATTEMPT_NUMBER; while [ $RUNYARD_ATTEMPT_NUMBER = 1 ]; do seq 1000; sleep 0.01; done";
    let live = yard.submit(command, ON_HOST);
    yard.wait_for_log(&live, "1000");
    assert!(yard.json("server backup saved")["bytes"].as_u64().unwrap() > 10 << 20);
    assert!(yard.json("server backup saved")["bytes"].as_u64().unwrap() < 10 << 20);
    assert_contains(
        yard.refused("server backup home", 1),
        &["neither empty nor a backup"],
    );
    assert_contains(
        yard.refused("server restore saved", 1),
        &["already running"],
    );

    let (saved, before) = (yard.path("saved"), hashes(yard.path("saved")));
    assert_contains(
        restored.refused("server restore .", 1),
        &["no finished backup"],
    );
    stdout(restored.command("server restore").arg(&saved));
    assert_contains(
        text(
            &restored
                .command("server restore")
                .arg(&saved)
                .output()
                .unwrap()
                .stderr,
        ),
        &["already holds"],
    );
    assert_eq!(hashes(saved), before);
    assert_eq!(contents(&restored, &["done"]), contents(&yard, &["done"]));
    restored.ok("server resume");
    assert_eq!(
        restored.complete("tail -n 1 '${{inputs.data}}'", WITH_DATA),
        "2000000\n"
    );
    // Its node is not in the new home, so it is retried there. The original is not disturbed.
    restored.expect(&live, "Completed");
    assert_eq!(
        (restored.logs(&live).as_str(), &yard.show(&live)["status"]),
        ("attempt 2\n", &json!("Running"))
    );
}

#[needs(postgres, minio)]
#[test]
fn a_home_moves_to_postgres_and_s3_under_a_running_job_and_comes_back_through_a_backup() {
    let (postgres, minio, yard) = (
        Postgres::start(),
        Minio::start(),
        Yard::with_config("# mine\nmax_attempts = 2"),
    );
    fill(&yard);
    let live = yard.submit(&format!("seq 5000; {GATE}; seq 5001 9000"), ON_HOST);
    yard.wait_for_log(&live, "\n5000\n");
    let before = contents(&yard, &["done"]);
    let migrate = format!(
        "server migrate --store {} --blobs {}",
        postgres.url(),
        minio.url()
    );
    assert_contains(yard.refused(&migrate, 1), &["--keep-nodes"]);
    yard.ok("server stop --keep-nodes");

    let config = yard.read("home/config.toml");
    yard.write(
        "home/config.toml",
        format!("store = '{}'\n{config}", postgres.url()),
    );
    assert_contains(yard.refused("job list", 1), &["runyard server migrate"]);
    assert_eq!(yard.json(&migrate)["runs"], 2);
    assert!(
        yard.read("home/config.toml").ends_with(&config) && !yard.path("home/runyard.db").exists()
    );
    assert_contains(yard.refused(&migrate, 1), &["already"]);
    // As if it had died just short of its end.
    fs::rename(
        yard.path("home/runyard.db.migrated"),
        yard.path("home/runyard.db"),
    )
    .unwrap();
    yard.ok("server migrate");
    fs::remove_dir_all(yard.path("home/blobs")).unwrap();

    yard.open_gates();
    yard.expect(&live, "Completed");
    assert!(yard.logs(&live) == lines(1..=9000) && yard.attempts(&live).len() == 1);
    assert_eq!(contents(&yard, &["done"]), before);

    let restored = Yard::new();
    yard.ok("server backup saved");
    restored.configure(&format!("blobs = '{}'", minio.url()));
    let into_live_bucket = restored
        .command("server restore")
        .arg(yard.path("saved"))
        .output()
        .unwrap();
    assert_contains(text(&into_live_bucket.stderr), &["--reuse-blobs"]);
    restored.configure("");
    stdout(restored.command("server restore").arg(yard.path("saved")));
    assert_eq!(
        contents(&restored, &["done", &live]),
        contents(&yard, &["done", &live])
    );
    yard.assert_nothing_is_left();
}

#[test]
fn blobs_that_were_copied_by_hand_are_completed_and_a_lost_store_is_restored_beside_its_blobs() {
    let yard = Yard::new();
    fill(&yard);
    stdout(
        Command::new("cp")
            .args(["-R", "home/blobs", "moved"])
            .current_dir(yard.path("")),
    );
    let later = yard.submit("seq 77 >outputs/later", ON_HOST);
    yard.expect(&later, "Completed");
    let before = contents(&yard, &["done", &later]);
    yard.ok("server backup saved");
    yard.ok("server stop");
    stdout(
        yard.command("server migrate --blobs")
            .arg(format!("file://{}", yard.path("moved").display())),
    );
    fs::remove_dir_all(yard.path("home/blobs")).unwrap();
    assert_eq!(contents(&yard, &["done", &later]), before);

    yard.ok("server stop");
    fs::remove_file(yard.path("home/runyard.db")).unwrap();
    assert_contains(yard.refused("job list", 1), &["is empty", "server restore"]);
    let in_backup = yard
        .command("job list")
        .env("RUNYARD_HOME", yard.path("saved"))
        .output()
        .unwrap();
    assert_contains(text(&in_backup.stderr), &["is a backup"]);
    assert_eq!(yard.json("server restore saved --reuse-blobs")["blobs"], 0);
    assert_eq!(contents(&yard, &["done", &later]), before);
}

#[test]
fn a_home_that_a_newer_version_wrote_is_refused_untouched() {
    let yard = Yard::new();
    yard.ok("compute create --name kept");
    yard.ok("server stop");
    wait_until("the scheduler to exit", || yard.processes().is_empty());
    let script = "import sqlite3; db = sqlite3.connect('runyard.db'); db.execute('UPDATE _sqlx_migrations SET version = version + 900'); db.commit(); db.close()";
    stdout(
        Command::new("python3")
            .args(["-c", script])
            .current_dir(yard.path("home")),
    );
    let before = hashes(yard.path("home"));
    for command in [
        "job list",
        "server",
        "server backup saved",
        "server migrate --blobs file:///nowhere",
    ] {
        assert_contains(yard.refused(command, 1), &["newer Runyard", "untouched"]);
    }
    assert_eq!(hashes(yard.path("home")), before);
}

/// tests/fixtures/homes/README.md says how one is made.
#[test]
fn the_home_of_every_format_opens_whole_and_its_queued_run_runs() {
    let fixtures: Vec<_> = children(bed::repository().join("tests/fixtures/homes"))
        .filter(|path| path.is_dir())
        .collect();
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        let yard = Yard::new();
        stdout(
            Command::new("cp")
                .arg("-R")
                .arg(fixture.join("home/."))
                .arg(yard.path("home")),
        );
        let expected: BTreeMap<String, Value> =
            serde_json::from_slice(&fs::read(fixture.join("expected.json")).unwrap()).unwrap();
        for (command, value) in expected {
            assert_includes(&yard.json(&command), &value, &command);
        }
        let search = serde_json::json!({"words": ["fixture"], "statuses": ["RUN_STATUS_FAILED"]});
        assert_eq!(yard.searched(&search), ["failed"]);
        yard.ok("job download --all -n completed -p got");
        assert!(yard.read("got/artifacts/user_logs/std_log.txt") == lines(1..=9000));
        assert_eq!(yard.read("got/named-outputs/model/weights"), "1,2\n");

        yard.expect("interrupted", "Completed");
        let _agent = crate::support::Daemon::start(
            yard.agent_command("new", yard.ok("compute join-token -n pool").trim()),
            yard.path("new.log"),
        );
        yard.expect("queued", "Completed");
        assert_eq!(yard.logs("queued"), "from the code\n1,2\n");
        let owner = yard.ok("token create --user admin --query token -o tsv");
        let job = yard.job(
            "echo $WORD | tr a-z A-Z",
            "environment: host\nenvironment_variables: {WORD: '${{secrets.WORD}}'}",
        );
        assert_eq!(
            stdout(
                yard.command(&format!("job create --stream -f {job}"))
                    .env("RUNYARD_TOKEN", owner)
            ),
            "KEPT\n"
        );
        yard.ok("batch-endpoint invoke -n bulk --input azureml:table:1 --job-name scored --stream");
        assert_eq!(yard.output_file("scored", "score/predictions.csv"), "1,2\n");
        yard.expect("halfway", "Completed");
        assert_eq!(yard.logs("halfway_read"), "kept\n");
    }
}

/// Later versions may add fields.
#[track_caller]
fn assert_includes(actual: &Value, expected: &Value, path: &str) {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(key, value)| {
                assert_includes(&actual[key], value, &format!("{path}.{key}"))
            });
        }
        (Value::Array(all), Value::Array(items)) if all.len() == items.len() => {
            all.iter()
                .zip(items)
                .for_each(|(actual, expected)| assert_includes(actual, expected, path));
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}
