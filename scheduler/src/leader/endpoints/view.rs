//! Endpoints and deployments as clients see them.

use std::sync::Arc;

use runyard_proto::*;

use super::{EndpointHandle, replica_set::ReplicaSet};
use crate::store::DeploymentRecord;

impl EndpointHandle {
    pub(crate) fn view(&self) -> Endpoint {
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

    pub(crate) fn view_deployment(&self, name: &str, record: &DeploymentRecord) -> Deployment {
        let stored = record.wanted.deployment.clone();
        let Some(pool) = self.pool(name) else {
            return Deployment {
                state: ProvisioningState::Succeeded.into(),
                ..stored
            };
        };
        let (submitted, unsubmitted) = pool
            .all()
            .into_iter()
            .partition(|replica| replica.state().has_run);
        let [replicas, unsubmitted] = [submitted, unsubmitted].map(|some| described(some, record));
        let state = match record {
            DeploymentRecord {
                is_deleting: true, ..
            } => ProvisioningState::Deleting,
            _ if !record.failure.is_empty() => ProvisioningState::Failed,
            DeploymentRecord {
                is_proven: false,
                fallback: None,
                ..
            } => ProvisioningState::Creating,
            _ if !record.is_proven
                || record
                    .replicas
                    .values()
                    .any(|number| *number != record.wanted.number) =>
            {
                ProvisioningState::Updating
            }
            _ => ProvisioningState::Succeeded,
        };
        let may_rest =
            state == ProvisioningState::Succeeded && record.settings().min_instances == 0;
        let reason = if record.failure.is_empty() {
            reason(&pool, &[replicas.clone(), unsubmitted].concat(), may_rest)
        } else {
            record.failure.clone()
        };
        let (requests, last_replica) = (
            Some(lock(&pool.counts).shown(unix_millis())),
            record.last_replica.clone(),
        );
        Deployment {
            state: state.into(),
            reason,
            replicas,
            requests,
            last_replica,
            ..stored
        }
    }
}

fn described(
    mut all: Vec<Arc<super::replica::Replica>>,
    record: &DeploymentRecord,
) -> Vec<Replica> {
    all.sort_by_key(|replica| (replica.revision, replica.name.clone()));
    let describe = |replica: &Arc<super::replica::Replica>| {
        let state = replica.state();
        Replica {
            name: replica.name.clone(),
            state: match (state.is_stopping || state.ending.is_some(), state.is_ready) {
                (true, _) => ReplicaState::Stopping,
                (_, true) => ReplicaState::Ready,
                _ => ReplicaState::Starting,
            }
            .into(),
            reason: state.reason.clone(),
            is_outdated: replica.revision != record.wanted.number,
            requests_in_flight: state.in_flight,
        }
    };
    all.iter().map(describe).collect()
}

fn reason(pool: &ReplicaSet, replicas: &[Replica], may_rest: bool) -> String {
    let count = |is_outdated| {
        replicas
            .iter()
            .filter(|it| it.state() == ReplicaState::Ready && it.is_outdated == is_outdated)
            .count()
    };
    let mut parts = vec![match (count(false), count(true)) {
        (0, 0) if replicas.is_empty() && may_rest => {
            "It has scaled to zero. A request starts a replica.".into()
        }
        (0, 0) => "No replica is ready.".into(),
        (1, 0) => "1 replica is ready.".into(),
        (new, 0) => format!("{new} replicas are ready."),
        (new, old) => format!("{new} new and {old} old replicas are ready."),
    }];
    if let Some(waiting) = replicas
        .iter()
        .find(|it| it.state() == ReplicaState::Starting && !it.reason.is_empty())
    {
        parts.push(format!("{}: {}", waiting.name, waiting.reason));
    }
    if (count(false), count(true)) == (0, 1)
        && pool
            .all()
            .iter()
            .any(|replica| replica.state().is_crowded_out)
    {
        parts.push("The last old replica stays until a new one is ready, so the compute needs room for both.".into());
        parts.push("Raise its `max_instances`, or cancel the old replica's run and go without one meanwhile.".into());
    }
    parts.extend(Some(lock(&pool.trouble).clone()).filter(|trouble| !trouble.is_empty()));
    parts.join(" ")
}
