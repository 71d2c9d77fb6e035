//! The task that gives an online deployment the replicas that it should have. All that it must remember is in the record.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use runyard_control::replicas::{self, Scaler};
use runyard_proto::{lock, text, unix_millis};
use tonic::Status;

use super::{
    EndpointHandle,
    replica::{Ending, Replica, ReplicaSupervisor},
    replica_set::ReplicaSet,
};
use crate::{
    error::OrUnavailable,
    leader::{Leader, runs::naming::name_suffix},
    store::{DeploymentRecord, EndpointRecord},
};

const TICK: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(300);

struct DeploymentController {
    leader: Leader,
    kept: Arc<EndpointHandle>,
    name: String,
    pool: Arc<ReplicaSet>,
    /// Replicas from before this scheduler, which stay listed while their runs are looked up.
    inherited: BTreeSet<String>,
    scaler: Scaler,
    load_read_at: Instant,
    /// How many replicas of which revision have failed in a row, and when the last did.
    crashes: Option<(u64, u32, Instant)>,
}

pub(super) async fn keep(
    leader: Leader,
    kept: Arc<EndpointHandle>,
    name: String,
    pool: Arc<ReplicaSet>,
) {
    let inherited: BTreeSet<_> = kept
        .now()
        .deployments
        .get(&name)
        .iter()
        .flat_map(|record| record.replicas.keys().cloned())
        .collect();
    let scaler = Scaler::starting_with(unix_millis(), inherited.len() as u32);
    let mut keeper = DeploymentController {
        leader,
        kept,
        name,
        pool,
        inherited,
        scaler,
        load_read_at: Instant::now(),
        crashes: None,
    };
    while keeper
        .kept
        .pool(&keeper.name)
        .is_some_and(|pool| Arc::ptr_eq(&pool, &keeper.pool))
    {
        if let Err(status) = keeper.act().await {
            *lock(&keeper.pool.trouble) = status.message().into();
        }
        let _ = tokio::time::timeout(TICK, keeper.pool.wake_keeper.notified()).await;
    }
}

impl DeploymentController {
    /// Each change of the record wakes it again, so it makes one at a time.
    async fn act(&mut self) -> Result<(), Status> {
        let endpoint = self.kept.now();
        let Some(record) = endpoint.deployments.get(&self.name) else {
            return Ok(());
        };
        self.adopt(record).await?;
        let all = self.pool.all();
        if let Some((replica, ending)) = all
            .iter()
            .find_map(|it| Some((it, it.state().ending.clone()?)))
        {
            return self.handle_exit(replica, ending).await;
        }
        if record.is_deleting && all.is_empty() {
            let remove =
                |endpoint: &mut EndpointRecord| Ok(endpoint.deployments.remove(&self.name));
            return self
                .leader
                .change_endpoint(&self.kept, remove)
                .await
                .map(drop);
        }
        let (wanted, number) = (
            self.wanted(record),
            record.in_force().map(|revision| revision.number),
        );
        if wanted > 0
            && all
                .iter()
                .any(|it| Some(it.revision) != number && it.state().is_unknown())
        {
            return Ok(());
        }
        let (stopping, live): (Vec<_>, Vec<_>) =
            all.iter().partition(|replica| replica.state().is_stopping);
        let describe = |replica: &&Arc<Replica>| {
            let state = replica.state();
            replicas::Replica {
                is_current: Some(replica.revision) == number && !state.has_gone_silent(),
                is_running: state.address.is_some(),
                is_ready: state.is_ready,
                is_crowded_out: state.is_crowded_out,
            }
        };
        let seen: Vec<_> = live.iter().map(describe).collect();
        let step = replicas::next_step(wanted, &seen, !stopping.is_empty());
        step.retire
            .into_iter()
            .for_each(|place| live[place].retire());
        let ready = seen
            .iter()
            .filter(|replica| replica.is_current && replica.is_ready)
            .count();
        let Some(revision) = record.in_force() else {
            return Ok(());
        };
        let least = revision
            .deployment
            .online()
            .map_or(1, |settings| settings.min_instances.max(1));
        if record.is_rolling_out() && ready >= least as usize {
            return self
                .change(|endpoint, name| promote(endpoint, name, revision.number))
                .await;
        }
        if ready >= wanted {
            lock(&self.pool.trouble).clear();
        }
        if step.start == 0 || self.is_backing_off(revision.number) {
            return Ok(());
        }
        let stem = format!("{:.100}_{:.100}", endpoint.endpoint.name, self.name);
        let names = (0..step.start).map(|_| (format!("{stem}_{}", name_suffix()), revision.number));
        self.change(|endpoint, name| {
            endpoint
                .deployments
                .entry(name.into())
                .and_modify(|record| record.replicas.extend(names));
        })
        .await
    }

