//! Logs are live, whole, and byte for byte.

use std::{fs::File, process::Stdio, thread};

use runyard_needs::needs;
use rustix::pty;

use crate::support::{
    Collected, GATE, Owned, TestHome, assert_contains,
    components::{IN_CONTAINER, ON_HOST, SecondDocker},
    text, wait_until,
};

#[test]
fn python_lines_show_without_flushing_and_runyards_own_words_are_apart() {
    let home = TestHome::new();
    let script = "import os, time\nfor line in 'one', 'two':\n  print(line)\n  while not os.path.exists('go'): time.sleep(0.05)\n  os.remove('go')";
    let follower = home.start(&format!(
        "job create --stream -f {}",
        home.job(&format!("python3 -c \"{script}\""), ON_HOST)
    ));
    for line in ["one\n", "two\n"] {
        follower.stdout.wait_for(line);
        home.open_gates();
    }
    let output = follower.finish();
    assert_eq!(text(&output.stdout), "one\ntwo\n");
    assert_eq!(output.status.code(), Some(0));
    assert_contains(text(&output.stderr), &["Queued", "Running", "Completed"]);
}

#[needs(docker)]
#[test]
fn each_of_200_logs_is_whole_before_its_run_is_final() {
    let home = TestHome::new();
    let job = format!("{IN_CONTAINER}\nresources: {{cpu: 0.5}}");
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                for _ in 0..25 {
                    assert_eq!(home.complete("echo hi", &job), "hi\n");
                }
            });
        }
    });
    assert_eq!(home.list("job list").len(), 50);
    assert_eq!(home.list("job list --all-results").len(), 200);
    home.assert_nothing_is_left();
}

#[needs(docker, dockerd, root)]
#[test]
fn the_engines_log_driver_does_not_matter() {
    let expected: String = (1..=20_000).map(|line| format!("{line}\n")).collect();
    for settings in [
        &["--log-driver=none"][..],
        &[
            "--log-driver=json-file",
            "--log-opt=max-size=1k",
            "--log-opt=max-file=1",
        ],
    ] {
        let engine = SecondDocker::start(settings);
        let home = TestHome::new().with_variable("DOCKER_HOST", &engine.host);
        assert!(home.complete("seq 20000", IN_CONTAINER) == expected);
        home.assert_nothing_is_left();
    }
}

#[needs(docker)]
#[test]
fn bytes_that_are_not_text_and_a_split_character_arrive_unchanged() {
    let home = TestHome::new();
    let expected = b"a\x80b\n\xc3\xa9\nerror\n\0\r\nno newline";
    for environment in [IN_CONTAINER, ON_HOST] {
        let name = home.submit(
            &format!(
                r"printf 'a\200b\n\303'; {GATE}; printf '\251\n'; echo error >/dev/stderr; printf '\0\r\nno newline'"
            ),
            environment,
        );
        let follower = home.start(&format!("job logs --follow -n {name}"));
        wait_until("the character's first byte", || {
            follower.stdout.so_far() == expected[..5]
        });
        home.open_gates();
        assert_eq!(follower.finish().stdout, expected);
        assert_eq!(home.output(&format!("job logs -n {name}")).stdout, expected);
        assert_eq!(
            home.output(&format!("job logs --tail 1 -n {name}")).stdout,
            b"no newline"
        );
    }
}

#[test]
fn runs_that_share_the_screen_show_a_split_character_whole() {
    let home = TestHome::new();
    let split = home.job(
        &format!(r"printf 'caf\303'; {GATE}; printf '\251\n'"),
        &format!("{ON_HOST}\nname: split"),
    );
    let follower = home.start(&format!(
        "run {split} {}",
        home.job("echo other", &format!("{ON_HOST}\nname: whole"))
    ));
    follower.stderr.wait_for("whole | other\n");
    home.wait_for_log("split", "caf");
    home.open_gates();
    assert_contains(text(&follower.finish().stderr), &["split | café\n"]);
}

#[needs(docker)]
#[test]
fn ten_thousand_updates_redraw_one_line_of_a_terminal_live() {
    let home = TestHome::new();
    let updates =
        |range: &str| format!(r"for i in $(seq {range}); do printf '\rstep %s.' $i; done");
    let job = home.job(
        &format!("{}; {GATE}; {}", updates("1 5000"), updates("5001 10000")),
        IN_CONTAINER,
    );

    let master =
        pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC)
            .unwrap();
    pty::unlockpt(&master).unwrap();
    let terminal = File::options()
        .read(true)
        .write(true)
        .open(pty::ptsname(&master, Vec::new()).unwrap().to_str().unwrap())
        .unwrap();
    let mut follower = Owned(
        home.command(&format!("run {job}"))
            .stdout(terminal.try_clone().unwrap())
            .stderr(terminal)
            .spawn()
            .unwrap(),
    );
    let written = Collected::from(File::from(master));
    let progress_lines = |bytes: &[u8]| {
        let mut screen = vt100::Parser::new(50, 200, 0);
        screen.process(bytes);
        screen
            .screen()
            .contents()
            .lines()
            .filter(|line| line.contains("step "))
            .map(String::from)
            .collect::<Vec<_>>()
    };

    written.wait_for("step 5000.");
    assert_eq!(progress_lines(&written.so_far()), ["step 5000."]);
    home.open_gates();
    assert!(follower.wait().success());
    let written = written.finish();
    assert_eq!(progress_lines(&written), ["step 10000."]);
    assert_contains(text(&written), &["Completed", "user_logs/std_log.txt"]);
}

#[test]
fn a_follower_that_never_reads_holds_up_nobody_and_costs_no_memory() {
    const LOG_BYTES: usize = 400 << 20;
    let home = TestHome::new();
    let name = home.submit(
        &format!("echo up; {GATE}; head -c {LOG_BYTES} /dev/zero"),
        ON_HOST,
    );
    let mut stalled = Owned(
        home.command(&format!("job logs --follow -n {name}"))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    std::io::Read::read_exact(stalled.0.stdout.as_mut().unwrap(), &mut [0; 3]).unwrap();
    let reader = home.start(&format!("job stream -n {name}"));
    home.open_gates();
    assert_eq!(reader.finish().stdout.len(), LOG_BYTES + 3);

    for (pid, command) in home.processes() {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let (_, peak) = status.split_once("VmHWM:").unwrap();
        let peak_kib: usize = peak.split_whitespace().next().unwrap().parse().unwrap();
        assert!(
            peak_kib << 10 < LOG_BYTES / 2,
            "{command} held the log in memory: {peak_kib} KiB"
        );
    }
    assert_eq!(
        Collected::from(stalled.0.stdout.take().unwrap())
            .finish()
            .len(),
        LOG_BYTES,
        "it was only waiting"
    );
}
