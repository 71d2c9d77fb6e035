//! Peak memory for very large things, beside that for a tenth of the size. Every result is checked too.
//!
//! Usage: cargo bench --bench sizes [-- --divide N] [--only WORD] [--store sqlite|postgres]
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

use std::{
    fs,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use runyard_client::{Connection, Target};
use runyard_proto::{
    CancelRunRequest, CommandJob, JobEnvironment, JobSpec, SubmitRunRequest, job_spec,
};
use support::{
    TestHome, children,
    components::ON_HOST,
    option,
    services::{Minio, Postgres},
    stdout, text,
};

/// At full size, one step takes minutes.
const WAIT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1800);

const GB: u64 = 1_000_000_000;
const ON_POOL: &str = "compute: pool";

/// Returns the command line's peak, in KiB.
type Case = fn(&TestHome, u64) -> u64;

const CASES: [(&str, u64, Case); 6] = [
    ("bytes of log", 10 * GB, log),
    ("bytes of data", 10 * GB, data),
    ("bytes in one line", GB, line),
    ("bytes of error", GB, error),
    ("files", 100_000, files),
    ("runs listed", 100_000, runs),
];

fn main() {
    let divisor = option("--divide", 1);
    let only = option("--only", String::new());
    let store = option("--store", "sqlite".to_owned());
    println!("Peak MiB on {store}, at a tenth of the size and then at the size.");
    println!(
        "{:32} {:>22} {:>22} {:>22} {:>8}",
        "", "scheduler", "agent", "command line", "seconds"
    );

    for (name, size, case) in CASES.into_iter().filter(|(name, ..)| name.contains(&only)) {
        let size = size / divisor;
        let (small, _) = measure(case, size / 10, store == "postgres");
        let (large, seconds) = measure(case, size, store == "postgres");

        let columns: String = small
            .into_iter()
            .zip(large)
            .map(|(small, large)| column(small, large))
            .collect();
        let work = format!("{size} {name}");
        println!("{work:32}{columns} {seconds:8.0}");
    }
}

fn column(small_kib: u64, large_kib: u64) -> String {
    let small = small_kib as f64 / 1024.0;
    let large = large_kib as f64 / 1024.0;
    let figures = format!("{small:.0}, {large:.0} ({:.2}x)", large / small);
    format!(" {figures:>22}")
}

/// Returns the peaks of the scheduler, the agent and the command line, and the seconds taken.
fn measure(case: Case, size: u64, on_postgres: bool) -> ([u64; 3], f64) {
    let services = on_postgres.then(|| (Postgres::start(), Minio::start()));
    let storage = services.as_ref().map(|(postgres, minio)| {
        format!("store = '{}'\nblobs = '{}'", postgres.url(), minio.url())
    });
    let home = TestHome::with_config(&format!(
        "max_calls_per_second = 1000000\n{}",
        storage.unwrap_or_default()
    ));
    let server = home.serve("127.0.0.1:0");
    let agent = home.attach("a", &home.pool());
    let began = Instant::now();
    let client = case(&home, size);
    let peaks = [
        peak(server.process.0.id()),
        peak(agent.process.0.id()),
        client,
    ];
    (peaks, began.elapsed().as_secs_f64())
}

fn peak(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    status
        .lines()
        .find_map(|line| {
            line.strip_prefix("VmHWM:")?
                .trim()
                .strip_suffix(" kB")?
                .parse()
                .ok()
        })
        .unwrap_or(0)
}

fn shell(home: &TestHome, script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]).current_dir(home.path(""));
    command
}

/// Runs a command of Runyard's into a shell's. Returns what that prints, and the first one's peak.
fn piped(home: &TestHome, arguments: &str, into: &str) -> (String, u64) {
    let mut client = home
        .command(arguments)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let reader = shell(home, into)
        .stdin(client.stdout.take().unwrap())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut client_peak = 0;
    while client.try_wait().unwrap().is_none() {
        client_peak = client_peak.max(peak(client.id()));
        std::thread::sleep(Duration::from_millis(2));
    }
    (
        text(&reader.wait_with_output().unwrap().stdout),
        client_peak,
    )
}

fn stream(home: &TestHome, command: &str, rest: &str, into: &str) -> (String, u64) {
    let file = home.job(command, &format!("{ON_HOST}\n{ON_POOL}\n{rest}"));
    piped(
        home,
        &format!("job create --stream -n large -f {file}"),
        into,
    )
}

