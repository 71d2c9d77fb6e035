//! Parallel steps on real nodes. The runner alone is tested in python/tests.

use runyard_needs::needs;
use rustix::{
    io::Errno,
    process::{Pid, Signal, kill_process},
};
use serde_json::json;

use crate::support::{TestHome, assert_contains, lines, services::Postgres, signal, wait_until};

/// Submits a parallel step over 40 files that each hold their number, in 20 mini-batches on two nodes.
fn create(home: &TestHome, name: &str, body: &str, settings: &str) {
    for number in 1..=40 {
        home.write(&format!("data/{number:02}"), number.to_string());
    }
    let script = format!(
        "import os, time
def init():
    print('ready', flush=True)
def run(batch):
    numbers = [int(open(path).read()) for path in batch]
    {body}
    return numbers"
    );
    home.write("src/score.py", script);
    let pipeline = "type: pipeline\ncompute: c\noutputs: {rows: {type: uri_file}}\njobs:
  score:
    type: parallel
    inputs: {data: {type: uri_folder, path: data}}
    outputs: {rows: '${{parent.outputs.rows}}', files: {type: uri_folder}}
    input_data: ${{inputs.data}}
    mini_batch_size: '2'
    max_concurrency_per_instance: 2
    task: {type: run_function, code: src, entry_script: score.py, environment: host, append_row_to: '${{outputs.rows}}'}";
    let resources = if settings.contains("resources:") {
        ""
    } else {
        "resources: {instance_count: 2}"
    };

    home.create(
        name,
        &format!(
            "{pipeline}\n    {resources}\n    {}",
            settings.replace('\n', "\n    ")
        ),
    );
}

/// Mini-batches from the sixth on are held until the file `go` is in the test's folder.
fn hold(home: &TestHome) -> String {
    let go = home.path("go");
    format!(
        "if numbers[0] > 10: print('holding', flush=True)
    while numbers[0] > 10 and not os.path.exists({go:?}): time.sleep(0.05)"
    )
}

fn wait_for_both_workers(home: &TestHome) {
    home.wait_for_child_log("p_score_0", "holding");
    home.wait_for_child_log("p_score_1", "holding");
}

fn each_row_is_there_once_after_a_node_and_the_scheduler_have_died(home: &TestHome) {
    home.cluster("c", 2);
    create(
        home,
        "p",
        &hold(home),
        "retry_settings: {timeout: 600, max_retries: 0}",
    );
    wait_for_both_workers(home);
    wait_until("five to be done", || {
        home.show("p_score")["reason"]
            .to_string()
            .contains("5 of 20 mini-batches")
    });
    home.crash_scheduler();

    // An agent that exits would be started again, so it is frozen, and its work killed.
    let node = home.attempts("p_score_0")[0]["nodes"][0]
        .as_str()
        .unwrap()
        .to_owned();
    signal(home.agent_pid(&node), Signal::STOP);
    let of_worker = crate::support::processes_with(&format!("RUNYARD_NODE={node}"));
    let ours = home.processes();
    for (pid, _) in of_worker.iter().filter(|process| ours.contains(process)) {
        // It may have ended with its parent.
        let killed = kill_process(Pid::from_raw(*pid as i32).unwrap(), Signal::KILL);
        assert!(matches!(killed, Ok(()) | Err(Errno::SRCH)), "{killed:?}");
    }

    home.write("go", "");
    home.expect("p", "Completed");
    assert_contains(
        home.show("p_score")["reason"].to_string(),
        &["20 of 20 mini-batches succeeded."],
    );
    assert_eq!(home.output_file("p", "rows/rows"), lines(1..=40));
    assert_eq!(home.attempts("p_score_0")[0]["status"], "Failed");
}

const SOON_LOST: &str = "node_lost_after_seconds = 8";

#[test]
fn each_mini_batch_is_in_the_result_once_whatever_dies() {
    each_row_is_there_once_after_a_node_and_the_scheduler_have_died(&TestHome::with_config(
        SOON_LOST,
    ));
}

