//! The command line itself: errors, exit statuses and output.

use std::thread;

use serde_json::json;

use crate::support::{TestHome, assert_contains, components::ON_HOST, text};

#[test]
fn a_broken_file_gets_its_name_line_and_a_suggestion_and_nothing_is_started() {
    let home = TestHome::new();
    home.ok("init project");
    home.write(
        "project/job.yml",
        home.read("project/job.yml").replace("limits:", "limmits:"),
    );
    let expected = "error: project/job.yml:20: `limmits` is not a key of a command job\n   20 | limmits:\nhint: did you mean `limits`?\n";
    for command in [
        "run project",
        "validate -f project/job.yml",
        "job create -f project/job.yml",
    ] {
        assert_eq!(home.refused(command, 2), expected);
    }
    assert_contains(home.refused("init project", 2), &["job.yml exists"]);
    home.refused("server status", 1);
}

#[test]
fn what_cannot_run_is_valid_but_refused_by_name() {
    let home = TestHome::new();
    let file = home.job("true", &format!("{ON_HOST}\ndistribution: {{type: ray}}"));
    let verdict = home.json(&format!("validate -f {file}"));
    assert_eq!(verdict["kind"], "job");
    assert_eq!(verdict["type"], "command");
    assert_eq!(verdict["warnings"], json!([]));
    assert_contains(verdict["unsupported"].to_string(), &["Ray"]);
    assert_contains(
        home.refused(&format!("job create -f {file}"), 2),
        &["a Ray distribution is not supported"],
    );
}

#[test]
fn unknown_names_are_refused_with_what_to_do() {
    let home = TestHome::new();
    let create = |rest: &str| format!("job create -f {}", home.job("true", rest));
    assert_contains(
        home.refused(&create(&format!("{ON_HOST}\ncompute: azureml:gpu")), 1),
        &["runyard compute create --name gpu"],
    );
    assert_contains(
        home.refused(&create("environment: azureml:nope:3"), 1),
        &["no environment nope:3", "environment create"],
    );
    assert_contains(home.refused("job show -n nope", 1), &["no run named nope"]);
    assert_contains(
        home.refused("job list -w prod", 1),
        &["no workspace named prod"],
    );

    let named = create(ON_HOST) + " --name once";
    home.ok(&named);
    assert_contains(home.refused(&named, 1), &["already a run named once"]);
}

#[test]
fn set_query_and_the_output_formats_work_as_in_az() {
    let home = TestHome::new();
    let file = home.job(
        "echo ${{inputs.a}} ${{inputs.b}}",
        &format!("{ON_HOST}\ninputs: {{a: 1, b: 2}}"),
    );
    let name = home.ok(&format!(
        "job create -f {file} --set inputs.a=1.10 inputs.b=no -g ignored --query name --out tsv"
    ));
    assert_eq!(home.ok(&format!("job stream -n {name}")), "1.10 False\n");
    assert_eq!(
        home.ok("job list --query [].[status,exit_code] -o tsv"),
        "Completed\t0\n"
    );
    assert_contains(
        home.ok(&format!("job show -n {name} -o yaml")),
        &["status: Completed\n"],
    );
    assert_contains(home.ok("job list -o table"), &["STATUS", name.trim()]);
    home.refused("job list --query [", 2);
}

#[test]
fn asset_versions_rise_only_with_new_content_and_never_change() {
    let home = TestHome::new();
    let create = |rest: &str| {
        home.json(&format!(
            "data create -n table --type uri_file --path table.csv {rest}"
        ))["version"]
            .clone()
    };

    home.write("table.csv", "old");
    assert_eq!(create(""), "1");
    assert_eq!(create(""), "1");
    assert_eq!(create("--version 1"), "1");

    home.write("table.csv", "new");
    assert_contains(
        home.refused(
            "data create -n table --type uri_file --path table.csv --version 1",
            1,
        ),
        &["other content"],
    );
    assert_eq!(create(""), "2");

    let read = |reference: &str| {
        home.complete(
            "cat ${{inputs.t}}",
            &format!("{ON_HOST}\ninputs: {{t: {{path: 'azureml:{reference}'}}}}"),
        )
    };
    assert_eq!(read("table@latest"), "new");
    assert_eq!(read("table:1"), "old");

    home.ok("data archive -n table --version 2");
    assert_eq!(read("table@latest"), "old");
    assert_eq!(read("table:2"), "new");
    assert_eq!(home.list("data list -n table").len(), 1);
    assert_eq!(home.list("data list -n table --include-archived").len(), 2);

    home.ok("environment create -n tools --image localhost:1/tools:1");
    assert_eq!(
        home.json("environment show -n tools --label latest")["image"],
        "localhost:1/tools:1"
    );
}

#[test]
fn updating_a_compute_changes_only_what_is_named() {
    let home = TestHome::new();
    let mut created = home
        .json("compute create -n cpu --size STANDARD_DS2_V2 --max-instances 2 --tier low_priority --set tags.team=a");
    created["max_instances"] = json!(3);
    assert_eq!(
        home.json("compute update -n cpu --max-instances 3"),
        created
    );
    assert_contains(
        home.refused("compute update -n cpu --min-instances 4", 2),
        &["max_instances is 3"],
    );
    assert_eq!(
        home.json("compute update -n cpu --type AmlCompute"),
        created
    );
    assert_contains(
        home.refused("compute update -n cpu --type attached", 1),
        &["its type is amlcompute"],
    );
}

