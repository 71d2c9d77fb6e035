//! Removing what is no longer wanted: deleted runs, runs past their retention, and blobs that
//! nothing refers to.

use std::{sync::Arc, time::Duration};

use runyard_proto::{CollectGarbageResponse, unix_millis};
use runyard_store::{
    Store,
    blobs::{Blobs, GcMode},
    disk_reserve::DiskReserve,
};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};

use crate::{
    cluster::gc_trigger::GcTrigger, config::Config, error::report, host::Host, metrics::Metrics,
    services::dependents::runs_that_schedules_read,
};

const HOUR: Duration = Duration::from_secs(3600);
/// Soon enough for a personal scheduler, which may not live for a day.
const FIRST_SWEEP: Duration = Duration::from_secs(600);
const SWEEP_EVERY: Duration = Duration::from_secs(24 * 3600);

/// Deletes what is no longer wanted.
pub(crate) struct GarbageCollector {
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub metrics: Arc<Metrics>,
    pub reserve: Arc<DiskReserve>,
    pub store: Store,
    pub blobs: Blobs,
    pub gc_trigger: Arc<GcTrigger>,
    /// Held for one collection.
    pub lock: Mutex<()>,
}

impl GarbageCollector {
    pub async fn run(self: Arc<Self>) {
        let interval = self.config.retention().map_or(HOUR, |retention| {
            (retention / 2).clamp(Duration::from_secs(1), HOUR)
        });
        let mut next_sweep = Instant::now() + FIRST_SWEEP;
        loop {
            while is_being_backed_up(&self.host.home) {
                sleep(Duration::from_secs(1)).await;
            }
            let began = Instant::now();
            let mode = if began < next_sweep {
                GcMode::Indexed
            } else {
                next_sweep = began + SWEEP_EVERY;
                GcMode::Everything
            };
            if let Err(error) = self.collect(mode).await {
                report(error.context("cannot collect garbage"));
            }
            // A collection reads every reference, so a script that deletes many runs triggers only
            // a few collections.
            sleep(HOUR.min(began.elapsed() * 10)).await;
            let pause = interval.min(next_sweep.saturating_duration_since(Instant::now()));
            let _ = timeout(pause, self.gc_trigger.wait_for_work()).await;
        }
    }

    pub async fn collect(&self, mode: GcMode) -> anyhow::Result<CollectGarbageResponse> {
        let _guard = self.lock.lock().await;
        self.reserve.tend();
        if let Some(retention) = self.config.retention() {
            let still_read: Vec<_> = runs_that_schedules_read(&self.store)
                .await?
                .into_iter()
                .map(|(_, run)| run)
                .collect();
            let cutoff = unix_millis().saturating_sub(retention.as_millis() as i64);
            self.store
                .delete_runs_ended_before(cutoff, &still_read)
                .await?;
        }

        let runs = self.store.purge_deleted_runs().await?;
        let has_garbage = self.gc_trigger.take_garbage();
        if runs == 0 && !has_garbage && mode == GcMode::Indexed {
            return Ok(CollectGarbageResponse::default());
        }
        let (blobs, bytes) = self.blobs.collect(mode).await?;
        tracing::info!(runs, blobs, bytes, "collected garbage");
        self.metrics.collected_bytes.inc_by(bytes);
        Ok(CollectGarbageResponse { runs, blobs, bytes })
    }
}

/// A backup needs the blobs of the moment at which it began, and holds a lock on the home's folder
/// meanwhile.
fn is_being_backed_up(home: &std::path::Path) -> bool {
    std::fs::File::open(home)
        .is_ok_and(|folder| matches!(folder.try_lock(), Err(std::fs::TryLockError::WouldBlock)))
}
