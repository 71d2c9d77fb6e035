//! Real Spark: from its curated environment, on two machines, and as a notebook's session.

use std::{fs, path::PathBuf, process::Command};

use runyard_needs::needs;
use serde_json::{Value, json};

use crate::support::{
    Background, TestHome, assert_contains, components,
    machines::{Machine, TestNetwork},
    manual::Page,
    stdout, text, wait_until,
};

const README: &str = "examples/spark/README.md";

/// A conda environment with Spark 4 and Java.
fn spark_folder() -> PathBuf {
    components::tool("python-spark")
        .parent()
        .unwrap()
        .with_file_name("python-spark")
        .canonicalize()
        .unwrap()
}

fn spark_path() -> String {
    format!("{}/bin:/usr/bin:/bin", spark_folder().display())
}

fn fixture(name: &str) -> PathBuf {
    components::repository()
        .join("tests/fixtures/spark")
        .join(name)
}

fn diabetes() -> PathBuf {
    components::repository().join("examples/diabetes/data/diabetes.csv")
}

/// What the example should write, worked out without Spark.
fn summary_by_age() -> String {
    let mut decades = std::collections::BTreeMap::<u32, (u32, f64)>::new();
    for row in fs::read_to_string(diabetes()).unwrap().lines().skip(1) {
        let age: u32 = row.split(',').next().unwrap().parse().unwrap();
        let progression: f64 = row.rsplit(',').next().unwrap().parse().unwrap();
        let (count, sum) = decades.entry(age / 10 * 10).or_default();
        *count += 1;
        *sum += progression;
    }

    let row = |(decade, (count, sum)): (u32, (u32, f64))| {
        format!(
            "{decade},{count},{:.1}\n",
            (sum * 10.0 / f64::from(count)).round() / 10.0
        )
    };
    format!(
        "decade,patients,progression\n{}",
        decades.into_iter().map(row).collect::<String>()
    )
}

fn only_csv_in(folder: PathBuf) -> String {
    let paths = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let parts: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "csv"))
        .collect();
    let [part] = &parts[..] else {
        panic!("not one part")
    };
    fs::read_to_string(part).unwrap()
}

#[needs(docker, micromamba, spark)]
#[test]
fn the_example_and_a_pipeline_run_in_the_curated_environment() {
    let home = TestHome::new();
    let mut readme = Page::open(README);
    let output = home
        .shell(&readme.next(&[]))
        .current_dir(components::repository())
        .output()
        .unwrap();
    readme.skip(
        "/mnt/shared",
        "it needs two machines, which the next test has",
    );
    assert!(output.status.success(), "{}", text(&output.stderr));

    let run = &serde_json::from_slice::<Value>(&output.stdout).unwrap()[0];
    let name = run["name"].as_str().unwrap();
    assert_eq!(run["type"], "spark");
    assert_eq!(run["attempts"][0]["nodes"].as_array().unwrap().len(), 1);
    assert_contains(
        text(&output.stderr),
        &[
            "share one node, since the input patients",
            "|decade|patients|",
        ],
    );

    home.ok(&format!("job download --all -n {name} -p got"));
    assert_eq!(
        only_csv_in(home.path("got/named-outputs/summary")),
        summary_by_age()
    );
    assert_contains(
        home.file_paths(name).join(" "),
        &["logs/spark/master.log", "logs/spark/executor-0000-1.log"],
    );

    write_pipeline_code(&home);
    each_kind_of_file_reaches_an_executor(&home);
    assert_eq!(home.builds().len(), 1);
    home.assert_nothing_is_left();
}

/// Fills `src` with a script, a module, a plain file, an archive and a jar.
fn write_pipeline_code(home: &TestHome) {
    home.write("src/lib/shout.py", "def shout(word): return word.upper()");
    home.write("src/sent.txt", "file");
    home.write("packed.txt", "archive");
    stdout(
        Command::new("tar")
            .args(["-czf", "src/bundle.tar.gz", "packed.txt"])
            .current_dir(home.path("")),
    );
    home.write(
        "src/write.py",
        "import sys, pyspark, shout
read = lambda name: shout.shout(open(pyspark.SparkFiles.get(name)).read())
pyspark.SparkContext().parallelize(['sent.txt', 'unpacked/packed.txt'], 1).map(read).saveAsTextFile(sys.argv[1])",
    );
    let tool = |name: &str| {
        let mut command = Command::new(spark_folder().join("bin").join(name));
        command.current_dir(home.path(""));
        command
    };

    let jars = spark_folder().join("lib/python3.11/site-packages/pyspark/jars/*");
    stdout(
        tool("javac")
            .args(["-proc:none", "-d", "classes", "-cp"])
            .arg(jars)
            .arg(fixture("Total.java")),
    );
    stdout(tool("jar").args(["cf", "src/total.jar", "-C", "classes", "."]));
}

