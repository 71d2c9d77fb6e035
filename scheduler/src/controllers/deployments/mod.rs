//! The task that gives an online deployment the replicas that it should have. All that it must
//! remember is in the record.

mod supervisor;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use runyard_control::{
    probes::Ending,
    rollout::{self, Change, Exit, Load, Rollout},
};
use runyard_proto::unix_millis;
use runyard_store::{DeploymentRecord, EndpointRecord, Store};
use runyard_text as text;
use tokio::sync::mpsc;

use self::supervisor::ReplicaSupervisor;
use crate::{
    cluster::{notifications::Notifications, planner_handle::PlannerHandle, tunnels::TunnelPool},
    error::Error,
    services::{
        endpoints::{
            EndpointHandle, Endpoints, OnlineDeployment, replica::Replica, replica_set::ReplicaSet,
        },
        runs::{naming::name_suffix, view::RunViews},
        submit::Submissions,
    },
    term::Term,
};

const TICK: Duration = Duration::from_secs(1);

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
    rollout: Rollout,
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
    let rollout = Rollout::new(Instant::now(), unix_millis(), inherited.len() as u32);
    let mut controller = DeploymentController {
        deps,
        handle,
        name,
        replica_set,
        inherited,
        rollout,
    };
    while controller.is_registered() {
        if let Err(error) = controller.reconcile().await {
            *controller.replica_set.last_error.lock() = error.message().into();
        }
        let _ = tokio::time::timeout(TICK, controller.replica_set.wake_controller.notified()).await;
    }
}

impl DeploymentController {
    /// False once the deployment is gone, even if another has taken its name.
    fn is_registered(&self) -> bool {
        self.handle
            .replica_set(&self.name)
            .is_some_and(|replica_set| Arc::ptr_eq(&replica_set, &self.replica_set))
    }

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

        let deployment = describe_deployment(record);
        self.observe_load(&deployment);
        let has_requests = self.replica_set.has_requests();
        let wanted = self.rollout.wanted(&deployment, has_requests);
        let now = Instant::now();
        let replicas: Vec<_> = all
            .iter()
            .map(|replica| describe_replica(replica, now))
            .collect();
        let decision = self.rollout.decide(now, &deployment, wanted, &replicas);

        for index in decision.retire {
            all[index].retire();
        }
        if decision.clears_error {
            self.replica_set.last_error.lock().clear();
        }
        match decision.change {
            Some(change) => {
                self.change(|endpoint, name| apply(change, endpoint, name))
                    .await
            }
            None => Ok(()),
        }
    }

    fn observe_load(&mut self, deployment: &rollout::Deployment) {
        let now = Instant::now();
        if self.rollout.is_load_due(now, deployment) {
            let load = Load {
                request_seconds: self.replica_set.take_request_seconds(),
                any_replica_is_ready: self.replica_set.ready_count() > 0,
            };
            self.rollout
                .observe_load(now, unix_millis(), deployment, load);
        }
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
            self.replica_set.replicas.lock().push(replica.clone());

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
        let exit = Exit {
            revision: replica.revision,
            has_been_ready: replica.state().has_been_ready,
            ending: &ending,
        };
        self.change(|endpoint, name| {
            let Some(record) = endpoint.deployments.get_mut(name) else {
                return;
            };
            record.replicas.remove(&replica.name);
            if ending.has_run && record.failure.is_empty() {
                record.last_replica.clone_from(&replica.name);
            }
            let rolling_out = record.is_rolling_out().then_some(record.wanted.number);
            if exit.fails_rollout(rolling_out) {
                record.failure = ending.reason.clone();
                record.takes_over = false;
            }
        })
        .await?;
        self.replica_set
            .replicas
            .lock()
            .retain(|other| !Arc::ptr_eq(other, replica));

        if ending.is_failure {
            self.rollout.record_crash(Instant::now(), replica.revision);
            *self.replica_set.last_error.lock() = format!(
                "{} has failed. {}",
                replica.name,
                text::shorten(&ending.reason, 2000)
            );
        }
        Ok(())
    }
}

fn describe_deployment(record: &DeploymentRecord) -> rollout::Deployment {
    rollout::Deployment {
        in_force: record.in_force().map(|revision| revision.number),
        is_rolling_out: record.is_rolling_out(),
        is_deleting: record.is_deleting,
        settings: record.settings(),
    }
}

fn describe_replica(replica: &Replica, now: Instant) -> rollout::Replica {
    let state = replica.state();
    rollout::Replica {
        revision: replica.revision,
        is_running: state.address.is_some(),
        is_ready: state.is_ready,
        is_stopping: state.is_stopping,
        is_crowded_out: state.is_crowded_out,
        has_gone_silent: state.has_gone_silent(now),
        is_unknown: state.is_unknown(now),
    }
}

/// `name` is the deployment's.
fn apply(change: Change, endpoint: &mut EndpointRecord, name: &str) {
    match change {
        Change::Start { revision, count } => {
            let stem = format!("{:.100}_{:.100}", endpoint.endpoint.name, name);
            if let Some(record) = endpoint.deployments.get_mut(name) {
                let names = (0..count).map(|_| (format!("{stem}_{}", name_suffix()), revision));
                record.replicas.extend(names);
            }
        }
        Change::Promote { revision } => promote(endpoint, name, revision),
        Change::Remove => {
            endpoint.deployments.remove(name);
        }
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
