//! Firing schedules. A firing's time is its idempotency key, and is noted afterwards, so a crash in
//! between does no harm.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use runyard_control::trigger::Times;
use runyard_planner::RunId;
use runyard_proto::*;
use runyard_store::Store;

use crate::{
    cluster::planner_handle::PlannerHandle,
    error::Error,
    services::{
        runs::properties::UNRESOLVED_PROPERTY,
        schedules::{Schedules, firing, times},
        submit::{controlled, new_run},
    },
};

/// Limits the runs for times that passed while no scheduler ran. A week of a schedule for every minute must not flood the queue.
const MAX_CATCH_UP_RUNS: usize = 24;

/// Times are by the wall clock, which can jump.
const MAX_SLEEP: Duration = Duration::from_secs(30);

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

/// Fires the schedules that are due.
pub(crate) struct ScheduleController {
    pub store: Store,
    pub planner: PlannerHandle,
    pub schedules: Arc<Schedules>,
}

impl ScheduleController {
    /// Returns when the next schedule is due.
    async fn fire_all(&self) -> Result<Option<i64>, Error> {
        let _guard = self.schedules.lock.lock().await;
        let mut upcoming = Vec::new();
        let mut failure = None;
        for (workspace, mut schedule) in self.store.schedules(None, None).await? {
            let Ok(times) = times(&schedule) else {
                continue;
            };
            if schedule.disabled {
                continue;
            }

            let (due, skipped) = due_times(&times, schedule.fired_until, unix_millis());
            let mut warning = (skipped > 0).then(|| {
    format!("the scheduler was down, and {skipped} earlier times of this schedule were left out")
});
            for time in due {
                let name_hash = blob::hash(schedule.name.as_bytes());
                let key = format!("schedule {} {}", &name_hash[..32], time);
                let id = match self
                    .fire_or_record(&workspace, &schedule, time, key, warning.take())
                    .await
                {
                    Ok(id) => id,
                    // A schedule that is stuck must not hold up the others.
                    Err(error) => {
                        failure = Some(error);
                        break;
                    }
                };
                let run = self.store.run(id).await?;
                schedule.fired_until = time;
                schedule.last_run = run.state.name.to_string();
                self.store.put_schedule(&workspace, &schedule).await?;
            }

            if let Some(next) = times.next_after(schedule.fired_until) {
                upcoming.push(next);
            }
        }
        match failure {
            Some(error) => Err(error),
            None => Ok(upcoming.into_iter().min()),
        }
    }

    /// No client is there to be told of a refusal, so the refusal is stored as a failed run.
    async fn fire_or_record(
        &self,
        workspace: &str,
        schedule: &Schedule,
        time: i64,
        key: String,
        warning: Option<String>,
    ) -> Result<RunId, Error> {
        let request = SubmitRunRequest {
            warnings: warning.into_iter().collect(),
            ..firing(workspace, schedule, time, key)
        };
        match self.schedules.fire(schedule, request.clone()).await {
            Err(error) if !error.is_transient() => {
                let mut job = request.job.unwrap_or_default();
                job.properties
                    .insert(UNRESOLVED_PROPERTY.into(), "true".into());
                let run = new_run(
                    workspace.into(),
                    schedule.owner.clone(),
                    job,
                    request.idempotency_key,
                );
                let input = controlled(&run, None, None, Some(&error));
                self.planner.submit(run, Some(input)).await
            }
            fired => fired,
        }
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            let sleep = match self.fire_all().await {
                Ok(next) => {
                    self.schedules
                        .is_empty
                        .store(next.is_none(), Ordering::Relaxed);
                    next.map_or(Duration::MAX, |next| {
                        Duration::from_millis((next - unix_millis()).max(0) as u64).min(MAX_SLEEP)
                    })
                }
                Err(_) => PAUSE_AFTER_FAILURE,
            };
            let _ = tokio::time::timeout(sleep, self.schedules.changed.notified()).await;
        }
    }
}

/// The latest [`MAX_CATCH_UP_RUNS`] times that are due, and the number of earlier times that were skipped.
fn due_times(times: &Times, fired_until: i64, now: i64) -> (VecDeque<i64>, usize) {
    let mut due = VecDeque::new();
    let mut skipped = 0;
    let unfired = std::iter::successors(times.next_after(fired_until), |last| {
        times.next_after(*last)
    });
    for time in unfired.take_while(|time| *time <= now) {
        due.push_back(time);
        if due.len() > MAX_CATCH_UP_RUNS {
            due.pop_front();
            skipped += 1;
        }
    }
    (due, skipped)
}
