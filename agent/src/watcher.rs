//! Notifications of changes in a folder. One inotify instance serves all attempts, since instances are scarce.

use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};

use futures::StreamExt;
use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask, Watches};
use parking_lot::Mutex;
use tokio::sync::watch;

/// Covers an overflowed event queue and a file system that sends no events.
const SAFETY_INTERVAL: Duration = Duration::from_secs(1);
const UNWATCHED_INTERVAL: Duration = Duration::from_millis(50);

type Senders = Arc<Mutex<HashMap<WatchDescriptor, watch::Sender<()>>>>;

#[derive(Clone)]
pub(crate) struct Watcher {
    watches: Option<Watches>,
    senders: Senders,
}

#[derive(Clone)]
pub(crate) struct Changes {
    receiver: watch::Receiver<()>,
    interval: Duration,
}

impl Watcher {
    pub fn start() -> Self {
        let senders = Senders::default();
        let mut events = match Inotify::init()
            .and_then(|inotify| inotify.into_event_stream(vec![0; 16 << 10]))
        {
            Ok(events) => events,
            Err(error) => {
                tracing::warn!(%error, "inotify is not available, so logs will be polled");
                return Self {
                    watches: None,
                    senders,
                };
            }
        };
        let watcher = Self {
            watches: Some(events.watches()),
            senders: senders.clone(),
        };
        tokio::spawn(async move {
            while let Some(Ok(event)) = events.next().await {
                let mut senders = senders.lock();
                if event.mask.contains(EventMask::IGNORED) {
                    senders.remove(&event.wd);
                } else if let Some(sender) = senders.get(&event.wd) {
                    sender.send_replace(());
                }
            }
        });
        watcher
    }

    /// The watch ends when the folder is removed.
    pub fn watch(&self, folder: &Path) -> Changes {
        let mut senders = self.senders.lock();
        let mask = WatchMask::MODIFY | WatchMask::MOVED_TO | WatchMask::CLOSE_WRITE;
        match self
            .watches
            .clone()
            .and_then(|mut watches| watches.add(folder, mask).ok())
        {
            Some(descriptor) => Changes {
                receiver: senders.entry(descriptor).or_default().subscribe(),
                interval: SAFETY_INTERVAL,
            },
            None => Changes {
                receiver: watch::channel(()).1,
                interval: UNWATCHED_INTERVAL,
            },
        }
    }
}

impl Changes {
    /// May return when nothing has changed.
    pub async fn next(&mut self) {
        tokio::select! {
            Ok(()) = self.receiver.changed() => {}
            () = tokio::time::sleep(self.interval) => {}
        }
    }
}
