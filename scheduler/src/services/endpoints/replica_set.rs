//! One deployment's replicas, as requests see them: who is free, and who waits.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use runyard_proto::OnlineSettings;
use tokio::{sync::Notify, time::timeout};

use super::{counts::Counts, replica::Replica};
use crate::cluster::tunnels::RankAddress;

/// How many requests may wait, beyond what the replicas can take at once.
const MAX_QUEUE: usize = 256;
/// How long a request waits if it finds no replica ready.
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct ReplicaSet {
    pub replicas: Mutex<Vec<Arc<Replica>>>,
    pub counts: Mutex<Counts>,
    /// What keeps the controller from starting a replica.
    pub last_error: Mutex<String>,
    pub wake_controller: Notify,
    /// A replica has become ready, or has finished a request.
    pub freed: Notify,
    /// This lock is fair, and only its holder looks for a replica, so requests are served in order.
    queue_lock: tokio::sync::Mutex<()>,
    load: Mutex<Load>,
}

#[derive(Default)]
struct Load {
    requests: usize,
    /// The number of requests, integrated over the time since the last reading.
    request_seconds: f64,
    changed_at: Option<Instant>,
}

/// A request that waits, or is being answered.
pub(crate) struct Ticket(Arc<ReplicaSet>);

/// One of a replica's `max_concurrent_requests`.
pub(crate) struct Slot {
    pub replica: Arc<Replica>,
    pub address: RankAddress,
    replica_set: Arc<ReplicaSet>,
}

pub(crate) enum Rejection {
    Busy,
    NoneIsReady,
}

impl Load {
    fn catch_up(&mut self) -> &mut Self {
        let since = self
            .changed_at
            .replace(Instant::now())
            .map(|at| at.elapsed())
            .unwrap_or_default();
        self.request_seconds += self.requests as f64 * since.as_secs_f64();
        self
    }
}

impl ReplicaSet {
    pub fn all(&self) -> Vec<Arc<Replica>> {
        self.replicas.lock().clone()
    }

    pub fn ready_count(&self) -> usize {
        self.replicas
            .lock()
            .iter()
            .filter(|replica| replica.state().takes_requests())
            .count()
    }

    pub fn has_requests(&self) -> bool {
        self.load.lock().requests > 0
    }

    /// The request-seconds since the last call.
    pub fn take_request_seconds(&self) -> f64 {
        std::mem::take(&mut self.load.lock().catch_up().request_seconds)
    }

    pub fn admit(self: &Arc<Self>, settings: &OnlineSettings) -> Result<Ticket, Rejection> {
        let room = self.ready_count() * settings.max_concurrent_requests as usize + MAX_QUEUE;
        let mut load = self.load.lock();
        if load.requests >= room {
            return Err(Rejection::Busy);
        }
        load.catch_up().requests += 1;
        Ok(Ticket(self.clone()))
    }

    fn try_take(self: &Arc<Self>, max_in_flight: u32) -> Option<Slot> {
        let mut replicas = self.replicas.lock();
        let (index, _) = replicas
            .iter()
            .enumerate()
            .filter_map(|(index, replica)| {
                let state = replica.state();
                let has_room = state.takes_requests() && state.in_flight < max_in_flight;
                has_room.then_some((index, state.in_flight))
            })
            .min_by_key(|(_, in_flight)| *in_flight)?;

        // To the back, so that equals take turns.
        let replica = replicas.remove(index);
        replicas.push(replica.clone());
        let mut state = replica.state();
        if !state.takes_requests() {
            return None;
        }
        let address = state.address.clone()?;
        state.in_flight += 1;
        drop(state);
        Some(Slot {
            replica,
            address,
            replica_set: self.clone(),
        })
    }

    async fn wait_for<T>(&self, mut find: impl FnMut() -> Option<T>) -> T {
        loop {
            let freed = self.freed.notified();
            match find() {
                Some(found) => return found,
                None => freed.await,
            }
        }
    }
}

impl Ticket {
    pub async fn slot(&self, settings: &OnlineSettings) -> Result<Slot, Rejection> {
        let replica_set = &self.0;
        let mut wait = settings.max_queue_wait_milliseconds;
        if replica_set.ready_count() == 0 {
            replica_set.wake_controller.notify_one();
            let started = replica_set.wait_for(|| (replica_set.ready_count() > 0).then_some(()));
            timeout(START_TIMEOUT, started)
                .await
                .map_err(|_| Rejection::NoneIsReady)?;
            // All the requests that have waited for the first replica come at once.
            wait = wait.max(settings.request_timeout_milliseconds);
        }

        let take = async {
            let _guard = replica_set.queue_lock.lock().await;
            replica_set
                .wait_for(|| replica_set.try_take(settings.max_concurrent_requests))
                .await
        };
        match timeout(Duration::from_millis(wait.into()), take).await {
            Ok(slot) => Ok(slot),
            Err(_) if replica_set.ready_count() == 0 => Err(Rejection::NoneIsReady),
            Err(_) => Err(Rejection::Busy),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.load.lock().catch_up().requests -= 1;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.replica.state();
        state.in_flight -= 1;
        if state.is_stopping {
            self.replica.wake.notify_one();
        }
        drop(state);
        self.replica_set.freed.notify_waiters();
    }
}
