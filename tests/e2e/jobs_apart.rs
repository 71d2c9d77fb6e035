//! What a member's job can reach of the node, its shares and other runs.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
};

use runyard_needs::needs;

use crate::{
    canaries::deploy,
    support::{
        GATE, TestHome, assert_contains,
        components::{self, IN_CONTAINER},
        services::free_port,
        team::Team,
        wait_for,
        web::Recorder,
    },
};

fn share(rest: &str) -> String {
    format!("{IN_CONTAINER}\nresources: {{cpu: 0.1}}\n{rest}")
}

#[needs(docker)]
#[test]
fn a_runs_ports_answer_it_alone() {
    let Team {
        ana, ben, admin, ..
    } = &Team::new();
    let serve = "echo private >index.html; httpd -p $RUNYARD_PORT_web; wget -qO- 127.0.0.1:$RUNYARD_PORT_web";
    let server = ana.submit(
        &format!("{serve}; echo port $RUNYARD_PORT_web; {GATE}"),
        &share("services: {web: {}}"),
    );
    ana.wait_for_log(&server, "private\nport");
    let port = wait_for("its port", || {
        let log = ana.logs(&server);
        let (_, rest) = log.split_once("port ")?;
        rest.strip_suffix('\n').map(String::from)
    });
    deploy(ana, "private", "");
    let replica = &ana.wait_for_replicas("blue", 1)[0];
    let container = components::docker(&[
        "ps",
        "--quiet",
        "--filter",
        &format!("label=runyard.run={replica}"),
    ]);
    let address = components::docker(&[
        "inspect",
        "--format",
        "{{.NetworkSettings.Networks.bridge.IPAddress}}",
        container.trim(),
    ]);

    let urls = [
        format!("127.0.0.1:{port}"),
        format!("0.0.0.0:{port}"),
        format!("{}:8501/cgi-bin/score", address.trim()),
    ];
    let command = format!(
        "for url in {}; do wget -qO- $url 2>/dev/null || echo closed; done",
        urls.join(" ")
    );
    assert_eq!(ben.complete(&command, &share("")), "closed\n".repeat(3));

    let input =
        format!("inputs: {{a: {{type: uri_file, path: 'http://localhost:{port}/index.html'}}}}");
    assert_contains(
        ben.expect(&ben.submit("cat ${{inputs.a}}", &share(&input)), "Failed"),
        &["another run's port"],
    );

    let same_port = ben.submit(
        "true",
        &share(&format!("services: {{web: {{port: {port}}}}}")),
    );
    assert_contains(
        ben.expect(&same_port, "Failed"),
        &["another run on this machine has the port"],
    );

    admin.ok("compute create -n open --set allow_node_network=true");
    assert_eq!(
        ben.complete(&command, &share("compute: open")),
        "private\n".repeat(3)
    );
    admin.ok("server stop --force");
}

#[needs(docker)]
#[test]
fn a_port_that_a_job_has_not_declared_answers_only_its_workspace() {
    let Team {
        ana,
        cat,
        ben,
        admin,
        ..
    } = &Team::new();
    let everywhere = free_port();
    let loopback = free_port();
    let serve =
        format!("echo private >index.html; httpd -p {everywhere}; httpd -p 127.0.0.1:{loopback}");
    let urls = format!("127.0.0.1:{loopback} 0.0.0.0:{loopback} 127.0.0.9:{everywhere}");
    let fetch = format!("for url in {urls}; do wget -qO- $url 2>/dev/null || echo closed; done");

    let server = ana.submit(&format!("{serve}; {fetch}; {GATE}"), &share(""));
    ana.wait_for_log(&server, &"private\n".repeat(3));
    assert_eq!(cat.complete(&fetch, &share("")), "private\n".repeat(3));
    assert_eq!(ben.complete(&fetch, &share("")), "closed\n".repeat(3));

    let failed = ben.submit(&format!("wget 127.0.0.1:{loopback}"), &share(""));
    ben.expect(&failed, "Failed");
    let warnings = ben.show(&failed)["warnings"].to_string();
    assert_contains(
        warnings,
        &[
            &format!("could not connect to 127.0.0.1:{loopback}"),
            "allow_node_network",
        ],
    );
    admin.ok("server stop --force");
}

