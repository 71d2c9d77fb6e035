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
    let interval = shared
        .config
        .retention()
        .map_or(HOUR, |kept| (kept / 2).clamp(Duration::from_secs(1), HOUR));
    let mut next_sweep = Instant::now() + FIRST_SWEEP;
    loop {
        while is_being_backed_up(&shared.home) {
            sleep(Duration::from_secs(1)).await;
        }
        let began = Instant::now();
        let thoroughness = if began < next_sweep {
            GcMode::Indexed
        } else {
            GcMode::Everything
        };
        if thoroughness == GcMode::Everything {
            next_sweep = began + SWEEP_EVERY;
        }
        if let Err(error) = collect(&shared, thoroughness).await {
            unavailable(&error.context("cannot collect garbage"));
        }
        // A collection reads every reference, so a script that deletes many runs gets few of them.
        sleep(HOUR.min(began.elapsed() * 10)).await;
        let pause = interval.min(next_sweep.saturating_duration_since(Instant::now()));
        let _ = timeout(pause, shared.gc.wait_for_work()).await;
    }
}

pub(crate) async fn collect(
    shared: &Shared,
    thoroughness: GcMode,
) -> anyhow::Result<CollectGarbageResponse> {
    let _turn = shared.gc.lock.lock().await;
    shared.reserve.tend();
    if let Some(kept) = shared.config.retention() {
        let read: Vec<_> = runs_that_schedules_read(&shared.store)
            .await?
            .into_iter()
            .map(|(_, run)| run)
            .collect();
        shared
            .store
            .delete_runs_ended_before(unix_millis().saturating_sub(kept.as_millis() as i64), &read)
            .await?;
    }
    let runs = shared.store.purge_deleted_runs().await?;
    let has_garbage = shared.gc.has_garbage.swap(false, Ordering::Relaxed);
    if runs == 0 && !has_garbage && thoroughness == GcMode::Indexed {
        return Ok(CollectGarbageResponse::default());
    }
    let (blobs, bytes) = shared.blobs.collect(thoroughness).await?;
    tracing::info!(runs, blobs, bytes, "collected garbage");
    shared.metrics.collected_bytes.inc_by(bytes);
    Ok(CollectGarbageResponse { runs, blobs, bytes })
}
