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

use runyard_proto::lock;
use tokio::sync::watch;

use self::replica_set::ReplicaSet;
use super::Leader;
use crate::{
    Shared,
    error::{Error, OrUnavailable},
    store::EndpointRecord,
};

pub(crate) use self::gateway::routes;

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
    /// By deployment. Each has a controller.
    replica_sets: Mutex<HashMap<String, Arc<ReplicaSet>>>,
}

impl EndpointRegistry {
    pub fn any_is_online(&self) -> bool {
        lock(&self.all)
            .values()
            .any(|handle| !handle.now().endpoint.is_batch)
    }

    pub(crate) fn find(&self, workspace: &str, name: &str) -> Option<Arc<EndpointHandle>> {
        lock(&self.all)
            .get(&(workspace.into(), name.into()))
            .cloned()
    }

    pub(crate) fn add(&self, workspace: &str, record: EndpointRecord) -> Arc<EndpointHandle> {
        let key = (workspace.to_owned(), record.endpoint.name.clone());
        let handle = EndpointHandle {
            workspace: workspace.into(),
            record: watch::Sender::new(record.into()),
            replica_sets: Mutex::default(),
        };
        lock(&self.all).entry(key).or_insert(handle.into()).clone()
    }
}

impl EndpointHandle {
    pub(crate) fn now(&self) -> Arc<EndpointRecord> {
        self.record.borrow().clone()
    }

    fn replica_set(&self, deployment: &str) -> Option<Arc<ReplicaSet>> {
        lock(&self.replica_sets).get(deployment).cloned()
    }
}

pub(crate) async fn keep_endpoints(shared: &Arc<Shared>) -> anyhow::Result<()> {
    for (workspace, record) in shared.store.endpoints().await? {
        let handle = shared.endpoints.add(&workspace, record);
        Leader(shared.clone()).sync_replica_sets(&handle, &handle.now());
    }
    Ok(())
}

impl Leader {
    pub(crate) async fn endpoint(
        &self,
        workspace: &str,
        name: &str,
    ) -> Result<Arc<EndpointHandle>, Error> {
        self.endpoints
            .find(&self.workspace(workspace).await?, name)
            .ok_or_else(|| unknown_endpoint(name))
    }

    pub(crate) async fn change_endpoint<T>(
        &self,
        handle: &Arc<EndpointHandle>,
        change: impl FnOnce(&mut EndpointRecord) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _guard = self.endpoints.lock.lock().await;
        let mut record = EndpointRecord::clone(&handle.now());
        let name = &record.endpoint.name;
        let registered = self.endpoints.find(&handle.workspace, name);
        if !registered.is_some_and(|found| Arc::ptr_eq(&found, handle)) {
            return Err(unknown_endpoint(name));
        }

        let result = change(&mut record)?;
        self.store
            .put_endpoint(&handle.workspace, &record)
            .await
            .or_unavailable()?;
        handle.record.send_replace(record.into());
        self.sync_replica_sets(handle, &handle.now());
        self.anything_changed.wake(&());
        Ok(result)
    }

    fn sync_replica_sets(&self, handle: &Arc<EndpointHandle>, record: &EndpointRecord) {
        let mut replica_sets = lock(&handle.replica_sets);
        replica_sets.retain(|name, _| record.deployments.contains_key(name));
        if record.endpoint.is_batch {
            return;
        }
        for name in record.deployments.keys() {
            let replica_set = replica_sets.entry(name.clone()).or_insert_with(|| {
                let replica_set = Arc::<ReplicaSet>::default();
                self.spawn_unless_inert(controller::run(
                    self.clone(),
                    handle.clone(),
                    name.clone(),
                    replica_set.clone(),
                ));
                replica_set
            });
            replica_set.wake_controller.notify_one();
        }
    }
}

fn unknown_endpoint(name: &str) -> Error {
    let hint = "see `runyard online-endpoint list` and `runyard batch-endpoint list`, or create it with their `create`";
    Error::not_found(format!("there is no endpoint named {name}")).with_hint(hint)
}

pub(crate) fn unknown_deployment(record: &EndpointRecord, name: &str) -> Error {
    let hint = if record.deployments.is_empty() {
        let noun = record.endpoint.noun().replace("endpoint", "deployment");
        format!("create one with `runyard {noun} create`")
    } else {
        format!(
            "it has {}",
            runyard_proto::text::some_of(record.deployments.keys())
        )
    };
    Error::not_found(format!(
        "{} has no deployment named {name}",
        record.endpoint.name
    ))
    .with_hint(hint)
}