/// What `command` prints must be both followed and stored as it is.
fn printed(home: &TestHome, command: &str) -> u64 {
    let expected = stdout(&mut shell(home, &format!("({command}) 2>&1 | cksum")));
    let (followed, following_peak) = stream(home, command, "", "cksum");
    let (stored, reading_peak) = piped(home, "job logs -n large", "cksum");
    assert_eq!(followed, expected);
    assert_eq!(stored, expected);
    following_peak.max(reading_peak)
}

/// No part of it repeats, so none can be stored once.
fn numbers(bytes: u64) -> String {
    format!("seq {bytes} | head -c {bytes}")
}

fn log(home: &TestHome, bytes: u64) -> u64 {
    printed(home, &numbers(bytes))
}

fn line(home: &TestHome, bytes: u64) -> u64 {
    let whole = printed(home, &format!("{} | tr '\\n' ' '", numbers(bytes)));
    let (length, tail) = piped(home, "job logs -n large --tail 1", "wc -c");
    assert_eq!(length.trim(), bytes.to_string());
    whole.max(tail)
}

fn error(home: &TestHome, bytes: u64) -> u64 {
    let client_peak = printed(
        home,
        &format!("{} | tr '\\n' ' ' >&2; exit 1", numbers(bytes)),
    );
    let reason = home.expect("large", "Failed");
    assert!(reason.contains("Its last line was"), "{reason}");
    assert!(reason.len() < 1000, "{reason}");
    client_peak
}

fn data(home: &TestHome, bytes: u64) -> u64 {
    let expected = stdout(&mut shell(
        home,
        &format!("{} | tee data | cksum", numbers(bytes)),
    ));
    let (seen, client_peak) = stream(
        home,
        "cksum <'${{inputs.data}}'",
        "inputs: {data: {type: uri_file, path: data}}",
        "cat",
    );
    assert_eq!(seen, expected);
    client_peak
}

/// Up as an input, back as other content, listed, and downloaded.
fn files(home: &TestHome, count: u64) -> u64 {
    stdout(&mut shell(
        home,
        &format!("mkdir data && seq {count} | split -l 1 -a 6 - data/"),
    ));
    let command = format!(
        "ls '${{{{inputs.data}}}}' | wc -l; seq -f 'out %g' {count} | split -l 1 -a 6 - outputs/"
    );
    let (seen, running) = stream(
        home,
        &command,
        "inputs: {data: {type: uri_folder, path: data}}",
        "cat",
    );
    let (listed, listing) = piped(home, "job files -n large -o tsv", "grep -c ^outputs/");
    let (_, downloading) = piped(home, "job download -n large -p got", "cat");
    let downloaded = children(home.path("got/artifacts/outputs"))
        .count()
        .to_string();
    assert_eq!(seen.trim(), count.to_string());
    assert_eq!(listed.trim(), count.to_string());
    assert_eq!(downloaded, count.to_string());
    running.max(listing).max(downloading)
}

fn runs(home: &TestHome, count: u64) -> u64 {
    home.ok("compute create --name empty --type attached --set allow_host_environment=true");
    let addresses = vec![home.json("server status")["url"].as_str().unwrap().into()];
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let target = Target {
            addresses,
            ..Target::default()
        };
        let connection = Connection::new(&target, &home.read("home/token")).unwrap();
        let submit_and_cancel = async |number| {
            let environment = Some(JobEnvironment {
                host: true,
                ..JobEnvironment::default()
            });
            let command = CommandJob {
                command: format!("echo {number}"),
                environment,
                ..CommandJob::default()
            };
            let job = JobSpec {
                compute: "empty".into(),
                r#type: Some(job_spec::Type::Command(command)),
                ..JobSpec::default()
            };
            let submit = SubmitRunRequest {
                job: Some(job),
                ..SubmitRunRequest::default()
            };
            let run = connection.runs().submit_run(submit).await.unwrap();

            let cancel = CancelRunRequest {
                name: run.into_inner().name,
                ..CancelRunRequest::default()
            };
            connection.runs().cancel_run(cancel).await.unwrap();
        };
        stream::iter(0..count)
            .for_each_concurrent(64, submit_and_cancel)
            .await;
    });
    let (listed, client_peak) = piped(
        home,
        "job list --all-results",
        r#"grep '^    "command"' | sort -u | wc -l"#,
    );
    assert_eq!(listed.trim(), count.to_string());
    client_peak
}
