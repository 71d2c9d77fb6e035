//! What a job may do on its compute, and what it gets from it.

use std::sync::Arc;

use runyard_planner::{NodeName, RunKind};
use runyard_proto::*;
use runyard_spec::docker_args::is_within;
use runyard_store::{Store, StoredRun, encryption::Keyring};

use crate::{
    auth::users::{Principal, Users},
    cluster::{agents::AgentRegistry, compute_cache::ComputeCache, planner_handle::PlannerHandle},
    config::{Config, providers::LOCAL},
    credentials,
    error::Error,
    host::Host,
    services::{
        SettingsLock,
        computes::{Computes, serverless::LOCAL_COMPUTE},
    },
};

/// What a job may do on its compute, and what keeps it from the node.
pub(crate) struct Permissions {
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub store: Store,
    pub keyring: Keyring,
    pub planner: PlannerHandle,
    pub agents: Arc<AgentRegistry>,
    pub compute_cache: Arc<ComputeCache>,
    pub users: Arc<Users>,
    pub settings_lock: Arc<SettingsLock>,
    pub computes: Arc<Computes>,
}

impl Permissions {
    pub fn check_provider(&self, compute: &ComputeSpec) -> Result<(), Error> {
        if compute.provider == LOCAL && !self.host.runs_jobs_here {
            let message = format!(
                "{} is on the scheduler's own machine, where a team's server runs no jobs",
                compute.name
            );
            return Err(Error::failed_precondition(message).with_hint("use another compute or `provider`, or set `run_jobs_here = true` in its config.toml"));
        }
        Ok(())
    }

    /// Whoever has the scheduler's machine anyway needs nobody's permission there.
    fn is_unrestricted(&self, owner: &Principal, compute: &ComputeSpec) -> bool {
        owner.admin && (self.host.personal || compute.name == LOCAL_COMPUTE)
    }

    /// Checks that the compute allows all that the job asks for.
    pub fn check_permissions(
        &self,
        owner: &Principal,
        compute: &ComputeSpec,
        job: &CommandJob,
    ) -> Result<(), Error> {
        self.check_provider(compute)?;
        if compute.run_as_submitter {
            account_of(owner, &compute.name)?;
        }
        if compute.kubernetes.is_some() {
            // No permission would give a pod access to its node. `request_on_kubernetes` refuses
            // that with its own message.
            return self.check_pod_image(job);
        }
        if self.is_unrestricted(owner, compute) {
            return Ok(());
        }
        self.check_host_access(owner, compute, job)
    }

    /// No agent sees a pod's image before it runs.
    fn check_pod_image(&self, job: &CommandJob) -> Result<(), Error> {
        if let Some(registry) = &self.config.registry
            && let Some(environment) = &job.environment
            && let Some(spec) = &environment.spec
            && let Some(rest) = spec.image.strip_prefix(registry.as_str())
            && rest.starts_with([':', '@'])
        {
            let hint = "name the Dockerfile or the conda file that it is made from";
            return Err(Error::permission_denied(format!(
                "{registry} holds every workspace's built images"
            ))
            .with_hint(hint));
        }
        Ok(())
    }

    /// The host environment, Docker flags and host mounts each give a job a part of the node that a
    /// container would not.
    fn check_host_access(
        &self,
        owner: &Principal,
        compute: &ComputeSpec,
        job: &CommandJob,
    ) -> Result<(), Error> {
        let name = &compute.name;
        let denied = |what: &str, setting: &str| {
            let local = if owner.admin && self.host.runs_jobs_here {
                "`compute: local`, or "
            } else {
                ""
            };
            let hint =
                format!("use {local}a compute that has `{setting}`, which an admin can give it");
            Err(Error::permission_denied(format!("{name} does not allow {what}")).with_hint(hint))
        };

        let is_on_host = job
            .environment
            .as_ref()
            .is_none_or(|environment| environment.spec.is_none());
        if is_on_host && !compute.allow_host_environment {
            return denied("`environment: host`", "allow_host_environment: true");
        }

        let DockerOptions {
            mounts,
            ipc,
            ulimits,
            devices,
            capabilities,
        } = job
            .resources
            .as_ref()
            .and_then(|resources| resources.docker.clone())
            .unwrap_or_default();
        let has_flags = !(ipc.is_empty()
            && ulimits.is_empty()
            && devices.is_empty()
            && capabilities.is_empty());
        if has_flags && !compute.allow_docker_args {
            return denied("`docker_args`", "allow_docker_args: true");
        }

        let outside = mounts.iter().find(|mount| {
            !compute
                .allow_host_mounts
                .iter()
                .any(|folder| is_within(folder, &mount.source))
        });
        match outside {
            Some(Mount { source, .. }) => denied(
                &format!("mounting {source}"),
                &format!("allow_host_mounts: [{source}]"),
            ),
            None => Ok(()),
        }
    }

    /// Checks the permissions again when the attempt starts, since one may have been revoked while
    /// the run waited.
    pub async fn setting_for(
        &self,
        run: &StoredRun,
        (node, computes): (&NodeName, &[ComputeSpec]),
    ) -> Result<Option<Setting>, Error> {
        let (Some(job), RunKind::Command(_)) = (run.job.command(), run.state.kind) else {
            return Ok(None);
        };
        let owner = self.users.principal(&run.owner);
        let compute = self.computes.spec(run.state.compute.as_str()).await?;
        self.check_permissions(&owner, &compute, job)?;
        let allowed_folders = if self.is_unrestricted(&owner, &compute) {
            vec!["/".into()]
        } else {
            compute.allow_host_mounts.clone()
        };
        self.require_isolation(run, node, computes)?;

        let mut setting = Setting {
            allowed_folders,
            ..self.setting_on(&run.owner, computes.iter().cloned())?
        };
        self.add_account_for_shares(run, node, computes, &mut setting)
            .await?;
        Ok(Some(setting))
    }

    /// A later compute's variables win.
    pub fn setting_on(
        &self,
        user: &str,
        computes: impl IntoIterator<Item = ComputeSpec>,
    ) -> Result<Setting, Error> {
        let owner = self.users.principal(user);
        let mut setting = Setting {
            user: owner.name.clone(),
            ..Setting::default()
        };
        for compute in computes {
            if compute.run_as_submitter {
                setting.account = Some(account_of(&owner, &compute.name)?);
            }
            setting
                .variables
                .extend(credentials::open_variables(&self.keyring, &compute)?);
            if !compute.network_interface.is_empty() {
                setting.network_interface = compute.network_interface;
            }
            setting.mounts.extend(compute.mounts);
            setting.caches.extend(compute.caches);
        }
        Ok(setting)
    }
}

fn account_of(owner: &Principal, compute: &str) -> Result<UnixAccount, Error> {
    let name = &owner.name;
    let hint =
        format!("an admin can give it with `runyard user update -n {name} --uid UID --gid GID`");
    let missing = || {
        Error::failed_precondition(format!(
            "{compute} runs jobs under their submitter's uid, and {name} has none"
        ))
        .with_hint(hint)
    };
    owner.account.clone().ok_or_else(missing)
}