    async fn change(&self, change: impl FnOnce(&mut EndpointRecord, &str)) -> Result<(), Status> {
        let change = |endpoint: &mut EndpointRecord| {
            change(endpoint, &self.name);
            Ok(())
        };
        self.leader.change_endpoint(&self.kept, change).await
    }

    /// Gives each replica in the record its task.
    async fn adopt(&self, record: &DeploymentRecord) -> Result<(), Status> {
        let known = self.pool.all();
        for (name, number) in record
            .replicas
            .iter()
            .filter(|(name, _)| known.iter().all(|it| it.name != **name))
        {
            let revision = record
                .in_force()
                .filter(|revision| revision.number == *number)
                .cloned();
            let job = match &revision {
                Some(revision) => Some(revision.job.clone()),
                None => self
                    .leader
                    .store
                    .find_run(&self.kept.workspace, name)
                    .await
                    .or_unavailable()?
                    .map(|run| run.job),
            };
            let replica = Arc::new(Replica::new(
                name.clone(),
                *number,
                job.as_ref(),
                self.inherited.contains(name),
            ));
            lock(&self.pool.replicas).push(replica.clone());
            let (kept, name) = (self.kept.clone(), self.name.clone());
            let settings = move || {
                kept.now()
                    .deployments
                    .get(&name)
                    .map(DeploymentRecord::settings)
                    .unwrap_or_default()
            };
            let (leader, workspace, pool) = (
                self.leader.clone(),
                self.kept.workspace.clone(),
                self.pool.clone(),
            );
            self.leader.spawn(
                ReplicaSupervisor {
                    leader,
                    workspace,
                    pool,
                    replica,
                    revision,
                    settings,
                }
                .run(),
            );
        }
        Ok(())
    }

    async fn handle_exit(&mut self, replica: &Arc<Replica>, ending: Ending) -> Result<(), Status> {
        let never_served = ending.is_failure && !replica.state().has_been_ready;
        self.change(|endpoint, name| {
            let Some(record) = endpoint.deployments.get_mut(name) else {
                return;
            };
            record.replicas.remove(&replica.name);
            let is_rolling_out =
                record.is_rolling_out() && record.wanted.number == replica.revision;
            if ending.has_run && record.failure.is_empty() {
                record.last_replica.clone_from(&replica.name);
            }
            if never_served && is_rolling_out {
                (record.failure, record.takes_over) = (ending.reason.clone(), false);
            }
        })
        .await?;
        lock(&self.pool.replicas).retain(|other| !Arc::ptr_eq(other, replica));
        if ending.is_failure {
            let earlier = self
                .crashes
                .filter(|(of, _, at)| *of == replica.revision && at.elapsed() < 2 * MAX_BACKOFF);
            self.crashes = Some((
                replica.revision,
                earlier.map_or(0, |(_, count, _)| count) + 1,
                Instant::now(),
            ));
            *lock(&self.pool.trouble) = format!(
                "{} has failed. {}",
                replica.name,
                text::shorten(&ending.reason, 2000)
            );
        }
        Ok(())
    }

    /// The first that fails is replaced at once.
    fn is_backing_off(&self, revision: u64) -> bool {
        let pause =
            |count: u32| Duration::from_secs((1 << (count - 1).min(16)) - 1).min(MAX_BACKOFF);
        self.crashes
            .is_some_and(|(of, count, at)| of == revision && at.elapsed() < pause(count))
    }

    fn wanted(&mut self, record: &DeploymentRecord) -> usize {
        if record.in_force().is_none() {
            return 0;
        }
        let (settings, elapsed) = (record.settings(), self.load_read_at.elapsed());
        let is_rolling_out = record.is_rolling_out();
        if elapsed.as_secs() >= settings.polling_seconds.max(1).into() {
            self.load_read_at = Instant::now();
            let load = self.pool.take_request_seconds() / elapsed.as_secs_f64();
            // Requests that have piled up before the first replica say little of how many are needed.
            let load = if self.pool.ready_count() == 0 {
                load.min(f64::MIN_POSITIVE)
            } else {
                load
            };
            self.scaler.observe(
                &settings,
                unix_millis(),
                if is_rolling_out {
                    load.max(f64::MIN_POSITIVE)
                } else {
                    load
                },
            );
        }
        self.scaler
            .wanted(&settings)
            .max((is_rolling_out || self.pool.has_requests()).into()) as usize
    }
}

/// The deployment may have been changed since its replicas were counted.
fn promote(endpoint: &mut EndpointRecord, name: &str, number: u64) {
    let Some(record) = endpoint
        .deployments
        .get_mut(name)
        .filter(|record| record.wanted.number == number)
    else {
        return;
    };
    (record.is_proven, record.fallback) = (true, None);
    if std::mem::take(&mut record.takes_over) {
        endpoint.give_all_to(name);
    }
}
