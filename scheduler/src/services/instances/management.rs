//! Putting, switching and deleting instances, as users ask for it.

use std::{sync::Arc, time::Duration};

use runyard_planner::Input;
use runyard_proto::*;
use runyard_spec::{check, sizes};
use runyard_store::{InstanceRecord, Store, encryption::Keyring};
use runyard_text as text;

use super::{InstanceHandle, Instances, Switches, jobs_on, own_run::InstanceRuns};
use crate::{
    auth::users::{Principal, Users},
    cluster::{compute_cache::ComputeCache, planner_handle::PlannerHandle},
    config::Config,
    credentials,
    error::{Error, ErrorKind},
    host::Host,
    services::{
        SettingsLock,
        computes::Computes,
        dependents::{Dependents, Needed},
        references::manifests::Manifests,
        workspaces::Workspaces,
    },
};

/// For a user who is not an admin.
const MAX_PER_USER: usize = 10;
const STOP_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) struct InstanceManagement {
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub store: Store,
    pub keyring: Keyring,
    pub planner: PlannerHandle,
    pub compute_cache: Arc<ComputeCache>,
    pub users: Arc<Users>,
    pub settings_lock: Arc<SettingsLock>,
    pub workspaces: Arc<Workspaces>,
    pub manifests: Arc<Manifests>,
    pub computes: Arc<Computes>,
    pub instances: Arc<Instances>,
    pub instance_runs: Arc<InstanceRuns>,
    pub dependents: Arc<Dependents>,
}

impl InstanceManagement {
    pub async fn put(
        &self,
        principal: &Principal,
        request: PutInstanceRequest,
    ) -> Result<Instance, Error> {
        let PutInstanceRequest {
            workspace,
            instance,
        } = request;
        let given = instance.unwrap_or_default();
        let mut compute = given
            .compute
            .clone()
            .ok_or_else(|| Error::invalid("the instance has no `compute`"))?;
        credentials::seal_variables(&self.keyring, &mut compute).await?;

        let _guard = self.settings_lock.lock().await;
        let handle = if self.instances.has(&compute.name) {
            Some(self.own_instance(principal, &compute.name)?)
        } else {
            None
        };
        let mut record = match &handle {
            Some(handle) => InstanceRecord::clone(&handle.now()),
            None => {
                self.new_record(principal, &workspace, &compute.name)
                    .await?
            }
        };
        let old = std::mem::take(&mut record.instance);
        let is_on = !record.live_run.is_empty() || !record.wanted_run.is_empty();
        let compute = self.resolve_compute(principal, compute, &old, is_on)?;
        record.instance = Instance {
            compute: Some(compute.clone()),
            workspace: old.workspace.clone(),
            created_at: old.created_at,
            state: 0,
            reason: String::new(),
            ..given
        };
        check::instance(&record.instance).map_err(Error::invalid)?;
        self.instances.limit_idle_time(&mut record.instance);
        if record.user() != principal.name && what_runs_in(&record.instance) != what_runs_in(&old) {
            principal.require_admin(
                "change the environment, variables or scripts of another user's instance",
            )?;
        }

        let mut pins = Vec::new();
        for (_, content) in record.instance.contents_mut() {
            pins.extend(self.manifests.check_folder(content).await?);
        }
        self.put_compute(&record, compute, old.compute).await?;

        let Some(handle) = handle else {
            record.instance.run.clear();
            record.switch_on();
            record.note_sign_in(principal);
            self.store.put_instance(&record).await?;
            return Ok(self.instances.add(record).view());
        };
        let update = |current: &mut InstanceRecord| {
            if current.instance.schedules != record.instance.schedules {
                current.scheduled_until = unix_millis();
            }
            current.instance = Instance {
                run: std::mem::take(&mut current.instance.run),
                ..record.instance
            };
        };
        self.instances.change(&handle, update).await?;
        Ok(handle.view())
    }

    pub fn get(&self, principal: &Principal, request: InstanceName) -> Result<Instance, Error> {
        let mut instance = self.instances.get(&request.name)?.view();
        principal.require(Role::Viewer, &instance.workspace)?;
        let compute = instance.compute.get_or_insert_default();
        if principal.admin || principal.name == compute.assigned_user {
            compute.environment_variables = credentials::open_variables(&self.keyring, compute)?;
        }
        Ok(instance)
    }

