//! Faults that strike while work is under way.

use std::fs;

use runyard_needs::needs;
use rustix::process::Signal;
use serde_json::json;

use crate::support::{
    Daemon, GATE, TestHome, assert_contains,
    components::{self, IMAGE, IN_CONTAINER, ON_HOST, SecondDocker},
    lines,
    proxy::Proxy,
    services::free_port,
    signal, stdout, text,
    training::Training,
    wait_until,
};

/// Agents reach the scheduler through the proxy, and commands directly.
fn behind_a_proxy(config: &str) -> (TestHome, Proxy, Daemon) {
    let port = free_port();
    let proxy = Proxy::to(port);
    let home = TestHome::with_config(&format!(
        "addresses = ['http://127.0.0.1:{}']\n{config}",
        proxy.port
    ));
    let server = home.serve(&format!("127.0.0.1:{port}"));
    (home, proxy, server)
}

#[needs(docker)]
#[test]
fn a_steady_log_is_whole_when_stored_and_when_followed_through_two_kills() {
    let home = TestHome::new();
    let mut server = home.serve(&format!("127.0.0.1:{}", free_port()));
    let mut agent = home.attach("a", &home.pool());
    let command = "i=0; until [ -f go ]; do seq $((i * 500 + 1)) $((i * 500 + 500)); i=$((i + 1)); sleep 0.1; done";
    let name = home.submit(command, &format!("{IN_CONTAINER}\ncompute: pool"));
    let follower = home.start(&format!("job stream -n {name}"));
    for (daemon, line) in [(&mut agent, "\n10000\n"), (&mut server, "\n40000\n")] {
        follower.stdout.wait_for(line);
        daemon.end(Signal::KILL);
        Training::wait_for_more_steps(&home);
        daemon.start_again();
    }

    follower.stdout.wait_for("\n100000\n");
    home.open_gates();
    let followed = follower.finish();
    let whole = lines(1..=text(&followed.stdout).lines().count() as u64);
    assert!(followed.status.success());
    assert!(text(&followed.stdout) == whole);
    assert!(home.logs(&name) == whole);
    assert_eq!(home.attempts(&name).len(), 1);
}

#[needs(mlflow3)]
#[test]
fn training_outlives_kills_and_upgrades_of_its_agent_and_its_scheduler() {
    let home = TestHome::new();
    let program = home.path("runyard");
    components::copy_program(env!("CARGO_BIN_EXE_runyard"), &program);
    let home = home.with_program(program.clone());
    let mut server = home.serve(&format!("127.0.0.1:{}", free_port()));
    let mut agent = home.attach("a", &home.pool());
    let training = Training::start(&home);
    for _ in 0..4 {
        agent.end(Signal::KILL);
        agent.start_again();
        Training::wait_for_more_steps(&home);
    }

    server.end(Signal::KILL);
    Training::wait_for_more_steps(&home);
    server.start_again();
    home.wait_for_server(&mut server);

    components::copy_program(&program, home.path("new"));
    fs::rename(home.path("new"), &program).unwrap();
    for daemon in [&mut server, &mut agent] {
        assert!(daemon.end(Signal::TERM).success());
        daemon.start_again();
        Training::wait_for_more_steps(&home);
    }
    home.wait_for_server(&mut server);
    training.finish(&home);
}

