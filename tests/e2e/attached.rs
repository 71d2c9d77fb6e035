//! Machines that join, and the network between them and the scheduler.

use std::process::Command;

use runyard_needs::needs;
use runyard_proto::JoinToken;
use rustix::process::Signal;

use crate::support::{
    Background, Daemon, GATE, TestHome, assert_contains,
    components::{self, IMAGE},
    sandbox::Network,
    services::free_port,
    stdout, text,
    training::Training,
    wait_until,
};

const ON_POOL: &str = "environment: host\ncompute: pool";

fn refusal(mut command: Command) -> String {
    let output = Background::start(&mut command).finish();
    assert_eq!(output.status.code(), Some(1), "{}", text(&output.stderr));
    text(&output.stderr)
}

#[test]
fn machines_join_with_one_token_and_a_folder_stays_the_same_node_until_it_is_removed() {
    let home = TestHome::new();
    let token = home.pool();
    let name = home.submit(&format!("echo $RUNYARD_NODE$RUNYARD_JOIN; {GATE}"), ON_POOL);
    home.wait_for_reason(&name, "compute join-token -n pool");
    let mut first = Daemon::start(home.agent_command("a", &token), home.path("a.log"));
    home.wait_for_log(&name, "a\n");
    let mut second = home.attach("b", &token);
    assert_eq!(home.complete("echo $RUNYARD_NODE", ON_POOL), "b\n");
    assert_contains(
        home.refused("compute remove-node -n pool --node a", 1),
        &[&name],
    );

    assert!(first.end(Signal::TERM).success());
    home.wait_for_node("a", "unreachable");
    let mut first = Daemon::start(home.command("agent --dir machines/a"), home.path("a.log"));
    home.open_gates();
    home.expect(&name, "Completed");
    assert_eq!(home.attempts(&name).len(), 1);
    assert_eq!(
        home.json("compute show -n pool")["node_count"].as_u64(),
        Some(2)
    );

    let secret = JoinToken::from_text(&token).unwrap().secret;
    let node: serde_json::Value = serde_json::from_str(&home.read("machines/a/node.json")).unwrap();
    let kept = JoinToken::from_text(node["token"].as_str().unwrap()).unwrap();
    let logged = first.log() + &home.read("home/server.log");
    for secret in [&secret, &token, &kept.secret] {
        assert!(!logged.contains(secret));
    }
    assert_ne!(kept.secret, secret);

    home.ok("compute remove-node -n pool --node a");
    assert!(first.process.wait().success());
    assert!(!home.path("machines/a/node.json").exists());
    assert_eq!(
        home.json("compute list-nodes -n pool --query [].name"),
        serde_json::json!(["b"])
    );

    // A node that was removed while its agent was down joins again, if the agent has the token.
    second.end(Signal::TERM);
    home.ok("compute remove-node -n pool --node b");
    second.start_again();
    home.wait_for_node("b", "idle");
}

#[test]
fn a_copy_of_a_nodes_folder_is_turned_away_and_disturbs_no_run() {
    let home = TestHome::new();
    let _original = home.attach("a", &home.pool());
    let name = home.submit(&format!("echo up; {GATE}"), ON_POOL);
    home.wait_for_log(&name, "up");
    home.write("clone/node.json", home.read("machines/a/node.json"));
    let clone = Daemon::start(home.command("agent --dir clone"), home.path("clone.log"));
    wait_until("the copy to be told", || {
        clone.log().contains("another agent is connected as a")
    });
    home.open_gates();
    home.expect(&name, "Completed");
    assert_eq!(home.attempts(&name).len(), 1);
}

#[test]
fn a_join_token_only_joins_and_only_while_its_compute_exists() {
    let home = TestHome::new();
    let other = TestHome::new();
    let token = home.pool();
    let mut as_user = home.command("job list");
    as_user.env(
        "RUNYARD_TOKEN",
        JoinToken::from_text(&token).unwrap().secret,
    );
    assert_contains(refusal(as_user), &["this kind of token"]);
    assert_contains(
        refusal(home.agent_command("a", &token[..40])),
        &["not a join token"],
    );
    assert_contains(
        refusal(home.agent_command("no/slash", &token)),
        &["cannot be a node's name"],
    );

    let cut = JoinToken {
        fingerprint: String::new(),
        ..JoinToken::from_text(&token).unwrap()
    };
    assert_contains(
        refusal(home.agent_command("a", &cut.to_text())),
        &["not a join token"],
    );
    assert_contains(
        home.refused("compute create --name pool --type amlcompute", 1),
        &["its type is attached"],
    );

    home.write("pool.yml", "name: pool\ntype: attached");
    assert_eq!(home.json("validate -f pool.yml")["type"], "attached");
    home.ok("compute create --name cluster");
    assert_contains(
        home.refused("compute join-token -n cluster", 1),
        &["is a cluster", "--type attached"],
    );

    drop(home.attach("a", &token));
    assert_contains(
        refusal(home.agent_command("a", &other.pool())),
        &["another installation"],
    );
    home.ok("compute delete -n pool");
    home.pool();
    assert_contains(
        refusal(home.agent_command("b", &token)),
        &["the join token is not valid"],
    );
}

