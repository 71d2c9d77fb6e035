//! A run that is known to be damaged fails, and what its file allows shows as a warning.

use runyard_needs::needs;
use serde_json::json;

use crate::support::{
    TestHome, assert_contains,
    components::{IN_CONTAINER, ON_HOST},
};

const MODEL: &str = "outputs: {model: {type: custom_model, name: model}}";

fn assert_no_model(home: &TestHome) {
    assert_eq!(home.json("model list"), json!([]));
}

#[needs(docker)]
#[test]
fn a_failed_line_or_stage_fails_the_run_and_registers_nothing() {
    let home = TestHome::new();
    let train = "sh -c 'echo half >$0/weights; exit 3' \"${{outputs.model}}\"";
    for environment in [IN_CONTAINER, ON_HOST] {
        let rest = format!("{environment}\n{MODEL}");
        for command in [
            format!("echo start\n{train}\necho done"),
            format!("echo start\n{train} | tee log"),
        ] {
            let run = home.submit(&command, &rest);
            assert_contains(
                home.expect(&run, "Failed"),
                &["code 3", "Line 2 failed", "`set +e`"],
            );
            assert_eq!(home.output_file(&run, "model/weights"), "half\n");
        }
        assert_eq!(
            home.complete("yes | head -n 1\necho done", environment),
            "y\ndone\n"
        );
        assert_eq!(
            home.complete("set +e\nfalse | cat\nfalse\necho done", environment),
            "done\n"
        );
    }
    assert_no_model(&home);
}

#[needs(docker)]
#[test]
fn a_process_that_is_killed_for_memory_fails_the_run_unless_its_file_allows_that() {
    let home = TestHome::new();
    let command = "(echo rows; x=$(head -c 400000000 /dev/zero | tr '\\0' a); echo end) >${{outputs.model}}/shard || true";
    let rest = format!("{IN_CONTAINER}\nresources: {{cpu: 1, memory: 64m}}\n{MODEL}");
    assert_contains(
        home.expect(&home.submit(command, &rest), "Failed"),
        &["memory", "allow_oom_kills"],
    );
    assert_no_model(&home);

    let allowed = home.submit(command, &format!("{rest}\nallow_oom_kills: true"));
    home.expect(&allowed, "Completed");
    assert_contains(home.show(&allowed)["warnings"].to_string(), &["memory"]);

    let command = command.replace("${{outputs.model}}", "outputs");
    let step = format!(
        "command: |\n{command}\n{IN_CONTAINER}\nresources: {{cpu: 1, memory: 64m}}\nallow_oom_kills: true"
    );
    let step = step.replacen('\n', "\n  ", 1).replace('\n', "\n    ");
    for name in ["first", "second"] {
        home.create(name, &format!("type: pipeline\njobs:\n  s:\n    {step}"));
        assert_contains(home.wait(name)["warnings"].to_string(), &["memory"]);
    }
    assert_contains(
        home.show("second_s")["reuse_reason"].to_string(),
        &["Not reused", "killed for memory"],
    );
}

#[test]
fn what_cannot_be_kept_fails_the_run_and_the_rest_is_kept() {
    let home = TestHome::new();
    let long =
        "d=$(printf %0200d 0); for _ in $(seq 15); do mkdir $d; cd $d; done; echo deep >file";
    for (command, named) in [
        ("mkfifo pipe", "pipe"),
        ("ln -s /no/such/file gone", "gone"),
        (long, "000"),
    ] {
        let run = home.submit(
            &format!("cd \"${{{{outputs.model}}}}\"; echo whole >weights; {command}"),
            &format!("{ON_HOST}\n{MODEL}"),
        );
        assert_contains(home.expect(&run, "Failed"), &["not whole", named]);
        assert_eq!(home.output_file(&run, "model/weights"), "whole\n");
    }
    assert_no_model(&home);
}

#[test]
fn an_outputs_version_is_the_one_that_it_names_or_the_job_is_refused() {
    let home = TestHome::new();
    let job = home.job(
        "date >${{outputs.m}}/w",
        &format!("{ON_HOST}\noutputs: {{m: {{name: m, version: '1'}}}}"),
    );
    home.ok(&format!("job create --stream -f {job}"));
    assert_contains(
        home.refused(&format!("job create -f {job}"), 1),
        &["m:1", "exists"],
    );
    assert_eq!(home.json("data list -n m --query [].version"), json!(["1"]));
}

#[test]
fn a_reference_to_another_workspace_is_not_read_from_this_one() {
    let home = TestHome::new();
    home.ok("workspace create -n speech");
    for workspace in ["default", "speech"] {
        home.write(&format!("{workspace}/f"), workspace);
        home.ok(&format!(
            "data create -n train -p {workspace} -w {workspace}"
        ));
        home.ok(&format!(
            "datastore upload -p {workspace} -t in -w {workspace}"
        ));
    }
    for path in [
        "azureml:/subscriptions/s/resourceGroups/g/providers/p/workspaces/Speech/data/train/versions/1",
        "azureml://subscriptions/s/resourcegroups/g/workspaces/speech/datastores/workspaceblobstore/paths/in",
    ] {
        let job = home.job(
            "cat ${{inputs.d}}/f",
            &format!("{ON_HOST}\ninputs: {{d: {{path: '{path}'}}}}"),
        );
        assert_contains(
            home.refused(&format!("job create -f {job}"), 2),
            &["this is the workspace default"],
        );
        assert_eq!(
            home.ok(&format!("job create --stream -w speech -f {job}")),
            "speech"
        );
    }
}

#[test]
fn files_that_two_nodes_write_at_one_path_are_all_kept() {
    let home = TestHome::new();
    let command = "echo same >${{outputs.o}}/config; echo $NODE_RANK >${{outputs.o}}/scores.csv";
    let rest = "resources: {instance_count: 2}\ndistribution: {type: pytorch}\noutputs: {o: }";
    let run = home.submit(command, &format!("{ON_HOST}\n{rest}"));
    home.expect(&run, "Completed");
    let files = ["config", "scores.csv", "scores.node-1.csv"]
        .map(|name| home.output_file(&run, &format!("o/{name}")));
    assert_eq!(files, ["same\n", "0\n", "1\n"]);
    assert_contains(home.show(&run)["warnings"].to_string(), &["scores.csv"]);
}
