//! A result holds only what its run wrote, and the only copy of anything is neither deleted nor overwritten.

use std::fs;

use runyard_needs::needs;
use serde_json::json;

use crate::support::{
    GATE, TestHome, assert_contains, children,
    components::{IN_CONTAINER, ON_HOST},
    lines,
    proxy::Proxy,
    services::{Minio, PASSWORD},
    wait_until,
};

fn writing_to(path: &str, more: &str) -> String {
    format!("{ON_HOST}\noutputs: {{o: {{path: 'azureml://datastores/{path}', {more}}}}}")
}

/// Each file at the path, with its content.
fn read(home: &TestHome, path: &str) -> String {
    home.complete(
        "cd \"${{inputs.d}}\"; grep -r . | sort",
        &format!("{ON_HOST}\ninputs: {{d: {{path: '{path}'}}}}"),
    )
}

fn create_lake(home: &TestHome, port: u16) {
    let place = format!("name: lake\ntype: s3\nbucket: bucket\nendpoint: http://127.0.0.1:{port}");
    home.write(
        "lake.yml",
        format!("{place}\ncredentials: {{access_key_id: runyard, secret_access_key: {PASSWORD}}}"),
    );
    home.ok("datastore create -f lake.yml");
}

fn create_share(home: &TestHome) {
    fs::create_dir(home.path("share")).unwrap();
    home.write(
        "share.yml",
        format!(
            "name: share\ntype: folder\npath: {}",
            home.path("share").display()
        ),
    );
    home.ok("datastore create -f share.yml");
}

fn own_files(home: &TestHome, run: &str) -> Vec<String> {
    home.file_paths(run)
        .into_iter()
        .filter(|path| !path.contains("_logs/"))
        .collect()
}

#[needs(docker)]
#[test]
fn what_a_job_leaves_in_its_working_folder_is_kept_and_its_code_is_no_result() {
    let home = TestHome::new();
    for path in ["src/train.py", "src/notes", "src/outputs/model.pkl"] {
        home.write(path, "from the laptop");
    }
    for environment in [IN_CONTAINER, ON_HOST] {
        let command =
            "mkdir checkpoints; echo best >checkpoints/best.pt; echo more >>notes; exit 1";
        let run = home.submit(command, &format!("{environment}\ncode: src"));
        home.expect(&run, "Failed");
        assert_eq!(
            own_files(&home, &run),
            ["workdir/checkpoints/best.pt", "workdir/notes"]
        );
        home.ok(&format!("job download --all -n {run} -p {run}"));
        assert_eq!(
            home.read(&format!("{run}/workdir/checkpoints/best.pt")),
            "best\n"
        );
    }

    let large = home.submit(
        "seq 100000 >large; echo small >small",
        &format!("{ON_HOST}\nkeep_workdir: 1KB"),
    );
    home.expect(&large, "Completed");
    assert_eq!(own_files(&home, &large), ["workdir/small"]);
    assert_contains(
        home.show(&large)["warnings"].to_string(),
        &["large", "keep_workdir"],
    );
    assert_contains(home.files_with("home/cache/kept", "99999"), &["large"]);
}

#[test]
fn a_download_does_not_mix_two_runs() {
    let home = TestHome::new();
    for name in ["a", "b"] {
        home.ok(&format!(
            "job create --stream -n {name} -f {}",
            home.job(&format!("echo >outputs/{name}"), ON_HOST)
        ));
    }
    home.ok("job download -n a");
    assert_contains(home.refused("job download -n b", 1), &["--overwrite"]);
    assert!(home.path("artifacts/outputs/a").exists());
    assert!(!home.path("artifacts/outputs/b").exists());

    home.ok("job download -n b --overwrite");
    assert!(!home.path("artifacts/outputs/a").exists());
    assert!(home.path("artifacts/outputs/b").exists());
}

