//! The schedule controller.

use std::collections::BTreeSet;

use runyard_proto::{Frequency, Recurrence, RunStatus, Schedule, Trigger, trigger, unix_millis};

use super::*;
use crate::{
    controllers::schedules::ScheduleController, services::runs::properties::SCHEDULED_FOR_PROPERTY,
};

const JOB: &str = "command: 'true'\nenvironment: host\ncompute: pool";
const HOUR: i64 = 3_600_000;

fn start_controller(fixture: &Fixture) {
    let controller = ScheduleController {
        store: fixture.core.store.clone(),
        planner: fixture.core.planner.clone(),
        schedules: fixture.services.schedules.clone(),
    };
    fixture.core.term.spawn(Arc::new(controller).run());
}

/// An hourly schedule with so many times overdue. Its next is half an hour away.
fn overdue(name: &str, times: i64) -> Schedule {
    let created_at = unix_millis() / 1000 * 1000 - times * HOUR - HOUR / 2;
    let hourly = Recurrence {
        frequency: Frequency::Hour.into(),
        ..Recurrence::default()
    };
    let trigger = Trigger {
        kind: Some(trigger::Kind::Recurrence(hourly)),
        ..Trigger::default()
    };
    Schedule {
        name: name.into(),
        trigger: Some(trigger),
        job: Some(job(JOB)),
        owner: USER.into(),
        created_at,
        fired_until: created_at,
        ..Schedule::default()
    }
}

async fn put(fixture: &Fixture, schedule: &Schedule) {
    let schedules = &fixture.services.schedules;
    let _guard = schedules.lock.lock().await;
    fixture
        .core
        .store
        .put_schedule(DEFAULT_WORKSPACE, schedule)
        .await
        .unwrap();
    schedules.changed.notify_one();
}

/// Returns the schedule as it is then stored.
async fn wait_until_caught_up(fixture: &Fixture, name: &str) -> Schedule {
    let store = &fixture.core.store;
    wait_for("a schedule to catch up", async || {
        let (_, schedule) = store.schedules(None, Some(name)).await.unwrap().pop()?;
        (schedule.fired_until > unix_millis() - HOUR).then_some(schedule)
    })
    .await
}

/// The runs that have changed since the last call, oldest first.
async fn changed_runs(fixture: &Fixture, events: &mut Events) -> Vec<StoredRun> {
    let mut ids = BTreeSet::new();
    while let Ok(run) = events.runs.try_recv() {
        ids.insert(run.id);
    }
    let mut runs = Vec::new();
    for id in ids {
        runs.push(fixture.core.store.run(id).await.unwrap());
    }
    runs
}

fn scheduled_for(run: &StoredRun) -> i64 {
    let time: jiff::Timestamp = run.job.properties[SCHEDULED_FOR_PROPERTY].parse().unwrap();
    time.as_millisecond()
}

#[tokio::test]
async fn each_overdue_time_fires_once_even_if_the_note_of_it_is_lost() {
    let (fixture, mut events) = Fixture::new().await;
    let schedule = overdue("hourly", 2);
    put(&fixture, &schedule).await;
    start_controller(&fixture);

    let stored = wait_until_caught_up(&fixture, "hourly").await;
    let runs = changed_runs(&fixture, &mut events).await;
    let times: Vec<_> = runs.iter().map(scheduled_for).collect();
    assert_eq!(
        times,
        [1, 2].map(|hours| schedule.created_at + hours * HOUR)
    );
    assert_eq!(stored.last_run, runs[1].state.name.as_str());

    // As a crash between the firings and the notes would have left it.
    put(&fixture, &schedule).await;
    assert_eq!(wait_until_caught_up(&fixture, "hourly").await, stored);
    assert!(changed_runs(&fixture, &mut events).await.is_empty());
}

#[tokio::test]
async fn after_a_long_break_the_first_run_tells_what_was_left_out() {
    let (fixture, mut events) = Fixture::new().await;
    let schedule = overdue("hourly", 30);
    put(&fixture, &schedule).await;
    start_controller(&fixture);

    wait_until_caught_up(&fixture, "hourly").await;
    let runs = changed_runs(&fixture, &mut events).await;
    let tells = |run: &StoredRun| run.warnings.concat().contains("6 earlier times");
    assert_eq!(runs.len(), 24);
    assert_eq!(scheduled_for(&runs[0]), schedule.created_at + 7 * HOUR);
    assert!(tells(&runs[0]));
    assert!(!runs[1..].iter().any(tells));
}

#[tokio::test]
async fn a_refused_job_becomes_a_failed_run_and_a_disabled_schedule_makes_none() {
    let (fixture, mut events) = Fixture::new().await;
    let disabled = Schedule {
        disabled: true,
        ..overdue("disabled", 1)
    };
    let refused = Schedule {
        job: Some(job(&JOB.replace("pool", "gone"))),
        ..overdue("refused", 1)
    };
    put(&fixture, &disabled).await;
    put(&fixture, &refused).await;
    start_controller(&fixture);

    // Schedules are fired in the order of their names.
    wait_until_caught_up(&fixture, "refused").await;
    let runs = changed_runs(&fixture, &mut events).await;
    assert_eq!(runs.len(), 1);
    let end = runs[0].state.end.as_ref().unwrap();
    assert_eq!(end.status, RunStatus::Failed);
    assert!(end.reason.contains("gone"), "{}", end.reason);
}