/// The executor writes to a folder that its container has mounted.
fn each_kind_of_file_reaches_an_executor(home: &TestHome) {
    fs::create_dir(home.path("share")).unwrap();
    home.write(
        "share.yml",
        format!(
            "name: share\ntype: folder\npath: {}",
            home.path("share").display()
        ),
    );
    home.ok("datastore create -f share.yml");
    home.write(
        "write.yml",
        "name: write\ntype: spark\ncode: src\nentry: {file: write.py}\nargs: ${{outputs.words}}
py_files: [lib/shout.py]\nfiles: [sent.txt]\narchives: ['bundle.tar.gz#unpacked']
outputs: {words: {type: uri_folder, mode: direct}}",
    );
    home.ok("component create -f write.yml");

    home.create(
        "p",
        "type: pipeline\ninputs: {label: 'Lines; $HOME *'}\njobs:
  write:
    type: spark
    component: azureml:write@latest
    outputs: {words: {path: 'azureml://datastores/share/paths/deep/words'}}
  count:
    type: spark
    code: src
    entry: {class_name: Total}
    jars: [total.jar]
    inputs: {words: '${{parent.jobs.write.outputs.words}}'}
    args: ${{inputs.words}} \"${{parent.inputs.label}}\"
    conf: {spark.dynamicAllocation.enabled: True, spark.dynamicAllocation.maxExecutors: 1}",
    );
    for step in ["p_write", "p_count"] {
        home.wait_for_child(step);
        home.expect(step, "Completed");
    }
    home.expect("p", "Completed");
    assert_eq!(home.read("share/deep/words/part-00000"), "FILE\nARCHIVE\n");
    assert_contains(home.logs("p_count"), &["Lines; $HOME * 2\n"]);
}

#[needs(ssh, machine, spark)]
#[test]
fn executors_span_two_machines_that_share_a_folder_and_the_job_outlives_their_loss() {
    let share = tempfile::tempdir().unwrap();
    let network = TestNetwork::start("cancel_grace_seconds = 2");
    let home = &network.home;
    let machines = ["a", "b"].map(|name| {
        let machine = network.switch_on_sharing(name, "cron", &[share.path(), &spark_folder()]);
        network.introduce(&machine, name, "User root");
        machine
    });
    let settings = format!(
        "allow_host_environment: true\nenvironment_variables: {{PATH: '{}'}}",
        spark_path()
    );
    home.write(
        "pool.yml",
        format!("name: pool\ntype: attached\nhosts: [a, b]\n{settings}"),
    );
    home.ok("compute create -f pool.yml");

    let changes = [
        ("/mnt/shared", share.path().to_str().unwrap()),
        ("shared", "share"),
        (
            "--stream",
            "--stream -n example --set compute=pool --set environment=host",
        ),
    ];

    let commands = Page::open(README)
        .skip("run examples/spark", "the last test runs it")
        .next(&changes);
    stdout(home.shell(&commands).current_dir(components::repository()));
    home.expect("example", "Completed");
    assert_eq!(
        only_csv_in(share.path().join("summaries/example")),
        summary_by_age()
    );
    assert_contains(home.logs("example"), &["Executors ran on: a b\n"]);
    assert_eq!(home.show("example")["warnings"], json!([]));

    home.write("word", "hunter2");
    stdout(
        home.command("secret set -n WORD")
            .stdin(fs::File::open(home.path("word")).unwrap()),
    );
    home.create(
        "hardy",
        &format!(
            "type: spark\ncompute: pool\nenvironment: host\ncode: {}\nentry: {{file: survive.py}}\n\
             inputs: {{share: {{path: 'azureml://datastores/share/paths/'}}}}\nargs: ${{{{inputs.share}}}}\n\
             outputs: {{kept: {{path: 'azureml://datastores/share/paths/summaries', if_exists: merge, name: summaries}}}}\n\
             conf: {{spark.executor.instances: 2, spark.shuffle.io.maxRetries: 0, spark.hadoop.word: '${{{{secrets.WORD}}}}'}}",
            fixture("").display()
        ),
    );
    home.wait_for_log("hardy", "On both machines: [(0, 2450), (1, 2500)]");
    let log = home.logs("hardy");
    assert_contains(
        &log,
        &[
            "Lost executor",
            "After losing an executor: 4950",
            "('spark.authenticate.secret', '****')",
        ],
    );

    let master = log
        .split_whitespace()
        .rfind(|word| word.starts_with("spark://"))
        .unwrap();
    let driver = machines
        .iter()
        .position(|machine| master.contains(&format!("/{}:", machine.address)))
        .unwrap();
    let other = &machines[1 - driver];
    let driver = &machines[driver];

    the_web_ui_hides_the_secret(home);
    assert!(log.contains("('spark.hadoop.word', '****')"));
    only_the_runs_workers_can_join(&machines, driver, other, master);

    other.reboot();
    wait_until("the other machine to have left the run", || {
        !home.show("hardy")["reason"].as_str().unwrap().contains(',')
    });
    fs::write(share.path().join("go"), "").unwrap();
    assert_contains(
        home.expect("hardy", "Completed"),
        &["It went on without its workers on "],
    );
    assert_contains(
        home.logs("hardy"),
        &["After losing a machine: [(0, 2450), (1, 2500)]"],
    );
    assert_eq!(home.attempts("hardy").len(), 1);
    assert_eq!(
        home.json("data show -n summaries --label latest")["version"],
        "1"
    );
}