#[needs(root, ip)]
#[test]
fn off_loopback_there_is_only_tls_and_an_agent_trusts_only_the_pinned_certificate() {
    let network = Network::make();
    let home = TestHome::new();
    let address = format!("{}:{}", network.near, free_port());
    let _server = home.serve(&address);
    let token = home.pool();
    let _agent = home.attach_with("a", network.far(&home.agent_command("a", &token)));
    assert_eq!(home.complete("echo over tls", ON_POOL), "over tls\n");

    let curl = |arguments: &[&str]| {
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--noproxy", "*"]).args(arguments);
        stdout(&mut network.far(&curl))
    };
    assert_contains(
        curl(&[&format!("http://{address}/healthz")]),
        &["needs TLS"],
    );

    let certificate = home.path("home/certificate.pem").display().to_string();
    assert_eq!(
        curl(&[
            "--cacert",
            &certificate,
            &format!("https://{address}/readyz")
        ]),
        "leading\n"
    );
    assert!(!home.read("home/certificate.pem").contains("PRIVATE"));

    let client = |fingerprint: &str| {
        let mut command = home.command("job list");
        command
            .env("RUNYARD_SERVER", &address)
            .env("RUNYARD_TOKEN", home.read("home/token"));
        network.far(command.env("RUNYARD_FINGERPRINT", fingerprint))
    };
    assert_contains(refusal(client("")), &["not trusted", "RUNYARD_FINGERPRINT"]);
    let status = home.json("server status");
    let fingerprint = status["fingerprint"].as_str().unwrap();
    assert_contains(stdout(&mut client(fingerprint)), &["over tls"]);

    let misled = JoinToken {
        fingerprint: "0".repeat(64),
        ..JoinToken::from_text(&token).unwrap()
    };
    assert_contains(
        refusal(network.far(&home.agent_command("b", &misled.to_text()))),
        &["not the pinned one"],
    );
}

#[test]
fn clients_get_the_sites_certificate_and_agents_still_the_pinned_one() {
    let port = free_port();
    let home = TestHome::with_config(&format!(
        "tls_certificate = 'site.crt'\ntls_key = 'site.key'\naddresses = ['https://localhost:{port}']"
    ));
    assert_contains(home.refused("server", 1), &["cannot read", "site.crt"]);

    let arguments = "req -x509 -newkey rsa:2048 -nodes -keyout site.key -out site.crt -subj /CN=site \
                     -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE";
    stdout(
        Command::new("openssl")
            .args(arguments.split(' '))
            .current_dir(home.path("home")),
    );
    let _server = home.serve(&format!("127.0.0.1:{port}"));
    let _agent = home.attach("a", &home.pool());
    let mut client = home.command("compute list");
    client
        .env("RUNYARD_SERVER", format!("https://localhost:{port}"))
        .env("RUNYARD_TOKEN", home.read("home/token"));
    assert_contains(
        stdout(client.env("SSL_CERT_FILE", home.path("home/site.crt"))),
        &["attached"],
    );
}

#[needs(root, ip, mlflow3)]
#[test]
fn training_goes_on_while_its_cable_is_out() {
    let network = Network::make();
    let home = TestHome::new();
    let _server = home.serve(&format!("{}:{}", network.near, free_port()));
    let agent = home.attach_with("a", network.far(&home.agent_command("a", &home.pool())));
    let training = Training::start(&home);
    network.plug(false);
    home.wait_for_reason(&training.name, "Node a is unreachable");
    wait_until("the agent to notice", || {
        agent.log().contains("the scheduler is away")
    });
    Training::wait_for_more_steps(&home);
    network.plug(true);
    training.finish(&home);
}

#[needs(docker)]
#[test]
fn an_agent_in_a_container_names_the_mount_that_it_needs_and_works_with_it() {
    let home = TestHome::new();
    let token = home.pool();
    let folder = home.path("machines/boxed").display().to_string();
    let in_container = |more_mounts: &[&str]| {
        let mut command =
            home.docker(&["run", "--rm", "--network", "host", "--env", "RUNYARD_JOIN"]);
        let user = rustix::process::geteuid().as_raw();
        let group = components::docker_group();
        command.args(["--user", &format!("{user}:{group}")]);
        // The image has no C library, and the folder is there in any case, but empty.
        let libraries = ["/lib", "/lib64"]
            .into_iter()
            .filter(|path| std::fs::exists(path).unwrap());
        command.args(libraries.map(|path| format!("--volume={path}:{path}:ro")));
        command.arg(format!(
            "--volume={}:/runyard:ro",
            env!("CARGO_BIN_EXE_runyard")
        ));
        command
            .arg(format!(
                "--volume={}:/var/run/docker.sock",
                components::docker_socket()
            ))
            .args(more_mounts);
        command
            .args([
                IMAGE, "/runyard", "agent", "--name", "boxed", "--dir", &folder,
            ])
            .env("RUNYARD_JOIN", &token);
        command
    };

    std::fs::create_dir_all(&folder).unwrap();
    assert_contains(
        refusal(in_container(&["--tmpfs", &format!("{folder}:mode=1777")])),
        &[&format!("-v {folder}:{folder}")],
    );
    assert!(home.node("boxed").is_null());

    let _agent = home.attach_with(
        "boxed",
        in_container(&["-v", &format!("{folder}:{folder}")]),
    );
    assert_eq!(
        home.complete(
            "echo $RUNYARD_NODE",
            &format!("{}\ncompute: pool", components::IN_CONTAINER)
        ),
        "boxed\n"
    );
    wait_until("the run's folder to go", || {
        home.attempt_folders().is_empty()
    });
}
