//! An instance's own run: its job, its token and its home folder.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use runyard_planner::{RunId, RunKind};
use runyard_proto::*;
use runyard_store::{InstanceRecord, Store, StoredRun, blobs::Pin};
use serde_json::json;

use super::{Instances, JUPYTER};
use crate::{
    auth::users::Users,
    cluster::gc_trigger::GcTrigger,
    config::{Config, providers::LOCAL},
    error::Error,
    host::Host,
    services::{
        app_keys::AppKeys,
        references::{
            Origin,
            manifests::Manifests,
            programs::{PROGRAMS, program},
            resolve::{Resolved, Resolver},
        },
        secrets::Secrets,
        submit::{
            Submissions,
            request::{Job, RunRequest},
        },
        tokens::Tokens,
    },
};

fn token_description(instance: &str) -> String {
    format!("the instance {instance}, until it stops")
}

/// The instance whose own run this is. The builds for that run have the same job, and do not count.
fn instance_of(run: &StoredRun) -> Option<&str> {
    let instance = run.job.keeper()?.instance.as_str();
    let is_command = matches!(run.state.kind, RunKind::Command(_));
    (is_command && !instance.is_empty()).then_some(instance)
}

/// Gives the command the instance's setup scripts as inputs.
fn add_setup_scripts(command: &mut CommandJob, instance: &Instance) {
    let mut scripts = Vec::new();
    for (name, script) in [
        ("creation_script", &instance.creation_script),
        ("startup_script", &instance.startup_script),
    ] {
        let Some(script) = script else { continue };
        scripts.push(json!({
            "name": name,
            "command": script.command,
            "timeout_seconds": script.timeout_seconds,
        }));
        if let Some(file) = &script.file {
            let input = DataInput {
                r#type: DataType::UriFile.into(),
                content: Some(file.clone()),
                ..DataInput::default()
            };
            command.inputs.insert(name.into(), input.into());
        }
    }
    command
        .inputs
        .insert("scripts".into(), Input::literal(json!(scripts).to_string()));
}

/// Makes an instance's own run, and keeps its token and its home folder.
pub(crate) struct InstanceRuns {
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub store: Store,
    pub gc_trigger: Arc<GcTrigger>,
    pub users: Arc<Users>,
    pub manifests: Arc<Manifests>,
    pub secrets: Arc<Secrets>,
    pub tokens: Arc<Tokens>,
    pub resolver: Arc<Resolver>,
    pub instances: Arc<Instances>,
    pub submissions: Arc<Submissions>,
    pub app_keys: Arc<AppKeys>,
}

impl InstanceRuns {
    pub async fn validate_own_run(&self, record: &InstanceRecord) -> Result<(), Error> {
        let (request, _pins) = self.own_run_request(record).await?;
        self.submissions.validate(request).await
    }

    pub async fn submit_own_run(&self, record: &InstanceRecord) -> Result<RunId, Error> {
        let (mut request, _pins) = self.own_run_request(record).await?;
        request.job.spec_mut().name.clone_from(&record.live_run);
        let submitted = self.submissions.submit(request, None).await?;
        Ok(submitted.id)
    }

    /// Also returns the pins that keep the request's blobs from being collected.
    async fn own_run_request(
        &self,
        record: &InstanceRecord,
    ) -> Result<(RunRequest, (Vec<Pin>, Resolved)), Error> {
        let instance = &record.instance;
        let environment = match &instance.environment {
            Some(environment) => environment.clone(),
            None => runyard_spec::notebook_environment()
                .map_err(|error| Error::invalid(error.to_string()))?,
        };
        let mut command = CommandJob {
            command: program("instance.py") + " \"${{inputs.scripts}}\"",
            environment: Some(environment),
            environment_variables: [("RUNYARD_WORKSPACE".into(), instance.workspace.clone())]
                .into(),
            services: [(JUPYTER.into(), Service::default())].into(),
            keeper: Some(Keeper {
                instance: record.name().into(),
                ..Keeper::default()
            }),
            resume: Some(false),
            ..CommandJob::default()
        };
        add_setup_scripts(&mut command, instance);
        let mut pins = Vec::new();
        let programs = self
            .manifests
            .programs(&instance.workspace, &mut pins)
            .await?;
        command.inputs.insert(PROGRAMS.into(), programs.into());

        let resolved = self
            .resolver
            .resolve(&instance.workspace, &mut command, Origin::Client)
            .await?;
        self.secrets
            .require_trusted_authors(
                &instance.workspace,
                record.user(),
                &command,
                &resolved.unpinned,
            )
            .await?;
        if let Some(environment) = &mut command.environment
            && let Some(spec) = &mut environment.spec
            && let Some(conda) = &mut spec.conda
        {
            conda.add_unless_named("jupyterlab");
        }

        let job = JobSpec {
            display_name: record.name().into(),
            compute: record.name().into(),
            r#type: Some(job_spec::Type::Command(command)),
            ..JobSpec::default()
        };
        let request = RunRequest::new(&instance.workspace, record.user(), Job::resolved(job));
        Ok((request, (pins, resolved)))
    }

