//! The task that gives an online deployment the replicas that it should have. All that it must remember is in the record.

pub(crate) mod supervisor;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use runyard_control::replicas::{self, Scaler};
use runyard_proto::{lock, text, unix_millis};
use runyard_store::{DeploymentRecord, EndpointRecord, Store};
use tokio::sync::mpsc;

use self::supervisor::ReplicaSupervisor;
use crate::{
    cluster::{notifications::Notifications, planner_handle::PlannerHandle, tunnels::TunnelPool},
    error::Error,
    services::{
        endpoints::{
            EndpointHandle, Endpoints, OnlineDeployment,
            replica::{Ending, Replica},
            replica_set::ReplicaSet,
        },
        runs::{naming::name_suffix, view::RunViews},
        submit::Submissions,
    },
    term::Term,
};

const TICK: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(300);

/// What every deployment's controller uses.
pub(crate) struct DeploymentDeps {
    pub term: Term,
    pub store: Store,
    pub planner: PlannerHandle,
    pub tunnel_pool: Arc<TunnelPool>,
    pub notifications: Arc<Notifications>,
    pub run_views: Arc<RunViews>,
    pub submissions: Arc<Submissions>,
    pub endpoints: Arc<Endpoints>,
}

struct DeploymentController {
    deps: Arc<DeploymentDeps>,
    handle: Arc<EndpointHandle>,
    name: String,
    replica_set: Arc<ReplicaSet>,
    /// Replicas from before this scheduler, which stay listed while their runs are looked up.
    inherited: BTreeSet<String>,
    scaler: Scaler,
    load_read_at: Instant,
    crashes: Option<Crashes>,
}

/// Replicas of one revision that have failed in a row.
#[derive(Clone, Copy)]
struct Crashes {
    revision: u64,
    count: u32,
    last_at: Instant,
}

/// Gives each deployment a task of its own.
pub(crate) async fn run(
    deps: Arc<DeploymentDeps>,
    mut added: mpsc::UnboundedReceiver<OnlineDeployment>,
) {
    while let Some(deployment) = added.recv().await {
        deps.term.spawn(control(deps.clone(), deployment));
    }
}

async fn control(deps: Arc<DeploymentDeps>, deployment: OnlineDeployment) {
    let OnlineDeployment {
        handle,
        name,
        replica_set,
    } = deployment;
    let inherited: BTreeSet<_> = match handle.now().deployments.get(&name) {
        Some(record) => record.replicas.keys().cloned().collect(),
        None => BTreeSet::new(),
    };
    let scaler = Scaler::starting_with(unix_millis(), inherited.len() as u32);
    let mut controller = DeploymentController {
        deps,
        handle,
        name,
        replica_set,
        inherited,
        scaler,
        load_read_at: Instant::now(),
        crashes: None,
    };
    while controller
        .handle
        .replica_set(&controller.name)
        .is_some_and(|replica_set| Arc::ptr_eq(&replica_set, &controller.replica_set))
    {
        if let Err(error) = controller.reconcile().await {
            *lock(&controller.replica_set.last_error) = error.message().into();
        }
        let _ = tokio::time::timeout(TICK, controller.replica_set.wake_controller.notified()).await;
    }
}

impl DeploymentController {
    /// Each change of the record wakes the task again, so a call makes at most one change.
    async fn reconcile(&mut self) -> Result<(), Error> {
        let endpoint = self.handle.now();
        let Some(record) = endpoint.deployments.get(&self.name) else {
            return Ok(());
        };
        self.adopt(record).await?;
        let all = self.replica_set.all();
        if let Some((replica, ending)) = all
            .iter()
            .find_map(|replica| Some((replica, replica.state().ending.clone()?)))
        {
            return self.handle_exit(replica, ending).await;
        }
        if record.is_deleting && all.is_empty() {
            return self
                .change(|endpoint, name| {
                    endpoint.deployments.remove(name);
                })
                .await;
        }

        let wanted = self.wanted(record);
        let number = record.in_force().map(|revision| revision.number);
        let is_unknown_and_outdated = |replica: &Arc<Replica>| {
            Some(replica.revision) != number && replica.state().is_unknown()
        };
        if wanted > 0 && all.iter().any(is_unknown_and_outdated) {
            return Ok(());
        }

        let (stopping, live): (Vec<_>, Vec<_>) =
            all.iter().partition(|replica| replica.state().is_stopping);
        let described: Vec<_> = live
            .iter()
            .map(|replica| describe(replica, number))
            .collect();
        let step = replicas::next_step(wanted, &described, !stopping.is_empty());
        for index in step.retire {
            live[index].retire();
        }

        let ready = described
            .iter()
            .filter(|replica| replica.is_current && replica.is_ready)
            .count();
        let Some(revision) = record.in_force() else {
            return Ok(());
        };
        let min_ready = revision
            .deployment
            .online()
            .map_or(1, |settings| settings.min_instances.max(1));
        if record.is_rolling_out() && ready >= min_ready as usize {
            return self
                .change(|endpoint, name| promote(endpoint, name, revision.number))
                .await;
        }
        if ready >= wanted {
            lock(&self.replica_set.last_error).clear();
        }

        if step.start == 0 || self.is_backing_off(revision.number) {
            return Ok(());
        }
        let stem = format!("{:.100}_{:.100}", endpoint.endpoint.name, self.name);
        let names = (0..step.start).map(|_| (format!("{stem}_{}", name_suffix()), revision.number));
        self.change(|endpoint, name| {
            if let Some(record) = endpoint.deployments.get_mut(name) {
                record.replicas.extend(names);
            }
        })
        .await
    }

