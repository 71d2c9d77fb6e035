//! The command line itself: errors, exit statuses and output.

use std::thread;

use serde_json::json;

use crate::support::{Yard, assert_contains, bed::ON_HOST, text};

#[test]
fn a_broken_file_gets_its_name_line_and_a_suggestion_and_nothing_is_started() {
    let yard = Yard::new();
    yard.ok("init project");
    yard.write(
        "project/job.yml",
        yard.read("project/job.yml").replace("limits:", "limmits:"),
    );
    let expected = "error: project/job.yml:20: `limmits` is not a key of a command job\n   20 | limmits:\nhint: did you mean `limits`?\n";
    for command in [
        "run project",
        "validate -f project/job.yml",
        "job create -f project/job.yml",
    ] {
        assert_eq!(yard.refused(command, 2), expected);
    }
    assert_contains(yard.refused("init project", 2), &["job.yml exists"]);
    yard.refused("server status", 1);
}

#[test]
fn what_cannot_run_is_valid_but_refused_by_name() {
    let yard = Yard::new();
    let file = yard.job("true", &format!("{ON_HOST}\ndistribution: {{type: ray}}"));
    let verdict = yard.json(&format!("validate -f {file}"));
    assert_eq!(
        (&verdict["kind"], &verdict["type"], &verdict["warnings"]),
        (&json!("job"), &json!("command"), &json!([]))
    );
    assert_contains(verdict["unsupported"].to_string(), &["Ray"]);
    assert_contains(
        yard.refused(&format!("job create -f {file}"), 2),
        &["a Ray distribution is not supported"],
    );
}

#[test]
fn unknown_names_are_refused_with_what_to_do() {
    let yard = Yard::new();
    let create = |rest: &str| format!("job create -f {}", yard.job("true", rest));
    assert_contains(
        yard.refused(&create(&format!("{ON_HOST}\ncompute: azureml:gpu")), 1),
        &["runyard compute create --name gpu"],
    );
    assert_contains(
        yard.refused(&create("environment: azureml:nope:3"), 1),
        &["no environment nope:3", "environment create"],
    );
    assert_contains(yard.refused("job show -n nope", 1), &["no run named nope"]);
    assert_contains(
        yard.refused("job list -w prod", 1),
        &["no workspace named prod"],
    );
    let named = create(ON_HOST) + " --name once";
    yard.ok(&named);
    assert_contains(yard.refused(&named, 1), &["already a run named once"]);
}

#[test]
fn set_query_and_the_output_formats_work_as_in_az() {
    let yard = Yard::new();
    let file = yard.job(
        "echo ${{inputs.a}} ${{inputs.b}}",
        &format!("{ON_HOST}\ninputs: {{a: 1, b: 2}}"),
    );
    let name = yard.ok(&format!(
        "job create -f {file} --set inputs.a=1.10 inputs.b=no -g ignored --query name --out tsv"
    ));
    assert_eq!(yard.ok(&format!("job stream -n {name}")), "1.10 False\n");
    assert_eq!(
        yard.ok("job list --query [].[status,exit_code] -o tsv"),
        "Completed\t0\n"
    );
    assert_contains(
        yard.ok(&format!("job show -n {name} -o yaml")),
        &["status: Completed\n"],
    );
    assert_contains(yard.ok("job list -o table"), &["STATUS", name.trim()]);
    yard.refused("job list --query [", 2);
}

#[test]
fn asset_versions_rise_only_with_new_content_and_never_change() {
    let yard = Yard::new();
    let create = |rest: &str| {
        yard.json(&format!(
            "data create -n table --type uri_file --path table.csv {rest}"
        ))["version"]
            .clone()
    };
    yard.write("table.csv", "old");
    assert_eq!([create(""), create(""), create("--version 1")], ["1"; 3]);
    yard.write("table.csv", "new");
    assert_contains(
        yard.refused(
            "data create -n table --type uri_file --path table.csv --version 1",
            1,
        ),
        &["other content"],
    );
    assert_eq!(create(""), "2");

    let read = |reference: &str| {
        yard.complete(
            "cat ${{inputs.t}}",
            &format!("{ON_HOST}\ninputs: {{t: {{path: 'azureml:{reference}'}}}}"),
        )
    };
    assert_eq!([read("table@latest"), read("table:1")], ["new", "old"]);
    yard.ok("data archive -n table --version 2");
    assert_eq!([read("table@latest"), read("table:2")], ["old", "new"]);
    assert_eq!(
        (
            yard.list("data list -n table").len(),
            yard.list("data list -n table --include-archived").len()
        ),
        (1, 2)
    );

    yard.ok("environment create -n tools --image localhost:1/tools:1");
    assert_eq!(
        yard.json("environment show -n tools --label latest")["image"],
        "localhost:1/tools:1"
    );
}

#[test]
fn updating_a_compute_changes_only_what_is_named() {
    let yard = Yard::new();
    let mut created = yard
        .json("compute create -n cpu --size STANDARD_DS2_V2 --max-instances 2 --tier low_priority --set tags.team=a");
    created["max_instances"] = json!(3);
    assert_eq!(
        yard.json("compute update -n cpu --max-instances 3"),
        created
    );
    assert_contains(
        yard.refused("compute update -n cpu --min-instances 4", 2),
        &["max_instances is 3"],
    );
    assert_eq!(
        yard.json("compute update -n cpu --type AmlCompute"),
        created
    );
    assert_contains(
        yard.refused("compute update -n cpu --type attached", 1),
        &["its type is amlcompute"],
    );
}

