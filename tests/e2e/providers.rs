//! The `command` provider, on a cloud of three scripts whose machines are files, and whose agents are real.

use std::fs;

use runyard_proto::JoinToken;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    GATE, TestHome, assert_contains, children, components, signal, text, wait_for, wait_until,
};

const ON_CLOUD: &str = "environment: host\ncompute: cloud";

/// A test puts what is to go wrong into `before-create`, `after-create` and `before-delete`.
fn cloud(config: &str, settings: &str) -> TestHome {
    let home = TestHome::with_config(&format!(
        "{config}\n[providers.sky]\ntype = 'command'\ncreate = '../sky/create'\nlist = '../sky/list'\ndelete = '../sky/delete'\n\
         list_every_seconds = 1\n{settings}\n[providers.sky.variables]\nREGION = 'north'"
    ));
    let program = |name: &str, script: &str| {
        home.write_program(
            &format!("sky/{name}"),
            &format!("cd ../sky; mkdir -p machines\n{script}"),
        )
    };

    program(
        "create",
        r#"echo "$RUNYARD_NODE $RUNYARD_SIZE $RUNYARD_CPUS $RUNYARD_TIER $REGION $RUNYARD_TAGS" >>orders
           cp "$RUNYARD_JOIN_SCRIPT" "boot-$RUNYARD_NODE"
           [ ! -e before-create ] || . ./before-create
           TMPDIR=$PWD sh "boot-$RUNYARD_NODE" --dir "../machines/$RUNYARD_NODE" $(cat flags) >>../agent.log 2>&1 &
           echo $! >"machines/$RUNYARD_NODE"
           [ ! -e after-create ] || . ./after-create"#,
    );
    program("list", "ls machines");
    program(
        "delete",
        r#"[ ! -e before-delete ] || . ./before-delete
           kill -KILL $(cat "machines/$RUNYARD_NODE"); rm -f "machines/$RUNYARD_NODE""#,
    );

    home.write("sky/flags", "");
    home.ok("compute create -n cloud --provider sky --size standard_d2s_v3 --tier low_priority --tags team=a --max-instances 1 \
             --idle-time-before-scale-down 1 --set allow_host_environment=true");
    home
}

fn machines(home: &TestHome) -> usize {
    children(home.path("sky/machines")).count()
}

fn nodes(home: &TestHome) -> Vec<Value> {
    home.list("compute list-nodes -n cloud")
}

fn wait_for_nothing(home: &TestHome) {
    wait_until("its list and ours to be empty", || {
        nodes(home).is_empty() && machines(home) == 0
    });
}