#[needs(docker)]
#[test]
fn the_nodes_identity_and_keys_serve_only_what_an_admin_has_allowed() {
    let metadata = Recorder::at("127.0.0.77", 200);
    let bucket = Recorder::answering(200);
    let mut admin = TestHome::with_config("metadata_addresses = ['127.0.0.77/32']");
    for name in [
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
    ] {
        admin = admin.with_variable(name, "of-the-node");
    }

    let Team { ben, admin, .. } =
        &Team::of(admin.with_variable("AWS_ENDPOINT", format!("http://{}", bucket.address)));
    // As another user too, whose memory the shim must be able to read.
    let fetch = format!("wget -qO- {} || echo closed", metadata.address);
    let command =
        format!("echo nobody:x:9:9::/:/bin/sh >>/etc/passwd; {fetch}; su nobody -c '{fetch}'");
    assert_eq!(
        ben.complete(&command, &share("")).matches("closed").count(),
        2
    );

    let input = format!(
        "inputs: {{a: {{type: uri_file, path: 'http://{}/token'}}}}",
        metadata.address
    );
    assert_contains(
        ben.expect(&ben.submit("true", &share(&input)), "Failed"),
        &["allow_metadata_service"],
    );
    assert_eq!(metadata.received().len(), 0);
    admin.ok("compute create -n trusted --set allow_metadata_service=true");
    assert_eq!(ben.complete(&fetch, &share("compute: trusted")), "");

    let is_signed = |path: &str| {
        let before = bucket.received().len();
        let input = format!("inputs: {{a: {{type: uri_file, path: '{path}'}}}}");
        ben.wait(&ben.submit("true", &share(&input)));
        let requests = bucket.received().split_off(before);
        assert!(!requests.is_empty());
        requests
            .iter()
            .any(|request| request.head.contains("of-the-node"))
    };

    for (home, name) in [(ben, "his"), (admin, "ours")] {
        home.write(
            "store.yml",
            format!(
                "name: {name}\ntype: s3\nbucket: {name}\nendpoint: http://{}",
                bucket.address
            ),
        );
        home.ok("datastore create -f store.yml -w speech");
    }
    assert_eq!(
        ["s3://his/a", "s3://any/a", "s3://ours/a"].map(is_signed),
        [false, false, true]
    );
}

