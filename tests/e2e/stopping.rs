//! Cancelling, time limits, Ctrl-C and `server stop`.

use std::os::unix::process::CommandExt;

use runyard_needs::needs;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::support::{
    Background, GATE, TestHome, assert_contains,
    components::{IN_CONTAINER, ON_HOST},
    processes_with, signal, text, wait_until,
};

#[needs(docker)]
#[test]
fn cancelling_reaches_every_descendant_and_frees_the_node_only_when_none_is_left() {
    let home = TestHome::with_config("serverless_max_nodes = 1\ncancel_grace_seconds = 10");
    // The handler outlives the main process, and the process in a session of its own ignores TERM.
    let script = r#"
        setsid sh -c 'trap "" TERM; echo stubborn; exec sleep 999' &
        setsid sleep 999 &
        sh -c 'trap "echo handled; echo saved >outputs/checkpoint; exit" TERM; echo listening; while true; do sleep 0.1; done' &
        wait"#;
    for environment in [IN_CONTAINER, ON_HOST] {
        let name = home.submit(script, environment);
        let descendants = || processes_with(&format!("AZUREML_RUN_ID={name}"));
        for line in ["stubborn", "listening"] {
            home.wait_for_log(&name, line);
        }
        let next = home.submit("true", environment);

        assert_eq!(
            home.json(&format!("job cancel -n {name}"))["status"],
            "CancelRequested"
        );
        home.wait_for_log(&name, "handled");
        wait_until("the next run to get the node", || {
            let has_the_node = home.show(&next)["status"] != "Queued";
            assert!(
                !has_the_node || descendants().is_empty(),
                "the node was freed under {:?}",
                descendants()
            );
            has_the_node
        });
        home.expect(&name, "Canceled");
        assert!(
            home.file_paths(&name)
                .contains(&"outputs/checkpoint".into())
        );
        home.expect(&next, "Completed");
    }
    home.assert_nothing_is_left();
}

#[test]
fn what_a_finished_command_leaves_running_is_ended() {
    let home = TestHome::new();
    // A busy machine may not get to the late line in the half second that it has.
    let command = "setsid sleep 999 & echo done > >(sleep 0.01; cat)";
    wait_until("a late line to be kept", || {
        home.complete(command, ON_HOST) == "done\n"
    });
    home.assert_nothing_is_left();
}

#[test]
fn a_time_limit_cancels_the_run() {
    let home = TestHome::new();
    let name = home.submit("sleep 999", &format!("{ON_HOST}\nlimits: {{timeout: 1}}"));
    assert_contains(home.expect(&name, "Canceled"), &["time limit of 1 s"]);
    assert_eq!(home.show(&name)["exit_code"], 143);
}

#[test]
fn ctrl_c_leaves_the_run_going_and_says_how_to_return() {
    let home = TestHome::new();
    let job = home.job(
        &format!("echo before; {GATE}; echo after"),
        &format!("{ON_HOST}\nname: patient"),
    );
    // As a terminal does, the signal goes to the whole group of the command that started the scheduler.
    let follower = Background::start(home.command(&format!("run {job}")).process_group(0));
    follower.stderr.wait_for("before");
    kill_process_group(Pid::from_child(&follower.child.0), Signal::INT).unwrap();
    let output = follower.finish();
    assert_eq!(output.status.code(), Some(130));
    assert_contains(
        text(&output.stderr),
        &["patient goes on", "runyard job stream -n patient"],
    );

    assert_eq!(home.json("server status")["live_runs"], 1);
    home.open_gates();
    assert_eq!(home.ok("job stream -n patient"), "before\nafter\n");
}

#[test]
fn the_scheduler_stops_under_live_runs_only_if_forced() {
    let home = TestHome::with_config("serverless_max_nodes = 1");
    let running = home.submit("echo up; sleep 999", ON_HOST);
    let queued = home.submit("true", ON_HOST);
    home.wait_for_log(&running, "up");
    let url = home.json("server status")["url"].clone();
    assert_contains(home.refused("server stop", 1), &[&running, "--force"]);
    home.ok("server stop --force");
    wait_until("every process to exit", || home.processes().is_empty());
    assert_contains(
        home.refused("server status", 1),
        &["no scheduler is running"],
    );

    home.expect(&running, "Canceled");
    home.expect(&queued, "Completed");
    assert_eq!(home.json("server status")["url"], url);
}

#[test]
fn a_personal_scheduler_exits_after_a_quiet_spell_once_its_nodes_are_gone() {
    let home = TestHome::with_config("exit_after_quiet_seconds = 5\nserverless_idle_seconds = 7");
    home.complete("true", ON_HOST);
    wait_until("every process to exit", || home.processes().is_empty());
    assert_eq!(
        std::fs::read_dir(home.path("home/nodes")).unwrap().count(),
        0
    );
}

#[test]
fn a_foreground_scheduler_is_found_by_its_home_and_allows_the_host_only_where_told() {
    let home = TestHome::new();
    let server = home.start("server --listen 127.0.0.1:0");
    server.stderr.wait_for("the scheduler is listening");
    assert_eq!(home.server_pid(), server.child.0.id());
    assert_contains(home.refused("server", 1), &["already running"]);

    assert_contains(
        home.refused(&format!("job create -f {}", home.job("true", ON_HOST)), 1),
        &["does not allow", "compute: local"],
    );
    home.ok("compute create -n open --set allow_host_environment=true");
    for compute in ["open", "local"] {
        home.complete("true", &format!("{ON_HOST}\ncompute: {compute}"));
    }
    signal(server.child.0.id(), Signal::TERM);
    let output = server.finish();
    assert!(output.status.success());
    for line in text(&output.stderr).lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).unwrap()["level"].is_string());
    }
}
