//! Compute instances: a cluster of at most one node, and a run on it that has JupyterLab.

mod controller;
mod idleness;
mod own_run;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use runyard_planner::{Planner, Request, RunId, RunKind};
use runyard_proto::{refusal::refuse, *};
use tokio::sync::{Notify, watch};
use tonic::{Code, Status};

use super::{Leader, runs::naming::name_suffix, tunnels::require_owner};
use crate::{
    Shared,
    auth::{Principal, principal_named},
    error::OrUnavailable,
    provider,
    store::{InstanceRecord, StoredRun},
};

/// The service as which JupyterLab listens.
pub(crate) const JUPYTER: &str = "jupyter";

#[derive(Default)]
pub(crate) struct InstanceRegistry {
    pub all: Mutex<BTreeMap<String, Arc<InstanceHandle>>>,
    /// Held to read a record and write it back.
    pub lock: tokio::sync::Mutex<()>,
}

pub(crate) struct InstanceHandle {
    /// As last committed.
    pub record: watch::Sender<Arc<InstanceRecord>>,
    seen: Mutex<ObservedState>,
    pub wake: Notify,
}

/// Of its live run.
#[derive(Default)]
struct ObservedState {
    run: Option<RunId>,
    is_ready: bool,
    reason: String,
    used_at: Option<Instant>,
}

impl InstanceHandle {
    pub(crate) fn now(&self) -> Arc<InstanceRecord> {
        self.record.borrow().clone()
    }

    fn seen(&self) -> MutexGuard<'_, ObservedState> {
        lock(&self.seen)
    }

    pub(crate) fn view(&self) -> Instance {
        let (record, seen) = (self.now(), self.seen());
        let state = match (record.wanted_run.as_str(), record.live_run.as_str()) {
            ("", "") if record.has_failed => InstanceState::Failed,
            ("", "") => InstanceState::Stopped,
            ("", _) => InstanceState::Stopping,
            (wanted, live) if wanted == live && seen.is_ready => InstanceState::Running,
            _ => InstanceState::Starting,
        };
        let reason = match state {
            InstanceState::Running if record.stops_after_jobs => {
                "It stops once its jobs have ended, by its schedule."
            }
            InstanceState::Running | InstanceState::Starting => &seen.reason,
            _ => &record.note,
        };
        Instance {
            state: state.into(),
            reason: reason.into(),
            ..record.instance.clone()
        }
    }
}

impl InstanceRecord {
    pub(crate) fn switch_on(&mut self) {
        if self.wanted_run.is_empty() {
            self.wanted_run = format!("{}_{}", self.name(), name_suffix());
        }
        (self.has_failed, self.stops_after_jobs, self.note) = (false, false, String::new());
    }

    pub(crate) fn note_sign_in(&mut self, principal: &Principal) {
        if principal.name == self.user() {
            self.signed_in_until = principal.expires_at;
            self.signed_in_with.clone_from(&principal.token);
        }
    }

    pub(crate) fn switch_off(&mut self, note: String) {
        if !std::mem::take(&mut self.wanted_run).is_empty() {
            (self.stops_after_jobs, self.note) = (false, note);
        }
    }
}

impl InstanceRegistry {
    fn find(&self, name: &str) -> Option<Arc<InstanceHandle>> {
        lock(&self.all).get(name).cloned()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn any_is_scheduled(&self) -> bool {
        lock(&self.all).values().any(|kept| {
            kept.now()
                .instance
                .schedules
                .iter()
                .any(|it| !it.stops && !it.disabled)
        })
    }

    pub(crate) fn note_use(&self, name: &str) {
        self.find(name)
            .into_iter()
            .for_each(|kept| kept.seen().used_at = Some(Instant::now()));
    }

    pub(crate) fn page_port(&self, name: &str) -> Option<u16> {
        self.find(name)?
            .now()
            .page_port
            .try_into()
            .ok()
            .filter(|port| *port > 0)
    }
}

pub(crate) async fn keep_instances(shared: &Arc<Shared>) -> anyhow::Result<()> {
    let leader = Leader(shared.clone());
    for mut record in shared.store.instances().await? {
        leader.limit_idle_time(&mut record.instance);
        leader.keep_instance(record);
    }
    Ok(())
}

/// The runs that have been sent to an instance, and whether each is a parent, which may be between two steps.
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

fn unknown(name: &str) -> Status {
    refuse(
        Code::NotFound,
        format!("there is no instance named {name}"),
        "see `runyard compute list`",
    )
}

fn not_running(name: &str) -> Status {
    let hint = format!("start it with `runyard compute start -n {name}`");
    refuse(
        Code::FailedPrecondition,
        format!("the instance {name} is not running"),
        hint,
    )
}

impl Leader {
    pub(crate) fn keep_instance(&self, record: InstanceRecord) -> Arc<InstanceHandle> {
        let name = record.name().to_owned();
        let kept = Arc::new(InstanceHandle {
            record: watch::Sender::new(record.into()),
            seen: <_>::default(),
            wake: Notify::new(),
        });
        lock(&self.instances.all).insert(name, kept.clone());
        self.spawn_unless_inert(controller::keep(self.clone(), kept.clone()));
        kept
    }

