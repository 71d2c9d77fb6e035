//! Data that stays where it is: mounted folders, buckets and web servers.

use std::{fs, process::Command};

use runyard_needs::needs;

use crate::support::{
    Background, TestHome, assert_contains,
    components::{IN_CONTAINER, ON_HOST},
    proxy::Proxy,
    sandbox::SmallDisk,
    services::{Minio, PASSWORD, free_port, http_status},
    text, wait_until,
};

#[needs(docker)]
#[test]
fn a_mounted_folder_is_used_in_place_at_the_same_path_and_only_outputs_can_be_written() {
    let home = TestHome::new();
    home.write("nfs/sets/small", "rows\n");
    // Copying or hashing this would not end in time.
    fs::File::create(home.path("nfs/sets/huge"))
        .unwrap()
        .set_len(2 << 40)
        .unwrap();
    home.ok("datastore create -n nfs --path nfs");
    home.ok("data create -n sets -p azureml://datastores/nfs/paths/sets");
    let ports = "inputs: {data: {path: 'azureml:sets:1'}}
outputs: {saved: {name: checkpoints, path: 'azureml://datastores/nfs/paths/runs/${{name}}'}}";
    let script = "echo ${{inputs.data}}; cp ${{inputs.data}}/small ${{outputs.saved}}; touch ${{inputs.data}}/new || echo refused";
    let name = home.submit(script, &format!("{IN_CONTAINER}\n{ports}"));
    home.expect(&name, "Completed");
    assert_contains(
        home.logs(&name),
        &[&format!("{}\n", home.path("nfs/sets").display()), "refused"],
    );
    assert_eq!(home.read(&format!("nfs/runs/{name}/small")), "rows\n");
    assert!(
        home.file_paths(&name)
            .iter()
            .all(|path| !path.contains("small"))
    );

    let later =
        |path: &str| format!("{ON_HOST}\ninputs: {{data: {{type: uri_folder, path: '{path}'}}}}");
    assert_eq!(
        home.complete(
            "cat ${{inputs.data}}/small",
            &later("azureml:checkpoints@latest")
        ),
        "rows\n"
    );

    std::os::unix::fs::symlink(home.path("home"), home.path("nfs/away")).unwrap();
    let outside = home.submit(
        "true",
        &format!(
            "{IN_CONTAINER}\noutputs: {{o: {{path: 'azureml://datastores/nfs/paths/away/o'}}}}"
        ),
    );
    assert_contains(
        home.expect(&outside, "Failed"),
        &["a link leads out of the datastore"],
    );

    let missing = home.submit("true", &later("azureml://datastores/nfs/paths/typo"));
    assert_contains(
        home.expect(&missing, "Failed"),
        &["nfs/typo", "it does not exist"],
    );
    assert_contains(
        home.refused("data create -n x -p azureml://datastores/nsf/paths/a", 1),
        &["runyard datastore create"],
    );
    home.assert_nothing_is_left();
}

#[needs(root)]
#[test]
fn a_node_without_the_mount_is_passed_over_and_the_reason_says_so() {
    let home = TestHome::new();
    let token = home.pool();
    home.write("mnt/nfs/data", "");
    home.ok("datastore create -n nfs --path mnt/nfs");
    let mut hidden = Command::new("unshare");
    hidden.args([
        "--mount",
        "sh",
        "-c",
        r#"mount -t tmpfs none mnt && exec "$@""#,
        "sh",
    ]);
    let _without = home.attach_with("a", home.wrapped(hidden, &home.agent_command("a", &token)));
    let rest = format!(
        "{ON_HOST}\ncompute: pool\ninputs: {{data: {{path: 'azureml://datastores/nfs/paths/'}}}}"
    );

    let name = home.submit("echo $RUNYARD_NODE", &rest);
    home.wait_for_reason(
        &name,
        &format!("a does not have {} mounted", home.path("mnt/nfs").display()),
    );
    assert_eq!(
        home.complete("echo $RUNYARD_NODE", &format!("{ON_HOST}\ncompute: pool")),
        "a\n"
    );

    let _with = crate::support::Daemon::start(home.agent_command("b", &token), home.path("b.log"));
    home.expect(&name, "Completed");
    assert_eq!(home.logs(&name), "b\n");
}

#[needs(root)]
#[test]
fn an_input_that_no_nodes_disk_can_hold_is_refused_at_submit() {
    let home = TestHome::new();
    let token = home.pool();
    let _disk = SmallDisk::mount(home.path("machines"), 64);
    let _agent = home.attach("a", &token);
    fs::File::create(home.path("large"))
        .unwrap()
        .set_len(80 << 20)
        .unwrap();
    let job = home.job(
        "true",
        &format!("{ON_HOST}\ncompute: pool\ninputs: {{data: {{path: large}}}}"),
    );
    assert_contains(
        home.refused(&format!("job create -f {job}"), 1),
        &["80 MiB", "holds 64 MiB", "datastore"],
    );
}

