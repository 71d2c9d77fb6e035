//! Schedules. The calendar is tested in `runyard_control`.

use jiff::{SignedDuration, Timestamp};
use runyard_needs::needs;
use serde_json::{Value, json};

use crate::support::{TestHome, assert_contains, services::Postgres, wait_until};

const JOB: &str = "create_job: {job: ./job.yml, type: command, inputs: {word: night}}";

fn write_job(home: &TestHome) {
    home.write("src/say.sh", "echo good $1");
    home.write(
        "job.yml",
        "command: sh say.sh ${{inputs.word}}\ncode: src\nenvironment: host\ninputs: {word: day}",
    );
}

fn runs_of(home: &TestHome, schedule: &str) -> Vec<Value> {
    let mut runs = home.list("job list");
    runs.retain(|run| run["properties"]["runyard.schedule"] == schedule);
    runs
}

fn a_time_that_passes_while_the_scheduler_is_dead_fires_once(home: &TestHome) {
    write_job(home);
    home.ok("compute list");
    let start = Timestamp::now().round(jiff::Unit::Second).unwrap() + SignedDuration::from_secs(15);
    let trigger = format!(
        "trigger: {{type: recurrence, frequency: hour, interval: 1, start_time: '{start}'}}"
    );
    home.write("s.yml", format!("name: s\n{trigger}\n{JOB}"));
    let due: Timestamp = home.json("schedule create -f s.yml")["next_at"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(due, start);

    home.crash_scheduler();
    std::fs::remove_dir_all(home.path("src")).unwrap();
    wait_until("the time to pass", || Timestamp::now() > due);

    wait_until("the firing", || !runs_of(home, "s").is_empty());
    home.crash_scheduler();
    wait_until("the firing to be noted", || {
        !home.json("schedule show -n s")["last_run"].is_null()
    });
    let [run] = &runs_of(home, "s")[..] else {
        panic!("it fired twice")
    };
    let name = run["name"].as_str().unwrap();
    home.expect(name, "Completed");
    assert_eq!(home.logs(name), "good night\n");
    assert_eq!(run["properties"]["runyard.scheduled_for"], due.to_string());

    let next: Timestamp = home.json("schedule show -n s")["next_at"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(next, due + SignedDuration::from_hours(1));
}

#[test]
fn a_restart_neither_skips_nor_doubles_a_firing() {
    a_time_that_passes_while_the_scheduler_is_dead_fires_once(&TestHome::new());
}

#[needs(postgres)]
#[test]
fn on_postgresql_too() {
    let postgres = Postgres::start();
    a_time_that_passes_while_the_scheduler_is_dead_fires_once(&TestHome::on(&postgres));
}

#[test]
fn a_schedule_is_listed_triggered_disabled_and_deleted_and_keeps_its_code_meanwhile() {
    let home = TestHome::with_config("upload_grace_seconds = 3");
    write_job(&home);
    let trigger = "type: cron, expression: '30 4 1 1 *', time_zone: India Standard Time, start_time: '2090-06-01T00:00:00'";
    home.write("s.yml", format!("name: s\ntrigger: {{{trigger}}}\n{JOB}"));
    assert_contains(
        home.json("schedule create -f s.yml")["next_at"].to_string(),
        &["2090-12-31T23:00:00"],
    );

    home.write("stray/file", "stray");
    home.ok(&format!(
        "job create -n stray --stream -f {}",
        home.job("true", "environment: host\ncode: stray")
    ));
    home.ok("job delete -n stray");
    wait_until("unused files to be collected", || {
        home.ok("server gc");
        home.files_with("home/blobs", "stray").is_empty()
    });

    let name = home.json("schedule trigger -n s")["name"]
        .as_str()
        .unwrap()
        .to_owned();
    home.expect(&name, "Completed");
    assert_eq!(home.logs(&name), "good night\n");

    home.ok("schedule disable -n s");
    assert_eq!(
        home.json("schedule list --query [].[name,is_enabled,next_at]"),
        json!([["s", false, null]])
    );

    home.ok("schedule delete -n s");
    assert_contains(
        home.refused("schedule show -n s", 1),
        &["no schedule named s"],
    );
    assert_contains(
        home.refused(
            "schedule create -f s.yml --set create_job.compute=absent",
            1,
        ),
        &["absent"],
    );
}

#[test]
fn each_firing_has_its_own_trigger_time_and_so_is_not_reused() {
    let home = TestHome::new();
    let step = "{command: 'echo ${{inputs.day}}', environment: host, inputs: {day: '${{parent.inputs.day}}'}}";
    home.write(
        "pipeline.yml",
        format!("type: pipeline\ninputs: {{day: unset}}\njobs: {{report: {step}}}"),
    );
    let job =
        "{type: pipeline, job: pipeline.yml, inputs: {day: '${{creation_context.trigger_time}}'}}";
    home.write(
        "s.yml",
        format!("name: s\ntrigger: {{type: cron, expression: '0 0 1 6 *'}}\ncreate_job: {job}"),
    );
    home.ok("schedule create -f s.yml");
    let mut last = String::new();
    for _ in 0..2 {
        last = home.json("schedule trigger -n s")["name"]
            .as_str()
            .unwrap()
            .into();
        let run = home.wait(&last);
        let time = run["properties"]["runyard.scheduled_for"].as_str().unwrap();
        assert_eq!(home.logs(&format!("{last}_report")), format!("{time}\n"));
        wait_until("the next second", || {
            Timestamp::now().as_second() > time.parse::<Timestamp>().unwrap().as_second()
        });
    }

    let again = home.refused(
        &format!("schedule create -f s.yml --set name=again create_job=azureml:{last}"),
        1,
    );
    assert_contains(again, &["trigger time filled in"]);
}