#[needs(minio)]
#[test]
fn an_output_replaces_an_earlier_runs_files_and_nobody_elses() {
    let home = TestHome::new();
    let minio = Minio::start();
    create_lake(&home, minio.port);
    create_share(&home);
    for store in ["workspaceblobstore", "lake", "share"] {
        let place = format!("{store}/paths/out");
        let write = |name: &str, more| {
            home.complete(
                &format!("echo {name} >\"${{{{outputs.o}}}}/{name}\""),
                &writing_to(&place, more),
            );
            read(&home, &format!("azureml://datastores/{place}"))
        };
        assert_eq!(write("a", ""), "a:a\n", "{store}");
        assert_eq!(write("b", ""), "b:b\n", "{store}");
        assert_contains(
            home.expect(&home.submit("true", &writing_to(&place, "")), "Failed"),
            &["wrote no file"],
        );
        assert_eq!(write("c", "if_exists: merge"), "b:b\nc:c\n", "{store}");
    }

    home.complete(
        "echo >${{outputs.o}}/w",
        &writing_to("workspaceblobstore/paths/runs/${{name}}", ""),
    );
    let over_runs = home.job(
        "echo >${{outputs.o}}/w",
        &writing_to("workspaceblobstore/paths/runs", ""),
    );
    assert_contains(
        home.refused(&format!("job create -f {over_runs}"), 1),
        &["would replace runs/", "if_exists"],
    );

    home.write("labels/precious", "by hand\n");
    home.ok("datastore upload -p labels -t labels");
    let over_labels = home.job(
        "echo >${{outputs.o}}/new",
        &writing_to("workspaceblobstore/paths/labels", ""),
    );
    assert_contains(
        home.refused(&format!("job create -f {over_labels}"), 1),
        &["precious", "if_exists"],
    );
}

#[needs(minio)]
#[test]
fn a_file_that_somebody_has_added_to_a_result_in_a_bucket_is_not_deleted() {
    let home = TestHome::new();
    let minio = Minio::start();
    create_lake(&home, minio.port);
    let nightly = writing_to("lake/paths/out", "");
    home.complete("echo first >${{outputs.o}}/w", &nightly);
    home.complete(
        "echo other >${{outputs.o}}/labels",
        &writing_to("lake/paths/out/eval", ""),
    );
    let second = home.submit("echo second >${{outputs.o}}/w", &nightly);
    assert_contains(
        home.expect(&second, "Failed"),
        &["no completed run has written", "if_exists"],
    );
    assert_eq!(
        read(&home, "azureml://datastores/lake/paths/out"),
        "eval/labels:other\nw:first\n"
    );
}

#[needs(minio)]
#[test]
fn a_fault_in_one_output_spoils_no_other_and_a_replaced_result_is_not_passed_off_as_the_earlier_runs()
 {
    let home = TestHome::new();
    let minio = Minio::start();
    create_lake(&home, minio.port);
    let lake = "azureml://datastores/lake/paths";
    let two = format!(
        "{ON_HOST}\noutputs: {{a: {{path: '{lake}/a'}}, b: {{type: uri_file, path: '{lake}/b'}}}}"
    );
    let first = home.submit("echo first | tee ${{outputs.a}}/w ${{outputs.b}}", &two);
    home.expect(&first, "Completed");
    let failed = home.submit("echo half >${{outputs.a}}/w", &two);
    home.expect(&failed, "Failed");
    assert_eq!(
        read(&home, &format!("azureml://jobs/{first}/outputs/a")),
        "w:first\n"
    );
    assert_eq!(
        read(&home, &format!("azureml://jobs/{failed}/outputs/a")),
        "w:half\n"
    );

    home.complete("echo second | tee ${{outputs.a}}/w ${{outputs.b}}", &two);
    let stale = format!("data create -n stale -p azureml://jobs/{first}/outputs/a");
    assert_contains(home.refused(&stale, 1), &["a later run has written"]);
    let nested = home.job("true", &two.replace("paths/b", "paths/a/b"));
    assert_contains(
        home.refused(&format!("job create -f {nested}"), 2),
        &["the output b lies there"],
    );

    home.ok(&format!("data create -n all -p {lake}/"));
    assert_contains(
        home.expect(&home.submit("true", &two), "Failed"),
        &["would write over all:1"],
    );
}

