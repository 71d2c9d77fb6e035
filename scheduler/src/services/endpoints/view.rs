//! Endpoints and deployments as clients see them.

use std::sync::Arc;

use runyard_proto::*;
use runyard_store::DeploymentRecord;

use super::{EndpointHandle, replica_set::ReplicaSet};

impl EndpointHandle {
    pub fn view(&self) -> Endpoint {
        let record = self.now();
        let mut endpoint = record.endpoint.clone();
        for (name, deployment) in &record.deployments {
            endpoint
                .deployments
                .push(self.view_deployment(name, deployment));
            if !endpoint.is_batch {
                endpoint.traffic.entry(name.clone()).or_default();
            }
        }
        if !endpoint.is_batch {
            endpoint.scoring_path =
                format!("/endpoints/{}/{}/score", self.workspace, endpoint.name);
        }
        endpoint
    }

    pub fn view_deployment(&self, name: &str, record: &DeploymentRecord) -> Deployment {
        let stored = record.wanted.deployment.clone();
        let Some(replica_set) = self.replica_set(name) else {
            return Deployment {
                state: ProvisioningState::Succeeded.into(),
                ..stored
            };
        };
        let (submitted, unsubmitted) = replica_set
            .all()
            .into_iter()
            .partition(|replica| replica.state().has_run);
        let replicas = view_replicas(submitted, record);
        let unsubmitted = view_replicas(unsubmitted, record);

        let state = provisioning_state(record);
        let may_scale_to_zero =
            state == ProvisioningState::Succeeded && record.settings().min_instances == 0;
        let reason = if record.failure.is_empty() {
            reason(
                &replica_set,
                &[replicas.clone(), unsubmitted].concat(),
                may_scale_to_zero,
            )
        } else {
            record.failure.clone()
        };
        let requests = Some(replica_set.counts.lock().shown(unix_millis()));
        Deployment {
            state: state.into(),
            reason,
            replicas,
            requests,
            last_replica: record.last_replica.clone(),
            ..stored
        }
    }
}

fn provisioning_state(record: &DeploymentRecord) -> ProvisioningState {
    let is_outdated = |number: &u64| *number != record.wanted.number;
    if record.is_deleting {
        ProvisioningState::Deleting
    } else if !record.failure.is_empty() {
        ProvisioningState::Failed
    } else if !record.is_proven && record.fallback.is_none() {
        ProvisioningState::Creating
    } else if !record.is_proven || record.replicas.values().any(is_outdated) {
        ProvisioningState::Updating
    } else {
        ProvisioningState::Succeeded
    }
}

fn view_replicas(
    mut all: Vec<Arc<super::replica::Replica>>,
    record: &DeploymentRecord,
) -> Vec<Replica> {
    all.sort_by_key(|replica| (replica.revision, replica.name.clone()));
    let describe = |replica: &Arc<super::replica::Replica>| {
        let state = replica.state();
        let shown_state = if state.is_stopping || state.ending.is_some() {
            ReplicaState::Stopping
        } else if state.is_ready {
            ReplicaState::Ready
        } else {
            ReplicaState::Starting
        };
        Replica {
            name: replica.name.clone(),
            state: shown_state.into(),
            reason: state.reason.clone(),
            is_outdated: replica.revision != record.wanted.number,
            requests_in_flight: state.in_flight,
        }
    };
    all.iter().map(describe).collect()
}

fn reason(replica_set: &ReplicaSet, replicas: &[Replica], may_scale_to_zero: bool) -> String {
    let count = |is_outdated| {
        replicas
            .iter()
            .filter(|replica| {
                replica.state() == ReplicaState::Ready && replica.is_outdated == is_outdated
            })
            .count()
    };
    let new_ready = count(false);
    let old_ready = count(true);
    let readiness = match (new_ready, old_ready) {
        (0, 0) if replicas.is_empty() && may_scale_to_zero => {
            "It has scaled to zero. A request starts a replica.".into()
        }
        (0, 0) => "No replica is ready.".into(),
        (1, 0) => "1 replica is ready.".into(),
        (new, 0) => format!("{new} replicas are ready."),
        (new, old) => format!("{new} new and {old} old replicas are ready."),
    };

    let mut parts = vec![readiness];
    if let Some(waiting) = replicas
        .iter()
        .find(|replica| replica.state() == ReplicaState::Starting && !replica.reason.is_empty())
    {
        parts.push(format!("{}: {}", waiting.name, waiting.reason));
    }
    if new_ready == 0
        && old_ready == 1
        && replica_set
            .all()
            .iter()
            .any(|replica| replica.state().is_crowded_out)
    {
        parts.push("The last old replica stays until a new one is ready, so the compute needs room for both.".into());
        parts.push("Raise its `max_instances`, or cancel the old replica's run and go without one meanwhile.".into());
    }
    let last_error = replica_set.last_error.lock().clone();
    if !last_error.is_empty() {
        parts.push(last_error);
    }
    parts.join(" ")
}