    pub async fn switch(
        &self,
        principal: &Principal,
        request: SwitchInstanceRequest,
    ) -> Result<Instance, Error> {
        let SwitchInstanceRequest {
            name,
            stop,
            start,
            force,
        } = request;
        let handle = self.own_instance(principal, &name)?;
        if stop {
            self.clear_jobs(&name, force).await?;
        }
        let switch = |record: &mut InstanceRecord| {
            if stop {
                record.switch_off(format!("It was stopped by {}.", principal.name));
            }
            if start {
                record.switch_on();
                record.note_sign_in(principal);
            }
        };
        self.instances.change(&handle, switch).await?;
        Ok(handle.view())
    }

    pub async fn delete(
        &self,
        principal: &Principal,
        request: InstanceName,
    ) -> Result<DeleteInstanceResponse, Error> {
        let InstanceName { name } = request;
        let handle = self.own_instance(principal, &name)?;
        self.clear_jobs(&name, false).await?;
        self.dependents
            .require_unneeded(Needed::Compute(&name))
            .await?;

        let switch_off = |record: &mut InstanceRecord| {
            record.instance.schedules.clear();
            record.switch_off(format!("{} is deleting it.", principal.name));
        };
        self.instances.change(&handle, switch_off).await?;
        wait_until_stopped(&handle, &name).await?;

        match self
            .planner
            .apply(Input::DeleteCompute(name.as_str().into()))
            .await
        {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            deleted => deleted?,
        }
        self.computes
            .wait_for_compute(name.as_str().into(), |view| !view.compute.deleting)
            .await?;
        self.remove_homes(&name).await?;

        let _guard = self.instances.lock.lock().await;
        self.store.delete_instance(&name).await?;
        self.instances.all.lock().remove(&name);
        handle.wake.notify_one();
        Ok(DeleteInstanceResponse {})
    }

    /// Puts the instance's compute, and undoes that if the instance's own run would not be accepted
    /// on it.
    async fn put_compute(
        &self,
        record: &InstanceRecord,
        compute: ComputeSpec,
        before: Option<ComputeSpec>,
    ) -> Result<(), Error> {
        self.computes.put(compute.clone()).await?;
        let Err(refusal) = self.instance_runs.validate_own_run(record).await else {
            return Ok(());
        };
        if let Some(before) = before {
            self.computes.put(before).await?;
        } else {
            self.planner
                .apply(Input::DeleteCompute(compute.name.into()))
                .await?;
        }
        Err(refusal)
    }

    async fn remove_homes(&self, instance: &str) -> Result<(), Error> {
        let homes = self.instance_runs.lasting_homes(instance);
        if let Err(error) = tokio::fs::remove_dir_all(&homes).await
            && homes.exists()
        {
            let message = format!("cannot remove {}: {error}", homes.display());
            return Err(Error::failed_precondition(message)
                .with_hint("remove it by hand, and delete the instance again"));
        }
        Ok(())
    }

    /// Admins may stop and change an instance, though not enter it.
    fn own_instance(
        &self,
        principal: &Principal,
        name: &str,
    ) -> Result<Arc<InstanceHandle>, Error> {
        let handle = self.instances.get(name)?;
        let record = handle.now();
        let what = format!("the instance {name}");
        principal.require(Role::Member, &record.instance.workspace)?;
        principal.require_own(&record.instance.workspace, record.user(), &what)?;
        Ok(handle)
    }

    async fn new_record(
        &self,
        principal: &Principal,
        workspace: &str,
        name: &str,
    ) -> Result<InstanceRecord, Error> {
        if self.computes.is_built_in(name)
            || self
                .compute_cache
                .get(name)
                .is_some_and(|other| !other.is_instance())
        {
            return Err(
                Error::already_exists(format!("there is already a compute named {name}"))
                    .with_hint("choose another name"),
            );
        }
        let owned = self
            .instances
            .all
            .lock()
            .values()
            .filter(|handle| handle.now().user() == principal.name)
            .count();
        if owned >= MAX_PER_USER {
            principal.require_admin(&format!("have more than {MAX_PER_USER} instances"))?;
        }
        let instance = Instance {
            workspace: self.workspaces.resolve(workspace).await?,
            created_at: unix_millis(),
            ..Instance::default()
        };
        Ok(InstanceRecord {
            scheduled_until: instance.created_at,
            instance,
            ..InstanceRecord::default()
        })
    }