#[test]
fn a_command_on_a_share_starts_with_an_empty_output_and_its_failure_leaves_the_earlier_result() {
    let home = TestHome::new();
    create_share(&home);
    let nightly = writing_to("share/paths/out", "");
    let unless_there = |word: &str| {
        format!("cd \"${{{{outputs.o}}}}\"; mkdir -p d; [ -e d/w ] || echo {word} >d/w")
    };
    home.complete(&unless_there("first"), &nightly);
    home.complete(&unless_there("second"), &nightly);
    assert_eq!(home.read("share/out/d/w"), "second\n");
    assert_eq!(children(home.path("share")).count(), 1);

    let failed = home.submit(&format!("{}; exit 1", unless_there("half")), &nightly);
    home.expect(&failed, "Failed");
    assert_eq!(home.read("share/out/d/w"), "second\n");
    assert_eq!(
        home.read(&format!("share/.out.failed-{failed}-1/d/w")),
        "half\n"
    );

    home.write("share/out/d/w", "by hand\n");
    let third = home.submit(&unless_there("third"), &nightly);
    home.expect(&third, "Completed");
    assert_eq!(
        home.read(&format!("share/.out.before-{third}/d/w")),
        "by hand\n"
    );
    let download = home.output(&format!("job download -n {third} --all"));
    assert_contains(
        crate::support::text(&download.stderr),
        &["The output o is at", "share/out"],
    );
}

#[test]
fn a_link_to_a_folder_of_links_and_a_copy_with_its_time_are_kept() {
    let home = TestHome::new();
    home.write("hub/weights", "weights\n");
    home.write("src/conf", "rate\n");
    home.write("src/outputs/conf", "rate\n");
    let weights = home.path("hub/weights");
    let command = format!(
        "mkdir model; ln -s '{}' model/w; ln -s ../model outputs/model; cp -p conf outputs/",
        weights.display()
    );
    let run = home.submit(&command, &format!("{ON_HOST}\ncode: src"));
    home.expect(&run, "Completed");
    assert_eq!(
        ["outputs/model/w", "outputs/conf"].map(|path| home.artifact(&run, path)),
        ["weights\n", "rate\n"]
    );
}

#[test]
fn a_failed_try_on_a_share_is_not_in_the_result() {
    let home = TestHome::new();
    create_share(&home);
    let command =
        "echo >\"${{outputs.o}}/try-$RUNYARD_ATTEMPT_NUMBER\"; [ $RUNYARD_ATTEMPT_NUMBER = 2 ]";
    home.complete(
        command,
        &format!("{}\nretries: 1", writing_to("share/paths/out", "")),
    );
    assert_eq!(
        children(home.path("share/out")).collect::<Vec<_>>(),
        [home.path("share/out/try-2")]
    );
}

#[needs(minio)]
#[test]
fn only_a_completed_run_publishes_and_never_over_a_version() {
    let home = TestHome::new();
    let minio = Minio::start();
    create_lake(&home, minio.port);
    home.complete(
        "echo good >${{outputs.o}}/w",
        &writing_to("lake/paths/plain", ""),
    );
    let failed = home.submit(
        "echo half >${{outputs.o}}/w; exit 1",
        &writing_to("lake/paths/plain", ""),
    );
    home.expect(&failed, "Failed");
    assert_eq!(
        read(&home, "azureml://datastores/lake/paths/plain"),
        "w:good\n"
    );
    assert_eq!(home.output_file(&failed, "o/w"), "half\n");

    home.complete(
        "echo first >${{outputs.o}}/w",
        &writing_to("lake/paths/model", "name: model"),
    );
    let again = home.job(
        "echo second >${{outputs.o}}/w",
        &writing_to("lake/paths/model", "if_exists: replace"),
    );
    assert_contains(
        home.refused(&format!("job create -f {again}"), 1),
        &["model:1"],
    );
    assert_eq!(read(&home, "azureml:model:1"), "w:first\n");
}

