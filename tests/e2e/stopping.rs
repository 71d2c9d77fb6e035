//! Cancelling, time limits, Ctrl-C and `server stop`.

use runyard_needs::needs;
use rustix::process::Signal;

use crate::support::{
    GATE, Yard, assert_contains,
    bed::{IN_CONTAINER, ON_HOST},
    processes_with, signal, text, wait_until,
};

#[needs(docker)]
#[test]
fn cancelling_reaches_every_descendant_and_frees_the_node_only_when_none_is_left() {
    let yard = Yard::with_config("serverless_max_nodes = 1\ncancel_grace_seconds = 10");
    // The handler outlives the main process, and the process in a session of its own ignores TERM.
    let script = r#"
        setsid sh -c 'trap "" TERM; echo stubborn; exec sleep 999' &
        setsid sleep 999 &
        sh -c 'trap "echo handled; echo saved >outputs/checkpoint; exit" TERM; echo listening; while true; do sleep 0.1; done' &
        wait"#;
    for environment in [IN_CONTAINER, ON_HOST] {
        let name = yard.submit(script, environment);
        let descendants = || processes_with(&format!("AZUREML_RUN_ID={name}"));
        ["stubborn", "listening"]
            .iter()
            .for_each(|line| yard.wait_for_log(&name, line));
        let next = yard.submit("true", environment);

        assert_eq!(
            yard.json(&format!("job cancel -n {name}"))["status"],
            "CancelRequested"
        );
        yard.wait_for_log(&name, "handled");
        wait_until("the next run to get the node", || {
            let has_the_node = yard.show(&next)["status"] != "Queued";
            assert!(
                !has_the_node || descendants().is_empty(),
                "the node was freed under {:?}",
                descendants()
            );
            has_the_node
        });
        yard.expect(&name, "Canceled");
        assert!(
            yard.file_paths(&name)
                .contains(&"outputs/checkpoint".into())
        );
        yard.expect(&next, "Completed");
    }
    yard.assert_nothing_is_left();
}

#[test]
fn what_a_finished_command_leaves_running_is_ended() {
    let yard = Yard::new();
    // A busy machine may not get to the late line in the half second that it has.
    let command = "setsid sleep 999 & echo done > >(sleep 0.01; cat)";
    wait_until("a late line to be kept", || {
        yard.complete(command, ON_HOST) == "done\n"
    });
    yard.assert_nothing_is_left();
}

#[test]
fn a_time_limit_cancels_the_run() {
    let yard = Yard::new();
    let name = yard.submit("sleep 999", &format!("{ON_HOST}\nlimits: {{timeout: 1}}"));
    assert_contains(yard.expect(&name, "Canceled"), &["time limit of 1 s"]);
    assert_eq!(yard.show(&name)["exit_code"], 143);
}

#[test]
fn ctrl_c_leaves_the_run_going_and_says_how_to_return() {
    let yard = Yard::new();
    let job = yard.job(
        &format!("echo before; {GATE}; echo after"),
        &format!("{ON_HOST}\nname: patient"),
    );
    // As a terminal does, the signal goes to the whole group of the command that started the scheduler.
    let follower =
        crate::support::Background::start(std::os::unix::process::CommandExt::process_group(
            &mut yard.command(&format!("run {job}")),
            0,
        ));
    follower.stderr.wait_for("before");
    rustix::process::kill_process_group(
        rustix::process::Pid::from_child(&follower.child.0),
        Signal::INT,
    )
    .unwrap();
    let output = follower.finish();
    assert_eq!(output.status.code(), Some(130));
    assert_contains(
        text(&output.stderr),
        &["patient goes on", "runyard job stream -n patient"],
    );

    assert_eq!(yard.json("server status")["live_runs"], 1);
    yard.open_gates();
    assert_eq!(yard.ok("job stream -n patient"), "before\nafter\n");
}

#[test]
fn the_scheduler_stops_under_live_runs_only_if_forced() {
    let yard = Yard::with_config("serverless_max_nodes = 1");
    let (running, queued) = (
        yard.submit("echo up; sleep 999", ON_HOST),
        yard.submit("true", ON_HOST),
    );
    yard.wait_for_log(&running, "up");
    let url = yard.json("server status")["url"].clone();
    assert_contains(yard.refused("server stop", 1), &[&running, "--force"]);
    yard.ok("server stop --force");
    wait_until("every process to exit", || yard.processes().is_empty());
    assert_contains(
        yard.refused("server status", 1),
        &["no scheduler is running"],
    );

    yard.expect(&running, "Canceled");
    yard.expect(&queued, "Completed");
    assert_eq!(yard.json("server status")["url"], url);
}

#[test]
fn a_personal_scheduler_exits_after_a_quiet_spell_once_its_nodes_are_gone() {
    let yard = Yard::with_config("exit_after_quiet_seconds = 5\nserverless_idle_seconds = 7");
    yard.complete("true", ON_HOST);
    wait_until("every process to exit", || yard.processes().is_empty());
    assert_eq!(
        std::fs::read_dir(yard.path("home/nodes")).unwrap().count(),
        0
    );
}

#[test]
fn a_foreground_scheduler_is_found_by_its_home_and_allows_the_host_only_where_told() {
    let yard = Yard::new();
    let server = yard.start("server --listen 127.0.0.1:0");
    server.stderr.wait_for("the scheduler is listening");
    assert_eq!(yard.server_pid(), server.child.0.id());
    assert_contains(yard.refused("server", 1), &["already running"]);

    assert_contains(
        yard.refused(&format!("job create -f {}", yard.job("true", ON_HOST)), 1),
        &["does not allow", "compute: local"],
    );
    yard.ok("compute create -n open --set allow_host_environment=true");
    for compute in ["open", "local"] {
        yard.complete("true", &format!("{ON_HOST}\ncompute: {compute}"));
    }
    signal(server.child.0.id(), Signal::TERM);
    let output = server.finish();
    assert!(output.status.success());
    for line in text(&output.stderr).lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).unwrap()["level"].is_string());
    }
}