    /// A rented machine that is forgotten costs as much as one that works.
    pub(crate) fn limit_idle_time(&self, instance: &mut Instance) {
        let is_rented = instance
            .compute
            .as_ref()
            .is_some_and(|it| provider::rents_machines(&self.config, &it.provider));
        if is_rented && instance.idle_seconds == 0 {
            instance.idle_seconds = self.config.instance_idle_seconds;
        }
    }

    pub(crate) fn instance(&self, name: &str) -> Result<Arc<InstanceHandle>, Status> {
        self.instances.find(name).ok_or_else(|| unknown(name))
    }

    fn is_kept(&self, kept: &Arc<InstanceHandle>) -> bool {
        self.instances
            .find(kept.now().name())
            .is_some_and(|found| Arc::ptr_eq(&found, kept))
    }

    pub(crate) async fn change_instance(
        &self,
        kept: &Arc<InstanceHandle>,
        change: impl FnOnce(&mut InstanceRecord),
    ) -> Result<(), Status> {
        let _turn = self.instances.lock.lock().await;
        let mut record = InstanceRecord::clone(&kept.now());
        if !self.is_kept(kept) {
            return Err(unknown(record.name()));
        }
        change(&mut record);
        self.store.put_instance(&record).await.or_unavailable()?;
        kept.record.send_replace(record.into());
        kept.wake.notify_one();
        self.anything_changed.wake(&());
        Ok(())
    }

    pub(crate) async fn note_page_port(&self, name: &str, port: u16) -> Result<(), Status> {
        self.change_instance(&self.instance(name)?, |record| {
            record.page_port = port.into()
        })
        .await
    }

    pub(crate) fn workspace_of_own_instance(
        &self,
        principal: &Principal,
        name: &str,
    ) -> Result<String, Status> {
        let record = self.instance(name)?.now();
        let workspace = &record.instance.workspace;
        require_owner(
            principal,
            workspace,
            record.user(),
            &format!("the instance {name}"),
        )
        .map(|()| workspace.clone())
    }

    pub(crate) fn live_run_of_instance(&self, name: &str) -> Result<RunId, Status> {
        self.instance(name)?
            .seen()
            .run
            .ok_or_else(|| not_running(name))
    }

    pub(crate) async fn run_of_instance(
        &self,
        principal: &Principal,
        name: &str,
    ) -> Result<StoredRun, Status> {
        self.workspace_of_own_instance(principal, name)?;
        self.store
            .run(self.live_run_of_instance(name)?)
            .await
            .or_unavailable()
    }

    /// What the instance's own run, or a job, asks of its node.
    pub(crate) fn request_on_instance(
        &self,
        owner: &str,
        compute: &ComputeSpec,
        job: &CommandJob,
    ) -> Result<Request, Status> {
        let name = &compute.name;
        if job
            .keeper
            .as_ref()
            .is_some_and(|keeper| keeper.instance == *name)
        {
            return Ok(Request::hosting(
                provider::node_capacity(self, &compute.provider, self.capacity_of(&compute.size)?)
                    .gpus,
            ));
        }
        if job.keeper.is_some() {
            let hint = "name a cluster, or leave `compute` out";
            return Err(refuse(
                Code::FailedPrecondition,
                format!("a deployment cannot be on the instance {name}"),
                hint,
            ));
        }
        self.workspace_of_own_instance(&principal_named(self, owner), name)?;
        if self.instance(name)?.now().wanted_run.is_empty() {
            Err(not_running(name))
        } else {
            Ok(Request::OnInstance)
        }
    }
}