#[needs(minio)]
#[test]
fn cancelling_while_a_bucket_hangs_keeps_every_output() {
    let home = TestHome::new();
    let minio = Minio::start();
    let proxy = Proxy::to(minio.port);
    create_lake(&home, proxy.port);
    let command =
        format!("echo week >outputs/model; echo report >${{{{outputs.o}}}}/r; echo up; {GATE}");
    let run = home.submit(&command, &writing_to("lake/paths/report", ""));
    home.wait_for_log(&run, "up");
    proxy.stall();
    home.open_gates();
    wait_until("its own files", || {
        home.file_paths(&run).contains(&"outputs/model".into())
    });
    home.ok(&format!("job cancel -n {run}"));
    home.expect(&run, "Canceled");
    assert_eq!(home.artifact(&run, "outputs/model"), "week\n");
    assert_eq!(home.output_file(&run, "o/r"), "report\n");
}

#[test]
fn results_that_cannot_be_stored_wait_on_the_machine_while_it_takes_other_work() {
    let home = TestHome::with_config("finalize_timeout_seconds = 2");
    let _machine = home.attach("box", &home.pool());
    let on_pool = format!("{ON_HOST}\ncompute: pool");
    let run = home.submit(
        &format!("echo up; {GATE}; seq 500000 >outputs/model"),
        &on_pool,
    );
    home.wait_for_log(&run, "up");
    let next = home.submit("sleep 999", &on_pool);
    fs::rename(home.path("home/blobs"), home.path("away")).unwrap();
    home.write("home/blobs", "");
    home.open_gates();
    wait_until("the next run to start", || !home.attempts(&next).is_empty());
    assert_eq!(home.show(&run)["status"], "Finalizing");

    fs::remove_file(home.path("home/blobs")).unwrap();
    fs::rename(home.path("away"), home.path("home/blobs")).unwrap();
    home.expect(&run, "Completed");
    assert!(home.artifact(&run, "outputs/model") == lines(1..=500_000));
    home.ok(&format!("job cancel -n {next}"));
    home.expect(&next, "Canceled");
}

#[test]
fn a_replaced_checkpoint_is_freed() {
    let home = TestHome::with_config("save_outputs_seconds = 1");
    let command = format!(
        "for n in 1 2 3; do seq $n 300000 >t; mv t outputs/last; echo saved $n; {GATE}; rm go; done"
    );
    let run = home.submit(&command, &format!("{ON_HOST}\nresume: true"));
    let is_stored = |first| {
        let hash = runyard_proto::blob::hash(lines(first..=300_000).as_bytes());
        children(home.path("home/blobs"))
            .flat_map(children)
            .any(|blob| hash.ends_with(blob.file_name().unwrap().to_str().unwrap()))
    };

    for first in 1..=3 {
        home.wait_for_log(&run, &format!("saved {first}"));
        wait_until("the save", || is_stored(first));
        home.open_gates();
    }
    home.expect(&run, "Completed");
    home.ok("server gc");
    assert_eq!([1, 2, 3].map(is_stored), [false, false, true]);
}

#[test]
fn good_bytes_heal_a_damaged_blob_and_a_lost_manifest_stops_no_collection() {
    let home = TestHome::new();
    let blobs = || {
        children(home.path("home/blobs"))
            .flat_map(children)
            .filter(|path| path.is_file())
    };
    let holding = |part: &str| {
        blobs().find(|path| String::from_utf8_lossy(&fs::read(path).unwrap()).contains(part))
    };
    home.write("src/a-script", "the code itself");
    let job = home.job(
        "echo weights-$((6 * 7)) >outputs/model",
        &format!("{ON_HOST}\ncode: src"),
    );
    home.ok(&format!("job create --stream -n first -f {job}"));
    fs::write(holding("weights-42").unwrap(), "weights-43\n").unwrap();
    home.ok(&format!("job create --stream -n second -f {job}"));
    assert_eq!(
        ["first", "second"].map(|run| home.artifact(run, "outputs/model")),
        ["weights-42\n"; 2]
    );

    home.ok(&format!(
        "job create --stream -n junk -f {}",
        home.job("echo junk-$((1 + 1)) >outputs/j", ON_HOST)
    ));
    fs::remove_file(holding("a-script").unwrap()).unwrap();
    home.ok("job delete -n junk");
    home.ok("server gc");
    assert_eq!(holding("junk-2"), None);
    assert!(holding("the code itself").is_some());
}

