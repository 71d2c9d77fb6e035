//! What an attempt is to do, with the credentials that it may have.

use std::{collections::BTreeMap, sync::Arc};

use runyard_planner::{NodeName, RunId, RunKind};
use runyard_proto::*;
use runyard_store::{AttemptMetadata, Store, StoredRun, encryption::Keyring, new_secret};

use crate::{
    auth::users::Users,
    cluster::compute_cache::ComputeCache,
    config::Config,
    credentials::{Opener, is_credential_variable},
    error::Error,
    services::{
        computes::Computes,
        instances::own_run::InstanceRuns,
        pods::images::PodImages,
        references::{locate::Locator, manifests::Manifests},
        runs::provenance::Provenance,
        secrets::Secrets,
        submit::permissions::Permissions,
        tracking::run_search::tags_of,
    },
};

/// The parts of the work that the run's owner needs rights for. They may have lost those rights
/// while the run waited.
#[derive(Default)]
struct Granted {
    command: Option<Command>,
    environment: Option<EnvironmentSpec>,
    secrets: BTreeMap<String, String>,
    setting: Option<Setting>,
    firewall: Option<Firewall>,
    channel_mirrors: BTreeMap<String, String>,
    masked: Vec<String>,
}

fn runs_command(run: &StoredRun) -> bool {
    matches!(run.state.kind, RunKind::Command(_))
        && run.job.command().is_some_and(|job| !job.publishes)
}

/// Tells an agent what an attempt is to do.
pub(crate) struct WorkOrders {
    pub config: Arc<Config>,
    pub store: Store,
    pub keyring: Keyring,
    pub compute_cache: Arc<ComputeCache>,
    pub users: Arc<Users>,
    pub manifests: Arc<Manifests>,
    pub secrets: Arc<Secrets>,
    pub computes: Arc<Computes>,
    pub locator: Arc<Locator>,
    pub permissions: Arc<Permissions>,
    pub instance_runs: Arc<InstanceRuns>,
    pub pod_images: Arc<PodImages>,
    pub provenance: Arc<Provenance>,
}

impl WorkOrders {
    pub async fn describe(&self, node: &NodeName, id: AttemptId) -> Result<Work, Error> {
        let run = self.store.run(RunId(id.run)).await?;
        let (granted, refusal) = self.grant_or_refusal(&run, node).await?;
        let Granted {
            command,
            environment,
            secrets,
            setting,
            firewall,
            channel_mirrors,
            masked,
        } = granted;

        let attempt = AttemptId::new(id.run, id.number);
        let resumes = self.resumes(&run);
        let (resumed, resumed_order) = if resumes && id.number > 1 {
            self.resume(&run.workspace, id).await?
        } else {
            Default::default()
        };

        let observes = run.notes.is_observed && command.is_some();
        if observes && let Some(setting) = &setting {
            let compute = self.computes.spec(run.state.compute.as_str()).await?;
            self.provenance
                .record_observations(
                    attempt,
                    self.provenance.observe(&compute, setting, &secrets)?,
                )
                .await?;
        }

        let user_job = run.job.command().filter(|job| job.keeper.is_none());
        let keep_workdir = user_job.map_or(0, |job| {
            job.keep_workdir.unwrap_or(self.config.keep_workdir)
        });
        let save_seconds = if resumes {
            self.config.save_outputs_seconds
        } else {
            0
        };
        // Of a sweep's many trials, only one trial's outputs are ever read.
        let caches_outputs = run.state.child_of.is_some()
            && run
                .job
                .command()
                .is_some_and(|job| job.search_space.is_empty());
        let framework = command.as_ref().map(|command| command.layout().framework());
        let needs_key = matches!(framework, Some(Framework::Mpi | Framework::Spark));
        let pod_image = if self.computes.is_kubernetes(&run.state.compute) {
            self.pod_images.pinned_image(attempt).await?
        } else {
            None
        };
        let launch_key = if needs_key {
            self.launch_key(attempt).await?
        } else {
            String::new()
        };

        Ok(Work {
            pod_image,
            observes,
            keep_workdir,
            publishes: run.job.publishes(),
            save_seconds,
            resumed,
            resumed_order,
            idle_gpu_warning_seconds: self.config.idle_gpu_warning_seconds,
            launch_key,
            home: self.instance_runs.home_of(&run),
            tags: tags_of(&run, &Default::default()),
            secrets,
            setting,
            firewall,
            masked,
            refusal,
            run_name: run.state.name.to_string(),
            environment,
            caches_outputs,
            experiment_name: run.job.experiment_name,
            command,
            image_mirrors: self.config.images.clone(),
            channel_mirrors,
            grace_seconds: self.config.cancel_grace_seconds,
            sample_milliseconds: self.config.sample_seconds.saturating_mul(1000),
            display_name: run.job.display_name,
            max_log_bytes: self.config.max_log_size,
            registry: self.config.registry.clone().unwrap_or_default(),
            workspace: run.workspace,
            owner: run.owner,
        })
    }

