//! Telling the garbage collector that there may be work.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use tokio::{sync::Notify, time::sleep};

/// Lets a download of a checkpoint that has just been replaced finish.
const GARBAGE_DELAY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct GcTrigger {
    at_once: Notify,
    soon: Notify,
    /// Blobs have lost a reference since the last collection began.
    has_garbage: AtomicBool,
}

impl GcTrigger {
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

    /// Whether blobs have lost a reference since this was last asked.
    pub fn take_garbage(&self) -> bool {
        self.has_garbage.swap(false, Ordering::Relaxed)
    }

    pub async fn wait_for_work(&self) {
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
