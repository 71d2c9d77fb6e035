//! Code and data in, and results out.

use std::{fs, os::unix::fs::PermissionsExt};

use runyard_needs::needs;

use crate::support::{
    GATE, TestHome, assert_contains,
    components::{IN_CONTAINER, ON_HOST},
    stdout, wait_until,
};

#[needs(docker)]
#[test]
fn code_and_inputs_go_in_and_outputs_come_out_even_on_failure() {
    let home = TestHome::new();
    let script = r#"#!/bin/sh
        ls -A | grep -v '^logs$' | xargs; basename "$1"; cat "$1" "$AZURE_ML_INPUT_FOLDER/deep/b.txt"
        echo "$GREETING $AZUREML_PARAMETER_rate $AZUREML_RUN_ID"
        echo changed >>helper.txt; mkdir outputs/sub; cp helper.txt 'outputs/sub/é 1.txt'; echo logged >logs/train.log
        echo weights >"$2/model.bin"; echo single >"$3"
        ln -s "$PWD/outputs/sub/é 1.txt" outputs/latest
        exit 4"#;
    for (path, content) in [
        ("src/run.sh", script),
        ("src/helper.txt", ""),
        ("src/.git/HEAD", ""),
        ("src/.amlignore", "*.tmp"),
        ("src/x.tmp", ""),
    ] {
        home.write(path, content);
    }

    fs::set_permissions(home.path("src/run.sh"), fs::Permissions::from_mode(0o755)).unwrap();
    home.write("my data.csv", "a\n");
    home.write("folder/deep/b.txt", "b\n");
    home.ok("data create -n tree --path folder");
    let rest = "code: src
inputs: {file: {type: uri_file, path: my data.csv}, folder: {path: 'azureml:tree:1'}, rate: 0.10}
outputs: {model: , note: {type: uri_file}}
environment_variables: {GREETING: yes}";

    for environment in [IN_CONTAINER, ON_HOST] {
        let name = home.submit(
            "./run.sh ${{inputs.file}} ${{outputs.model}} ${{outputs.note}}",
            &format!("{environment}\n{rest}"),
        );
        assert_contains(home.expect(&name, "Failed"), &["code 4"]);
        assert_eq!(
            home.logs(&name),
            format!(".amlignore helper.txt outputs run.sh\nmy data.csv\na\nb\nTrue 0.10 {name}\n")
        );
        home.ok(&format!(
            "job download -n {name} --all --download-path {name}"
        ));
        for (path, content) in [
            ("artifacts/outputs/sub/é 1.txt", "changed\n"),
            ("artifacts/outputs/latest", "changed\n"),
            ("artifacts/logs/train.log", "logged\n"),
            ("artifacts/user_logs/std_log.txt", &home.logs(&name)),
            ("named-outputs/model/model.bin", "weights\n"),
            ("named-outputs/note/note", "single\n"),
        ] {
            assert_eq!(home.read(&format!("{name}/{path}")), content);
        }
        assert_eq!(
            home.read(&format!("{name}/workdir/helper.txt")),
            "changed\n"
        );
        assert_eq!(home.file_paths(&name).len(), 7);
    }
    home.assert_nothing_is_left();
}

#[needs(docker)]
#[test]
fn a_job_cannot_change_an_input_for_the_next() {
    let home = TestHome::new();
    home.write("data.txt", "original\n");
    for environment in [IN_CONTAINER, ON_HOST, IN_CONTAINER] {
        let command = "cat ${{inputs.data}}; (chmod u+w ${{inputs.data}} && echo tampered >${{inputs.data}}) 2>/dev/null || true";
        assert_eq!(
            home.complete(
                command,
                &format!("{environment}\ninputs: {{data: {{type: uri_file, path: data.txt}}}}")
            ),
            "original\n"
        );
    }
}

#[test]
fn the_logs_folder_is_uploaded_while_the_job_runs() {
    let home = TestHome::new();
    let name = home.submit(
        &format!("echo early >logs/events; {GATE}; echo late >>logs/events"),
        ON_HOST,
    );
    wait_until("the file", || {
        home.file_paths(&name).contains(&"logs/events".into())
    });
    home.open_gates();
    home.expect(&name, "Completed");
    home.ok(&format!("job download -n {name}"));
    assert_eq!(home.read("artifacts/logs/events"), "early\nlate\n");
}

#[needs(docker)]
#[test]
fn an_input_is_text_in_quotes_and_plain_words_without() {
    let home = TestHome::new();
    let value = r#"it's a "b" $HOME; echo x"#;
    let command =
        r#"printf '<%s>' "${{inputs.v}}" '${{inputs.v}}'; echo; printf '<%s>' ${{inputs.v}}"#;
    for environment in [IN_CONTAINER, ON_HOST] {
        let log = home.complete(command, &format!("{environment}\ninputs:\n  v: {value}"));
        assert_eq!(
            log,
            format!("<{value}><{value}>\n<it's><a><\"b\"><$HOME;><echo><x>")
        );
    }
}

#[needs(docker)]
#[test]
fn an_agent_that_is_not_root_uploads_and_removes_what_a_job_wrote_as_root() {
    let home = TestHome::with_config("max_attempts = 1").unprivileged();
    let write = "umask 077; mkdir -p outputs/private scratch/deep; id -u >outputs/private/uid; touch scratch/deep/x; chmod 0 outputs/private/uid; echo up";
    let finished = home.submit(write, IN_CONTAINER);
    home.expect(&finished, "Completed");

    // Killed, the shim has no chance to hand the files over.
    wait_until("the first container to go", || {
        home.owned("containers").is_empty()
    });
    let killed = home.submit(&format!("{write}; sleep 999"), IN_CONTAINER);
    home.wait_for_log(&killed, "up");
    stdout(&mut home.docker(&["kill", &home.owned("containers")[0]]));
    home.expect(&killed, "Failed");

    for name in [finished, killed] {
        home.ok(&format!("job download -n {name} --download-path {name}"));
        assert_eq!(
            home.read(&format!("{name}/artifacts/outputs/private/uid")),
            "0\n"
        );
    }
    home.assert_nothing_is_left();
}

#[test]
fn an_outputs_folder_that_links_elsewhere_keeps_what_is_there() {
    let home = TestHome::new();
    let run = home.submit(
        "mkdir results; rmdir outputs; ln -s results outputs; echo kept >outputs/model",
        ON_HOST,
    );
    home.expect(&run, "Completed");
    assert_eq!(home.artifact(&run, "outputs/model"), "kept\n");
}

#[test]
fn a_plain_process_cannot_change_the_input_of_one_that_runs_beside_it_and_inputs_are_newer_than_its_code()
 {
    let home = TestHome::new();
    home.write("data/table", "original\n");
    home.write("src/table", "stale\n");
    let rest =
        format!("{ON_HOST}\ncode: src\ninputs: {{data: {{path: data}}}}\nresources: {{cpu: 0.1}}");
    let reader = home.submit(
        &format!("echo up; {GATE}; cp -u \"${{{{inputs.data}}}}/table\" .; cat table"),
        &rest,
    );
    home.wait_for_log(&reader, "up");
    home.complete(
        "cd \"${{inputs.data}}\"; chmod u+w table; echo tampered >table",
        &rest,
    );
    home.open_gates();
    home.expect(&reader, "Completed");
    assert_eq!(home.logs(&reader), "up\noriginal\n");
}