#[needs(minio)]
#[test]
fn a_bucket_is_written_and_read_with_stored_credentials_and_an_unchanged_file_is_fetched_once() {
    let home = TestHome::new();
    let minio = Minio::start();
    let proxy = Proxy::to(minio.port);
    let create = |key: &str| {
        let place = format!(
            "name: lake\ntype: s3\nbucket: bucket\nprefix: team\nendpoint: http://127.0.0.1:{}",
            proxy.port
        );
        home.write(
            "lake.yml",
            format!("{place}\ncredentials: {{access_key_id: runyard, secret_access_key: {key}}}"),
        );
        home.ok("datastore create -f lake.yml")
    };

    let mut shown = create(PASSWORD);
    let writing =
        format!("{ON_HOST}\noutputs: {{out: {{path: 'azureml://datastores/lake/paths/é set'}}}}");
    let write = |word: &str| {
        format!(
            "cd ${{{{outputs.out}}}}; mkdir d; echo {word} >'d/a+b c%20#'; head -c 20000000 /dev/zero >big"
        )
    };

    home.complete(&write("one"), &writing);
    let reading = |path: &str| format!("{ON_HOST}\ninputs: {{data: {{path: '{path}'}}}}");
    let read = |path: &str| {
        let before = proxy.forwarded();
        let log = home.complete(
            "cd ${{inputs.data}}; grep -r . d; wc -c <big",
            &reading(path),
        );
        let fetched_big_file = proxy.forwarded() - before > 20_000_000;
        (log, fetched_big_file)
    };

    let (log, fetched_big_file) = read("azureml://datastores/lake/paths/é set");
    assert_eq!(log, "d/a+b c%20#:one\n20000000\n");
    assert!(fetched_big_file);
    let merging = writing.replace("{path:", "{if_exists: merge, path:");
    home.complete(
        "mkdir ${{outputs.out}}/d; echo two >${{outputs.out}}/d/'a+b c%20#'",
        &merging,
    );
    let (log, fetched_big_file) = read("s3://bucket/team/é set/");
    assert_eq!(log, "d/a+b c%20#:two\n20000000\n");
    assert!(!fetched_big_file);

    let direct = format!(
        "{ON_HOST}\ninputs: {{data: {{path: 'azureml://datastores/lake/paths/x', mode: direct}}}}"
    );
    assert_eq!(
        home.complete("echo ${{inputs.data}}", &direct),
        "s3://bucket/team/x\n"
    );
    assert_contains(
        home.expect(
            &home.submit("true", &reading("s3://bucket/team/none")),
            "Failed",
        ),
        &["it does not exist"],
    );

    let single = format!(
        "{ON_HOST}\noutputs: {{out: {{type: uri_file, path: 's3://bucket/team/one.npy'}}}}"
    );
    let misnamed = home.submit("echo x >${{outputs.out}}.npy", &single);
    assert_contains(
        home.expect(&misnamed, "Failed"),
        &["must write one file at its path"],
    );
    assert!(
        home.file_paths(&misnamed)
            .contains(&"named-outputs/out/out.npy".into())
    );
    home.ok("datastore update -f lake.yml --set credentials=null description=kept");
    home.complete("echo x >${{outputs.out}}", &single);

    shown += &create("hunter2-is-wrong");
    let denied = home.submit("true", &reading("azureml://datastores/lake/paths/é set"));
    assert_contains(home.expect(&denied, "Failed"), &["access is denied"]);
    let unsent = home.submit(&write("saved"), &writing);
    assert_contains(
        home.expect(&unsent, "Failed"),
        &["Cannot write s3://bucket/team/é set", "kept with the run"],
    );
    assert!(
        home.file_paths(&unsent)
            .contains(&"named-outputs/out/big".into())
    );

    shown += &[
        home.ok("datastore list"),
        home.ok("job list"),
        home.read("home/server.log"),
        home.read("home/agents.log"),
    ]
    .concat();
    assert!(!shown.contains("hunter2"), "{shown}");
}

#[test]
fn a_file_on_the_web_is_fetched_again_only_when_it_has_changed() {
    let home = TestHome::new();
    let port = free_port();
    home.write("site/é table.csv", "one");
    let server = Background::start(
        Command::new("python3")
            .args([
                "-m",
                "http.server",
                "--bind",
                "127.0.0.1",
                &port.to_string(),
            ])
            .current_dir(home.path("site")),
    );
    wait_until("the web server", || http_status(port, "/") == Some(200));
    let reading = |name: &str| {
        format!(
            "{ON_HOST}\ninputs: {{data: {{type: uri_file, path: 'http://127.0.0.1:{port}/{name}?sig=hunter2'}}}}"
        )
    };
    let read = || {
        home.complete(
            "basename ${{inputs.data}}; cat ${{inputs.data}}",
            &reading("%C3%A9%20table.csv"),
        )
    };

    assert_eq!(read(), "é table.csv\none");
    assert_eq!(read(), "é table.csv\none");
    home.write("site/é table.csv", "longer");
    assert_eq!(read(), "é table.csv\nlonger");
    assert_contains(
        home.expect(&home.submit("true", &reading("none")), "Failed"),
        &["/none?****", "404"],
    );

    server.stderr.wait_for("GET /none");
    assert_eq!(
        text(&server.stderr.so_far()).matches("GET /%C3%A9").count(),
        2
    );
    assert!(!home.ok("job list").contains("hunter2"));
}