#[needs(docker)]
#[test]
fn an_agent_that_returns_finds_one_job_ended_one_lost_and_one_running() {
    let home = TestHome::new();
    let mut agent = home.attach("a", &home.pool());
    let foreign_container = components::docker(&[
        "create",
        "--label",
        "runyard.installation=another",
        IMAGE,
        "true",
    ]);
    let command = format!(
        "echo attempt $RUNYARD_ATTEMPT_NUMBER; [ $RUNYARD_ATTEMPT_NUMBER -gt 1 ] || {GATE}; exit $CODE"
    );
    let [ended, lost, adopted] = [7, 0, 0].map(|code| {
        let rest =
            format!("{IN_CONTAINER}\ncompute: pool\nresources: {{cpu: 0.2}}\nenvironment_variables: {{CODE: {code}}}");
        let name = home.submit(&command, &rest);
        home.wait_for_log(&name, "attempt 1");
        name
    });
    let container = |run: &str| {
        components::docker(&[
            "ps",
            "--all",
            "--quiet",
            &format!("--filter=label=runyard.run={run}"),
        ])
        .trim()
        .to_owned()
    };

    agent.end(Signal::KILL);
    components::docker(&[
        "exec",
        "--detach",
        &container(&ended),
        "touch",
        "/runyard/job/work/go",
    ]);
    components::docker(&["wait", &container(&ended)]);

    // Nor does the command run twice if someone starts its container again.
    components::docker(&["start", &container(&ended)]);
    components::docker(&["wait", &container(&ended)]);
    components::docker(&["rm", "--force", &container(&lost)]);
    agent.start_again();

    assert_eq!(home.wait(&ended)["exit_code"], 7);
    assert_eq!(home.logs(&ended), "attempt 1\n");
    home.expect(&lost, "Completed");
    assert_contains(
        home.attempts(&lost)[0]["reason"].as_str().unwrap(),
        &["has disappeared"],
    );
    assert_eq!(home.show(&adopted)["status"], "Running");

    home.open_gates();
    home.expect(&adopted, "Completed");
    assert_eq!(
        [&ended, &lost, &adopted].map(|name| home.attempts(name).len()),
        [1, 2, 1]
    );
    assert_eq!(home.logs(&adopted), "attempt 1\n");

    wait_until("the containers to go", || {
        home.owned("containers").is_empty()
    });
    components::docker(&["rm", foreign_container.trim()]);
}

#[test]
fn an_attempt_that_returns_after_its_replacement_is_stopped_and_refused() {
    let (home, proxy, _server) = behind_a_proxy("node_lost_after_seconds = 3");
    let token = home.pool();
    let cut_off = home.attach("a", &token);
    let command = format!(
        "echo on $RUNYARD_NODE; {GATE}; echo $RUNYARD_NODE >outputs/by; echo late; [ $RUNYARD_NODE = b ] || sleep 999"
    );
    let name = home.submit(&command, &format!("{ON_HOST}\ncompute: pool"));
    home.wait_for_log(&name, "on a");
    let first_attempt = home.attempt_folders().remove(0);
    let mut direct = runyard_proto::JoinToken::from_text(&token).unwrap();
    direct.addresses = vec![home.json("server status")["url"].as_str().unwrap().into()];
    let _other = home.attach("b", &direct.to_text());

    proxy.stall();
    // Only this one, since the replacement may have started already.
    std::fs::write(first_attempt.join("job/work/go"), "").unwrap();
    home.wait_for_log(&name, "on b");
    wait_until("the agent to notice", || {
        cut_off.log().contains("the scheduler is away")
    });
    proxy.resume();
    home.wait_for_node("a", "idle");
    assert!(
        !home
            .processes()
            .iter()
            .any(|(_, line)| line.starts_with("sleep 999"))
    );
    assert_eq!(home.show(&name)["status"], "Running");

    home.open_gates();
    home.expect(&name, "Completed");
    home.ok(&format!("job download -n {name} -p got"));
    assert_eq!(home.read("got/artifacts/outputs/by"), "b\n");
    assert_eq!(
        home.ok(&format!("job logs --attempt 1 -n {name}")),
        "on a\n"
    );
    assert_eq!(
        home.json(&format!("job files --attempt 1 -n {name} --query [].path")),
        json!(["user_logs/std_log.txt"])
    );
    wait_until("the folders to go", || home.attempt_folders().is_empty());
}

#[test]
fn a_frozen_machine_that_returns_before_any_replacement_keeps_its_run() {
    let home = TestHome::with_config("node_lost_after_seconds = 1");
    let agent = home.attach("a", &home.pool());
    let name = home.submit(
        &format!("echo once; {GATE}"),
        &format!("{ON_HOST}\ncompute: pool"),
    );
    home.wait_for_log(&name, "once");
    agent.signal(Signal::STOP);
    home.wait_for_reason(&name, "This is a retry");
    agent.signal(Signal::CONT);
    home.open_gates();
    home.expect(&name, "Completed");
    assert_eq!(home.attempts(&name).len(), 1);
    assert_eq!(home.logs(&name), "once\n");
}

#[test]
fn an_idle_node_goes_although_the_scheduler_restarts_meanwhile() {
    let home = TestHome::new();
    home.ok("compute create --name c --idle-time-before-scale-down 5");
    home.complete("true", &format!("{ON_HOST}\ncompute: c"));
    signal(home.server_pid(), Signal::KILL);
    wait_until("the scheduler to die", || {
        text(&home.output("server status").stderr).contains("no scheduler")
    });
    wait_until("the node to go", || {
        let nodes = home.list("compute list-nodes -n c");
        assert!(
            nodes.iter().all(|node| node["reason"] != ""),
            "a node that stays says why: {nodes:?}"
        );
        nodes.is_empty()
    });
    home.assert_nothing_is_left();
}

