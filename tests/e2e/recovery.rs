//! Agents and schedulers that die, and nodes that are lost.

use runyard_needs::needs;
use rustix::process::Signal;

use crate::support::{
    GATE, TestHome, assert_contains,
    components::{IN_CONTAINER, ON_HOST},
    signal, stdout, text, wait_until,
};

#[needs(docker)]
#[test]
fn a_lost_nodes_run_is_retried_on_another_and_both_logs_are_kept() {
    for environment in [IN_CONTAINER, ON_HOST] {
        let home = TestHome::with_config("node_lost_after_seconds = 8");
        let name = home.submit(
            "echo on $RUNYARD_NODE; [ $RUNYARD_ATTEMPT_NUMBER -gt 1 ] || sleep 999",
            environment,
        );
        home.wait_for_log(&name, "on serverless-1");
        signal(home.agent_pid("serverless-1"), Signal::STOP);

        home.expect(&name, "Completed");
        assert_contains(
            home.attempts(&name)[0]["reason"].as_str().unwrap(),
            &["serverless-1 was lost"],
        );
        assert_eq!(home.logs(&name), "on serverless-2\n");
        assert_eq!(
            home.ok(&format!("job logs --attempt 1 -n {name}")),
            "on serverless-1\n"
        );
        home.assert_nothing_is_left();
    }
}

#[needs(docker)]
#[test]
fn a_run_and_its_follower_outlive_the_agent_and_the_scheduler() {
    for environment in [IN_CONTAINER, ON_HOST] {
        let home = TestHome::new();
        let name = home.submit(
            &format!("seq 1 5000; {GATE}; rm go; seq 5001 10000; {GATE}; seq 10001 15000; exit 7"),
            environment,
        );
        let follower = home.start(&format!("job stream -n {name}"));
        follower.stdout.wait_for("\n5000\n");
        signal(home.agent_pid("serverless-1"), Signal::KILL);
        home.open_gates();
        follower.stdout.wait_for("\n10000\n");
        signal(home.server_pid(), Signal::KILL);
        follower.stderr.wait_for("The scheduler is away");
        home.open_gates();
        wait_until("the scheduler's lock to go", || {
            text(&home.output("server status").stderr).contains("no scheduler")
        });

        assert_eq!(home.wait(&name)["exit_code"], 7);
        assert_eq!(home.attempts(&name).len(), 1);
        let expected: String = (1..=15_000).map(|line| format!("{line}\n")).collect();
        assert!(home.logs(&name) == expected);
        assert!(text(&follower.finish().stdout) == expected);
        home.assert_nothing_is_left();
    }
}

#[needs(docker)]
#[test]
fn a_container_that_someone_removes_is_the_platforms_failure() {
    let home = TestHome::new();
    let name = home.submit(
        "echo up; [ $RUNYARD_ATTEMPT_NUMBER -gt 1 ] || sleep 999",
        IN_CONTAINER,
    );
    home.wait_for_log(&name, "up");
    stdout(&mut home.docker(&["rm", "--force", &home.owned("containers")[0]]));
    home.expect(&name, "Completed");
    assert_eq!(home.attempts(&name).len(), 2);
    home.assert_nothing_is_left();
}
