//! The `Instances` service.

use std::{sync::Arc, time::Duration};

use runyard_planner::Input;
use runyard_proto::{instances_server::Instances, refusal::refuse, *};
use runyard_spec::{check, sizes};
use tonic::{Code, Request, Response, Status};

use super::Reply;
use crate::{
    auth::{self, Principal, principal_named},
    credentials,
    error::{OrUnavailable, invalid, vault_failure},
    leader::{
        Leader,
        dependents::Needed,
        instances::{InstanceHandle, jobs_on},
        tunnels::ServedPage,
    },
    provider,
    store::InstanceRecord,
};

/// For a user who is not an admin.
const MAX_PER_USER: usize = 10;
const STOP_TIMEOUT: Duration = Duration::from_secs(600);

/// Whoever sets it has the user's home and token.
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

#[tonic::async_trait]
impl Instances for Leader {
    async fn put_instance(&self, request: Request<PutInstanceRequest>) -> Reply<Instance> {
        let (
            principal,
            PutInstanceRequest {
                workspace,
                instance,
            },
        ) = (auth::user(&request)?, request.into_inner());
        let given = instance.unwrap_or_default();
        let mut compute = given
            .compute
            .clone()
            .ok_or_else(|| invalid("the instance has no `compute`"))?;
        credentials::seal_variables(self.keys(), &mut compute)
            .await
            .map_err(vault_failure)?;
        let _turn = self.settings_lock.lock().await;
        let kept = self
            .instances
            .has(&compute.name)
            .then(|| self.own_instance(&principal, &compute.name))
            .transpose()?;
        let mut record = match &kept {
            Some(kept) => InstanceRecord::clone(&kept.now()),
            None => {
                self.new_record(&principal, &workspace, &compute.name)
                    .await?
            }
        };
        let old = std::mem::take(&mut record.instance);
        let compute = self.settle_compute(
            &principal,
            compute,
            &old,
            !(record.live_run.is_empty() && record.wanted_run.is_empty()),
        )?;
        let Instance {
            workspace,
            created_at,
            ..
        } = old.clone();
        record.instance = Instance {
            compute: Some(compute.clone()),
            workspace,
            created_at,
            state: 0,
            reason: String::new(),
            ..given
        };
        check::instance(&record.instance).map_err(invalid)?;
        self.limit_idle_time(&mut record.instance);
        if record.user() != principal.name && what_runs_in(&record.instance) != what_runs_in(&old) {
            principal.require_admin(
                "change the environment, variables or scripts of another user's instance",
            )?;
        }
        let mut pins = Vec::new();
        for (_, content) in record.instance.contents_mut() {
            pins.extend(self.check_folder(content).await?);
        }
        self.put(compute.clone()).await?;
        if let Err(refusal) = self.validate_own_run(&record).await {
            match old.compute {
                Some(before) => drop(self.put(before).await?),
                None => {
                    self.planner
                        .apply(Input::DeleteCompute(compute.name.into()))
                        .await?
                }
            }
            return Err(refusal);
        }
        let Some(kept) = kept else {
            record.instance.run.clear();
            record.switch_on();
            record.note_sign_in(&principal);
            self.store.put_instance(&record).await.or_unavailable()?;
            return Ok(Response::new(self.keep_instance(record).view()));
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
        self.change_instance(&kept, update)
            .await
            .map(|()| Response::new(kept.view()))
    }

    async fn get_instance(&self, request: Request<InstanceName>) -> Reply<Instance> {
        let (principal, mut instance) = (
            auth::user(&request)?,
            self.instance(&request.get_ref().name)?.view(),
        );
        principal.require(Role::Viewer, &instance.workspace)?;
        let compute = instance.compute.get_or_insert_default();
        if principal.admin || principal.name == compute.assigned_user {
            compute.environment_variables = credentials::open_variables(&self.home, compute)?;
        }
        Ok(Response::new(instance))
    }

    async fn switch_instance(&self, request: Request<SwitchInstanceRequest>) -> Reply<Instance> {
        let (
            principal,
            SwitchInstanceRequest {
                name,
                stop,
                start,
                force,
            },
        ) = (auth::user(&request)?, request.into_inner());
        let kept = self.own_instance(&principal, &name)?;
        if stop {
            self.clear_jobs(&name, force).await?;
        }
        let switch = |record: &mut InstanceRecord| {
            if stop {
                record.switch_off(format!("It was stopped by {}.", principal.name));
            }
            if start {
                record.switch_on();
                record.note_sign_in(&principal);
            }
        };
        self.change_instance(&kept, switch)
            .await
            .map(|()| Response::new(kept.view()))
    }

    async fn delete_instance(
        &self,
        request: Request<InstanceName>,
    ) -> Reply<DeleteInstanceResponse> {
        let (principal, InstanceName { name }) = (auth::user(&request)?, request.into_inner());
        let kept = self.own_instance(&principal, &name)?;
        self.clear_jobs(&name, false).await?;
        self.require_unneeded(Needed::Compute(&name)).await?;
        let switch_off = |record: &mut InstanceRecord| {
            record.instance.schedules.clear();
            record.switch_off(format!("{} is deleting it.", principal.name));
        };
        self.change_instance(&kept, switch_off).await?;
        let mut records = kept.record.subscribe();
        let late = |_| {
            refuse(
                Code::Aborted,
                format!("{name} has not stopped yet"),
                "delete it again later",
            )
        };
        tokio::time::timeout(STOP_TIMEOUT, records.wait_for(|it| it.live_run.is_empty()))
            .await
            .map(drop)
            .map_err(late)?;
        match self
            .planner
            .apply(Input::DeleteCompute(name.as_str().into()))
            .await
        {
            Err(status) if status.code() == Code::NotFound => {}
            deleted => deleted?,
        }
        self.wait_for_compute(name.as_str().into(), |view| !view.compute.deleting)
            .await?;
        let homes = self.lasting_homes(&name);
        if let Some(error) = tokio::fs::remove_dir_all(&homes)
            .await
            .err()
            .filter(|_| homes.exists())
        {
            let message = format!("cannot remove {}: {error}", homes.display());
            return Err(refuse(
                Code::FailedPrecondition,
                message,
                "remove it by hand, and delete the instance again",
            ));
        }
        let _turn = self.instances.lock.lock().await;
        self.store.delete_instance(&name).await.or_unavailable()?;
        lock(&self.instances.all).remove(&name);
        self.pages.close(&ServedPage::Instance(name));
        kept.wake.notify_one();
        Ok(Response::new(DeleteInstanceResponse {}))
    }
}

impl Leader {
    /// Admins may stop and change it, though not enter it.
    fn own_instance(
        &self,
        principal: &Principal,
        name: &str,
    ) -> Result<Arc<InstanceHandle>, Status> {
        let kept = self.instance(name)?;
        let (record, what) = (kept.now(), format!("the instance {name}"));
        principal.require(Role::Member, &record.instance.workspace)?;
        principal
            .require_own(&record.instance.workspace, record.user(), &what)
            .map(|()| kept)
    }