    /// What the run's JupyterLab and `runyard` are signed in with.
    pub async fn service_secrets(
        &self,
        run: &StoredRun,
    ) -> Result<BTreeMap<String, String>, Error> {
        let mut secrets = BTreeMap::new();
        let instance = instance_of(run);
        let mut services = run
            .job
            .command()
            .into_iter()
            .flat_map(|command| command.services.values());
        if instance.is_some() || services.any(|service| service.r#type() == ServiceType::JupyterLab)
        {
            secrets.insert(
                SERVICE_KEY.into(),
                self.app_keys.service_key(run.state.id).await?,
            );
        }
        if let Some(name) = instance {
            self.revoke_tokens_of(name, &run.owner).await?;
            let mut user = self.users.principal(&run.owner);
            let record = self.instances.get(name)?.now();
            user.expires_at = record.signed_in_until;
            user.token = record.signed_in_with.clone();
            let request = CreateTokenRequest {
                description: token_description(name),
                ..CreateTokenRequest::default()
            };
            let token = self.tokens.issue(&user, request).await?;
            secrets.insert(INSTANCE_TOKEN.into(), token.secret);
        }
        Ok(secrets)
    }

    pub async fn revoke_tokens_of(&self, instance: &str, user: &str) -> Result<(), Error> {
        let directory = self.users.now();
        let description = token_description(instance);
        for token in directory.tokens.values() {
            if token.user == user && token.description == description {
                self.tokens.revoke_with_descendants(&token.id).await?;
            }
        }
        Ok(())
    }

    /// The folder on the scheduler's own machine that holds a home for each user that the instance
    /// has had.
    pub fn lasting_homes(&self, instance: &str) -> PathBuf {
        self.host.home.join("instances").join(instance)
    }

    pub fn home_of(&self, run: &StoredRun) -> Option<Home> {
        let record = self.instances.find(instance_of(run)?)?.now();
        let is_here = record.instance.compute.as_ref()?.provider == LOCAL;
        let folder = self
            .lasting_homes(record.name())
            .join(&run.owner)
            .display()
            .to_string();
        Some(Home {
            folder: if is_here { folder } else { String::new() },
            saved: record
                .saved_homes
                .get(&run.owner)
                .cloned()
                .unwrap_or_default(),
            save_seconds: self.config.save_outputs_seconds,
        })
    }

    pub async fn save_home(&self, run: StoredRun, manifest: String) -> Result<(), Error> {
        let name = instance_of(&run)
            .ok_or_else(|| Error::failed_precondition("it is no instance's run"))?;
        let handle = self.instances.get(name)?;
        let _pins = self
            .manifests
            .check_folder(&Content::uploaded(manifest.clone()))
            .await?;
        let replaced = handle.now().saved_homes.get(&run.owner).cloned();
        self.instances
            .change(&handle, |record| {
                record.saved_homes.insert(run.owner, manifest);
            })
            .await?;
        if let Some(replaced) = replaced {
            self.free_saved_home(replaced).await?;
        }
        Ok(())
    }

    /// Files that the later save has too are still referred to, and stay.
    async fn free_saved_home(&self, manifest: String) -> Result<(), Error> {
        let Ok((listed, _pin)) = self
            .manifests
            .read(&Content::uploaded(manifest.clone()))
            .await
        else {
            return Ok(());
        };
        let hashes: Vec<_> = listed
            .files
            .into_iter()
            .map(|file| file.hash)
            .chain([manifest])
            .collect();
        self.store.expire_blobs(&hashes).await?;
        self.gc_trigger.note_garbage();
        Ok(())
    }
}
