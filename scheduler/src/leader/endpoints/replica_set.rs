//! One deployment's replicas, as requests see them: who is free, and who waits.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use runyard_proto::{OnlineSettings, lock};
use tokio::{sync::Notify, time::timeout};

use super::{counts::Counts, replica::Replica};
use crate::tunnel_pool::RankAddress;

/// Beyond what the replicas can take at once.
const MAX_QUEUE: usize = 256;
/// For a request that finds no replica ready.
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct ReplicaSet {
    pub replicas: Mutex<Vec<Arc<Replica>>>,
    pub counts: Mutex<Counts>,
    /// What keeps the keeper from starting a replica.
    pub trouble: Mutex<String>,
    pub wake_keeper: Notify,
    /// A replica has become ready, or has finished a request.
    pub freed: Notify,
    /// It is fair, and only its holder looks for a replica, so requests are served in order.
    queue_lock: tokio::sync::Mutex<()>,
    load: Mutex<Load>,
}

#[derive(Default)]
struct Load {
    requests: usize,
    /// Their number, times how long there were so many, since the last reading.
    request_seconds: f64,
    changed_at: Option<Instant>,
}

/// A request that waits, or is being answered.
pub(super) struct Ticket(Arc<ReplicaSet>);

/// One of a replica's `max_concurrent_requests`.
pub(super) struct Slot {
    pub replica: Arc<Replica>,
    pub address: RankAddress,
    pool: Arc<ReplicaSet>,
}

pub(super) enum Rejection {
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
        lock(&self.replicas).clone()
    }

    pub fn ready_count(&self) -> usize {
        lock(&self.replicas)
            .iter()
            .filter(|replica| replica.state().takes_requests())
            .count()
    }

    pub fn has_requests(&self) -> bool {
        lock(&self.load).requests > 0
    }

    /// Since the last call.
    pub fn take_request_seconds(&self) -> f64 {
        std::mem::take(&mut lock(&self.load).catch_up().request_seconds)
    }

    pub fn admit(self: &Arc<Self>, settings: &OnlineSettings) -> Result<Ticket, Rejection> {
        let room = self.ready_count() * settings.max_concurrent_requests as usize + MAX_QUEUE;
        let mut load = lock(&self.load);
        if load.requests >= room {
            return Err(Rejection::Busy);
        }
        load.catch_up().requests += 1;
        Ok(Ticket(self.clone()))
    }

    fn try_take(self: &Arc<Self>, most: u32) -> Option<Slot> {
        let mut replicas = lock(&self.replicas);
        let (place, _) = replicas
            .iter()
            .enumerate()
            .filter_map(|(place, it)| {
                Some((
                    place,
                    Some(it.state()).filter(|it| it.takes_requests())?.in_flight,
                ))
            })
            .filter(|(_, in_flight)| *in_flight < most)
            .min_by_key(|(_, in_flight)| *in_flight)?;
        // To the back, so that equals take turns.
        let replica = replicas.remove(place);
        replicas.push(replica.clone());
        let mut state = replica.state();
        let address = state.address.clone().filter(|_| state.takes_requests())?;
        state.in_flight += 1;
        drop(state);
        Some(Slot {
            replica,
            address,
            pool: self.clone(),
        })
    }

    async fn until<T>(&self, mut find: impl FnMut() -> Option<T>) -> T {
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
        let (pool, mut wait) = (&self.0, settings.max_queue_wait_milliseconds);
        if pool.ready_count() == 0 {
            pool.wake_keeper.notify_one();
            let started = pool.until(|| (pool.ready_count() > 0).then_some(()));
            timeout(START_TIMEOUT, started)
                .await
                .map_err(|_| Rejection::NoneIsReady)?;
            // All that have waited for it come at once.
            wait = wait.max(settings.request_timeout_milliseconds);
        }
        let take = async {
            let _first = pool.queue_lock.lock().await;
            pool.until(|| pool.try_take(settings.max_concurrent_requests))
                .await
        };
        match timeout(Duration::from_millis(wait.into()), take).await {
            Ok(slot) => Ok(slot),
            Err(_) if pool.ready_count() == 0 => Err(Rejection::NoneIsReady),
            Err(_) => Err(Rejection::Busy),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.0.load).catch_up().requests -= 1;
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
        self.pool.freed.notify_waiters();
    }
}
