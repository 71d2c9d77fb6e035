//! The manual's commands, run as they stand on its pages. Those of docs/install.md are in packages.rs.

use std::fs;

use runyard_needs::needs;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    GATE, TestHome, assert_contains,
    components::{self, ON_HOST, tool},
    manual::{Page, shell_blocks},
    services::{Minio, Postgres, free_port},
    wait_until,
    web::Recorder,
};

const BUILDS: &str = "it is a build, a benchmark or the tests themselves";
const OVER_SSH: &str = "ssh.rs attaches real machines with these flags";

/// Adds a job.yml that makes the run `hello`.
fn with_job(home: TestHome, settings: &str) -> TestHome {
    home.write(
        "job.yml",
        format!(
            "name: hello\ncommand: echo $((6 * 7)) | tee outputs/answer\n{ON_HOST}\n{settings}"
        ),
    );
    home
}

/// The page's YAML block that has `part`.
fn shown_file(page: &str, part: &str) -> String {
    let text = fs::read_to_string(components::repository().join(page)).unwrap();
    text.split("```")
        .filter_map(|block| block.strip_prefix("yaml\n"))
        .find(|file| file.contains(part))
        .unwrap()
        .into()
}

#[test]
fn every_page_with_commands_is_opened_by_a_test() {
    let tests = [include_str!("manual.rs"), include_str!("packages.rs")].concat();
    let names = fs::read_dir(components::repository().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let pages = names
        .map(|name| format!("docs/{}", name.display()))
        .filter(|page| page.ends_with(".md"));
    let is_missed = |page: &String| {
        !shell_blocks(page).is_empty() && !tests.contains(&format!("open({page:?})"))
    };
    assert_eq!(pages.filter(is_missed).collect::<Vec<_>>(), [""; 0]);

    Page::open("docs/gpus.md").skip("--gpus 0,1", "gpus.rs gives these flags a stub of NVML");
    let mut kubernetes = Page::open("docs/kubernetes.md");
    for part in ["docker push", "compute attach", "helm install"] {
        kubernetes.skip(
            part,
            "kubernetes.rs does the same on a cluster and a registry of its own",
        );
    }

    let mut performance = Page::open("docs/performance.md");
    let mut reliability = Page::open("docs/reliability.md");
    for benchmark in ["speed", "speed", "queue", "sizes"] {
        performance.skip(benchmark, BUILDS);
    }
    reliability.skip("cargo test", BUILDS).skip("soak", BUILDS);
    Page::open("docs/python.md").skip("pip install", "scripts/test-clients installs it");
    Page::open("docs/spark.md").skip("pip install", "scripts/setup installs it");
}

#[test]
fn a_first_job() {
    let home = with_job(TestHome::new(), "");
    let mut readme = Page::open("README.md");
    readme
        .skip(
            "run examples/diabetes",
            "diabetes.rs runs it with the program that is built",
        )
        .skip("scripts/", BUILDS);
    let printed = readme.run(
        &home,
        &[("cargo install", ": cargo install"), ("NAME", "hello")],
    );
    assert_contains(printed, &["42\n", "\"Completed\""]);
    assert_eq!(
        home.sh("cat $(find . -name answer -not -path './home/*')"),
        "42\n"
    );
}

#[test]
fn coming_from_azure_ml_and_the_queue() {
    let home = with_job(TestHome::new(), "compute: azureml:cpu-cluster");
    assert_contains(
        Page::open("docs/azure-ml.md").run(&home, &[]),
        &["\"unsupported\": []", "42\n"],
    );

    let mut queue = Page::open("docs/queue.md");
    assert_contains(queue.run(&home, &[("NAME", "hello")]), &["cpu-cluster"]);
    home.ok("user create -n ana --role member");
    queue.run(&home, &[("gpu-cluster", "cpu-cluster")]);
    assert_eq!(
        home.json("compute show -n cpu-cluster")["quotas"]["ana"]["gpu"].as_f64(),
        Some(16.0)
    );
}

#[test]
fn the_page_schedules_and_webhooks() {
    let home = with_job(TestHome::new(), "").with_own_programs();
    let hook = Recorder::answering(200);
    Page::open("docs/webhooks.md").run(
        &home,
        &[("https://hooks.example", &format!("http://{}", hook.address))],
    );
    assert_contains(&hook.received()[0].head, &["POST /T0KEN "]);

    home.write_program("bin/browser", "echo \"$1\" >>\"$0.links\"");
    let home = home.with_variable("BROWSER", "browser");
    Page::open("docs/page.md").run(&home, &[]);
    wait_until("the run's link", || {
        home.sh("cat bin/browser.links || true").contains("hello")
    });

    home.write("schedule.yml", shown_file("docs/pipelines.md", "trigger:"));
    home.write(
        "pipeline.yml",
        format!("type: pipeline\njobs:\n  only:\n    command: 'true'\n    {ON_HOST}"),
    );
    Page::open("docs/pipelines.md").run(&home, &[]);
    let run = &home.list("job list")[0];
    assert_eq!(run["properties"]["runyard.schedule"], "nightly");
    home.expect(run["name"].as_str().unwrap(), "Completed");
}

#[needs(mlflow3)]
#[test]
fn workspaces_datastores_and_mlflow() {
    let home = TestHome::new();
    let mut data = Page::open("docs/data.md");
    let share = tempfile::tempdir().unwrap();
    data.run(&home, &[]);
    data.run(&home, &[("/mnt/nas", share.path().to_str().unwrap())]);
    assert_eq!(home.json("datastore show -n nas -w dev")["type"], "folder");

    let logging = "import mlflow; mlflow.start_run(run_name='outside'); mlflow.end_run()";
    let python = format!(
        "MLFLOW_DISABLE_TELEMETRY=true '{}' -c \"{logging}\"",
        tool("python-mlflow3").display()
    );
    home.sh(&(Page::open("docs/mlflow.md").next(&[]) + &python));
    assert_eq!(
        home.json("job list -w dev --type mlflow --query [].display_name"),
        json!(["outside"])
    );
}

#[needs(grpcurl)]
#[test]
fn grpcurl() {
    let home = TestHome::new();
    let program = format!("'{}' ", tool("grpcurl").display());
    home.ok("job list");
    let changes = [
        ("grpcurl ", program.as_str()),
        ("~/.local/share/runyard", "home"),
    ];
    assert_contains(
        Page::open("docs/grpc.md").run(&home, &changes),
        &["runyard.v1.Runs\n", "RUN_STATUS_COMPLETED"],
    );
    assert_eq!(home.logs("hello"), "hi\n");
}

#[needs(serving)]
#[test]
fn endpoints() {
    let home = TestHome::new().with_serving_python();
    let mut page = Page::open("docs/endpoints.md");
    home.write(
        "src/online.py",
        "import json\ndef init(): pass\ndef run(body): return [sum(json.loads(body))]",
    );
    home.write(
        "src/batch.py",
        "def init(): pass\ndef run(files): return [open(file).read() for file in files]",
    );
    home.write("request.json", "[40, 2]");
    home.write("data/patients", "442");
    let deployment = |name: &str, endpoint: &str, script: &str| {
        let served = format!(
            "model: {{path: data}}\ncode_configuration: {{code: src, scoring_script: {script}}}"
        );
        home.write(
            &format!("{name}.yml"),
            format!("name: {name}\nendpoint_name: {endpoint}\n{served}\n{ON_HOST}"),
        );
    };

    deployment("blue", "diabetes", "online.py");
    deployment("green", "diabetes", "online.py");
    deployment("ridge", "diabetes-batch", "batch.py");

    assert_eq!(
        page.run(&home, &[])
            .replace([' ', '\n'], "")
            .matches("[42]")
            .count(),
        2
    );
    home.ok("online-deployment create -f green.yml");
    page.run(&home, &[]);
    assert_eq!(
        home.json("online-endpoint show -n diabetes")["mirror_traffic"],
        json!({"green": 10})
    );

    home.ok("online-endpoint delete -n diabetes");
    page.run(&home, &[]);
    assert_eq!(
        home.sh("cat $(find . -name predictions.csv -not -path './home/*')"),
        "442\n"
    );
}

#[needs(serving)]
#[test]
fn an_instance() {
    let home = TestHome::new().with_serving_python();
    let mut page = Page::open("docs/instances.md");
    home.write(
        "desk.yml",
        format!("name: desk\ntype: computeinstance\n{ON_HOST}"),
    );
    let life = page.next(&[]);
    let shells = page.next(&[("RUN --node-index 1 -- nvidia-smi", "busy -- echo beside")]);
    let (until_stop, from_stop) = life.split_at(life.find("runyard compute stop").unwrap());
    home.sh(until_stop);
    home.create("busy", &format!("command: echo began; {GATE}\n{ON_HOST}"));
    home.wait_for_log("busy", "began");
    assert_eq!(
        home.sh(&format!("{{ {shells} }} <<<'echo inside'")),
        "inside\nbeside\n"
    );

    home.open_gates();
    home.expect("busy", "Completed");
    assert_contains(home.sh(from_stop), &["\"Stopped\""]);
    home.refused("compute show -n desk", 1);
}

#[test]
fn a_teams_server_and_its_machines() {
    let home = TestHome::new();
    let mut team = Page::open("docs/team.md");
    let mut machines = Page::open("docs/machines.md");
    let mut server = team.start(
        &home,
        &[("0.0.0.0:7070", &format!("127.0.0.1:{}", free_port()))],
    );
    home.wait_for_server(&mut server);
    team.skip("--ssh", OVER_SSH);
    assert_contains(machines.skip("--ssh", OVER_SSH).run(&home, &[]), &["curl"]);

    let token = home.ok("compute join-token -n boxes");
    let changes = [
        ("runyard agent --install", "true"),
        ("=TOKEN", &format!("={}", token.trim())),
        ("DIR", "box"),
    ];
    let mut agent = machines.start(&home, &changes);
    let is_idle = || home.json("compute show -n boxes")["node_counts"]["idle"] == 1;
    wait_until("the machine to join", is_idle);
    agent.end(Signal::TERM);
    let _agent = Page::open("docs/preemption.md").start(&home, &[("DIR", "box")]);
    home.ok("compute update -n boxes --set allow_host_environment=true");

    team.run(&home, &[]);
    assert_eq!(home.json("compute show -n gpu-cluster")["max_instances"], 8);
    let block = team.next(&[]);
    let laptop = with_job(TestHome::new(), "compute: boxes");
    let (on_server, on_laptop) = block.split_once("\n\n").unwrap();
    let printed = home.sh(on_server);
    let token = serde_json::Deserializer::from_str(&printed)
        .into_iter::<Value>()
        .last()
        .unwrap()
        .unwrap();
    assert_contains(
        laptop.sh(&format!("{{ {on_laptop} }} <<<{}", token["login"])),
        &["42\n"],
    );

    home.sh(&format!("{{ {} }} <<<hunter2", team.next(&[])));
    assert_contains(laptop.ok("secret list"), &["HF_TOKEN"]);
    assert_contains(team.run(&home, &[]), &["boxes", "node_seconds"]);
}

#[needs(postgres, minio)]
#[test]
fn operating_a_scheduler() {
    let postgres = Postgres::start();
    let minio = Minio::start();
    let home = with_job(
        TestHome::with_config("run_jobs_here = true"),
        "compute: local",
    );
    let mut page = Page::open("docs/operations.md");
    let address = format!("127.0.0.1:{}", free_port());
    let mut server = page.start(&home, &[("0.0.0.0:7070", &address)]);
    home.wait_for_server(&mut server);
    home.ok("job create -f job.yml --stream");

    let token = home.json("token create");
    let status = home.json("server status");
    let token = format!("TOKEN={}", token["token"]);
    let fingerprint = format!("PRINT={}", status["fingerprint"]);
    let variables = page.next(&[
        ("scheduler:7070", &address),
        ("TOKEN=…", &token),
        ("PRINT=…", &fingerprint),
    ]);
    assert_eq!(
        TestHome::new().sh(&format!("{variables}runyard job logs -n hello")),
        "42\n"
    );

    let store = format!("'{}'", postgres.url());
    let blobs = format!("'{}'", minio.url());
    let mut moved = page.start(&home, &[("postgres://…", &store), ("s3://…", &blobs)]);
    server.process.wait();
    home.wait_for_server(&mut moved);
    assert_contains(home.read("home/config.toml"), &["postgres://", "s3://"]);

    let restored = TestHome::new();
    page.run(
        &home,
        &[
            ("/backups/runyard", "backup"),
            (
                "/new/home",
                &format!("'{}'", restored.path("home").display()),
            ),
        ],
    );
    assert_eq!(restored.artifact("hello", "outputs/answer"), "42\n");
}