    async fn new_record(
        &self,
        principal: &Principal,
        workspace: &str,
        name: &str,
    ) -> Result<InstanceRecord, Status> {
        if self.is_built_in(name)
            || self
                .computes
                .get(name)
                .is_some_and(|other| !other.is_instance())
        {
            return Err(refuse(
                Code::AlreadyExists,
                format!("there is already a compute named {name}"),
                "choose another name",
            ));
        }
        if lock(&self.instances.all)
            .values()
            .filter(|it| it.now().user() == principal.name)
            .count()
            >= MAX_PER_USER
        {
            principal.require_admin(&format!("have more than {MAX_PER_USER} instances"))?;
        }
        let instance = Instance {
            workspace: self.workspace(workspace).await?,
            created_at: unix_millis(),
            ..<_>::default()
        };
        Ok(InstanceRecord {
            scheduled_until: instance.created_at,
            instance,
            ..InstanceRecord::default()
        })
    }

    /// Fills in what was not given, and checks that this user may ask for the rest.
    fn settle_compute(
        &self,
        principal: &Principal,
        given: ComputeSpec,
        old: &Instance,
        is_on: bool,
    ) -> Result<ComputeSpec, Status> {
        let (provider, size, assigned_user) = (
            self.default_provider().into(),
            sizes::DEFAULT.into(),
            principal.name.clone(),
        );
        let before = old.compute.clone().unwrap_or(ComputeSpec {
            provider,
            size,
            assigned_user,
            ..<_>::default()
        });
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
            && !self.is_for_everyone(&compute.size, &compute.provider)
        {
            return Err(self.size_refusal("instances", &compute.size));
        }
        principal_named(self, &compute.assigned_user).require(Role::Member, &old.workspace)?;
        let fixed =
            |message: &str, hint: &str| Err(refuse(Code::FailedPrecondition, message, hint));
        let is_pool = provider::is_pool(&self.config, &compute.provider);
        match () {
            () if old.compute.is_some() && compute.provider != before.provider => fixed(
                "an instance's provider cannot change",
                "create another instance",
            ),
            () if is_on
                && (&compute.size, &compute.assigned_user)
                    != (&before.size, &before.assigned_user) =>
            {
                fixed(
                    "an instance's size and user change only while it is stopped",
                    "stop it first",
                )
            }
            () if is_pool && self.capacity_of(&compute.size)?.memory == u64::MAX => fixed(
                "an instance on attached machines needs a size of its own",
                "see `runyard compute list-sizes`",
            ),
            () => Ok(compute),
        }
    }

    async fn clear_jobs(&self, name: &str, force: bool) -> Result<(), Status> {
        let owned = name.to_owned();
        let jobs = self
            .planner
            .read(move |planner| jobs_on(planner, &owned))
            .await?;
        if !(force || jobs.is_empty()) {
            let message = format!(
                "{name} has jobs: {}",
                text::some_of(jobs.iter().map(|(_, name, _)| name))
            );
            let hint = format!(
                "wait for them, or cancel them with `runyard compute stop -n {name} --force`"
            );
            return Err(refuse(Code::FailedPrecondition, message, hint));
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
