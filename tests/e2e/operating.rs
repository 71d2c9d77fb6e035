//! Probes, the scheduler's own metrics, and the limits that it states.

use std::{fs, process::Command};

use crate::support::{
    GATE, TestHome, assert_contains,
    components::{ON_HOST, repository},
    services::{free_port, http_status},
    stdout, text, wait_for, wait_until,
};

#[test]
fn probes_need_no_token_and_metrics_count_what_happened() {
    let home = TestHome::new();
    let port = free_port();
    let _server = home.serve(&format!("127.0.0.1:{port}"));
    let paths = [
        "/healthz",
        "/readyz",
        "/readyz?installation=another",
        "/metrics",
    ];
    assert_eq!(
        paths.map(|path| http_status(port, path).unwrap()),
        [200, 200, 421, 401]
    );

    let on_local = format!("{ON_HOST}\ncompute: local");
    home.expect(&home.submit("printf 12345; false", &on_local), "Failed");
    let [running, _queued] = [(); 2].map(|()| home.submit(GATE, &on_local));
    home.wait_for_reason(&running, "Running on");
    let header = format!("authorization: Bearer {}", home.read("home/token").trim());
    let metrics = stdout(Command::new("curl").args([
        "-sSf",
        "--noproxy",
        "*",
        "-H",
        &header,
        &format!("http://127.0.0.1:{port}/metrics"),
    ]));
    let expected = [
        "runyard_leader 1\n",
        "runyard_runs_submitted_total 3\n",
        "runyard_runs_ended_total{status=\"Failed\"} 1\n",
        "runyard_runs{compute=\"local\",status=\"Queued\"} 1\n",
        "runyard_nodes{compute=\"local\",state=\"busy\"} 1\n",
        "runyard_log_bytes_total 5\n",
        "# EOF\n",
    ];
    assert_contains(metrics, &expected);
    home.ok("server stop --force");
}

#[test]
fn what_is_past_a_limit_is_refused_with_the_limit() {
    let home = TestHome::new();
    let laughs: String = (1..40)
        .map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1))
        .collect();
    for (content, complaint) in [
        (format!("tags: {}", "[".repeat(100_000)), "64"),
        (format!("a0: &a0 x\n{laughs}"), "alias"),
        (format!("description: {}", "x".repeat(5 << 20)), "4 MiB"),
    ] {
        home.write("bad.yml", format!("command: echo\n{ON_HOST}\n{content}"));
        assert_contains(home.refused("job create -f bad.yml", 2), &[complaint]);
    }

    let large = home.job(
        "true",
        &format!("{ON_HOST}\ndescription: {}", "x".repeat(2 << 20)),
    );
    assert_contains(
        home.refused(&format!("job create -f {large}"), 2),
        &["larger than 1 MiB"],
    );

    fs::File::create(home.path("sparse"))
        .unwrap()
        .set_len((1 << 40) + 1)
        .unwrap();
    assert_contains(
        home.refused("data create -n huge -t uri_file -p sparse", 2),
        &["at most 1 TiB", "split it"],
    );
    assert!(home.list("job list").is_empty());
}

#[test]
fn a_command_that_passes_the_log_limit_is_stopped_once_and_its_log_kept() {
    let home = TestHome::with_config("max_log_size = '1MB'");
    let name = home.submit("seq 300000; sleep 999", ON_HOST);
    assert_contains(
        home.expect(&name, "Failed"),
        &["limit of 1 MiB", "max_log_size"],
    );
    assert!(home.logs(&name).len() > 1 << 20);
    assert_eq!(home.attempts(&name).len(), 1);
}

#[test]
fn calls_past_the_rate_limit_are_refused_and_later_ones_are_not() {
    let home = TestHome::with_config("max_calls_per_second = 1");
    let refused = wait_for("a refusal", || {
        Some(home.output("job list")).filter(|output| !output.status.success())
    });
    assert_contains(
        text(&refused.stderr),
        &["more than 1 calls in a second", "max_calls_per_second"],
    );
    wait_until("an answer", || home.output("job list").status.success());
}

#[test]
fn a_list_that_is_printed_as_it_arrives_is_the_same_in_every_format() {
    let home = TestHome::new();
    assert_eq!(home.ok("job list"), "[]\n");
    let name = home.submit(
        "cd outputs; for i in $(seq 1200); do echo $i >\"$i: 'x\"; done",
        ON_HOST,
    );
    home.expect(&name, "Completed");
    for format in ["json", "yaml", "tsv"] {
        let list = format!("job files -n {name} -o {format}");
        assert!(
            home.ok(&list) == home.ok(&format!("{list} --query @")),
            "{format}"
        );
    }
    assert_eq!(
        home.ok(&format!("job files -n {name} -o table"))
            .matches(": 'x")
            .count(),
        1200
    );
}

#[test]
fn every_test_that_a_promise_names_exists() {
    let page = fs::read_to_string(repository().join("docs/reliability.md")).unwrap();
    let names: Vec<_> = page
        .lines()
        .filter_map(|line| line.strip_prefix("- `")?.split('`').next())
        .collect();
    assert!(names.len() >= 6);
    for name in names {
        stdout(
            Command::new("grep")
                .args(["-rq", &format!("fn {name}("), "tests", "planner"])
                .current_dir(repository()),
        );
    }
}
