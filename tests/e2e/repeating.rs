//! What a run records of itself, running it again, and building an environment only once.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use runyard_needs::needs;
use serde_json::json;

use crate::support::{
    GATE, TestHome, assert_contains,
    components::{self, IMAGE, ON_HOST, Registry, SecondDocker},
    services::PASSWORD,
    stdout,
};

/// Each build of it prints another word.
const BUILT: &str = "environment: {build: {path: docker}}";

fn write_dockerfile(home: &TestHome) {
    home.write(
        "docker/Dockerfile",
        format!(
            "FROM {IMAGE}\nRUN cat /proc/sys/kernel/random/uuid >/built # {}",
            home.path("").display()
        ),
    );
}

fn rerun(home: &TestHome, arguments: &str) -> String {
    home.ok(&format!("job rerun --stream -n {arguments}"))
}

#[test]
fn a_run_records_its_commit_and_versions_and_a_rerun_keeps_to_them() {
    let home = TestHome::new();
    let git = |arguments: &str| {
        let author = ["-c", "user.name=test", "-c", "user.email=test@localhost"];
        stdout(
            Command::new("git")
                .args(author)
                .args(arguments.split(' '))
                .current_dir(home.path("repo")),
        )
    };
    let write = |word: &str| {
        home.write("repo/src/code", word);
        home.write("table", word);
        home.ok("data create -n table -t uri_file -p table");
    };

    write("1");
    git("init -b work");
    git("remote add origin https://me:hunter2@git.example/r");
    git("add .");
    git("commit -m first");

    let job = home.job(
        "cat code ${{inputs.data}}",
        &format!("{ON_HOST}\ncode: repo/src\ninputs: {{data: {{path: 'azureml:table@latest'}}}}"),
    );
    assert_eq!(home.ok(&format!("job create -s -n first -f {job}")), "11");
    let expected = json!({"commit": git("rev-parse HEAD").trim(), "branch": "work", "repository": "https://****@git.example/r", "dirty": false});
    assert_eq!(
        home.json("job show -n first --query [used.git,inputs.data.asset]"),
        json!([expected, "table:1"])
    );

    write("2");
    assert_eq!(home.ok(&format!("job create -s -n second -f {job}")), "22");
    assert_eq!(
        home.show("second")["properties"]["azureml.git.dirty"],
        "True"
    );
    assert_eq!(rerun(&home, "first --new-name again"), "11");
    assert_eq!(home.show("again")["used"], home.show("first")["used"]);
}

