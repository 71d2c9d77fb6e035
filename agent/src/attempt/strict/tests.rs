use std::{path::PathBuf, process::Command};

use super::*;

/// The shells that this machine has. Each but the last can say which line failed.
fn shells() -> Vec<Vec<String>> {
    let busybox = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../.tools/bin/busybox");
    let mut shells = vec![vec!["bash".into()]];
    if busybox.exists() {
        shells.push(vec![busybox.display().to_string(), "sh".into()]);
    }
    shells.push(vec!["sh".into()]);
    shells
}

/// Returns the exit code, the output and the sentence on the line that failed.
fn run(shell: &[String], script: &str) -> (i32, String, String) {
    let root = tempfile::Builder::new()
        .prefix("it's a job ")
        .tempdir()
        .unwrap();
    let folder = Folder {
        root: root.path().into(),
        shared: root.path().into(),
        ..Folder::default()
    };
    fs::create_dir_all(folder.working_folder()).unwrap();
    let script = prepare(&folder, script.into(), &folder.job()).unwrap();
    let mut command = Command::new(&shell[0]);
    let output = command
        .args(&shell[1..])
        .arg("-c")
        .arg(script)
        .current_dir(folder.working_folder())
        .output()
        .unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    (
        output.status.code().unwrap(),
        printed,
        failed_line(&folder).unwrap_or_default(),
    )
}

#[test]
fn a_failure_ends_the_command_with_its_code_and_its_line() {
    let scripts = [
        ("echo é\nFAIL\necho done", 2),
        ("echo é; FAIL; echo done", 1),
        ("echo é\nFAIL | tee log", 2),
        ("echo é\nA=1 FAIL 2>&1 |\n  cat | cat >log\necho done", 2),
        ("echo é\ntrue | FAIL | cat\necho done", 2),
        ("echo é\n{ FAIL; echo done; } | cat\necho done", 2),
        (
            "echo é\nfor seed in 1 2; do\n  FAIL | cat\n  echo done\ndone",
            3,
        ),
        ("echo é\nfor seed in 1 2; do FAIL; done | cat\necho done", 2),
        ("echo é\ncd . && FAIL && echo trained\necho done", 2),
        ("echo é\ncd . && FAIL | cat && echo trained\necho done", 2),
        ("echo é\nFAIL <<END | cat\na | b\nEND\necho done", 2),
        ("echo é\nif true; then FAIL | cat; fi\necho done", 2),
        ("echo é\ncase a in a | b) FAIL | cat ;; esac\necho done", 2),
        ("echo é\ntrue &\nFAIL &\nwait\necho done", 3),
        ("echo é\nFAIL | true # a comment\necho done", 2),
        ("echo é\nFAIL | head -n 1\necho done", 2),
        ("echo é\nFAIL | cat", 2),
        ("echo é\nFAIL | cat - <<END >log\na | b\nEND\necho done", 2),
        ("echo é\nFAIL 2>/dev/null && echo trained\necho done", 2),
        ("echo é\ntest -d . && FAIL && echo trained\necho done", 2),
        (
            "echo é\nfor code in 3 0; do sh -c \"exit $code\"; done && echo trained\necho done",
            2,
        ),
        (
            "echo é\nmain() { FAIL && echo trained; echo done; }; main && echo again",
            2,
        ),
        ("echo é\nmain() { FAIL | cat; echo done; }; main", 2),
        ("echo é\nFAIL & a=$!; true & wait $a $!\necho done", 2),
        ("echo é\nFAIL | cat &\ncd . && true &\nwait\necho done", 2),
        ("echo é\ncd . && FAIL && echo trained &\nwait\necho done", 2),
        (
            "echo é\n{ echo loss; FAIL; } | grep -v noise >log && echo trained\necho done",
            2,
        ),
        ("echo é # kill\nFAIL &\nwait\necho done", 2),
        (
            "echo é; trap 'kill $(jobs -p) || :' EXIT\nFAIL | cat &\nwait\necho done",
            2,
        ),
        ("echo é\nscore=\"$(FAIL | tail -n 1)\"\necho done", 2),
        ("echo é\n{ trap : EXIT; FAIL; } | cat\necho done", 2),
        ("echo é\nFAIL\ntrue\necho done", 2),
        ("echo é\nfalse | cat || true\nFAIL\necho done", 3),
        (
            &format!(
                "echo é\nFAIL {} | cat\necho done",
                "--do_train --do_eval ".repeat(20)
            ),
            2,
        ),
    ];
    let all = shells();
    for (script, line) in scripts {
        let script = script.replace("FAIL", "sh -c 'exit 3'");
        for shell in &all {
            let (code, printed, sentence) = run(shell, &script);
            assert_eq!(
                (code, printed.as_str()),
                (3, "é\n"),
                "{shell:?} on {script}"
            );
            let names_line = sentence.starts_with(&format!("Line {line} failed: `"))
                && sentence.contains("`set +e`");
            // BusyBox does not see into functions, of which `wait` is made one.
            let is_in_function = script.contains("main()") || script.contains("wait $a");
            let may_be_silent = Some(shell) == all.last() || (shell[0] != "bash" && is_in_function);
            assert!(
                names_line || (sentence.is_empty() && may_be_silent),
                "{shell:?} on {script}: {sentence}"
            );
        }
    }
}