#[test]
fn commands_that_start_together_share_one_scheduler() {
    let yard = Yard::new();
    let outputs = thread::scope(|scope| {
        [(); 6]
            .map(|()| scope.spawn(|| yard.output("job list")))
            .map(|command| command.join().unwrap())
    });
    assert!(outputs.iter().all(|output| output.status.success()));
    assert_eq!(
        outputs
            .iter()
            .filter(|output| text(&output.stderr).contains("Started a scheduler"))
            .count(),
        1
    );
}

#[test]
fn a_bad_configuration_or_address_is_named() {
    let yard = Yard::with_config("cancel_grace = 3");
    assert_contains(
        yard.refused("job list", 2),
        &["config.toml", "line 1", "cancel_grace_seconds"],
    );
    let yard = Yard::new();
    assert_contains(
        yard.refused("server --listen 7070", 2),
        &["not an address and a port"],
    );
    let yard = yard
        .with_variable("RUNYARD_SERVER", "127.0.0.1:1")
        .with_variable("RUNYARD_TOKEN", "x");
    assert_contains(
        yard.refused("job list", 1),
        &["cannot reach the scheduler", "RUNYARD_SERVER"],
    );
    assert!(yard.processes().is_empty());
}

#[test]
fn a_folders_other_yaml_files_are_skipped_and_set_may_come_first() {
    let yard = Yard::new();
    yard.write(
        "project/job.yml",
        format!("command: echo ${{{{inputs.a}}}}\n{ON_HOST}"),
    );
    for (name, content) in [
        ("yolo", "path: ../coco\ntrain: images"),
        ("stage", "environment: prod"),
        ("empty", ""),
        ("two", "a: 1\n---\nb: 2"),
    ] {
        yard.write(&format!("project/{name}.yaml"), content);
    }
    let output = yard.output("run --set inputs.a=seen project");
    assert!(output.status.success(), "{}", text(&output.stderr));
    assert_eq!(text(&output.stderr).matches("Skipped").count(), 4);
    assert_contains(text(&output.stderr), &["\nseen\n"]);

    yard.write(
        "project/second.yml",
        "comand: echo\nenvironment: host\ncode: .",
    );
    assert_contains(
        yard.refused("run project --set inputs.a=1", 2),
        &["second.yml:1", "did you mean `command`?"],
    );
}

#[test]
fn a_secret_in_a_url_is_not_shown() {
    let yard = Yard::new();
    yard.write(
        "conda.yml",
        "dependencies:\n- pip: ['--extra-index-url https://me:hunter2@127.0.0.1:1/simple']",
    );
    let registered = yard.ok("environment create -n private --conda-file conda.yml");
    let job = yard.job(
        "true",
        &format!("{ON_HOST}\ninputs: {{a: {{path: 'wasbs://127.0.0.1:1/a?sig=hunter2'}}}}"),
    );
    for shown in [registered, yard.refused(&format!("job create -f {job}"), 2)] {
        assert!(
            shown.contains("127.0.0.1:1") && !shown.contains("hunter2"),
            "{shown}"
        );
    }
}

#[test]
fn folders_that_are_not_nodes_are_left_alone() {
    let yard = Yard::new();
    for folder in ["project", "home/nodes/mine"] {
        yard.write(&format!("{folder}/attempts/1-1/notes"), "precious");
    }
    yard.ok("agent --dir project --purge");
    yard.complete("true", ON_HOST);
    yard.ok("server stop");
    assert!(
        ["project", "home/nodes/mine"]
            .iter()
            .all(|folder| yard.read(&format!("{folder}/attempts/1-1/notes")) == "precious")
    );
}

#[test]
fn run_submits_none_of_its_jobs_if_one_would_be_refused() {
    let yard = Yard::new();
    yard.ok("compute create -n cpu-cluster");
    let good = yard.job("true", ON_HOST);
    for (rest, complaint) in [
        ("compute: cpu-clustr", "did you mean cpu-cluster?"),
        ("resources: {cpu: 9999}", "9999 CPUs"),
    ] {
        let bad = yard.job("true", &format!("{ON_HOST}\n{rest}"));
        assert_contains(yard.refused(&format!("run {good} {bad}"), 1), &[complaint]);
    }
    assert!(yard.list("job list").is_empty());
}

#[test]
fn local_is_built_in_and_a_file_of_another_kind_is_named() {
    let yard = Yard::new();
    assert!(yard.list("compute list-nodes -n local").is_empty());
    assert_contains(yard.refused("compute create -n local", 2), &["built in"]);
    yard.ok("init project");
    assert_contains(
        yard.refused("job create -f project/compute.yml", 2),
        &["is a compute file", "runyard compute create"],
    );
    yard.ok("compute create -f project/compute.yml");
    assert_eq!(
        text(&yard.output("compute create -f project/compute.yml").stderr),
        ""
    );
    assert_eq!(
        yard.json("compute create -n cpu-cluster")["max_instances"],
        2
    );
}
