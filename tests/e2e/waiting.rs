//! Queueing, scaling, and the reasons given for them.

use crate::support::{GATE, Yard, assert_contains, bed::ON_HOST, wait_until};

#[test]
fn a_job_larger_than_any_node_is_refused_with_both_numbers() {
    let yard = Yard::new();
    let cpus = &yard.json("compute create -n small --size Standard_DS2_v2")["node_size"]["cpus"];
    let file = yard.job(
        "true",
        &format!("{ON_HOST}\ncompute: azureml:small\nresources: {{cpu: 64}}"),
    );
    assert_contains(
        yard.refused(&format!("job create -f {file}"), 1),
        &["asks for 64 CPUs", &format!("has {cpus} CPU"), "hint:"],
    );
    assert!(
        yard.list("job list").is_empty() && yard.list("compute list-nodes -n small").is_empty()
    );
}

#[test]
fn a_run_behind_a_full_cluster_shows_its_place_and_what_holds_the_nodes() {
    let yard = Yard::new();
    yard.ok("compute create -n pair --max-instances 2 --idle-time-before-scale-down 1");
    let submit = |command: &str| yard.submit(command, &format!("{ON_HOST}\ncompute: pair"));
    let holders = [(); 2].map(|()| submit(&format!("echo up; {GATE}")));
    holders
        .iter()
        .for_each(|name| yard.wait_for_log(name, "up"));
    let waiting = [(); 2].map(|()| submit("true"));

    let run = yard.show(&waiting[1]);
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
    assert_eq!(yard.json("compute show -n pair")["node_counts"]["busy"], 2);
    assert_contains(
        yard.refused("compute delete -n pair --yes", 1),
        &["is needed by the run", &holders[0]],
    );

    yard.open_gates();
    holders
        .iter()
        .chain(&waiting)
        .for_each(|name| drop(yard.expect(name, "Completed")));
    wait_until("the nodes' release", || {
        yard.list("compute list-nodes -n pair").is_empty()
    });
    yard.assert_nothing_is_left();
}

#[test]
fn runs_that_ask_for_shares_are_packed_onto_one_node() {
    let yard = Yard::new();
    let runs = [(); 3].map(|()| {
        yard.submit(
            &format!("echo up; {GATE}"),
            &format!("{ON_HOST}\nresources: {{cpu: 0.25}}"),
        )
    });
    runs.iter().for_each(|name| yard.wait_for_log(name, "up"));
    let [node] = &yard.list("compute list-nodes -n serverless")[..] else {
        panic!("expected one node")
    };
    assert_eq!(node["runs"], serde_json::json!(runs));
    assert!(
        node["memory"].as_u64() > Some(0)
            && node["disk"].as_u64() > Some(0)
            && node["usage"]["memory"].as_u64() > Some(0)
    );
}

#[test]
fn a_minimum_is_kept_until_the_compute_is_deleted() {
    let yard = Yard::new();
    yard.ok("compute create -n warm --min-instances 1 --idle-time-before-scale-down 0");
    wait_until("an idle node", || {
        yard.json("compute show -n warm")["node_counts"]["idle"] == 1
    });
    assert_contains(yard.ok("compute list-nodes -n warm"), &["min_instances"]);
    yard.ok("compute delete -n warm --yes");
    assert_eq!(
        (yard.list("compute list").len(), yard.processes().len()),
        (0, 1)
    );
}

#[test]
fn an_agent_that_cannot_start_is_the_runs_reason_until_it_can() {
    let yard = Yard::with_config("cache_dir = 'blocked'");
    yard.write("home/blocked", "a file where the folder should be");
    let name = yard.submit("true", ON_HOST);
    wait_until("the agent's error", || {
        let reason = yard.show(&name)["reason"].to_string();
        reason.contains("cannot use the cache folder") && reason.contains("The next try is in")
    });
    std::fs::remove_file(yard.path("home/blocked")).unwrap();
    yard.expect(&name, "Completed");
}
