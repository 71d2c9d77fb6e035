//! Queueing, scaling, and the reasons given for them.

use crate::support::{GATE, TestHome, assert_contains, components::ON_HOST, wait_until};

#[test]
fn a_job_larger_than_any_node_is_refused_with_both_numbers() {
    let home = TestHome::new();
    let cpus = &home.json("compute create -n small --size Standard_DS2_v2")["node_size"]["cpus"];
    let file = home.job(
        "true",
        &format!("{ON_HOST}\ncompute: azureml:small\nresources: {{cpu: 64}}"),
    );
    assert_contains(
        home.refused(&format!("job create -f {file}"), 1),
        &["asks for 64 CPUs", &format!("has {cpus} CPU"), "hint:"],
    );
    assert!(home.list("job list").is_empty());
    assert!(home.list("compute list-nodes -n small").is_empty());
}

#[test]
fn a_run_behind_a_full_cluster_shows_its_place_and_what_holds_the_nodes() {
    let home = TestHome::new();
    home.ok("compute create -n pair --max-instances 2 --idle-time-before-scale-down 1");
    let submit = |command: &str| home.submit(command, &format!("{ON_HOST}\ncompute: pair"));
    let holders = [(); 2].map(|()| submit(&format!("echo up; {GATE}")));
    for name in &holders {
        home.wait_for_log(name, "up");
    }
    let waiting = [(); 2].map(|()| submit("true"));

    let run = home.show(&waiting[1]);
    assert_eq!(run["status"], "Queued");
    assert_contains(
        run["reason"].as_str().unwrap(),
        &[
            "Place 2 of 2",
            "2 of at most 2 nodes",
            &holders[0],
            &holders[1],
        ],
    );
    assert_eq!(home.json("compute show -n pair")["node_counts"]["busy"], 2);
    assert_contains(
        home.refused("compute delete -n pair --yes", 1),
        &["is needed by the run", &holders[0]],
    );

    home.open_gates();
    for name in holders.iter().chain(&waiting) {
        home.expect(name, "Completed");
    }
    wait_until("the nodes' release", || {
        home.list("compute list-nodes -n pair").is_empty()
    });
    home.assert_nothing_is_left();
}

#[test]
fn runs_that_ask_for_shares_are_packed_onto_one_node() {
    let home = TestHome::new();
    let runs = [(); 3].map(|()| {
        home.submit(
            &format!("echo up; {GATE}"),
            &format!("{ON_HOST}\nresources: {{cpu: 0.25}}"),
        )
    });
    for name in &runs {
        home.wait_for_log(name, "up");
    }
    let [node] = &home.list("compute list-nodes -n serverless")[..] else {
        panic!("expected one node")
    };
    assert_eq!(node["runs"], serde_json::json!(runs));
    assert!(node["memory"].as_u64() > Some(0));
    assert!(node["disk"].as_u64() > Some(0));
    assert!(node["usage"]["memory"].as_u64() > Some(0));
}

#[test]
fn a_minimum_is_kept_until_the_compute_is_deleted() {
    let home = TestHome::new();
    home.ok("compute create -n warm --min-instances 1 --idle-time-before-scale-down 0");
    wait_until("an idle node", || {
        home.json("compute show -n warm")["node_counts"]["idle"] == 1
    });
    assert_contains(home.ok("compute list-nodes -n warm"), &["min_instances"]);
    home.ok("compute delete -n warm --yes");
    assert!(home.list("compute list").is_empty());
    assert_eq!(home.processes().len(), 1);
}

#[test]
fn an_agent_that_cannot_start_is_the_runs_reason_until_it_can() {
    let home = TestHome::with_config("cache_dir = 'blocked'");
    home.write("home/blocked", "a file where the folder should be");
    let name = home.submit("true", ON_HOST);
    wait_until("the agent's error", || {
        let reason = home.show(&name)["reason"].to_string();
        reason.contains("cannot use the cache folder") && reason.contains("The next try is in")
    });
    std::fs::remove_file(home.path("home/blocked")).unwrap();
    home.expect(&name, "Completed");
}
