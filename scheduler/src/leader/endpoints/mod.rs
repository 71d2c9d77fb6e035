//! Endpoints: the stored records, the tasks that keep their replicas going, and the gateway in front of those.

mod batch;
mod controller;
mod counts;
pub(crate) mod gateway;
mod keys;
mod relay;
mod replica;
mod replica_set;
mod revision;
mod view;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use runyard_proto::{lock, refusal::refuse};
use tokio::sync::watch;
use tonic::{Code, Status};

pub(crate) use self::gateway::routes;
use self::replica_set::ReplicaSet;
use super::Leader;
use crate::{Shared, error::OrUnavailable, store::EndpointRecord};

#[derive(Default)]
pub(crate) struct EndpointRegistry {
    /// By workspace and name.
    pub all: Mutex<BTreeMap<(String, String), Arc<EndpointHandle>>>,
    /// Held to read a record and write it back.
    pub lock: tokio::sync::Mutex<()>,
}

pub(crate) struct EndpointHandle {
    pub workspace: String,
    /// As last committed.
    pub record: watch::Sender<Arc<EndpointRecord>>,
    /// By deployment. Each has a keeper.
    pools: Mutex<HashMap<String, Arc<ReplicaSet>>>,
}

impl EndpointRegistry {
    pub fn any_is_online(&self) -> bool {
        lock(&self.all)
            .values()
            .any(|kept| !kept.now().endpoint.is_batch)
    }

    pub(crate) fn find(&self, workspace: &str, name: &str) -> Option<Arc<EndpointHandle>> {
        lock(&self.all)
            .get(&(workspace.into(), name.into()))
            .cloned()
    }

    pub(crate) fn add(&self, workspace: &str, record: EndpointRecord) -> Arc<EndpointHandle> {
        let key = (workspace.to_owned(), record.endpoint.name.clone());
        let kept = EndpointHandle {
            workspace: workspace.into(),
            record: watch::Sender::new(record.into()),
            pools: <_>::default(),
        };
        lock(&self.all).entry(key).or_insert(kept.into()).clone()
    }
}

impl EndpointHandle {
    pub(crate) fn now(&self) -> Arc<EndpointRecord> {
        self.record.borrow().clone()
    }

    fn pool(&self, deployment: &str) -> Option<Arc<ReplicaSet>> {
        lock(&self.pools).get(deployment).cloned()
    }
}

pub(crate) async fn keep_endpoints(shared: &Arc<Shared>) -> anyhow::Result<()> {
    for (workspace, record) in shared.store.endpoints().await? {
        let kept = shared.endpoints.add(&workspace, record);
        Leader(shared.clone()).match_pools(&kept, &kept.now());
    }
    Ok(())
}

impl Leader {
    pub(crate) async fn endpoint(
        &self,
        workspace: &str,
        name: &str,
    ) -> Result<Arc<EndpointHandle>, Status> {
        self.endpoints
            .find(&self.workspace(workspace).await?, name)
            .ok_or_else(|| unknown_endpoint(name))
    }

    pub(crate) async fn change_endpoint<T>(
        &self,
        kept: &Arc<EndpointHandle>,
        change: impl FnOnce(&mut EndpointRecord) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let _turn = self.endpoints.lock.lock().await;
        let mut record = EndpointRecord::clone(&kept.now());
        let name = &record.endpoint.name;
        if !self
            .endpoints
            .find(&kept.workspace, name)
            .is_some_and(|found| Arc::ptr_eq(&found, kept))
        {
            return Err(unknown_endpoint(name));
        }
        let result = change(&mut record)?;
        self.store
            .put_endpoint(&kept.workspace, &record)
            .await
            .or_unavailable()?;
        kept.record.send_replace(record.into());
        self.match_pools(kept, &kept.now());
        self.anything_changed.wake(&());
        Ok(result)
    }

    fn match_pools(&self, kept: &Arc<EndpointHandle>, record: &EndpointRecord) {
        let mut pools = lock(&kept.pools);
        pools.retain(|name, _| record.deployments.contains_key(name));
        for name in record
            .deployments
            .keys()
            .filter(|_| !record.endpoint.is_batch)
        {
            let pool = pools.entry(name.clone()).or_insert_with(|| {
                let pool = Arc::<ReplicaSet>::default();
                self.spawn_unless_inert(controller::keep(
                    self.clone(),
                    kept.clone(),
                    name.clone(),
                    pool.clone(),
                ));
                pool
            });
            pool.wake_keeper.notify_one();
        }
    }
}

fn unknown_endpoint(name: &str) -> Status {
    let hint = "see `runyard online-endpoint list` and `runyard batch-endpoint list`, or create it with their `create`";
    refuse(
        Code::NotFound,
        format!("there is no endpoint named {name}"),
        hint,
    )
}

pub(crate) fn unknown_deployment(record: &EndpointRecord, name: &str) -> Status {
    let hint = match record.deployments.is_empty() {
        true => {
            format!(
                "create one with `runyard {} create`",
                record.endpoint.noun().replace("endpoint", "deployment")
            )
        }
        false => format!(
            "it has {}",
            runyard_proto::text::some_of(record.deployments.keys())
        ),
    };
    refuse(
        Code::NotFound,
        format!("{} has no deployment named {name}", record.endpoint.name),
        hint,
    )
}
