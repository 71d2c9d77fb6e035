//! Endpoints and their deployments: the stored records, and the state of their replicas.

pub(crate) mod batch;
pub(crate) mod counts;
pub(crate) mod keys;
pub(crate) mod management;
mod record;
pub(crate) mod replica;
pub(crate) mod replica_set;
pub(crate) mod revision;
pub(crate) mod view;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use runyard_store::{EndpointRecord, Store};
use tokio::sync::{mpsc, watch};

use self::replica_set::ReplicaSet;
use crate::{
    cluster::notifications::Notifications, error::Error, services::workspaces::Workspaces,
};

pub(crate) struct EndpointHandle {
    pub workspace: String,
    /// As last committed.
    pub record: watch::Sender<Arc<EndpointRecord>>,
    /// By deployment. Each has a controller.
    replica_sets: Mutex<HashMap<String, Arc<ReplicaSet>>>,
}

/// The endpoints, as last committed.
pub(crate) struct Endpoints {
    pub store: Store,
    pub notifications: Arc<Notifications>,
    pub workspaces: Arc<Workspaces>,
    /// To the deployment controller.
    pub added: mpsc::UnboundedSender<OnlineDeployment>,
    /// By workspace and name.
    pub all: Mutex<BTreeMap<(String, String), Arc<EndpointHandle>>>,
    /// Held to read a record and write it back.
    pub lock: tokio::sync::Mutex<()>,
}

impl Endpoints {
    pub fn any_is_online(&self) -> bool {
        self.all
            .lock()
            .values()
            .any(|handle| !handle.now().endpoint.is_batch)
    }

    pub fn find(&self, workspace: &str, name: &str) -> Option<Arc<EndpointHandle>> {
        self.all
            .lock()
            .get(&(workspace.into(), name.into()))
            .cloned()
    }

    pub fn add(&self, workspace: &str, record: EndpointRecord) -> Arc<EndpointHandle> {
        let key = (workspace.to_owned(), record.endpoint.name.clone());
        let handle = EndpointHandle {
            workspace: workspace.into(),
            record: watch::Sender::new(record.into()),
            replica_sets: Mutex::default(),
        };
        self.all.lock().entry(key).or_insert(handle.into()).clone()
    }

    /// Reads the stored endpoints, when a term begins.
    pub async fn load(&self) -> anyhow::Result<()> {
        for (workspace, record) in self.store.endpoints().await? {
            let handle = self.add(&workspace, record);
            self.sync_replica_sets(&handle, &handle.now());
        }
        Ok(())
    }

    pub async fn get(&self, workspace: &str, name: &str) -> Result<Arc<EndpointHandle>, Error> {
        self.find(&self.workspaces.resolve(workspace).await?, name)
            .ok_or_else(|| unknown_endpoint(name))
    }

    pub async fn change<T>(
        &self,
        handle: &Arc<EndpointHandle>,
        change: impl FnOnce(&mut EndpointRecord) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _guard = self.lock.lock().await;
        let mut record = EndpointRecord::clone(&handle.now());
        let name = &record.endpoint.name;
        let registered = self.find(&handle.workspace, name);
        if !registered.is_some_and(|found| Arc::ptr_eq(&found, handle)) {
            return Err(unknown_endpoint(name));
        }

        let result = change(&mut record)?;
        self.store.put_endpoint(&handle.workspace, &record).await?;
        handle.record.send_replace(record.into());
        self.sync_replica_sets(handle, &handle.now());
        self.notifications.anything_changed.wake(&());
        Ok(result)
    }

    fn sync_replica_sets(&self, handle: &Arc<EndpointHandle>, record: &EndpointRecord) {
        let mut replica_sets = handle.replica_sets.lock();
        replica_sets.retain(|name, _| record.deployments.contains_key(name));
        if record.endpoint.is_batch {
            return;
        }
        for name in record.deployments.keys() {
            let replica_set = replica_sets.entry(name.clone()).or_insert_with(|| {
                let replica_set = Arc::<ReplicaSet>::default();
                // An inert scheduler has no controller to hear of it.
                let _ = self.added.send(OnlineDeployment {
                    handle: handle.clone(),
                    name: name.clone(),
                    replica_set: replica_set.clone(),
                });
                replica_set
            });
            replica_set.wake_controller.notify_one();
        }
    }
}

impl EndpointHandle {
    pub fn now(&self) -> Arc<EndpointRecord> {
        self.record.borrow().clone()
    }

    pub fn replica_set(&self, deployment: &str) -> Option<Arc<ReplicaSet>> {
        self.replica_sets.lock().get(deployment).cloned()
    }
}

/// An online deployment that needs a controller.
pub(crate) struct OnlineDeployment {
    pub handle: Arc<EndpointHandle>,
    pub name: String,
    pub replica_set: Arc<ReplicaSet>,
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
            runyard_text::some_of(record.deployments.keys())
        )
    };
    Error::not_found(format!(
        "{} has no deployment named {name}",
        record.endpoint.name
    ))
    .with_hint(hint)
}