fn the_web_ui_hides_the_secret(home: &TestHome) {
    let link = home.ok("job show-services -n hardy --query spark_ui.endpoint -o tsv");
    let mut browse = Command::new("curl");
    browse.args([
        "--silent",
        "--insecure",
        "--location",
        "--noproxy",
        "*",
        "--cookie",
        "",
        link.trim(),
    ]);
    let pages = stdout(browse.arg(format!("{}environment", link.split_once('?').unwrap().0)));
    assert_contains(&pages, &["survive.py - Spark Jobs", "spark.hadoop.word"]);
    assert!(!pages.contains("hunter2"));
}

fn only_the_runs_workers_can_join(
    machines: &[Machine],
    driver: &Machine,
    other: &Machine,
    master: &str,
) {
    let defaults = driver.sh("cat $(find / -xdev -name spark-defaults.conf -path '*/job/spark/*')");
    let secret = defaults
        .lines()
        .find_map(|line| line.strip_prefix("spark.authenticate.secret "))
        .unwrap();
    assert!(secret.len() >= 32);
    assert!(
        !machines
            .iter()
            .any(|machine| machine.sh("ps axww").contains(secret))
    );

    let start_worker = format!(
        "export PATH={}; SPARK_LOCAL_IP={} SPARK_DAEMON_JAVA_OPTS='-Dspark.authenticate=true -Dspark.authenticate.secret=wrong' \
         spark-class org.apache.spark.deploy.worker.Worker --work-dir /tmp/stranger {master} >/tmp/stranger.log 2>&1 & echo $!",
        spark_path(),
        other.address
    );
    let pid = other.sh(&start_worker);
    wait_until("a worker with the wrong secret to be answered", || {
        let log = other.sh("cat /tmp/stranger.log");
        assert!(!log.contains("Successfully registered"), "{log}");
        log.contains("SaslException")
    });
    other.sh(&format!("kill {pid}"));
}

#[needs(spark)]
#[test]
fn a_notebooks_session_answers_only_to_its_token_and_ends_when_idle() {
    let program = PathBuf::from(env!("CARGO_BIN_EXE_runyard"));
    let path = format!("{}:{}", program.parent().unwrap().display(), spark_path());
    let home = TestHome::new().without_docker().with_variable("PATH", path);

    let mut notebook = Command::new(components::tool("python-spark"));
    crate::support::copy_variables(&home.command(""), &mut notebook);
    notebook
        .env("PYTHONPATH", components::repository().join("python/client"))
        .arg("-B")
        .arg(fixture("session.py"));
    let output =
        Background::start(notebook.arg(diabetes()).current_dir(home.path(""))).finish_or_end();
    assert!(output.status.success(), "{}", text(&output.stderr));
    assert_contains(
        text(&output.stdout),
        &[
            "Patients: 442 158\n",
            "UNAUTHENTICATED",
            "idle for 30 seconds, and ends",
            "has ended, as it does when idle",
        ],
    );
    home.assert_nothing_is_left();
}

#[needs(spark, mlflow2)]
#[test]
fn a_job_fails_with_its_drivers_error_and_an_environment_without_spark_says_what_to_do() {
    let home = TestHome::new().without_docker();
    home.write("src/fail.py", "raise ValueError('no such column')");
    let job = |path: &str| {
        format!(
            "type: spark\ncode: src\nentry: {{file: fail.py}}\nenvironment: host\nconf: {{spark.executor.instances: 2}}\n\
             environment_variables: {{PATH: '{path}', SPARK_HOME: ''}}"
        )
    };

    home.create("bug", &job(&spark_path()));
    assert_contains(
        home.expect("bug", "Failed"),
        &["code 1", "ValueError: no such column"],
    );
    assert_eq!(
        home.json("job list --type spark --query [].attempts[].length(nodes)"),
        json!([2])
    );

    home.create(
        "bare",
        &job(&format!(
            "{}/bin",
            spark_folder().with_file_name("python-mlflow2").display()
        )),
    );
    assert_contains(
        home.expect("bare", "Failed"),
        &["The environment has no Spark", "Leave `environment` out"],
    );
    home.assert_nothing_is_left();
}