#[needs(micromamba, pypi)]
#[test]
fn an_evicted_environment_is_built_again_with_the_recorded_versions_until_a_rebuild() {
    let home = TestHome::new().without_docker();
    let publish = |version: u32| {
        let script = r#"
import sys, zipfile
version = sys.argv[1]
with zipfile.ZipFile(f"{sys.argv[2]}/ours-{version}-py3-none-any.whl", "w") as wheel:
    wheel.writestr("ours.py", f"print({version})")
    wheel.writestr(f"ours-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: ours\nVersion: {version}")
    wheel.writestr(f"ours-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
    wheel.writestr(f"ours-{version}.dist-info/RECORD", "")"#;
        stdout(
            Command::new("python3")
                .args(["-c", script, &version.to_string()])
                .arg(home.path("index")),
        );
    };

    let port = crate::support::services::free_port().to_string();
    home.write(
        "conda.yml",
        format!(
            "dependencies:\n- python=3.11\n- pip: [--no-index, '-f http://127.0.0.1:{port}/', ours]"
        ),
    );
    fs::create_dir(home.path("index")).unwrap();
    let mut serve = Command::new("python3");
    let _index = crate::support::Background::start(
        serve
            .args(["-m", "http.server", "--bind", "127.0.0.1", &port])
            .current_dir(home.path("index")),
    );
    publish(1);
    let job = home.job("python -m ours", "environment: {conda_file: conda.yml}");
    assert_eq!(home.ok(&format!("job create -s -n first -f {job}")), "1\n");
    let packages = home.show("first")["used"]["packages"].take();
    assert_contains(packages.to_string(), &["\"ours==1\"", "\"python=3.11."]);

    publish(2);
    let evict = || fs::remove_dir_all(home.path("home/cache/conda/envs")).unwrap();
    evict();
    assert_eq!(rerun(&home, "first --new-name again"), "1\n");
    assert_eq!(home.builds().len(), 2);
    assert_eq!(home.show("again")["used"]["packages"], packages);
    assert_eq!(home.ok(&format!("job create -s --rebuild -f {job}")), "2\n");
    assert_eq!(home.ok(&format!("job create -s -f {job}")), "2\n");
    assert_eq!(rerun(&home, "first"), "1\n");
    assert_eq!(home.builds().len(), 3);
}

#[needs(docker, registry)]
#[test]
fn a_rerun_pulls_the_first_runs_image_by_its_digest_although_the_tag_has_moved() {
    let home = TestHome::new();
    let registry = Registry::start();
    let name = format!("{}/app:1", registry.address);
    let publish = |word: &str| {
        home.write(
            "app/Dockerfile",
            format!("FROM {IMAGE}\nENV WORD={word} AT={}", registry.address),
        );
        components::docker(&["build", "--tag", &name, home.path("app").to_str().unwrap()]);
        components::docker(&["push", &name]);
        components::docker(&["rmi", &name]);
    };

    let job = home.job("echo $WORD", &format!("environment: {{image: '{name}'}}"));
    publish("old");
    assert_eq!(
        home.ok(&format!("job create -s -n first -f {job}")),
        "old\n"
    );

    let digest = home.show("first")["used"]["image"]["digest"]
        .as_str()
        .unwrap()
        .to_owned();
    home.assert_attempts_are_gone();
    components::docker(&["rmi", &name]);
    publish("new");
    assert_eq!(home.ok(&format!("job create -s -f {job}")), "new\n");
    assert_eq!(rerun(&home, "first"), "old\n");
    home.assert_attempts_are_gone();
    components::docker(&["rmi", &digest, &name]);
}

#[needs(docker, registry)]
#[test]
fn a_rebuild_takes_the_newest_image_for_its_own_workspace_alone() {
    let home = TestHome::new();
    let registry = Registry::start();
    let name = format!("{}/app:1", registry.address);
    let build = |word: &str| {
        home.write(
            "app/Dockerfile",
            format!("FROM {IMAGE}\nENV WORD={word} AT={}", registry.address),
        );
        components::docker(&["build", "--tag", &name, home.path("app").to_str().unwrap()]);
    };

    build("new");
    components::docker(&["push", &name]);
    components::docker(&["rmi", &name]);
    build("old");
    home.ok("workspace create -n prod");
    let job = home.job("echo $WORD", &format!("environment: {{image: '{name}'}}"));
    let printed = ["", "--rebuild", "", "-w prod"]
        .map(|flags| home.ok(&format!("job create -s -f {job} {flags}")));
    assert_eq!(printed, ["old\n", "new\n", "new\n", "old\n"]);
    home.assert_attempts_are_gone();
    components::docker(&["rmi", &name]);
}

#[needs(docker)]
#[test]
fn prepare_builds_a_jobs_environment_for_one_compute_and_rebuild_builds_it_anew() {
    let home = TestHome::new();
    write_dockerfile(&home);
    home.ok("compute create -n one --max-instances 1");
    let job = home.job("cat /built", BUILT);
    let is_prepared =
        |compute: &str| home.json(&format!("compute is-prepared -n {compute} -f {job}"));
    assert_eq!(is_prepared("one"), false);
    assert_eq!(
        home.json(&format!("compute prepare -n one -f {job}"))["status"],
        "Completed"
    );
    assert_eq!(is_prepared("one"), true);
    assert_eq!(is_prepared("local"), false);

    let run = |flags: &str| home.ok(&format!("job create -s -f {job} --set compute=one {flags}"));
    let first = run("");
    assert_eq!(home.builds().len(), 1);
    let rebuilt = run("--rebuild");
    assert_ne!(rebuilt, first);
    assert_eq!(run(""), rebuilt);

    home.ok("workspace create -n prod");
    assert!(![first, rebuilt].contains(&run("-w prod")));
    home.assert_nothing_is_left();
}

#[needs(docker, dockerd, root)]
#[test]
fn one_machine_builds_an_environment_and_the_other_takes_it_from_the_blobs() {
    let engine = SecondDocker::start(&[]);
    let home = TestHome::new();
    // Both engines need the very same base.
    components::docker(&[
        "save",
        "--output",
        home.path("base.tar").to_str().unwrap(),
        IMAGE,
    ]);
    components::docker(&[
        "--host",
        &engine.host,
        "load",
        "--input",
        home.path("base.tar").to_str().unwrap(),
    ]);
    write_dockerfile(&home);
    let token = home.pool();
    let mut other = Command::new("unshare");
    other.args([
        "--uts",
        "sh",
        "-c",
        r#"echo other >/proc/sys/kernel/hostname && exec "$@""#,
        "sh",
    ]);
    let mut other = home.wrapped(other, &home.agent_command("b", &token));
    other.env("DOCKER_HOST", &engine.host);
    let _agents = [home.attach("a", &token), home.attach_with("b", other)];

    let runs = [(); 2].map(|()| {
        home.submit(
            &format!("cat /built; {GATE}"),
            &format!("{BUILT}\ncompute: pool"),
        )
    });
    for run in &runs {
        home.wait_for_log(run, "\n");
    }
    assert_eq!(home.logs(&runs[0]), home.logs(&runs[1]));
    assert_ne!(
        home.attempts(&runs[0])[0]["nodes"],
        home.attempts(&runs[1])[0]["nodes"]
    );

    home.open_gates();
    for run in &runs {
        home.expect(run, "Completed");
    }
}

#[needs(docker, registry)]
#[test]
fn a_private_registry_is_reached_through_dockers_login_or_helper_and_carries_built_images() {
    let registry = Registry::private();
    let home = TestHome::with_config(&format!("registry = '{}/built'", registry.address));
    let path = format!(
        "{}:{}",
        home.path("bin").display(),
        std::env::var("PATH").unwrap()
    );
    let config = home.path("docker-home");
    let home = home
        .with_variable("PATH", path)
        .with_variable("DOCKER_CONFIG", &config);
    let docker = |arguments: &[&str]| {
        components::docker(&[&["--config", config.to_str().unwrap()], arguments].concat())
    };
    let name = format!("{}/private:1", registry.address);
    docker(&[
        "login",
        "--username",
        "runyard",
        "--password",
        PASSWORD,
        &registry.address,
    ]);
    docker(&["tag", IMAGE, &name]);
    docker(&["push", &name]);
    docker(&["rmi", &name]);

    let private = format!("environment: {{image: '{name}'}}");
    assert_eq!(home.complete("echo pulled", &private), "pulled\n");
    home.assert_attempts_are_gone();
    docker(&["rmi", &name]);
    home.write("docker-home/config.json", "{}");
    assert_contains(
        home.expect(&home.submit("true", &private), "Failed"),
        &["docker login"],
    );

    home.write(
        "docker-home/config.json",
        json!({"credHelpers": {&registry.address: "test"}}).to_string(),
    );
    home.write(
        "bin/docker-credential-test",
        format!(
            "#!/bin/sh\ncat >/dev/null\necho '{}'",
            json!({"Username": "runyard", "Secret": PASSWORD})
        ),
    );
    fs::set_permissions(
        home.path("bin/docker-credential-test"),
        fs::Permissions::from_mode(0o755),
    )
    .unwrap();
    write_dockerfile(&home);

    let first = home.complete("cat /built", BUILT);
    home.assert_attempts_are_gone();
    home.remove_images();
    assert_eq!(home.complete("cat /built", BUILT), first);
    assert_eq!(
        home.json("job list --type build --query [0].reason"),
        "The environment was taken from an earlier build."
    );
    assert!(!home.read("home/agents.log").contains(PASSWORD));
    home.assert_nothing_is_left();
}

#[needs(docker)]
#[test]
fn a_rerun_has_its_dockerfiles_first_image_or_is_refused() {
    let home = TestHome::new();
    write_dockerfile(&home);
    let first = home.ok(&format!(
        "job create -s -n first -f {}",
        home.job("cat /built", BUILT)
    ));
    assert_eq!(rerun(&home, "first"), first);
    home.assert_nothing_is_left();
    home.remove_images();
    let again = home.json("job rerun -n first")["name"]
        .as_str()
        .unwrap()
        .to_owned();

    // Docker's own cache may still hold the very image.
    let run = home.wait(&again);
    if run["status"] == "Completed" {
        assert_eq!(home.logs(&again), first);
    } else {
        assert_contains(
            run["reason"].to_string(),
            &["The first run's image", "--rebuild"],
        );
    }
    assert_ne!(rerun(&home, "first --rebuild"), first);
}
