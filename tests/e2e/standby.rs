//! PostgreSQL and S3 under the real binary: outages, and a standby that takes over.

use runyard_needs::needs;
use rustix::process::Signal;

use crate::support::{
    Daemon, GATE, TestHome, assert_contains, children,
    components::ON_HOST,
    lines,
    proxy::Proxy,
    services::{Minio, PASSWORD, Postgres, free_port, http_status},
    text,
    training::Training,
    wait_until,
};

struct Scheduler {
    daemon: Daemon,
    home: TestHome,
    port: u16,
}

impl Scheduler {
    fn start(store: &str, minio: &Minio) -> Self {
        let config = format!(
            "store = '{store}'\nblobs = '{}'\nserverless_idle_seconds = 1",
            minio.url()
        );
        let home = TestHome::with_config(&config);
        let port = free_port();
        Self {
            daemon: home.serve(&format!("127.0.0.1:{port}")),
            home,
            port,
        }
    }

    #[track_caller]
    fn wait_until_leader(&self) {
        self.wait_for_readyz(200);
    }

    #[track_caller]
    fn wait_until_standby(&self) {
        self.wait_for_readyz(503);
    }

    #[track_caller]
    fn wait_for_readyz(&self, status: u16) {
        wait_until("a scheduler's role to change", || {
            http_status(self.port, "/readyz") == Some(status)
        });
    }
}

#[needs(postgres, minio, mlflow3)]
#[test]
fn a_standby_takes_over_from_a_killed_a_paused_and_a_stopped_leader_and_nothing_is_lost() {
    let postgres = Postgres::start();
    let minio = Minio::start();
    let mut first = Scheduler::start(&postgres.url(), &minio);
    // The agent's token names only the first scheduler. The agent learns of the second.
    let _agent = first.home.attach("a", &first.home.pool());
    let mut second = Scheduler::start(&postgres.url(), &minio);
    assert_eq!(second.home.json("server status")["role"], "standby");
    assert_eq!(
        second.home.list("compute list-nodes -n pool").len(),
        1,
        "a command in its home finds the leader"
    );
    wait_until("the agent to learn", || {
        first
            .home
            .read("machines/a/node.json")
            .contains(&format!(":{}", second.port))
    });

    let client = TestHome::new()
        .with_variable(
            "RUNYARD_SERVER",
            format!("127.0.0.1:{},127.0.0.1:{}", first.port, second.port),
        )
        .with_variable("RUNYARD_TOKEN", first.home.read("home/token"));
    let training = Training::start(&first.home);
    let follower = client.start(&format!("job stream -n {}", training.name));
    follower.stdout.wait_for("\n10\n");
    let mut acknowledged = Vec::new();
    let mut submit_and_see_it_train = || {
        acknowledged.push(client.submit(
            "true",
            &format!("{ON_HOST}\ncompute: pool\nresources: {{cpu: 0.2}}"),
        ));
        let seen = follower.stdout.so_far().len();
        wait_until("the follower to go on", || {
            follower.stdout.so_far().len() > seen + 100
        });
    };

    submit_and_see_it_train();
    first.daemon.end(Signal::KILL);
    submit_and_see_it_train();
    first.daemon.start_again();
    first.wait_until_standby();

    second.daemon.signal(Signal::STOP);
    first.wait_until_leader();
    submit_and_see_it_train();
    second.daemon.signal(Signal::CONT);
    second.wait_until_standby();
    assert_contains(second.daemon.log(), &["stands by for"]);

    assert!(first.daemon.end(Signal::TERM).success());
    submit_and_see_it_train();
    first.daemon.start_again();
    first.home.wait_for_server(&mut first.daemon);
    let log = training.finish(&first.home);
    assert!(text(&follower.finish().stdout) == log);
    for name in &acknowledged {
        client.expect(name, "Completed");
    }
    assert_eq!(client.list("job list").len(), acknowledged.len() + 1);

    first.home.ok("server stop");
    assert!(
        second.daemon.is_running(),
        "stopping a standby leaves the leader"
    );
    assert!(!(first.daemon.log() + &second.daemon.log()).contains(PASSWORD));
}

#[needs(postgres, minio)]
#[test]
fn a_local_node_of_the_old_leader_finishes_its_run_and_leaves_nothing() {
    let postgres = Postgres::start();
    let minio = Minio::start();
    let [mut first, second] = [(); 2].map(|()| Scheduler::start(&postgres.url(), &minio));
    wait_until("the leader to know", || {
        first.home.json("server status")["addresses"][1].is_string()
    });
    let name = first.home.submit(
        &format!("echo up; {GATE}"),
        &format!("{ON_HOST}\ncompute: local"),
    );
    first.home.wait_for_log(&name, "up");
    first.daemon.end(Signal::TERM);
    second.wait_until_leader();
    crate::support::signal(first.home.agent_pid("local-1"), Signal::KILL);
    first.daemon.start_again();
    first.home.open_gates();

    second.home.expect(&name, "Completed");
    assert_eq!(second.home.attempts(&name).len(), 1);
    wait_until("the node to go", || {
        children(first.home.path("home/nodes")).count() == 0 && first.home.processes().len() == 1
    });
}

