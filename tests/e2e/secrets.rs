//! Secrets reach the jobs and builds that may have them, and nothing else.

use std::fs;

use runyard_needs::needs;

use crate::support::{
    GATE, TestHome, assert_contains, components::IMAGE, stdout, text, web::Recorder,
};

const VALUE: &str = "hunter2-$(id)'x";
const USES_IT: &str =
    "environment: host\ncompute: shared\nenvironment_variables: {KEY: 'a ${{secrets.KEY}}'}";

fn assert_is_in_no_record(home: &TestHome, runs: &[&str]) {
    let shown: String = runs
        .iter()
        .map(|run| home.ok(&format!("job show -n {run}")))
        .collect();
    let listed = shown
        + &home.ok("secret list")
        + &home.ok("audit")
        + &home.read("home/server.log")
        + &home.read("home/agents.log");
    assert!(!listed.contains("hunter2"), "{listed}");
}

#[test]
fn its_owner_says_who_may_use_a_secret_up_to_the_moment_that_a_run_starts() {
    let home = TestHome::new().with_variable("RUNYARD_LOG", "trace");
    home.ok("compute create -n shared --max-instances 1 --set allow_host_environment=true");
    let ana = home.user("ana", "");
    let ben = home.user("ben", "");
    let refusal = |own: &TestHome, command: &str, code| {
        own.refused(
            &format!("job create -f {}", own.job(command, USES_IT)),
            code,
        )
    };

    assert_contains(
        refusal(&ana, "true", 1),
        &["there is no secret named KEY", "runyard secret set"],
    );
    ana.piped("secret set -n KEY", &format!("\u{feff}{VALUE}\r\n"));
    assert_contains(
        refusal(&ana, "echo ${{secrets.KEY}}", 2),
        &["cannot stand in the command", "environment_variables"],
    );
    assert_contains(
        refusal(&ben, "true", 1),
        &["ben may not use the secret KEY", "secret share"],
    );
    assert_contains(refusal(&home, "true", 1), &["may not use"]);
    assert_contains(
        home.refused("secret share -n KEY --with *", 1),
        &["only its owner"],
    );

    ben.write("e.yml", "name: e\nimage: localhost/none\nsecrets: [KEY]");
    assert_contains(
        ben.refused("environment create -f e.yml", 1),
        &["ben may not use the secret KEY"],
    );
    assert_contains(
        ana.refused("secret unshare -n KEY --with ben", 1),
        &["not shared with ben"],
    );

    ana.ok("secret share -n KEY --with ben");
    let holding = ben.submit(
        &format!("echo up; {GATE}; printf %s \"$KEY\" | wc -c"),
        USES_IT,
    );
    let waiting = ben.submit("true", USES_IT);
    ben.wait_for_log(&holding, "up");
    ana.ok("secret unshare -n KEY --with ben");
    home.open_gates();
    assert_contains(
        ben.expect(&waiting, "Failed"),
        &["ben may not use the secret KEY"],
    );
    assert_eq!(ben.logs(&holding), format!("up\n{}\n", VALUE.len() + 2));
    home.assert_attempts_are_gone();
    assert_eq!(home.files_with("home", "hunter2"), "");

    let careless = ana.submit("echo \"$KEY\"; exit 1", USES_IT);
    assert_contains(ana.expect(&careless, "Failed"), &["a ****"]);
    assert_eq!(ana.logs(&careless), "a ****\n");
    assert_is_in_no_record(&home, &[&holding, &waiting, &careless]);
    home.piped("secret set -n KEY", "replaced");
    assert_eq!(
        ana.complete("echo $KEY | tr a-z A-Z", USES_IT),
        "A REPLACED\n"
    );
}

