//! Firing schedules. A firing's time is its idempotency key, and is noted afterwards, so a crash in
//! between does no harm.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use runyard_control::schedule::{due, time_to_sleep};
use runyard_planner::RunId;
use runyard_proto::{Schedule, blob, unix_millis};
use runyard_store::Store;

use crate::{
    cluster::planner_handle::PlannerHandle,
    error::Error,
    services::{
        schedules::{Schedules, firing, times},
        submit::{controlled, new_run, request::RunRequest},
    },
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

/// Fires the schedules that are due.
pub(crate) struct ScheduleController {
    pub store: Store,
    pub planner: PlannerHandle,
    pub schedules: Arc<Schedules>,
}

impl ScheduleController {
    pub async fn run(self: Arc<Self>) {
        loop {
            let sleep = match self.fire_all().await {
                Ok(next) => {
                    self.schedules
                        .is_empty
                        .store(next.is_none(), Ordering::Relaxed);
                    time_to_sleep(next, unix_millis())
                }
                Err(_) => PAUSE_AFTER_FAILURE,
            };
            let _ = tokio::time::timeout(sleep, self.schedules.changed.notified()).await;
        }
    }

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

            let due = due(&times, schedule.fired_until, unix_millis());
            let mut warning = due.warning();
            for time in due.times {
                let fired = self.fire_or_record(&workspace, &schedule, time, warning.take());
                let id = match fired.await {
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
        warning: Option<String>,
    ) -> Result<RunId, Error> {
        let name_hash = blob::hash(schedule.name.as_bytes());
        let key = format!("schedule {} {}", &name_hash[..32], time);
        let request = RunRequest {
            warnings: warning.into_iter().collect(),
            ..firing(workspace, schedule, time, key)
        };
        match self.schedules.fire(request.clone()).await {
            Err(error) if !error.is_transient() => {
                let mut run = new_run(
                    request.workspace,
                    request.owner,
                    request.job.into_spec(),
                    request.idempotency_key,
                );
                run.notes.is_unresolved = true;
                let input = controlled(&run, None, None, Some(&error));
                self.planner.submit(run, Some(input)).await
            }
            fired => fired,
        }
    }
}