    /// A permanent refusal grants nothing, and comes with the reason for which the attempt is to
    /// fail.
    async fn grant_or_refusal(
        &self,
        run: &StoredRun,
        node: &NodeName,
    ) -> Result<(Granted, String), Error> {
        match self.grant(run, node).await {
            Ok(granted) => Ok((granted, String::new())),
            Err(error) if error.is_transient() => Err(error),
            Err(error) => {
                let nothing = Granted {
                    command: runs_command(run).then(Command::default),
                    ..Granted::default()
                };
                let refusal = format!("It could not be started: {}.", error.message_and_hint());
                Ok((nothing, refusal))
            }
        }
    }

    async fn grant(&self, run: &StoredRun, node: &NodeName) -> Result<Granted, Error> {
        let mut opener = Opener::new(&self.keyring, &run.workspace, &run.owner);
        let mut job = run.job.clone();
        opener.open_job(&mut job)?;

        let mut command = None;
        let needed = if let Some(command_job) = job.command()
            && runs_command(run)
        {
            command = Some(self.command_for(run, command_job, &mut opener).await?);
            runyard_spec::command::secrets_of(command_job)
        } else {
            job.environment()
                .map(|spec| spec.secrets.clone())
                .unwrap_or_default()
        };
        let owner = self
            .users
            .principal(&run.owner)
            .acting_for(&run.workspace, job.command());
        let mut secrets = self.secrets.values(&run.workspace, &owner, needed).await?;
        secrets.extend(self.instance_runs.service_secrets(run).await?);

        let computes = self.permissions.computes_of(run, node).await?;
        let mut setting = self.permissions.setting_for(run, (node, &computes)).await?;
        if let Some(setting) = &mut setting {
            for (name, value) in &mut setting.variables {
                opener.open_text(value)?;
                if is_credential_variable(name, value) {
                    opener.masked.push(value.clone());
                }
            }
        }
        let channel_mirrors = self.config.channels.clone();
        opener.masked.extend(
            channel_mirrors
                .values()
                .flat_map(|url| credentials::to_mask_in(url)),
        );
        Ok(Granted {
            command,
            environment: job.environment().cloned(),
            secrets,
            setting,
            firewall: self.permissions.firewall_for(run, &computes),
            channel_mirrors,
            masked: opener.masked,
        })
    }

    async fn command_for(
        &self,
        run: &StoredRun,
        job: &CommandJob,
        opener: &mut Opener<'_>,
    ) -> Result<Command, Error> {
        let mut command = runyard_spec::command::render(job)
            .map_err(|error| Error::invalid(error.to_string()))?;
        for port in command.inputs.iter_mut().chain(&mut command.outputs) {
            self.locator.add_credentials(opener, port).await?;
        }

        let mut set_default = |name: &str, text: String| {
            let value = Template {
                pieces: vec![Piece {
                    piece: Some(piece::Piece::Text(text)),
                }],
            };
            command.variables.entry(name.into()).or_insert(value);
        };
        if let Some(root) = run.job.properties.get(runyard_mlflow::ROOT_TAG) {
            set_default("AZUREML_ROOT_RUN_ID", root.clone());
        }
        set_default("AZUREML_ARM_WORKSPACE_NAME", run.workspace.clone());
        Ok(command)
    }

    async fn launch_key(&self, id: AttemptId) -> Result<String, Error> {
        let proposed = new_secret().into_bytes();
        self.store
            .put_notes(
                id,
                vec![(AttemptMetadata::LaunchKey, String::new(), proposed)],
            )
            .await?;
        let first = self.store.note(id, AttemptMetadata::LaunchKey, "").await?;
        Ok(String::from_utf8_lossy(&first.unwrap_or_default()).into_owned())
    }
}