#[test]
fn steps_and_trials_get_secrets_and_a_backup_has_their_key() {
    let home = TestHome::new();
    let restored = TestHome::new();
    home.piped("secret set -n KEY", "hunter2");
    home.ok("server backup saved");
    stdout(restored.command("server restore").arg(home.path("saved")));
    restored.ok("server resume");
    let step = "{command: '[ ${#K} = 7 ]', environment: host, environment_variables: {K: '${{secrets.KEY}}'}}";
    let sweep = "type: sweep, sampling_algorithm: grid, search_space: {x: {type: choice, values: [1]}}, \
                 objective: {goal: maximize, primary_metric: m}, limits: {max_total_trials: 1}";
    restored.write(
        "p.yml",
        format!("type: pipeline\njobs: {{step: {step}, search: {{{sweep}, trial: {step}}}}}"),
    );
    restored.ok("job create -f p.yml --stream");

    fs::remove_file(restored.path("home/secret.key")).unwrap();
    assert_contains(
        restored.refused("job create -f p.yml", 1),
        &["lacks the secret.key"],
    );
    assert_contains(
        text(&restored.try_piped("secret set -n OTHER", "x").stderr),
        &["lacks the secret.key"],
    );
    restored.ok("secret delete -n KEY");
    restored.piped("secret set -n OTHER", "x");
}

#[needs(docker)]
#[test]
fn a_dockerfile_gets_a_secret_which_is_in_no_image_and_no_log() {
    let home = TestHome::new();
    home.piped("secret set -n KEY", VALUE);
    home.write(
        "image/Dockerfile",
        format!("FROM {IMAGE}\nRUN echo \"got $KEY\"; printf %s \"$KEY\" | wc -c >/length"),
    );
    assert_eq!(
        home.complete(
            "cat /length; echo \"[$KEY]\"",
            "environment: {build: {path: image}, secrets: [KEY]}"
        ),
        format!("{}\n[]\n", VALUE.len())
    );

    let build = home.builds().remove(0);
    assert_contains(home.logs(&build), &["got ****"]);

    // An image that has no files cannot be saved.
    let save = |image: &&String| {
        home.docker(&["save", image, "-o"])
            .arg(home.path(image))
            .output()
            .unwrap()
            .status
            .success()
    };
    assert!(home.owned("images").iter().filter(save).count() >= 2);
    home.assert_attempts_are_gone();
    assert_eq!(home.files_with("", "hunter2"), "");
}

#[test]
fn pip_gets_a_secret_which_is_not_in_the_builds_log() {
    let home = TestHome::new().without_docker().without_micromamba();
    let index = Recorder::answering(200);
    home.piped("secret set -n KEY", "hunter2");
    let pip = format!(
        "['--no-index', '--find-links http://{}/${{KEY}}/', private-package]",
        index.address
    );
    let name = home.submit(
        "true",
        &format!("environment: {{secrets: [KEY], conda_file: {{dependencies: [python, {{pip: {pip}}}]}}}}"),
    );
    assert_contains(home.expect(&name, "Failed"), &["private-package"]);
    assert!(index.received()[0].head.starts_with("GET /hunter2/ "));

    let build = home.builds().remove(0);
    assert_contains(home.logs(&build), &["/****/"]);
    assert!(!home.logs(&build).contains("hunter2"));
    assert_is_in_no_record(&home, &[&name, &build]);
}

#[test]
fn a_firing_that_was_refused_cannot_be_repeated_past_the_checks() {
    let home = TestHome::new();
    let ana = home.user("ana", "");
    let ben = home.user("ben", "");
    ana.piped("secret set -n KEY", "x");
    ana.ok("secret share -n KEY --with ben");
    ben.ok("environment create -n e --image localhost/none");
    let start = jiff::Timestamp::now().round(jiff::Unit::Second).unwrap()
        + jiff::SignedDuration::from_secs(8);
    let job = "{command: 'true', environment: 'azureml:e@latest', environment_variables: {K: '${{secrets.KEY}}'}}";
    ben.write("s.yml", format!("name: s\ntrigger: {{type: recurrence, frequency: minute, interval: 1, start_time: '{start}'}}\ncreate_job: {job}"));
    ben.ok("schedule create -f s.yml");
    ana.ok("secret unshare -n KEY --with ben");
    let refused = crate::support::wait_for("the refusal", || {
        ben.list("job list").into_iter().find(|run| {
            run["reason"]
                .as_str()
                .unwrap()
                .contains("could not be submitted")
        })
    });
    ana.ok("secret share -n KEY --with ben");
    assert_contains(
        ben.refused(
            &format!("job rerun -n {}", refused["name"].as_str().unwrap()),
            1,
        ),
        &["schedule trigger"],
    );
}
