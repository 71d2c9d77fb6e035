//! Compute instances: a cluster of at most one node, and a run on it that has JupyterLab.

pub(crate) mod management;
pub(crate) mod own_run;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use parking_lot::{Mutex, MutexGuard};
use runyard_planner::{Planner, Request, RunId, RunKind};
use runyard_proto::*;
use runyard_store::{InstanceRecord, Store, StoredRun};
use tokio::sync::{Notify, mpsc, watch};

use crate::{
    auth::users::{Principal, Users, require_owner},
    cluster::notifications::Notifications,
    config::Config,
    error::Error,
    host::Host,
    services::{computes::Computes, runs::naming::name_suffix},
};

/// The service as which JupyterLab listens.
pub(crate) const JUPYTER: &str = "jupyter";

pub(crate) struct InstanceHandle {
    /// As last committed.
    pub record: watch::Sender<Arc<InstanceRecord>>,
    observed: Mutex<ObservedState>,
    pub wake: Notify,
}

/// What the controller has observed of the instance's live run.
#[derive(Default)]
pub(crate) struct ObservedState {
    pub run: Option<RunId>,
    pub is_ready: bool,
    pub reason: String,
    pub used_at: Option<Instant>,
}

impl InstanceHandle {
    pub fn now(&self) -> Arc<InstanceRecord> {
        self.record.borrow().clone()
    }

    pub fn observed(&self) -> MutexGuard<'_, ObservedState> {
        self.observed.lock()
    }

    pub fn view(&self) -> Instance {
        let record = self.now();
        let observed = self.observed();
        let state = match (record.wanted_run.as_str(), record.live_run.as_str()) {
            ("", "") if record.has_failed => InstanceState::Failed,
            ("", "") => InstanceState::Stopped,
            ("", _) => InstanceState::Stopping,
            (wanted, live) if wanted == live && observed.is_ready => InstanceState::Running,
            _ => InstanceState::Starting,
        };
        let reason = match state {
            InstanceState::Running if record.stops_after_jobs => {
                "It stops once its jobs have ended, by its schedule."
            }
            InstanceState::Running | InstanceState::Starting => &observed.reason,
            _ => &record.note,
        };
        Instance {
            state: state.into(),
            reason: reason.into(),
            ..record.instance.clone()
        }
    }
}

/// What a person or a schedule does to an instance.
pub(crate) trait Switches {
    fn switch_on(&mut self);
    fn note_sign_in(&mut self, principal: &Principal);
    fn switch_off(&mut self, note: String);
}

impl Switches for InstanceRecord {
    fn switch_on(&mut self) {
        if self.wanted_run.is_empty() {
            self.wanted_run = format!("{}_{}", self.name(), name_suffix());
        }
        self.has_failed = false;
        self.stops_after_jobs = false;
        self.note.clear();
    }

    fn note_sign_in(&mut self, principal: &Principal) {
        if principal.name == self.user() {
            self.signed_in_until = principal.expires_at;
            self.signed_in_with.clone_from(&principal.token);
        }
    }

    fn switch_off(&mut self, note: String) {
        if !self.wanted_run.is_empty() {
            self.wanted_run.clear();
            self.stops_after_jobs = false;
            self.note = note;
        }
    }
}

/// The compute instances, as last committed.
pub(crate) struct Instances {
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub store: Store,
    pub notifications: Arc<Notifications>,
    pub users: Arc<Users>,
    pub computes: Arc<Computes>,
    /// To the instance controller.
    pub added: mpsc::UnboundedSender<Arc<InstanceHandle>>,
    pub all: Mutex<BTreeMap<String, Arc<InstanceHandle>>>,
    /// Held to read a record and write it back.
    pub lock: tokio::sync::Mutex<()>,
}