#[needs(postgres)]
#[test]
fn on_postgresql_too() {
    let postgres = Postgres::start();
    let home = TestHome::with_config(&format!("{SOON_LOST}\nstore = '{}'", postgres.url()));
    each_row_is_there_once_after_a_node_and_the_scheduler_have_died(&home);
}

#[test]
fn a_mini_batch_is_retried_and_the_thresholds_decide_what_its_failure_means() {
    let home = TestHome::new();
    home.cluster("c", 2);
    let once = home.path("failed once");
    let body = format!(
        "if 1 in numbers and not os.path.exists({once:?}): open({once:?}, 'w'); os._exit(9)
    if 39 in numbers: raise ValueError('bad row')"
    );
    create(&home, "lenient", &body, "mini_batch_error_threshold: 1");
    home.expect("lenient", "Completed");
    assert_contains(
        home.expect("lenient_score", "Completed"),
        &["19 of 20", "ValueError: bad row"],
    );
    assert_eq!(home.output_file("lenient", "rows/rows"), lines(1..=38));

    create(&home, "strict", &body, "error_threshold: 1");
    assert_contains(
        home.expect("strict", "Failed"),
        &["error_threshold allows 1", "ValueError: bad row"],
    );

    let hangs = "if 3 in numbers: time.sleep(999)";
    create(
        &home,
        "slow",
        hangs,
        "mini_batch_error_threshold: 0\nretry_settings: {timeout: 1, max_retries: 1}",
    );
    assert_contains(
        home.expect("slow", "Failed"),
        &["mini_batch_error_threshold allows 0", "timeout"],
    );
}

#[test]
fn cancelling_the_pipeline_ends_the_workers() {
    let home = TestHome::new();
    home.cluster("c", 2);
    create(&home, "p", &hold(&home), "retry_settings: {timeout: 600}");
    wait_for_both_workers(&home);
    home.ok("job cancel -n p");
    home.expect("p", "Canceled");
    assert_eq!(
        home.of_children("p_score", "status"),
        json!(["Canceled", "Canceled"])
    );
    home.assert_nothing_is_left();
}

#[test]
fn no_mini_batch_may_fail_unless_the_file_says_so_and_then_the_result_is_not_reused() {
    let home = TestHome::new();
    home.cluster("c", 2);
    let body = "if 39 in numbers: raise ValueError('bad row')";
    let once = "retry_settings: {max_retries: 0}";
    create(&home, "unsaid", body, once);
    assert_contains(
        home.expect("unsaid", "Failed"),
        &["error_threshold: -1", "ValueError: bad row"],
    );
    for name in ["allowed", "again"] {
        create(&home, name, body, &format!("{once}\nerror_threshold: -1"));
        assert_contains(
            home.wait(name)["warnings"].to_string(),
            &["score", "1 of 20"],
        );
        assert_eq!(
            home.of_children(name, "[status,reused]"),
            json!([["Completed", false]])
        );
    }
}

#[test]
fn mini_batches_that_write_one_path_fail_the_step_and_lose_nothing() {
    let home = TestHome::new();
    home.cluster("c", 2);
    let body = "open(os.path.join(os.environ['AZURE_ML_OUTPUT_files'], 'scores.csv'), 'w').write(str(numbers[0]))";
    create(&home, "p", body, "");
    assert_contains(home.expect("p", "Failed"), &["scores.csv"]);
    assert_eq!(
        home.output_file("p_score", "files/scores.mini-batch-19.csv"),
        "39"
    );
}

#[test]
fn a_subprocess_that_is_killed_for_memory_fails_the_step_although_the_script_goes_on() {
    let home = TestHome::new();
    home.cluster("c", 2);
    let hungry = "python3 -c 'import time; rows = bytes([1]) * 400_000_000; time.sleep(999)'";
    create(
        &home,
        "p",
        &format!("os.system(\"{hungry}\")"),
        "resources: {memory: 200m}",
    );
    assert_contains(home.expect("p", "Failed"), &["memory"]);
}