#[test]
fn what_a_live_pipeline_a_schedule_or_a_deployment_needs_is_not_deleted() {
    let home = TestHome::new();
    create_share(&home);
    home.ok("compute create -n later");
    home.piped("secret set -n KEY", "a secret");
    home.ok(&format!(
        "job create --stream -n source -f {}",
        home.job("echo >outputs/f", ON_HOST)
    ));
    let needy = "{command: 'true', environment: host, compute: later, environment_variables: {K: '${{secrets.KEY}}'},
       outputs: {o: {path: 'azureml://datastores/share/paths/x'}}, inputs: {i: {path: 'FROM'}}}";
    let waiting = format!("{{command: '{GATE}', environment: host, outputs: {{o: }}}}");
    let second = needy.replace("FROM", "${{parent.jobs.a.outputs.o}}");

    home.create(
        "p",
        &format!("type: pipeline\njobs:\n  a: {waiting}\n  b: {second}"),
    );
    let deletions = [
        "compute delete -n later",
        "datastore delete -n share",
        "secret delete -n KEY",
    ];
    for deletion in deletions {
        assert_contains(home.refused(deletion, 1), &["needed by the run p"]);
    }
    assert_eq!(home.open_gates_until_end("p")["status"], "Completed");

    let job = needy.replace("FROM", "runs:/source/outputs");
    home.write(
        "s.yml",
        format!("name: s\ntrigger: {{type: cron, expression: '0 0 1 6 *'}}\ncreate_job: {job}"),
    );
    home.ok("schedule create -f s.yml --set create_job.type=command");
    for deletion in deletions.iter().chain(&["job delete -n source"]) {
        assert_contains(home.refused(deletion, 1), &["needed by the schedule s"]);
    }
    home.ok("schedule delete -n s");

    home.write("score/score.py", "");
    home.ok("batch-endpoint create -n bulk");
    let code = "code_configuration: {code: score, scoring_script: score.py}";
    home.write(
        "d.yml",
        format!("name: d\nendpoint_name: bulk\nmodel: {{path: score}}\n{code}\n{ON_HOST}\ncompute: later"),
    );
    home.ok("batch-deployment create -f d.yml");
    assert_contains(
        home.refused(deletions[0], 1),
        &["needed by the deployment bulk/d"],
    );

    home.ok("batch-endpoint delete -n bulk --yes");
    for deletion in deletions {
        home.ok(deletion);
    }
    home.ok("job delete -n source");
}

#[test]
fn what_a_repeated_compute_create_does_not_name_stays() {
    let home = TestHome::new();
    let settings =
        "tier: low_priority\nsize: Standard_NC6\nmax_instances: 8\nquotas: {'*': {runs: 1}}";
    home.write("c.yml", format!("name: gpu\ntype: amlcompute\n{settings}"));
    home.ok("compute create -f c.yml");
    let show = || {
        home.json("compute show -n gpu --query [size,tier,max_instances,idle_time_before_scale_down,quotas]")
    };
    let quotas = show()[4].clone();
    assert_eq!(quotas["*"]["runs"], 1);

    home.ok("compute create -n gpu --idle-time-before-scale-down 7");
    home.write("c.yml", "name: gpu\ntype: amlcompute\nmax_instances: 2");
    home.ok("compute create -f c.yml");
    assert_eq!(
        show(),
        json!(["Standard_NC6", "low_priority", 2, 7, quotas])
    );

    home.write("c.yml", "name: gpu\ntype: amlcompute\nquotas: null");
    home.ok("compute update -f c.yml");
    assert_eq!(show()[0], "Standard_NC6");
    assert!(show()[4]["*"].is_null());
}
