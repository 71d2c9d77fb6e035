//! Jobs on several nodes: what their processes are told, and how they end together.

use std::collections::BTreeSet;

use runyard_needs::needs;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    GATE, Yard, assert_contains,
    bed::{IN_CONTAINER, ON_HOST},
    wait_until,
};

fn on_nodes(nodes: u32, rest: &str) -> String {
    format!("{ON_HOST}\nresources: {{instance_count: {nodes}}}\n{rest}")
}

fn log_of(yard: &Yard, run: &str, rank: u32) -> String {
    yard.ok(&format!("job logs -n {run} --rank {rank}"))
}

#[test]
fn row_8_a_job_gets_all_its_nodes_or_none_and_a_large_one_is_not_kept_waiting_by_small_ones() {
    let yard = Yard::new();
    yard.ok("compute create -n three --max-instances 3 --min-instances 3");
    let submit = |nodes| {
        yard.submit(
            &format!("echo up; {GATE}"),
            &on_nodes(nodes, "compute: three"),
        )
    };
    let pairs = [submit(2), submit(2)];
    yard.wait_for_log(&pairs[0], "up");
    wait_until("an idle node", || {
        yard.json("compute show -n three")["node_counts"]["idle"] == 1
    });
    assert_eq!(yard.attempts(&pairs[1]), Vec::<Value>::new());
    assert_contains(
        yard.show(&pairs[1])["reason"].to_string(),
        &["It needs 2 nodes at once", "is free"],
    );

    let large = submit(3);
    let mut small = Vec::new();
    // Whatever runs is let go, and there is always a small job waiting.
    wait_until("the large job to start", || {
        small.push(submit(1));
        yard.open_gates();
        !yard.attempts(&large).is_empty()
    });
    let started = |run: &str| {
        yard.attempts(run)
            .first()
            .map(|attempt| attempt["assigned_at"].to_string())
    };
    assert!(
        small
            .iter()
            .filter_map(|run| started(run))
            .all(|at| Some(at) >= started(&large))
    );
    assert_eq!(
        yard.attempts(&large)[0]["nodes"].as_array().unwrap().len(),
        3
    );
    let too_large = yard.job("true", &on_nodes(4, "compute: three"));
    assert_contains(
        yard.refused(&format!("job create -f {too_large}"), 1),
        &["4 nodes at once", "only 3"],
    );
}

#[needs(docker)]
#[test]
fn each_process_has_its_place_and_its_log_and_the_lowest_ranks_file_wins() {
    let yard = Yard::new();
    let command = "echo $RANK $LOCAL_RANK $NODE_RANK $WORLD_SIZE $AZUREML_CR_NODE_RANK $AZUREML_NODE_COUNT $MASTER_ADDR:$MASTER_PORT; \
                   echo $RANK >${{outputs.model}}/part-$RANK; [ $NODE_RANK = 0 ] || sleep 1; echo $NODE_RANK >outputs/same";
    let job = format!(
        "{IN_CONTAINER}\nresources: {{instance_count: 2}}\ndistribution: {{type: PyTorch, process_count_per_instance: 2}}\n\
         outputs: {{model: {{type: custom_model, name: sharded}}}}"
    );
    let runs = [(); 2].map(|()| yard.submit(command, &job));
    let masters = runs.clone().map(|run| {
        yard.expect(&run, "Completed");
        let master = log_of(&yard, &run, 0)
            .rsplit_once(' ')
            .unwrap()
            .1
            .to_owned();
        let expected = ["0 0 0 4 0 2", "1 1 0 4 0 2", "2 0 1 4 1 2", "3 1 1 4 1 2"]
            .map(|it| format!("{it} {master}"));
        assert_eq!([0, 1, 2, 3].map(|rank| log_of(&yard, &run, rank)), expected);
        master
    });
    assert!(masters[0].starts_with("127.0.0.1:2"), "{masters:?}");
    yard.ok(&format!("job download -n {} -p got --all", runs[0]));
    assert_eq!(
        [
            yard.read("got/artifacts/outputs/same"),
            yard.read("got/named-outputs/model/part-3")
        ],
        ["0\n", "3\n"]
    );
    assert!(
        yard.read("got/artifacts/user_logs/std_log_process_2.txt")
            .starts_with("2 0 1")
    );
    yard.ok("model download -n sharded -v 1 -p registered");
    assert_eq!(yard.files_with("registered", "").lines().count(), 4);
    assert_contains(
        yard.refused(&format!("job logs -n {} --rank 4", runs[0]), 1),
        &["the ranks 0 to 3"],
    );
    assert!(
        yard.ok(&format!("job logs -n {} --rank 3 --follow", runs[0]))
            .starts_with("3 1 1")
    );
    yard.assert_nothing_is_left();
}