impl Instances {
    fn find(&self, name: &str) -> Option<Arc<InstanceHandle>> {
        self.all.lock().get(name).cloned()
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn any_is_scheduled(&self) -> bool {
        self.all.lock().values().any(|handle| {
            handle
                .now()
                .instance
                .schedules
                .iter()
                .any(|schedule| !schedule.stops && !schedule.disabled)
        })
    }

    pub fn note_use(&self, name: &str) {
        if let Some(handle) = self.find(name) {
            handle.observed().used_at = Some(Instant::now());
        }
    }

    pub fn page_port(&self, name: &str) -> Option<u16> {
        let record = self.find(name)?.now();
        let port = u16::try_from(record.page_port).ok()?;
        (port > 0).then_some(port)
    }

    /// Reads the stored instances, when a term begins.
    pub async fn load(&self) -> anyhow::Result<()> {
        for mut record in self.store.instances().await? {
            self.limit_idle_time(&mut record.instance);
            self.add(record);
        }
        Ok(())
    }

    pub fn names(&self) -> Vec<String> {
        self.all.lock().keys().cloned().collect()
    }

    pub fn add(&self, record: InstanceRecord) -> Arc<InstanceHandle> {
        let name = record.name().to_owned();
        let handle = Arc::new(InstanceHandle {
            record: watch::Sender::new(record.into()),
            observed: Mutex::default(),
            wake: Notify::new(),
        });
        self.all.lock().insert(name, handle.clone());
        // An inert scheduler has no controller to hear of it.
        let _ = self.added.send(handle.clone());
        handle
    }

    /// A rented machine that is forgotten costs as much as one that works.
    pub fn limit_idle_time(&self, instance: &mut Instance) {
        let is_rented = instance
            .compute
            .as_ref()
            .is_some_and(|compute| self.config.rents_machines(&compute.provider));
        if is_rented && instance.idle_seconds == 0 {
            instance.idle_seconds = self.config.instance_idle_seconds;
        }
    }

    pub fn get(&self, name: &str) -> Result<Arc<InstanceHandle>, Error> {
        self.find(name).ok_or_else(|| unknown(name))
    }

    pub fn is_registered(&self, handle: &Arc<InstanceHandle>) -> bool {
        self.find(handle.now().name())
            .is_some_and(|found| Arc::ptr_eq(&found, handle))
    }

    pub async fn change(
        &self,
        handle: &Arc<InstanceHandle>,
        change: impl FnOnce(&mut InstanceRecord),
    ) -> Result<(), Error> {
        let _guard = self.lock.lock().await;
        let mut record = InstanceRecord::clone(&handle.now());
        if !self.is_registered(handle) {
            return Err(unknown(record.name()));
        }
        change(&mut record);
        self.store.put_instance(&record).await?;
        handle.record.send_replace(record.into());
        handle.wake.notify_one();
        self.notifications.anything_changed.wake(&());
        Ok(())
    }

    pub async fn note_page_port(&self, name: &str, port: u16) -> Result<(), Error> {
        self.change(&self.get(name)?, |record| record.page_port = port.into())
            .await
    }

    pub fn workspace_of_own_instance(
        &self,
        principal: &Principal,
        name: &str,
    ) -> Result<String, Error> {
        let record = self.get(name)?.now();
        let workspace = &record.instance.workspace;
        let described = format!("the instance {name}");
        require_owner(principal, workspace, record.user(), &described)?;
        Ok(workspace.clone())
    }

    pub fn live_run_of_instance(&self, name: &str) -> Result<RunId, Error> {
        self.get(name)?
            .observed()
            .run
            .ok_or_else(|| not_running(name))
    }

    pub async fn run_of_instance(
        &self,
        principal: &Principal,
        name: &str,
    ) -> Result<StoredRun, Error> {
        self.workspace_of_own_instance(principal, name)?;
        let id = self.live_run_of_instance(name)?;
        Ok(self.store.run(id).await?)
    }

    /// What the instance's own run, or a job, asks of its node.
    pub fn request_on_instance(
        &self,
        owner: &str,
        compute: &ComputeSpec,
        job: &CommandJob,
    ) -> Result<Request, Error> {
        let name = &compute.name;
        if job
            .keeper
            .as_ref()
            .is_some_and(|keeper| keeper.instance == *name)
        {
            let size = self.computes.capacity_of(&compute.size)?;
            let capacity = self.host.node_capacity(&compute.provider, size);
            return Ok(Request::hosting(capacity.gpus));
        }
        if job.keeper.is_some() {
            let hint = "name a cluster, or leave `compute` out";
            return Err(Error::failed_precondition(format!(
                "a deployment cannot be on the instance {name}"
            ))
            .with_hint(hint));
        }
        self.workspace_of_own_instance(&self.users.principal(owner), name)?;
        if self.get(name)?.now().wanted_run.is_empty() {
            Err(not_running(name))
        } else {
            Ok(Request::OnInstance)
        }
    }
}

/// The runs that have been sent to an instance, and whether each is a parent, which may be between
/// two steps.
pub(crate) fn jobs_on(planner: &Planner, instance: &str) -> Vec<(RunId, String, bool)> {
    let is_job = |kind| {
        matches!(
            kind,
            RunKind::Command(Request::OnInstance) | RunKind::Controlled { .. }
        )
    };
    let jobs = planner
        .live_runs()
        .filter(|run| is_job(run.kind) && run.compute.as_str() == instance);
    jobs.map(|run| (run.id, run.name.to_string(), run.request().is_none()))
        .collect()
}

fn unknown(name: &str) -> Error {
    Error::not_found(format!("there is no instance named {name}"))
        .with_hint("see `runyard compute list`")
}

fn not_running(name: &str) -> Error {
    let hint = format!("start it with `runyard compute start -n {name}`");
    Error::failed_precondition(format!("the instance {name} is not running")).with_hint(hint)
}