#[needs(postgres)]
#[test]
fn a_standby_with_a_copy_of_the_leaders_blobs_is_refused() {
    let postgres = Postgres::start();
    let [first, second] =
        [(); 2].map(|()| TestHome::with_config(&format!("store = '{}'", postgres.url())));
    first.ok("compute list");
    second.write(
        "home/blobs/runyard-owner",
        first.read("home/blobs/runyard-owner"),
    );
    assert_contains(
        second.refused("server", 1),
        &["must share the leader's blobs"],
    );
}

#[needs(postgres, minio)]
#[test]
fn the_schedulers_credentials_work_from_its_environment_and_reach_no_job() {
    let postgres = Postgres::start();
    let minio = Minio::start();
    let home = TestHome::with_config(&format!(
        "store = '{}'\nblobs = 's3://bucket'",
        postgres.url().replace(&format!(":{PASSWORD}"), "")
    ))
    .with_variable("PGPASSWORD", PASSWORD)
    .with_variable("AWS_ENDPOINT", format!("http://127.0.0.1:{}", minio.port))
    .with_variable("AWS_ACCESS_KEY_ID", "runyard")
    .with_variable("AWS_SECRET_ACCESS_KEY", PASSWORD);
    let log = home.complete("env | tee outputs/variables", ON_HOST);
    assert!(log.contains("RUNYARD_NODE"));
    assert!(!log.contains(PASSWORD));
}

#[needs(postgres, minio, mlflow3)]
#[test]
fn a_database_and_a_bucket_that_go_away_and_return_cost_nothing() {
    let mut postgres = Postgres::start();
    let mut minio = Minio::start();
    let proxy = Proxy::to(postgres.port);
    let scheduler = Scheduler::start(&postgres.url_at(proxy.port), &minio);
    let home = &scheduler.home;
    let _agent = home.attach("a", &home.pool());
    let training = Training::start(home);
    let small = format!("{ON_HOST}\ncompute: pool\nresources: {{cpu: 0.2}}");

    // Commands then look for a leader among several addresses.
    drop(Scheduler::start(&postgres.url(), &minio));
    wait_until("the leader to know", || {
        home.json("server status")["addresses"][1].is_string()
    });

    postgres.crash();
    assert_contains(home.refused("job list", 1), &["storage failed"]);
    scheduler.wait_until_standby();
    assert_contains(home.refused("job list", 1), &["storage failed"]);
    let submitted_meanwhile = home.start(&format!(
        "job create --stream -f {}",
        home.job("echo at last", &small)
    ));
    submitted_meanwhile.stderr.wait_for("trying again");
    Training::wait_for_more_steps(home);
    postgres.resume();
    assert_eq!(text(&submitted_meanwhile.finish().stdout), "at last\n");

    proxy.stall();
    scheduler.wait_until_standby();
    proxy.resume();
    scheduler.wait_until_leader();

    minio.crash();
    let name = home.submit("seq 2000000 | tee outputs/copy", &small);
    home.wait_for_reason(
        &name,
        "It may have to wait, since the scheduler's storage failed: Generic S3 error",
    );
    minio.resume();
    home.expect(&name, "Completed");
    assert!(home.logs(&name) == lines(1..=2_000_000));
    training.finish(home);
    assert!(!scheduler.daemon.log().contains(PASSWORD));
}

#[needs(postgres, minio)]
#[test]
fn a_wrong_password_or_bucket_is_named_at_the_start_without_the_secret() {
    let postgres = Postgres::start();
    let minio = Minio::start();
    let wrong = |url: String| url.replace(PASSWORD, "wrong-secret");

    for (config, complaint) in [
        (
            format!("store = '{}'", wrong(postgres.url())),
            "password authentication failed",
        ),
        (
            format!("store = '{}'", postgres.url_at(1)),
            "Connection refused",
        ),
        (
            format!("blobs = '{}'", wrong(minio.url())),
            "SignatureDoesNotMatch",
        ),
        (
            format!("blobs = '{}'", minio.url().replace("//bucket", "//absent")),
            "NoSuchBucket",
        ),
        (
            format!(
                "blobs = 's3://bucket?endpoint=http://127.0.0.1:{}'",
                minio.port
            ),
            "AWS_ACCESS_KEY_ID",
        ),
    ] {
        let stderr = TestHome::with_config(&config).refused("job list", 1);
        assert!(stderr.contains(complaint), "{stderr}");
        assert!(!stderr.contains("wrong-secret"), "{stderr}");
        assert!(!stderr.contains(PASSWORD), "{stderr}");
    }
}

#[needs(postgres)]
#[test]
fn a_database_that_cannot_hold_every_text_is_refused() {
    let postgres = Postgres::start();
    postgres.execute("CREATE DATABASE postgres1 ENCODING 'LATIN1' TEMPLATE template0");
    let home = TestHome::with_config(&format!("store = '{}1'", postgres.url()));
    assert_contains(
        home.refused("job list", 1),
        &["has the encoding LATIN1", "ENCODING 'UTF8'"],
    );
}