#[test]
fn tensorflow_gets_its_cluster_and_its_parameter_servers_last_as_long_as_the_workers() {
    let yard = Yard::new();
    let command = format!(
        "echo \"$TF_CONFIG\"; case $TF_CONFIG in *'\"type\":\"ps\"'*) sleep 999 ;; *'\"index\":1'*) {GATE} ;; esac"
    );
    let run = yard.submit(
        &command,
        &on_nodes(
            2,
            "distribution: {type: tensorflow, worker_count: 2, parameter_server_count: 1}",
        ),
    );
    wait_until("every process", || {
        (0..3).all(|rank| !log_of(&yard, &run, rank).is_empty())
    });
    let configs =
        [0, 1, 2].map(|rank| serde_json::from_str::<Value>(&log_of(&yard, &run, rank)).unwrap());
    let tasks = [("worker", 0), ("worker", 1), ("ps", 0)]
        .map(|(kind, index)| json!({"type": kind, "index": index}));
    assert_eq!(configs.clone().map(|config| config["task"].clone()), tasks);
    let cluster = &configs[0]["cluster"];
    let addresses: BTreeSet<_> = [
        &cluster["worker"][0],
        &cluster["worker"][1],
        &cluster["ps"][0],
    ]
    .map(Value::as_str)
    .into();
    assert!(
        addresses.len() == 3 && configs.iter().all(|config| config["cluster"] == *cluster),
        "{configs:?}"
    );
    wait_until("the first worker to end", || {
        yard.attempt_folders()
            .iter()
            .any(|it| it.join("control/serving").exists())
    });
    wait_until("the server", || {
        yard.processes()
            .iter()
            .any(|(_, line)| line.starts_with("sleep 999"))
    });
    yard.open_gates();
    yard.expect(&run, "Completed");

    let idle_node = yard.job(
        "true",
        &on_nodes(3, "distribution: {type: tensorflow, worker_count: 2}"),
    );
    assert_contains(
        yard.refused(&format!("job create -f {idle_node}"), 2),
        &["some nodes would have no process"],
    );
}

#[test]
fn the_first_rank_to_fail_stops_the_others_and_is_named_and_retries_run_it_again() {
    let yard = Yard::new();
    let command = format!(
        "if [ $RANK = 3 ]; then {GATE}; echo no good; exit 5; fi; trap 'echo stopped; exit 1' TERM; echo up; sleep 999 & wait"
    );
    let run = yard.submit(
        &command,
        &on_nodes(
            2,
            "distribution: {type: pytorch, process_count_per_instance: 2}\nretries: 1",
        ),
    );
    for attempt in 1..=2 {
        wait_until("every rank", || {
            yard.attempts(&run).len() == attempt
                && (0..3).all(|rank| log_of(&yard, &run, rank) == "up\n")
        });
        yard.open_gates();
    }
    let reason = yard.expect(&run, "Failed");
    assert_contains(
        reason,
        &[
            "Gave up after 2 attempts. Rank 3 failed first",
            "code 5",
            "no good",
        ],
    );
    assert!((0..3).all(|rank| log_of(&yard, &run, rank).ends_with("stopped\n")));
    yard.assert_nothing_is_left();
}

#[test]
fn no_rank_starts_until_all_are_ready_and_ports_outlast_an_agent() {
    let yard = Yard::new();
    let token = yard.pool();
    let (mut first, second) = (yard.attach("a", &token), yard.attach("b", &token));
    second.signal(Signal::STOP);
    let run = yard.submit("echo $MASTER_PORT", &on_nodes(2, "compute: pool"));
    yard.wait_for_reason(&run, "Preparing on b.");
    first.end(Signal::KILL);
    first.start_again();
    yard.wait_for_node("a", "busy");
    assert!(!yard.attempt_folders()[0].join("started").exists());
    second.signal(Signal::CONT);
    yard.expect(&run, "Completed");
    assert_eq!(
        (log_of(&yard, &run, 0), yard.attempts(&run).len()),
        (log_of(&yard, &run, 1), 1)
    );

    yard.ok("compute update -n pool --set network_interface=none7");
    let run = yard.submit("true", &on_nodes(2, "compute: pool"));
    assert_contains(
        yard.expect(&run, "Failed"),
        &["no address on the interface none7", "network_interface"],
    );
}

#[test]
fn a_job_is_hung_only_once_none_of_its_nodes_makes_progress() {
    let yard = Yard::new();
    let command =
        "if [ $RANK = 1 ]; then until [ -f go ]; do echo step; sleep 0.05; done; fi; sleep 999";
    let run = yard.submit(command, &on_nodes(2, "limits: {no_progress_timeout: 10}"));
    wait_until("the silent node's notice", || {
        yard.file_paths(&run)
            .contains(&"system_logs/runyard.txt".into())
    });
    assert_eq!(yard.show(&run)["status"], "Running");
    yard.open_gates();
    assert_contains(
        yard.expect(&run, "Failed"),
        &["hung", "no_progress_timeout"],
    );
}

#[test]
fn the_ranks_of_a_run_see_one_mlflow_run() {
    let yard = Yard::new();
    let call = r#"call() { curl -s "$MLFLOW_TRACKING_URI/api/2.0/mlflow/runs/$@" -H "authorization: Bearer $MLFLOW_TRACKING_TOKEN"; }
        log() { call log-parameter -d "{\"run_id\": \"$MLFLOW_RUN_ID\", \"key\": \"rate\", \"value\": \"$1\"}"; }"#;
    let command = format!(
        "{call}
        if [ $NODE_RANK = 0 ]; then log 0.1; echo logged; {GATE}; else {GATE}; call get?run_id=$MLFLOW_RUN_ID; log 0.2; fi"
    );
    let run = yard.submit(&command, &on_nodes(2, "distribution: {type: pytorch}"));
    yard.wait_for_log(&run, "logged");
    assert_eq!(
        yard.open_gates_until_end(&run)["parameters"],
        json!({"rate": "0.1"})
    );
    assert_contains(
        log_of(&yard, &run, 1),
        &[r#"{"key":"rate","value":"0.1"}"#, "INVALID_PARAMETER_VALUE"],
    );
}