#[test]
fn a_run_shows_the_providers_refusal_and_the_next_try_and_then_runs_and_is_charged() {
    let home = cloud(
        "[prices]\nStandard_D2s_v3 = {dedicated = 7200, low_priority = 3600}",
        "",
    );
    home.write(
        "sky/before-create",
        "echo quota exceeded in $REGION >&2; grep ^token= boot-$RUNYARD_NODE >&2; exit 1",
    );
    let name = home.submit("sleep 1", &format!("{ON_CLOUD}\nexperiment_name: trial"));
    home.wait_for_reason(
        &name,
        "quota exceeded in north token=****. The next try is in ",
    );
    assert_contains(
        home.json("compute show -n cloud")["provider_error"]
            .as_str()
            .unwrap(),
        &["quota exceeded"],
    );

    fs::remove_file(home.path("sky/before-create")).unwrap();
    home.expect(&name, "Completed");
    assert_eq!(
        home.read("sky/orders").lines().next(),
        Some(r#"cloud-1 Standard_D2s_v3 2 low_priority north {"team":"a"}"#)
    );
    wait_for_nothing(&home);

    home.ok(&format!("job delete -n {name}"));
    home.ok("compute delete -n cloud");
    let [compute, run, user, experiment] = ["compute", "run", "user", "experiment"]
        .map(|by| home.json(&format!("usage --by {by}"))[0].clone());
    assert_eq!(compute["name"], "cloud");
    assert_eq!(run["name"], name);
    assert_eq!(experiment["name"], "trial");
    for row in [&run, &user, &experiment] {
        assert_eq!(row["node_seconds"], compute["node_seconds"]);
        assert!(row["idle_cost"].is_null());
    }
    let figure = |key: &str| compute[key].as_f64().unwrap();
    // A second costs 1.
    assert!(figure("node_seconds") >= 1.0, "{compute}");
    assert!(
        (figure("cost") - figure("node_seconds")).abs() < 0.01,
        "{compute}"
    );
    assert!(figure("idle_cost") >= 1.0, "{compute}");
    assert_eq!(
        home.json("usage --since 2020-01-01 --until 2020-02-01"),
        json!([])
    );
}

#[test]
fn an_agent_that_inherits_the_variables_of_create_offers_all_its_gpus() {
    let home = cloud("", "");
    components::build_nvml(&home.path("sky"), 0);
    home.write(
        "sky/before-create",
        "export LD_LIBRARY_PATH=$PWD; echo $RUNYARD_GPU_COUNT >count",
    );
    home.ok("compute create -n pair --provider sky --size Standard_NC12 --min-instances 1 --max-instances 1");
    let offered = || {
        home.list("compute list-nodes -n pair").first()?["machine"]["gpus"]
            .as_array()
            .map(Vec::len)
    };

    assert_eq!(wait_for("its machine", offered), 2);
    assert_eq!(home.read("sky/count").trim(), "2");
    home.ok("compute delete -n pair");
}

#[test]
fn a_create_that_times_out_leaves_no_machine_even_one_that_comes_late() {
    let home = cloud("", "timeout_seconds = 3");
    home.write(
        "sky/before-create",
        "echo $$ >machines/$RUNYARD_NODE; rm before-create; sleep 999",
    );
    let name = home.submit("true", ON_CLOUD);
    home.expect(&name, "Completed");
    assert_ne!(home.attempts(&name)[0]["nodes"], json!(["cloud-1"]));
    assert_contains(home.read("home/server.log"), &["did not end within 3 s"]);
    assert!(
        home.processes()
            .iter()
            .all(|(_, line)| !line.contains("sleep 999"))
    );
    home.write("sky/machines/cloud-1", "");
    wait_for_nothing(&home);
}

#[test]
fn a_node_is_released_only_once_the_provider_confirms_also_across_a_restart() {
    let home = cloud("", "");
    home.write(
        "sky/before-delete",
        "[ -e up ] || { echo the API is down >&2; exit 1; }; [ -e go ] || exit 0",
    );
    home.complete("true", ON_CLOUD);
    let says = |part: &str| {
        wait_until(part, || {
            nodes(&home)[0]["reason"].as_str().unwrap().contains(part)
        })
    };

    says("That has failed so far: the API is down");
    home.crash_scheduler();
    home.write("sky/up", "");
    says("the provider still lists it");
    assert_eq!(nodes(&home)[0]["state"], "releasing");
    assert_eq!(machines(&home), 1);
    home.write("sky/go", "");
    wait_for_nothing(&home);
}

#[test]
fn a_cancel_during_create_leaves_no_machine() {
    let home = cloud("", "");
    home.write("sky/before-create", GATE);
    let name = home.submit("true", ON_CLOUD);
    wait_until("the order", || home.path("sky/orders").exists());
    home.ok(&format!("job cancel -n {name}"));
    let deleting = home.start("compute delete -n cloud");
    wait_until("the release", || nodes(&home)[0]["state"] == "releasing");
    home.write("sky/after-create", "touch made");
    home.write("sky/go", "");
    assert!(deleting.finish().status.success());
    assert!(home.path("sky/made").exists());
    assert_eq!(machines(&home), 0);
}

#[test]
fn a_node_that_never_registers_is_written_off_and_replaced() {
    let home = cloud("", "start_timeout_seconds = 12");
    home.write(
        "sky/before-create",
        format!("touch machines/$RUNYARD_NODE; echo '{GATE}' >next; mv next before-create; exit 0"),
    );
    let name = home.submit(&format!("echo up; {GATE}"), ON_CLOUD);
    home.wait_for_reason(&name, "the agent of cloud-1 did not connect within 12 s");
    home.write("sky/go", "");
    home.wait_for_log(&name, "up");
    assert_eq!(machines(&home), 1);
    assert!(!home.path("sky/machines/cloud-1").exists());

    // Its boot script is no secret on a cloud, and so is good for nothing once the node is up.
    let node = nodes(&home)[0]["name"].as_str().unwrap().to_owned();
    let script = home.read(&format!("sky/boot-{node}"));
    let token = script
        .lines()
        .find_map(|line| line.strip_prefix("token="))
        .unwrap();
    let token = JoinToken::from_text(token).unwrap();
    assert_eq!(home.http(&token.secret, "HEAD", "/runyard", "").0, 401);

    // A machine that the cloud takes away is not waited for.
    let machine = format!("sky/machines/{node}");
    signal(home.read(&machine).trim().parse().unwrap(), Signal::KILL);
    fs::remove_file(home.path(&machine)).unwrap();
    let first = wait_for("a retry", || {
        home.attempts(&name)
            .into_iter()
            .find(|attempt| attempt["status"] == "Failed")
    });
    assert_contains(first["reason"].as_str().unwrap(), &["its machine is gone"]);
}

#[test]
fn a_machine_that_ends_before_its_agent_connects_is_replaced_at_once() {
    let home = cloud("", "");
    home.write(
        "sky/before-create",
        format!("echo '{GATE}' >next; mv next before-create; exit 0"),
    );
    let name = home.submit("true", ON_CLOUD);
    home.wait_for_reason(
        &name,
        "the machine of cloud-1 ended before its agent connected",
    );
    home.write("sky/go", "");
    home.expect(&name, "Completed");
}

#[test]
fn a_node_without_its_scheduler_powers_off_but_not_while_it_has_results() {
    let home = cloud("", "");
    home.write_program("sky/off", "touch \"$(dirname \"$0\")/is-off-$1\"");
    home.write("sky/before-create", "echo --power-off-after 12 --power-off-with ./off-$RUNYARD_NODE >flags; echo \"./off $RUNYARD_NODE\" >off-$RUNYARD_NODE; chmod +x off-*");
    let name = home.submit(&format!("echo up; {GATE}"), ON_CLOUD);
    home.wait_for_log(&name, "up");
    home.ok("compute update -n cloud --min-instances 2 --max-instances 2");
    wait_until("a second node", || {
        nodes(&home).iter().any(|node| node["state"] == "idle")
    });
    home.crash_scheduler();
    home.open_gates();
    wait_until("the idle node to power off", || {
        home.path("sky/is-off-cloud-2").exists()
    });
    home.expect(&name, "Completed");
    assert!(!home.path("sky/is-off-cloud-1").exists());
}

#[test]
fn serverless_jobs_get_their_size_from_the_default_provider_within_its_limits() {
    let home = cloud(
        "default_provider = 'sky'\nserverless_max_nodes = 1\nserverless_sizes = ['Standard_F2s_v2']",
        "",
    );
    let sized = |size: &str| {
        format!(
            "environment: host\ncompute: azureml:serverless\nresources: {{instance_type: {size}}}"
        )
    };

    let runs =
        [(); 2].map(|()| home.submit(&format!("echo up; {GATE}"), &sized("standard_f2s_v2")));
    home.wait_for_log(&runs[0], "up");
    home.wait_for_reason(&runs[1], "1 of at most 1 node");
    assert_eq!(home.complete("echo usual", "environment: host"), "usual\n");

    let orders = home.read("sky/orders");
    let sizes: Vec<_> = orders
        .lines()
        .map(|order| order.split(' ').nth(1).unwrap())
        .collect();
    assert_eq!(sizes, ["Standard_F2s_v2", "Standard_DS3_v2"]);

    let refusal =
        |rest: &str| home.refused(&format!("job create -f {}", home.job("true", rest)), 1);
    assert_contains(
        refusal(&sized("Standard_ND96asr_v4")),
        &["cannot have the size", "Standard_F2s_v2"],
    );
    assert_contains(
        refusal("environment: host\nresources: {gpu: 1}"),
        &["`resources.instance_type`"],
    );
    let misspelt = home.output("compute create -n other --provider skye");
    assert_contains(text(&misspelt.stderr), &["did you mean `sky`"]);
}

#[test]
fn an_upload_that_stalls_has_a_deadline_and_then_frees_its_rented_node() {
    let home = cloud("finalize_timeout_seconds = 4", "");
    let run = home.submit(
        &format!("echo up; {GATE}; seq 500000 >outputs/model"),
        ON_CLOUD,
    );
    home.wait_for_log(&run, "up");
    fs::rename(home.path("home/blobs"), home.path("away")).unwrap();
    home.write("home/blobs", "");
    home.open_gates();
    assert_contains(home.expect(&run, "Failed"), &["no headway"]);
    assert_eq!(home.show(&run)["exit_code"], 0);
    assert_eq!(home.attempts(&run).len(), 1);
    wait_for_nothing(&home);
}