#[test]
fn commands_that_start_together_share_one_scheduler() {
    let home = TestHome::new();
    let outputs = thread::scope(|scope| {
        [(); 6]
            .map(|()| scope.spawn(|| home.output("job list")))
            .map(|command| command.join().unwrap())
    });
    assert!(outputs.iter().all(|output| output.status.success()));
    let starters = outputs
        .iter()
        .filter(|output| text(&output.stderr).contains("Started a scheduler"));
    assert_eq!(starters.count(), 1);
}

#[test]
fn a_bad_configuration_or_address_is_named() {
    let home = TestHome::with_config("cancel_grace = 3");
    assert_contains(
        home.refused("job list", 2),
        &["config.toml", "line 1", "cancel_grace_seconds"],
    );

    let home = TestHome::new();
    assert_contains(
        home.refused("server --listen 7070", 2),
        &["not an address and a port"],
    );

    let home = home
        .with_variable("RUNYARD_SERVER", "127.0.0.1:1")
        .with_variable("RUNYARD_TOKEN", "x");
    assert_contains(
        home.refused("job list", 1),
        &["cannot reach the scheduler", "RUNYARD_SERVER"],
    );
    assert!(home.processes().is_empty());
}

#[test]
fn a_folders_other_yaml_files_are_skipped_and_set_may_come_first() {
    let home = TestHome::new();
    home.write(
        "project/job.yml",
        format!("command: echo ${{{{inputs.a}}}}\n{ON_HOST}"),
    );
    for (name, content) in [
        ("yolo", "path: ../coco\ntrain: images"),
        ("stage", "environment: prod"),
        ("empty", ""),
        ("two", "a: 1\n---\nb: 2"),
    ] {
        home.write(&format!("project/{name}.yaml"), content);
    }

    let output = home.output("run --set inputs.a=seen project");
    assert!(output.status.success(), "{}", text(&output.stderr));
    assert_eq!(text(&output.stderr).matches("Skipped").count(), 4);
    assert_contains(text(&output.stderr), &["\nseen\n"]);

    home.write(
        "project/second.yml",
        "comand: echo\nenvironment: host\ncode: .",
    );
    assert_contains(
        home.refused("run project --set inputs.a=1", 2),
        &["second.yml:1", "did you mean `command`?"],
    );
}

#[test]
fn a_secret_in_a_url_is_not_shown() {
    let home = TestHome::new();
    home.write(
        "conda.yml",
        "dependencies:\n- pip: ['--extra-index-url https://me:hunter2@127.0.0.1:1/simple']",
    );
    let registered = home.ok("environment create -n private --conda-file conda.yml");
    let job = home.job(
        "true",
        &format!("{ON_HOST}\ninputs: {{a: {{path: 'wasbs://127.0.0.1:1/a?sig=hunter2'}}}}"),
    );
    for shown in [registered, home.refused(&format!("job create -f {job}"), 2)] {
        assert!(shown.contains("127.0.0.1:1"), "{shown}");
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn folders_that_are_not_nodes_are_left_alone() {
    let home = TestHome::new();
    for folder in ["project", "home/nodes/mine"] {
        home.write(&format!("{folder}/attempts/1-1/notes"), "precious");
    }
    home.ok("agent --dir project --purge");
    home.complete("true", ON_HOST);
    home.ok("server stop");
    for folder in ["project", "home/nodes/mine"] {
        assert_eq!(
            home.read(&format!("{folder}/attempts/1-1/notes")),
            "precious"
        );
    }
}

#[test]
fn run_submits_none_of_its_jobs_if_one_would_be_refused() {
    let home = TestHome::new();
    home.ok("compute create -n cpu-cluster");
    let good = home.job("true", ON_HOST);
    for (rest, complaint) in [
        ("compute: cpu-clustr", "did you mean cpu-cluster?"),
        ("resources: {cpu: 9999}", "9999 CPUs"),
    ] {
        let bad = home.job("true", &format!("{ON_HOST}\n{rest}"));
        assert_contains(home.refused(&format!("run {good} {bad}"), 1), &[complaint]);
    }
    assert!(home.list("job list").is_empty());
}

#[test]
fn local_is_built_in_and_a_file_of_another_kind_is_named() {
    let home = TestHome::new();
    assert!(home.list("compute list-nodes -n local").is_empty());
    assert_contains(home.refused("compute create -n local", 2), &["built in"]);
    home.ok("init project");
    assert_contains(
        home.refused("job create -f project/compute.yml", 2),
        &["is a compute file", "runyard compute create"],
    );

    home.ok("compute create -f project/compute.yml");
    assert_eq!(
        text(&home.output("compute create -f project/compute.yml").stderr),
        ""
    );
    assert_eq!(
        home.json("compute create -n cpu-cluster")["max_instances"],
        2
    );
}
