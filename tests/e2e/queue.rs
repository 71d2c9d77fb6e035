//! Whose run goes first, and how that is shown.

use std::fs::File;

use rustix::{pty, termios};
use serde_json::json;

use crate::support::{
    Collected, GATE, Owned, TestHome, assert_contains, components::ON_HOST, wait_until,
};

fn on_shared(rest: &str) -> String {
    format!("{ON_HOST}\ncompute: shared\n{rest}")
}

fn with_cluster(settings: &str) -> TestHome {
    let home = TestHome::new();
    home.ok(&format!(
        "compute create -n shared --set allow_host_environment=true {settings}"
    ));
    home
}

#[test]
fn a_single_job_gets_the_next_node_from_a_sweep_of_a_thousand_trials() {
    let home = with_cluster("--max-instances 1");
    let ana = home.user("ana", "--role member");
    home.write(
        "sweep.yml",
        format!(
            "type: sweep\nname: many\ncompute: shared\ntrial: {{command: 'echo up; {GATE}', {ON_HOST}}}\n\
             search_space: {{x: {{type: uniform, min_value: 0, max_value: 1}}}}\nsampling_algorithm: random\n\
             objective: {{goal: minimize, primary_metric: loss}}\nlimits: {{max_total_trials: 1000, max_concurrent_trials: 1000}}"
        ),
    );
    home.ok("job create -f sweep.yml");
    wait_until("every trial to be queued", || {
        home.json("compute show -n shared")["queued_runs"] == 999
    });
    home.wait_for_log("many_0", "up");

    let single = ana.submit(GATE, &on_shared(""));
    assert!(
        ana.show(&single)["reason"]
            .as_str()
            .unwrap()
            .starts_with("Place 1 of 1000")
    );

    let explained = home.json("job explain -n many");
    assert_eq!(explained["name"], "many_1");
    assert_eq!(explained["place"], 2);
    home.open_gates();
    ana.wait_for_reason(&single, "Running");
    assert_eq!(home.show("many_1")["status"], "Queued");
    assert_contains(ana.refused("job preempt -n many_0", 1), &["many_0"]);
}

#[test]
fn priorities_order_the_queue_and_a_quota_holds_one_user_back() {
    let home = with_cluster("--max-instances 2 --set quotas.ana.runs=1");
    home.ok("compute update -n shared --set quotas.ana.cpu=64 quotas.*.gpu=4");
    let quotas = json!({"*": {"gpu": 4, "cpu": null, "runs": null}, "ana": {"gpu": null, "cpu": 64, "runs": 1}});
    assert_eq!(home.json("compute show -n shared")["quotas"], quotas);

    let ana = home.user("ana", "--role member");
    let hers = [(); 2].map(|()| ana.submit(GATE, &on_shared("")));
    let running = home.submit(GATE, &on_shared(""));
    for run in [&hers[0], &running] {
        home.wait_for_reason(run, "Running");
    }
    let with_priority = |priority: &str| {
        let settings = format!("queue_settings: {{priority: {priority}}}");
        home.submit("true", &on_shared(&settings))
    };
    let low = with_priority("low");
    let high = with_priority("High");

    assert_eq!(
        home.json("top --query computes[0].queue[].name"),
        json!([high, hers[1], low])
    );
    let explained = ana.ok(&format!("job explain -n {} -o table", hers[1]));
    assert_contains(
        explained,
        &["The quota of ana there is 1 run", "raise `quotas`"],
    );

    let explained = home.ok(&format!("job explain -n {low} -o table"));
    assert_contains(
        explained,
        &[
            "Its priority is low",
            &format!("is held by {running}"),
            "priority: high",
            "--max-instances",
        ],
    );

    home.ok(&format!("job cancel -n {running}"));
    home.expect(&low, "Completed");
    assert!(
        home.show(&high)["ended_at"].as_str().unwrap()
            <= home.attempts(&low)[0]["assigned_at"].as_str().unwrap()
    );
    assert_eq!(ana.show(&hers[1])["status"], "Queued");
    home.ok("compute update -n shared --set quotas.ana.runs=2");
    ana.wait_for_reason(&hers[1], "Running");
}

#[test]
fn top_keeps_a_small_terminal_up_to_date() {
    let home = with_cluster("--max-instances 1");
    let master =
        pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC)
            .unwrap();
    pty::unlockpt(&master).unwrap();
    let size = termios::Winsize {
        ws_row: 16,
        ws_col: 100,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    termios::tcsetwinsize(&master, size).unwrap();
    let terminal = File::options()
        .write(true)
        .open(pty::ptsname(&master, Vec::new()).unwrap().to_str().unwrap())
        .unwrap();
    let _top = Owned(home.command("top").stdout(terminal).spawn().unwrap());
    let written = Collected::from(File::from(master));
    let shows = |parts: &[&str]| {
        let mut screen = vt100::Parser::new(16, 100, 0);
        screen.process(&written.so_far());
        parts
            .iter()
            .all(|part| screen.screen().contents().contains(part))
    };

    wait_until("an empty screen", || shows(&["0 of 0 nodes busy"]));
    let runs: Vec<_> = (0..13).map(|_| home.submit(GATE, &on_shared(""))).collect();
    wait_until("the runs", || {
        shows(&[
            "1 of 1 node busy",
            "12 runs queued",
            &runs[0],
            &runs[1],
            "more lines",
            "RECENT MEAN",
        ])
    });
}
