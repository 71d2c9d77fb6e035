//! Waking whoever waits on a key. A wake-up carries no data: the waiter reads the state again.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::watch;

pub struct KeyedNotify<K>(Arc<Mutex<HashMap<K, watch::Sender<()>>>>);

/// Sees every wake-up after its creation, so subscribe first and read the state second.
pub struct Subscription<K: Eq + Hash> {
    key: K,
    receiver: watch::Receiver<()>,
    notify: KeyedNotify<K>,
}

impl<K> Default for KeyedNotify<K> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Eq + Hash + Clone> KeyedNotify<K> {
    pub fn subscribe(&self, key: K) -> Subscription<K> {
        let receiver = self.0.lock().entry(key.clone()).or_default().subscribe();
        Subscription {
            key,
            receiver,
            notify: Self(self.0.clone()),
        }
    }

    pub fn wake(&self, key: &K) {
        if let Some(sender) = self.0.lock().get(key) {
            sender.send_replace(());
        }
    }
}

impl<K: Eq + Hash> Subscription<K> {
    pub async fn woken(&mut self) {
        // The sender stays in the map for as long as this subscription lives.
        let _ = self.receiver.changed().await;
    }
}

impl<K: Eq + Hash> Drop for Subscription<K> {
    fn drop(&mut self) {
        let mut senders = self.notify.0.lock();
        // The receiver is given up under the lock, so that the last subscriber sees that it is the last.
        self.receiver = watch::channel(()).1;
        if senders
            .get(&self.key)
            .is_some_and(|sender| sender.receiver_count() == 0)
        {
            senders.remove(&self.key);
        }
    }
}
