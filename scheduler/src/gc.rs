//! Removing what is no longer wanted: deleted runs, runs past their retention, and blobs that nothing refers to.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use runyard_proto::{CollectGarbageResponse, unix_millis};
use tokio::{
    sync::{Mutex, Notify},
    time::{Instant, sleep, timeout},
};

use crate::{
    Shared, blobs::GcMode, error::unavailable, leader::dependents::runs_that_schedules_read,
};

const HOUR: Duration = Duration::from_secs(3600);
/// Soon enough for a personal scheduler, which may not live for a day.
const FIRST_SWEEP: Duration = Duration::from_secs(600);
const SWEEP_EVERY: Duration = Duration::from_secs(24 * 3600);
/// Lets a download of a checkpoint that has just been replaced finish.
const GARBAGE_DELAY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Gc {
    lock: Mutex<()>,
    at_once: Notify,
    soon: Notify,
    /// Blobs have lost a reference since the last collection began.
    has_garbage: AtomicBool,
}

impl Gc {
    pub fn note_deletion(&self) {
        self.at_once.notify_one();
    }

    pub fn note_garbage(&self) {
        self.has_garbage.store(true, Ordering::Relaxed);
        self.soon.notify_one();
    }

    /// An upload is waiting for room.
    pub fn hurry(&self) {
        if self.has_garbage.load(Ordering::Relaxed) {
            self.at_once.notify_one();
        }
    }

    async fn wait_for_work(&self) {
        let later = async {
            self.soon.notified().await;
            sleep(GARBAGE_DELAY).await;
        };
        tokio::select! {
            () = self.at_once.notified() => {}
            () = later => {}
        }
    }
}

/// A backup needs the blobs of the moment at which it began, and holds a lock on the home's folder meanwhile.
fn is_being_backed_up(home: &std::path::Path) -> bool {
    std::fs::File::open(home)
        .is_ok_and(|folder| matches!(folder.try_lock(), Err(std::fs::TryLockError::WouldBlock)))
}

pub(crate) async fn run_periodically(shared: Arc<Shared>) {
    let interval = shared.config.retention().map_or(HOUR, |retention| {
        (retention / 2).clamp(Duration::from_secs(1), HOUR)
    });
    let mut next_sweep = Instant::now() + FIRST_SWEEP;
    loop {
        while is_being_backed_up(&shared.home) {
            sleep(Duration::from_secs(1)).await;
        }
        let began = Instant::now();
        let mode = if began < next_sweep {
            GcMode::Indexed
        } else {
            next_sweep = began + SWEEP_EVERY;
            GcMode::Everything
        };
        if let Err(error) = collect(&shared, mode).await {
            unavailable(&error.context("cannot collect garbage"));
        }
        // A collection reads every reference, so a script that deletes many runs triggers only a few collections.
        sleep(HOUR.min(began.elapsed() * 10)).await;
        let pause = interval.min(next_sweep.saturating_duration_since(Instant::now()));
        let _ = timeout(pause, shared.gc.wait_for_work()).await;
    }
}

pub(crate) async fn collect(
    shared: &Shared,
    mode: GcMode,
) -> anyhow::Result<CollectGarbageResponse> {
    let _guard = shared.gc.lock.lock().await;
    shared.reserve.tend();
    if let Some(retention) = shared.config.retention() {
        let still_read: Vec<_> = runs_that_schedules_read(&shared.store)
            .await?
            .into_iter()
            .map(|(_, run)| run)
            .collect();
        let cutoff = unix_millis().saturating_sub(retention.as_millis() as i64);
        shared
            .store
            .delete_runs_ended_before(cutoff, &still_read)
            .await?;
    }

    let runs = shared.store.purge_deleted_runs().await?;
    let has_garbage = shared.gc.has_garbage.swap(false, Ordering::Relaxed);
    if runs == 0 && !has_garbage && mode == GcMode::Indexed {
        return Ok(CollectGarbageResponse::default());
    }
    let (blobs, bytes) = shared.blobs.collect(mode).await?;
    tracing::info!(runs, blobs, bytes, "collected garbage");
    shared.metrics.collected_bytes.inc_by(bytes);
    Ok(CollectGarbageResponse { runs, blobs, bytes })
}