#[needs(docker, root)]
#[test]
fn a_folder_datastore_gives_only_the_named_paths_and_never_to_root() {
    let Team {
        ana, cat, admin, ..
    } = &Team::new();
    for path in ["public/a", "other/b", "closed/open/c", "reports/old"] {
        admin.write(&format!("nas/{path}"), "text\n");
    }
    fs::set_permissions(admin.path("nas/closed"), fs::Permissions::from_mode(0o700)).unwrap();
    std::os::unix::fs::symlink("/etc", admin.path("nas/away")).unwrap();
    crate::support::stdout(
        admin
            .command("datastore create -n nas -w vision --path")
            .arg(admin.path("nas")),
    );
    let port = |kind: &str, r#type: &str, path: &str| {
        share(&format!(
            "{kind}: {{d: {{type: {type}, path: 'azureml://datastores/nas/paths/{path}'}}}}"
        ))
    };

    let read = r#"cat "${{inputs.d}}/a"; ls "${{inputs.d}}/.."; [ $(id -u) != 0 ]"#;
    assert_eq!(
        ana.complete(read, &port("inputs", "uri_folder", "public")),
        "text\npublic\n"
    );
    for path in ["closed/open", "away"] {
        let name = ana.submit("true", &port("inputs", "uri_folder", path));
        assert_contains(
            ana.expect(&name, "Failed"),
            &["Cannot use", "a link leads out"],
        );
    }

    // A second run replaces the first one's result.
    for weights in ["one", "two"] {
        ana.complete(
            &format!(r#"echo {weights} >"${{{{outputs.d}}}}/model""#),
            &port("outputs", "uri_folder", "models/ana"),
        );
    }
    assert_ne!(
        admin.path("nas/models/ana/model").metadata().unwrap().uid(),
        0
    );

    for path in ["models", "models/ana"] {
        let output =
            port("outputs", "uri_folder", path).replace("type:", "if_exists: merge, type:");
        cat.expect(
            &cat.submit(r#"rm -r "${{outputs.d}}"/*"#, &output),
            "Failed",
        );
    }
    cat.expect(
        &cat.submit("true", &port("outputs", "uri_folder", "models/ana")),
        "Failed",
    );
    assert_eq!(admin.read("nas/models/ana/model"), "two\n");

    // A file gets a folder to itself, and may be renamed into place.
    let write =
        r#"cd "$(dirname "${{outputs.d}}")"; ls; echo $USER >partial; mv partial "${{outputs.d}}""#;
    for (home, name) in [(ana, "ana"), (cat, "cat"), (ana, "ana")] {
        assert_eq!(
            home.complete(
                write,
                &port("outputs", "uri_file", &format!("reports/{name}"))
            ),
            ""
        );
        assert_eq!(
            admin.read(&format!("nas/reports/{name}")),
            format!("{name}\n")
        );
    }
    assert_eq!(fs::read_dir(admin.path("nas/reports")).unwrap().count(), 3);

    admin.ok("compute create -n rooted --set allow_root_on_datastores=true");
    assert_eq!(
        ana.complete(
            "id -u",
            &format!(
                "compute: rooted\n{}",
                port("inputs", "uri_folder", "closed/open")
            )
        ),
        "0\n"
    );
}

#[test]
fn a_node_that_cannot_isolate_takes_no_team_work_until_its_compute_allows_that() {
    let Team { ben, admin, .. } =
        &Team::of(TestHome::with_config("node_lost_after_seconds = 15").without_docker());
    let name = ben.submit(
        "true",
        "environment: {conda_file: {dependencies: [python]}}",
    );
    assert_contains(
        ben.expect(&name, "Failed"),
        &["has no Docker", "allow_host_environment"],
    );

    let _agent = admin.attach("box", &admin.pool());
    admin.ok("compute update -n pool --set allow_host_environment=false");
    admin.wait_for_node("box", "draining");
    assert_contains(
        admin.node("box")["reason"].as_str().unwrap(),
        &["has no Docker", "allow_host_environment: true"],
    );
    admin.ok("compute update -n pool --set allow_host_environment=true");
    ben.complete("true", "environment: host\ncompute: pool");
}

#[needs(docker)]
#[test]
fn a_share_has_its_part_of_the_memory_and_of_the_processes() {
    let home = TestHome::new();
    let read = "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes pids.max pids/pids.max 2>/dev/null; true";
    let limits = |cpus: f64| -> Vec<f64> {
        let log = home.complete(
            read,
            &format!("{IN_CONTAINER}\ncompute: local\nresources: {{cpu: {cpus}}}"),
        );
        log.lines().map(|line| line.parse().unwrap()).collect()
    };

    let small = limits(0.5);
    let node = &home.list("compute list-nodes -n local")[0];
    let part = (node["memory"].as_f64().unwrap() * 0.5 / node["cpus"].as_f64().unwrap())
        .max(512.0 * 1024.0 * 1024.0);
    assert!((small[0] - part).abs() < 65_536.0, "{small:?} {node}");
    assert!((4096.0..=limits(1.0)[1]).contains(&small[1]));
}