#[test]
fn what_a_script_expects_or_allows_is_no_failure() {
    let scripts = [
        "yes | head -n 1 >/dev/null\necho done",
        "while true; do echo y; done | head -n 1 >/dev/null\necho done",
        "if yes | grep -q y; then echo done; fi",
        "word=$(yes done | head -n 1)\necho $word",
        "false; true\nfalse | cat; :\ntrue && false; true\necho done",
        "false | cat || true\nfalse || true\n! true\necho done",
        "[ -f missing ] && echo found\ngrep -q x /dev/null && echo found\necho done",
        "no-such-program >/dev/null 2>&1 && echo gpu\necho done",
        "has() { false 2>&1 | grep -q x; }\nif has; then echo found; fi\necho done",
        "set +e\nfalse\nfalse | cat\nfalse && true\nfalse &\nwait\necho done",
        "sleep 100 &\nkill $!\nwait\necho done",
        "false &\nwait $! || echo done",
        "cat <<END | cat\ndone\nEND",
        "touch ../stopping\nfalse | cat\necho done",
        "(trap '' PIPE; while echo y; do :; done; exit 1) | head -n 1 >/dev/null\necho done",
        "info() { false | cat; }\ninfo || true\nif info; then echo found; fi\necho done",
        "false | sleep 100 &\nkill $!\nwait\necho done",
        "test -f missing && false && false\necho done",
        "for try in 1 2; do sh -c \"exit $((2 - try))\" && break; done\necho done",
        "DEBUG=false\n$DEBUG && echo debug\nis_first() { [ 1 = 0 ]; }\nis_first && echo first\necho done",
        "last=$(ls missing 2>/dev/null | tail -n 1)\ncount=$(echo a | grep b | wc -l)\necho done",
        "set +e\nscore=$(false | cat) && echo done",
        "false || echo \"$?\" | sed s/1/done/",
        "IFS=,\n(echo a | cat) | cat >log\necho done",
    ];
    for shell in shells() {
        for script in scripts {
            assert_eq!(
                run(&shell, script),
                (0, "done\n".into(), String::new()),
                "{shell:?} on {script}"
            );
        }
    }
}

#[test]
fn a_script_that_handles_a_pipes_failure_sees_that_of_any_stage() {
    let scripts = [
        "FAIL | cat || exit $?\necho done",
        "if ! FAIL | cat; then exit 3; fi\necho done",
    ];
    for shell in shells() {
        for script in scripts.map(|script| script.replace("FAIL", "sh -c 'exit 3'")) {
            assert_eq!(
                run(&shell, &script),
                (3, String::new(), String::new()),
                "{shell:?} on {script}"
            );
        }
    }
}

#[test]
fn bash_still_gives_each_stages_status_and_goes_on_once_it_is_being_stopped() {
    let bash = ["bash".to_owned()];
    assert_eq!(
        run(&bash, "set +e\n(exit 4) | cat\necho ${PIPESTATUS[*]}").1,
        "4 0\n"
    );
    assert_eq!(
        run(&bash, "touch ../stopping\nfalse\necho saved").1,
        "saved\n"
    );
    assert_eq!(
        run(
            &bash,
            "(( 0 )) && echo no\n[[ a = b ]] && echo no\necho a > >(cat | cat) | cat"
        )
        .1,
        "a\n"
    );
    assert_eq!(
        run(&bash, "true a && echo $_\ntrue b; echo $_ | cat").1,
        "a\nb\n"
    );
    assert_eq!(
        run(
            &bash,
            "f() { true && echo a | cat; }\nexport -f f\nbash -c f"
        )
        .1,
        "a\n"
    );
    let trace = run(&bash, "exec 2>&1; set -x\ntrue && true | true &\nwait").1;
    assert_eq!(
        trace
            .lines()
            .filter(|line| !line.ends_with("true"))
            .collect::<Vec<_>>(),
        ["+ _runyard_wait"]
    );
    assert_eq!(
        run(&bash, "echo false >other\nsource other\necho done").2,
        ""
    );
    assert_eq!(run(&bash, "time (exit 4) | cat\necho done").0, 4);
    assert_eq!(
        run(&bash, "echo a\nexit 5\n"),
        (5, "a\n".into(), String::new())
    );
}

#[test]
fn one_plain_command_is_left_as_it_is_and_one_that_is_nested_too_deep_is_not_parsed() {
    for script in [
        "python train.py --rate 0.1",
        "cd src && python train.py >log 2>&1 || echo failed\n",
    ] {
        assert_eq!(rewrite::add_checks(script), None);
    }
    for deep in [
        "(".repeat(100_000),
        "if :; then ".repeat(10_000),
        "$(".repeat(50_000),
    ] {
        assert!(
            rewrite::add_checks(&deep)
                .unwrap()
                .ends_with(&format!("set -o pipefail; fi; {deep}"))
        );
    }
}