    async fn change(&self, change: impl FnOnce(&mut EndpointRecord, &str)) -> Result<(), Error> {
        let change = |endpoint: &mut EndpointRecord| {
            change(endpoint, &self.name);
            Ok(())
        };
        self.deps.endpoints.change(&self.handle, change).await
    }

    /// Gives each replica in the record its task.
    async fn adopt(&self, record: &DeploymentRecord) -> Result<(), Error> {
        let known = self.replica_set.all();
        for (name, number) in &record.replicas {
            if known.iter().any(|replica| replica.name == *name) {
                continue;
            }
            let revision = record
                .in_force()
                .filter(|revision| revision.number == *number)
                .cloned();
            let job = match &revision {
                Some(revision) => Some(revision.job.clone()),
                None => self
                    .deps
                    .store
                    .find_run(&self.handle.workspace, name)
                    .await?
                    .map(|run| run.job),
            };
            let replica = Arc::new(Replica::new(
                name.clone(),
                *number,
                job.as_ref(),
                self.inherited.contains(name),
            ));
            lock(&self.replica_set.replicas).push(replica.clone());

            let handle = self.handle.clone();
            let name = self.name.clone();
            let settings = move || {
                handle
                    .now()
                    .deployments
                    .get(&name)
                    .map(DeploymentRecord::settings)
                    .unwrap_or_default()
            };
            let supervisor = ReplicaSupervisor {
                deps: self.deps.clone(),
                workspace: self.handle.workspace.clone(),
                replica_set: self.replica_set.clone(),
                replica,
                revision,
                settings,
            };
            self.deps.term.spawn(supervisor.run());
        }
        Ok(())
    }

    async fn handle_exit(&mut self, replica: &Arc<Replica>, ending: Ending) -> Result<(), Error> {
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
                record.failure = ending.reason.clone();
                record.takes_over = false;
            }
        })
        .await?;
        lock(&self.replica_set.replicas).retain(|other| !Arc::ptr_eq(other, replica));

        if ending.is_failure {
            let earlier = match self.crashes {
                Some(crashes)
                    if crashes.revision == replica.revision
                        && crashes.last_at.elapsed() < 2 * MAX_BACKOFF =>
                {
                    crashes.count
                }
                _ => 0,
            };
            self.crashes = Some(Crashes {
                revision: replica.revision,
                count: earlier + 1,
                last_at: Instant::now(),
            });
            *lock(&self.replica_set.last_error) = format!(
                "{} has failed. {}",
                replica.name,
                text::shorten(&ending.reason, 2000)
            );
        }
        Ok(())
    }

    /// The first replica that fails is replaced at once.
    fn is_backing_off(&self, revision: u64) -> bool {
        let pause =
            |count: u32| Duration::from_secs((1 << (count - 1).min(16)) - 1).min(MAX_BACKOFF);
        self.crashes.is_some_and(|crashes| {
            crashes.revision == revision && crashes.last_at.elapsed() < pause(crashes.count)
        })
    }

    fn wanted(&mut self, record: &DeploymentRecord) -> usize {
        if record.in_force().is_none() {
            return 0;
        }
        let settings = record.settings();
        let elapsed = self.load_read_at.elapsed();
        let is_rolling_out = record.is_rolling_out();
        if elapsed.as_secs() >= settings.polling_seconds.max(1).into() {
            self.load_read_at = Instant::now();
            let mut load = self.replica_set.take_request_seconds() / elapsed.as_secs_f64();
            // Requests that have piled up before the first replica say little of how many are needed.
            if self.replica_set.ready_count() == 0 {
                load = load.min(f64::MIN_POSITIVE);
            }
            if is_rolling_out {
                load = load.max(f64::MIN_POSITIVE);
            }
            self.scaler.observe(&settings, unix_millis(), load);
        }

        let wanted = self.scaler.wanted(&settings) as usize;
        if is_rolling_out || self.replica_set.has_requests() {
            wanted.max(1)
        } else {
            wanted
        }
    }
}

/// The replica as `runyard_control` sees it. `current` is the number of the revision in force.
fn describe(replica: &Replica, current: Option<u64>) -> replicas::Replica {
    let state = replica.state();
    replicas::Replica {
        is_current: Some(replica.revision) == current && !state.has_gone_silent(),
        is_running: state.address.is_some(),
        is_ready: state.is_ready,
        is_crowded_out: state.is_crowded_out,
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
    record.is_proven = true;
    record.fallback = None;
    if record.takes_over {
        record.takes_over = false;
        endpoint.give_all_to(name);
    }
}