    /// Fills in what was not given, and checks that this user may ask for the rest.
    fn resolve_compute(
        &self,
        principal: &Principal,
        given: ComputeSpec,
        old: &Instance,
        is_on: bool,
    ) -> Result<ComputeSpec, Error> {
        let defaults = ComputeSpec {
            provider: self.host.default_provider.clone(),
            size: sizes::DEFAULT.into(),
            assigned_user: principal.name.clone(),
            ..ComputeSpec::default()
        };
        let before = old.compute.clone().unwrap_or(defaults);
        let or_before = |given: &String, before: &String| {
            if given.is_empty() {
                before.clone()
            } else {
                given.clone()
            }
        };

        // What any member may choose.
        let plain = ComputeSpec {
            name: given.name.clone(),
            r#type: ComputeType::Instance.into(),
            description: given.description.clone(),
            tags: given.tags.clone(),
            environment_variables: given.environment_variables.clone(),
            caches: given.caches.clone(),
            size: or_before(&given.size, &before.size),
            max_instances: 1,
            ..before.clone()
        };
        let compute = ComputeSpec {
            provider: or_before(&given.provider, &before.provider),
            assigned_user: or_before(&given.assigned_user, &before.assigned_user),
            mounts: given.mounts,
            run_as_submitter: given.run_as_submitter,
            allow_host_environment: given.allow_host_environment,
            allow_metadata_service: given.allow_metadata_service,
            allow_node_network: given.allow_node_network,
            allow_root_on_datastores: given.allow_root_on_datastores,
            ..plain.clone()
        };
        if compute != plain {
            principal.require_admin(
                "set an instance's `user`, `provider`, `mounts`, `run_as_submitter` or what it allows",
            )?;
        }

        let is_new_size = compute.size != before.size || old.compute.is_none();
        if is_new_size
            && !principal.admin
            && !self
                .computes
                .is_for_everyone(&compute.size, &compute.provider)
        {
            return Err(self.computes.size_refusal("instances", &compute.size));
        }
        self.users
            .principal(&compute.assigned_user)
            .require(Role::Member, &old.workspace)?;
        self.check_change(&before, &compute, old.compute.is_some(), is_on)?;
        Ok(compute)
    }

    fn check_change(
        &self,
        before: &ComputeSpec,
        compute: &ComputeSpec,
        exists: bool,
        is_on: bool,
    ) -> Result<(), Error> {
        let refused =
            |message: &str, hint: &str| Err(Error::failed_precondition(message).with_hint(hint));
        if exists && compute.provider != before.provider {
            return refused(
                "an instance's provider cannot change",
                "create another instance",
            );
        }
        if is_on && (compute.size != before.size || compute.assigned_user != before.assigned_user) {
            return refused(
                "an instance's size and user change only while it is stopped",
                "stop it first",
            );
        }
        let is_pool = self.config.is_pool(&compute.provider);
        if is_pool && self.computes.capacity_of(&compute.size)?.memory == u64::MAX {
            return refused(
                "an instance on attached machines needs a size of its own",
                "see `runyard compute list-sizes`",
            );
        }
        Ok(())
    }

    async fn clear_jobs(&self, name: &str, force: bool) -> Result<(), Error> {
        let owned = name.to_owned();
        let jobs = self
            .planner
            .read(move |planner| jobs_on(planner, &owned))
            .await?;
        if !force && !jobs.is_empty() {
            let message = format!(
                "{name} has jobs: {}",
                text::some_of(jobs.iter().map(|(_, name, _)| name))
            );
            let hint = format!(
                "wait for them, or cancel them with `runyard compute stop -n {name} --force`"
            );
            return Err(Error::failed_precondition(message).with_hint(hint));
        }
        for (run, ..) in jobs {
            self.planner
                .apply(Input::CancelWithReason {
                    run,
                    reason: "Canceled, since its instance was stopped.".into(),
                })
                .await?;
        }
        Ok(())
    }
}

/// The settings that run code in an instance. Whoever sets them gains its user's home folder and
/// token.
fn what_runs_in(instance: &Instance) -> impl PartialEq {
    let settings = instance
        .compute
        .as_ref()
        .map(|compute| (&compute.environment_variables, &compute.caches));
    (
        settings,
        &instance.environment,
        &instance.creation_script,
        &instance.startup_script,
    )
}

async fn wait_until_stopped(handle: &InstanceHandle, name: &str) -> Result<(), Error> {
    let mut records = handle.record.subscribe();
    let stopped = records.wait_for(|record| record.live_run.is_empty());
    if tokio::time::timeout(STOP_TIMEOUT, stopped).await.is_err() {
        return Err(Error::aborted(format!("{name} has not stopped yet"))
            .with_hint("delete it again later"));
    }
    Ok(())
}