fn wait_for_a_node_to_miss_its_engine(home: &TestHome) {
    let says_why = |node: &serde_json::Value| {
        node["reason"]
            .as_str()
            .unwrap()
            .contains("no Docker engine answers")
    };
    wait_until("a node to say why", || {
        home.list("compute list-nodes -n serverless")
            .iter()
            .any(says_why)
    });
}

#[needs(docker, dockerd, root)]
#[test]
fn a_restart_of_the_engine_costs_one_attempt_and_the_node_says_why_it_waits() {
    let mut engine = SecondDocker::start(&[]);
    let home = TestHome::with_config("max_attempts = 2\ncancel_grace_seconds = 1")
        .with_variable("DOCKER_HOST", &engine.host);
    let name = home.submit(
        "echo up; [ $RUNYARD_ATTEMPT_NUMBER -gt 1 ] || sleep 999",
        IN_CONTAINER,
    );
    home.wait_for_log(&name, "up");
    engine.daemon.end(Signal::TERM);
    wait_for_a_node_to_miss_its_engine(&home);
    let submitted_meanwhile = home.submit("true", IN_CONTAINER);
    engine.start_again();

    home.expect(&name, "Completed");
    home.expect(&submitted_meanwhile, "Completed");
    assert_contains(
        home.attempts(&name)[0]["reason"].as_str().unwrap(),
        &["from outside Runyard"],
    );
    home.assert_nothing_is_left();
    assert_eq!(stdout(&mut home.docker(&["ps", "--all", "--quiet"])), "");
}

#[needs(docker, dockerd, root)]
#[test]
fn the_first_node_waits_for_an_engine_that_only_the_scheduler_has_seen() {
    let mut engine = SecondDocker::start(&[]);
    let home = TestHome::with_config("").with_variable("DOCKER_HOST", &engine.host);
    home.ok("job list");
    wait_until("the scheduler to see the engine", || {
        home.path("home/cache/engine-seen").exists()
    });
    engine.daemon.end(Signal::TERM);
    let name = home.submit("true", IN_CONTAINER);
    wait_for_a_node_to_miss_its_engine(&home);
    engine.start_again();

    home.expect(&name, "Completed");
    assert_eq!(home.attempts(&name).len(), 1);
}

#[test]
fn a_large_file_goes_on_where_its_transfer_broke_and_a_submit_whose_answer_is_lost_makes_one_run() {
    let (home, proxy, _server) = behind_a_proxy("");
    let _agent = home.attach("a", &home.pool());
    let through_proxy = |arguments: &str| {
        let mut command = home.command(arguments);
        command
            .env("RUNYARD_SERVER", format!("127.0.0.1:{}", proxy.port))
            .env("RUNYARD_TOKEN", home.read("home/token"));
        crate::support::Background::start(&mut command)
    };

    let content = lines(1..=6_000_000);
    home.write("data", &content);
    let size = content.len() as u64;
    let break_once = || {
        proxy.wait_for_stall();
        proxy.break_connections();
    };

    proxy.stall_after(size * 3 / 4);
    let rest =
        format!("{ON_HOST}\ncompute: pool\ninputs: {{data: {{type: uri_file, path: data}}}}");
    let client = through_proxy(&format!(
        "job create --stream -f {}",
        home.job("cksum <'${{inputs.data}}'", &rest)
    ));
    break_once();

    // The rest of the upload, and most of the node's download.
    proxy.stall_after(size);
    break_once();
    proxy.resume();
    let expected = stdout(
        std::process::Command::new("cksum").stdin(fs::File::open(home.path("data")).unwrap()),
    );
    assert_eq!(text(&client.finish().stdout), expected);
    assert!(
        proxy.forwarded() < size * 5 / 2,
        "{} bytes for twice {size}",
        proxy.forwarded()
    );

    proxy.hold_answers(true);
    let client = through_proxy(&format!(
        "job create -f {}",
        home.job("true", "environment: host\ncompute: pool")
    ));
    wait_until("the run to be stored", || home.list("job list").len() == 2);
    proxy.break_connections();
    proxy.hold_answers(false);
    assert!(client.finish().status.success());
    assert_eq!(home.list("job list").len(), 2);
}
