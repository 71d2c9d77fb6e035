//! Events reach their webhooks, through an outage of either side. A lost node's is in ssh.rs.

use std::process::Command;

use runyard_needs::needs;

use crate::support::{
    TestHome, assert_contains, components::ON_HOST, services::Postgres, stdout, wait_until,
    web::Recorder,
};

fn events_arrive(home: &TestHome) {
    let hook = Recorder::answering(500);
    home.piped(
        &format!(
            "webhook create -n chat --signed --url http://{}/hunter2",
            hook.address
        ),
        "key",
    );
    assert_contains(
        home.refused("webhook test -n chat", 1),
        &["it answered 500"],
    );
    assert_contains(
        home.refused("webhook create -n x --url http://h --events run.end", 2),
        &["did you mean `run.ended`"],
    );

    let name = home.submit(
        "echo '<!channel>'; exit 3",
        &format!("{ON_HOST}\nproperties: {{runyard.schedule: false}}"),
    );
    wait_until("a failed delivery", || {
        home.json("webhook list")[0]["last_error"].is_string()
    });
    home.crash_scheduler();
    // The recorder serves requests in order, so after this one it has none left from before the crash.
    home.refused("webhook test -n chat", 1);
    hook.answer(200);
    let event = hook.wait_for_event("run.ended");
    assert_eq!(event["run"]["exit_code"], 3);
    assert_eq!(event["text"], format!("The run {name} has ended: Failed."));

    let request = hook.received().pop().unwrap();
    home.write("body", &request.body);
    let digest = stdout(
        Command::new("openssl")
            .args(["dgst", "-sha256", "-r", "-hmac", "key"])
            .arg(home.path("body")),
    );
    assert_contains(
        &request.head,
        &[
            "POST /hunter2 ",
            &format!("runyard-signature: sha256={}", &digest[..64]),
        ],
    );

    home.write("s.yml", "name: nightly\ntrigger: {type: cron, expression: 0 0 1 1 *}\ncreate_job: {command: 'false', environment: host}");
    home.ok("schedule create -f s.yml");
    home.ok("schedule trigger -n nightly");
    assert_eq!(
        hook.wait_for_event("schedule.failed")["schedule"],
        "nightly"
    );

    wait_until("nothing to be pending", || {
        home.json("webhook list")[0]["pending"] == 0
    });
    assert_eq!(
        hook.received()
            .iter()
            .filter(|request| request.status == 200)
            .count(),
        3
    );
    assert!(!(home.ok("webhook list") + &home.ok("audit")).contains("hunter2"));
    assert_eq!(home.files_with("home", "/hunter2"), "");
}

#[test]
fn a_runs_end_and_a_failed_schedule_are_posted_and_signed() {
    events_arrive(&TestHome::new());
}

#[needs(postgres)]
#[test]
fn on_postgresql_too() {
    let postgres = Postgres::start();
    events_arrive(&TestHome::on(&postgres));
}
