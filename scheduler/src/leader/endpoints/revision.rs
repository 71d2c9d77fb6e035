//! From a deployment to the job that serves its model.

use runyard_proto::{deployment::Kind, refusal::refuse, *};
use runyard_spec::{Draft, deployment::MODEL};
use tonic::{Code, Status};

use super::batch;
use crate::{
    blobs::Pin,
    error::OrUnavailable,
    leader::{
        Leader,
        references::{
            programs::{PROGRAMS, program},
            resolve::Resolved,
        },
        submit::Origin,
    },
    store::Revision,
};

/// The service as which a replica's server listens.
pub(super) const SERVER: &str = "server";
const INFERENCE_SERVER: &str = "azureml-inference-server-http";
const USUAL_MODEL_ROOT: &str = "/var/azureml-app/azureml-models";
const MAX_CONDA_FILE_BYTES: u64 = 1 << 20;

/// What holds its blobs until it is stored.
pub(super) type Held = (Resolved, Vec<Pin>);

fn lacking(message: &str, hint: &str) -> Status {
    refuse(Code::InvalidArgument, message, hint)
}

impl Leader {
    /// Fixes what the deployment refers to, and checks that its job could be submitted.
    pub(crate) async fn revision_of(
        &self,
        workspace: &str,
        endpoint: &Endpoint,
        mut deployment: Deployment,
    ) -> Result<(Revision, Held), Status> {
        let (mut resolved, mut pins) = (Resolved::default(), Vec::new());
        if let Some(Kind::Pipeline(pipeline)) = &mut deployment.kind {
            pins = self.resolve_component(workspace, pipeline).await?;
            return Ok((
                Revision {
                    deployment,
                    ..Revision::default()
                },
                (resolved, pins),
            ));
        }
        let mut command = CommandJob {
            code: deployment.code.clone(),
            environment_variables: deployment.environment_variables.clone(),
            resources: deployment.resources.clone(),
            resume: Some(false),
            ..CommandJob::default()
        };
        let model = self
            .place_model(workspace, &mut deployment, &mut resolved, &mut pins)
            .await?;
        if let Some(environment) = &mut deployment.environment {
            pins.extend(self.resolve_environment(workspace, environment).await?);
        }
        let spec = deployment
            .environment
            .as_ref()
            .and_then(|it| it.spec.as_ref());
        let runs_image = deployment.online().is_some()
            && spec.is_some_and(|spec| spec.inference_config.is_some());
        let files = model.as_ref().map_or(&[][..], |(_, files)| files);
        let mut environment = self.environment_for(&deployment, files, runs_image).await?;
        if deployment.environment.is_none() {
            pins.extend(
                self.resolve_environment(workspace, &mut environment)
                    .await?,
            );
        }
        command.environment = Some(environment);
        if let Some((input, _)) = model {
            command.inputs.insert(MODEL.into(), input.into());
            command.environment_variables.insert(
                "AZUREML_MODEL_DIR".into(),
                format!("${{{{inputs.{MODEL}}}}}"),
            );
        }
        pins.extend(self.check_script(&deployment).await?);
        self.require_trusted_authors((workspace, &deployment.owner), &command, &resolved.unpinned)
            .await?;
        let mut job = JobSpec {
            display_name: format!("{}/{}", endpoint.name, deployment.name),
            compute: Some(&deployment.compute)
                .filter(|name| !name.is_empty())
                .unwrap_or(&endpoint.compute)
                .clone(),
            ..JobSpec::default()
        };
        let trial = match &deployment.kind {
            Some(Kind::Batch(settings)) => {
                let mut parallel = batch::parallel_job(&deployment, settings, command);
                job.r#type = Some(job_spec::Type::Parallel(parallel.clone()));
                let data = self.programs(workspace, &mut pins).await?;
                parallel
                    .task
                    .get_or_insert_default()
                    .inputs
                    .insert(parallel.input.clone(), data.into());
                JobSpec {
                    r#type: Some(job_spec::Type::Parallel(parallel)),
                    ..job.clone()
                }
            }
            _ => {
                let programs = if runs_image {
                    None
                } else {
                    Some(self.programs(workspace, &mut pins).await?)
                };
                let mut command = replica_command(&deployment, command, programs);
                job.r#type = Some(job_spec::Type::Command(command.clone()));
                // Replicas that take whole nodes must all fit at once, as the nodes of one job must.
                let resources = command.resources.get_or_insert_default();
                if (resources.cpus, resources.memory, resources.gpus) == (0.0, 0, 0) {
                    resources.instance_count = deployment
                        .online()
                        .map_or(0, |settings| settings.min_instances);
                }
                JobSpec {
                    r#type: Some(job_spec::Type::Command(command)),
                    ..job.clone()
                }
            }
        };
        let request = SubmitRunRequest {
            workspace: workspace.into(),
            job: Some(trial),
            ..<_>::default()
        };
        self.validate(deployment.owner.clone(), request, Origin::Scheduler)
            .await?;
        Ok((
            Revision {
                number: 0,
                deployment,
                job,
            },
            (resolved, pins),
        ))
    }

    /// Returns the folder around the model, which is what Azure gives a script, and the model's own files.
    async fn place_model(
        &self,
        workspace: &str,
        deployment: &mut Deployment,
        resolved: &mut Resolved,
        pins: &mut Vec<Pin>,
    ) -> Result<Option<(DataInput, Vec<File>)>, Status> {
        let Some(mut model) = deployment.model.take() else {
            return Ok(None);
        };
        let mut source = model.source.clone();
        if let Some(reference) = &mut model.asset {
            let asset = self.asset(workspace, AssetKind::Model, reference).await?;
            // A model holds code too.
            if reference.version.is_empty() {
                resolved
                    .unpinned
                    .push((AssetKind::Model, AssetRef::new(&asset.name, &asset.version)));
            }
            *reference = AssetRef::new(&asset.name, &asset.version);
            (deployment.model_folder, deployment.model_name) =
                (asset.folder_name, Some(reference.clone()));
            (source, model.r#type) = (asset.source, DataType::CustomModel.into());
        }
        let mut inputs = [(
            MODEL.into(),
            DataInput {
                binding: None,
                ..model
            }
            .into(),
        )]
        .into();
        self.resolve_inputs(workspace, &mut inputs, Origin::Client, resolved)
            .await?;
        let model = inputs[MODEL].data().cloned().unwrap_or_default();
        let content = model.content.clone().unwrap_or_default();
        if content.external().is_some() {
            let hint = "download it, and register the folder with `runyard model create`";
            return Err(lacking(
                "a deployment's model cannot be in a bucket or on a share",
                hint,
            ));
        }
        let (Manifest { files, .. }, _pin) = self.manifest(&content).await?;
        if deployment.model_folder.is_empty() {
            deployment.model_folder = folder_in(
                if source.is_empty() {
                    &model.source
                } else {
                    &source
                },
                &files,
            );
        }
        let folder = Some(deployment.model_folder.as_str())
            .filter(|it| blob::is_contained_path(it))
            .unwrap_or_default();
        let within = files.iter().map(|file| File {
            path: blob::join(folder, &file.path),
            ..file.clone()
        });
        let around = DataInput {
            asset: model.asset.clone(),
            ..self.folder(workspace, within.collect(), pins).await?
        };
        deployment.model = Some(model);
        Ok(Some((around, files)))
    }

    async fn environment_for(
        &self,
        deployment: &Deployment,
        model: &[File],
        runs_image: bool,
    ) -> Result<JobEnvironment, Status> {
        let (find, has_script) = (
            |name: &str| model.iter().find(|file| file.path == name),
            !deployment.scoring_script.is_empty(),
        );
        if !has_script && !runs_image && find("MLmodel").is_none() {
            let hint = "give `code_configuration`, a model with an MLmodel file at its top, or `inference_config`";
            return Err(lacking("nothing in the deployment says how to score", hint));
        }
        let mut environment = match (&deployment.environment, find("conda.yaml")) {
            (Some(environment), _) => environment.clone(),
            (None, Some(file)) if file.size <= MAX_CONDA_FILE_BYTES => {
                let bytes = self
                    .blobs
                    .read(&file.hash, 0..file.size)
                    .await
                    .or_unavailable()?;
                let conda = Draft::from_reader("the model's conda.yaml", &bytes[..])
                    .and_then(|it| it.as_conda_file());
                let conda = conda.map_err(|error| {
                    lacking(&error.to_string(), "give the deployment an `environment`")
                })?;
                let spec = EnvironmentSpec {
                    conda: Some(conda),
                    ..EnvironmentSpec::default()
                };
                JobEnvironment {
                    spec: Some(spec),
                    ..JobEnvironment::default()
                }
            }
            (None, _) => {
                return Err(lacking(
                    "the deployment has no `environment`",
                    "add one, as a job has",
                ));
            }
        };
        // With no version, the resolver finds the newest that suits the Python and the other packages.
        let needed = [
            (INFERENCE_SERVER, deployment.online().is_some()),
            ("pandas", !has_script),
        ];
        if let Some(conda) = environment
            .spec
            .as_mut()
            .and_then(|spec| spec.conda.as_mut())
            .filter(|_| !runs_image)
        {
            needed
                .iter()
                .filter(|(_, is_needed)| *is_needed)
                .for_each(|(package, _)| conda.add_unless_named(package));
        }
        Ok(environment)
    }

    async fn check_script(&self, deployment: &Deployment) -> Result<Vec<Pin>, Status> {
        let (manifest, pins) = match &deployment.code {
            Some(code) => self.checked_manifest(code).await?,
            None => Default::default(),
        };
        let script = deployment.scoring_script.trim_start_matches("./");
        if script.is_empty() || manifest.files.iter().any(|file| file.path == script) {
            return Ok(pins);
        }
        Err(lacking(
            &format!("the deployment's code has no {script}"),
            "`scoring_script` is a path inside `code`",
        ))
    }
}

/// As `Asset.folder_name`, for a model that came from a URI.
fn folder_in(source: &str, files: &[File]) -> String {
    match (
        source
            .trim_end_matches('/')
            .rsplit('/')
            .next()
            .filter(|name| blob::is_contained_path(name)),
        files,
    ) {
        (Some(name), [only]) if only.path == name => ".",
        (name, _) => name.unwrap_or(MODEL),
    }
    .into()
}

/// With no `programs`, its image's own command runs.
fn replica_command(
    deployment: &Deployment,
    mut command: CommandJob,
    programs: Option<DataInput>,
) -> CommandJob {
    let root = deployment
        .online()
        .map(|it| it.model_mount_path.as_str())
        .filter(|path| !path.is_empty());
    let AssetRef { name, version, .. } = deployment.model_name.clone().unwrap_or_default();
    let or = |text: String, usual: &str| {
        if blob::is_contained_path(&text) {
            text
        } else {
            usual.into()
        }
    };
    command.keeper = Some(Keeper {
        endpoint: deployment.endpoint.clone(),
        deployment: deployment.name.clone(),
        runs_image: programs.is_none(),
        model_path: format!(
            "{}/{}/{}",
            root.unwrap_or(USUAL_MODEL_ROOT),
            or(name, MODEL),
            or(version, "1")
        ),
        ..Keeper::default()
    });
    command
        .inputs
        .insert("script".into(), Input::literal(&deployment.scoring_script));
    if let Some(programs) = programs {
        command.inputs.insert(PROGRAMS.into(), programs.into());
        command.services.insert(SERVER.into(), Service::default());
        command.command = program("serve.py") + " \"${{inputs.script}}\"";
    } else {
        command.command = ": the image has its own".into();
        let of_script = [
            ("AZUREML_ENTRY_SCRIPT", "${{inputs.script}}"),
            ("AML_APP_ROOT", "/runyard/job/work"),
        ];
        for (name, value) in of_script
            .into_iter()
            .filter(|_| !deployment.scoring_script.is_empty())
        {
            command
                .environment_variables
                .entry(name.into())
                .or_insert(value.into());
        }
    }
    command
}
