//! The jobs that batch deployments make.

use runyard_proto::{deployment::Kind, job_spec::Type, *};
use runyard_spec::{Definition, Diagnostic, Draft, Paths, check};
use runyard_store::{EndpointRecord, blobs::Pin};
use serde_json::{Value, json};

use super::{revision::Revisions, unknown_deployment};
use crate::{
    error::Error,
    services::{
        references::{Origin, resolve::Resolved},
        submit::{
            Submitted,
            request::{Job, RunRequest},
        },
    },
};

/// Azure's names.
const DATA: &str = "job_data_path";
const SCORE: &str = "score";

/// The job of a batch model deployment, which lacks only its input data.
pub(crate) fn parallel_job(
    deployment: &Deployment,
    settings: &BatchSettings,
    mut task: CommandJob,
) -> ParallelJob {
    task.outputs.insert(
        SCORE.into(),
        Output {
            r#type: DataType::UriFolder.into(),
            ..Output::default()
        },
    );
    task.environment_variables.insert(
        "AZUREML_BI_OUTPUT_PATH".into(),
        format!("${{{{outputs.{SCORE}}}}}"),
    );
    let entry_script = if deployment.scoring_script.is_empty() {
        "runyard:score_mlflow_batch.py".into()
    } else {
        deployment.scoring_script.clone()
    };
    ParallelJob {
        task: Some(task),
        entry_script,
        append_row_to: rows_path(&settings.output_file_name),
        input: DATA.into(),
        mini_batch_size: settings.mini_batch_size,
        instance_count: settings.instance_count,
        processes: settings.processes,
        max_retries: settings.max_retries,
        timeout_seconds: settings.timeout_seconds,
        error_threshold: settings.error_threshold,
        logging_level: settings.logging_level.clone(),
        returns_any_number: true,
        ..ParallelJob::default()
    }
}

fn rows_path(file_name: &str) -> String {
    if file_name.is_empty() {
        String::new()
    } else {
        format!("${{{{outputs.{SCORE}}}}}/{file_name}")
    }
}

fn refused_file(error: Diagnostic) -> Error {
    Error::invalid(&error.message).with_hint(error.hint.as_deref().unwrap_or_default())
}

impl Revisions {
    pub async fn resolve_component(
        &self,
        workspace: &str,
        pipeline: &mut PipelineSettings,
    ) -> Result<Vec<Pin>, Error> {
        if let Some(reference) = &mut pipeline.asset {
            let asset = self
                .assets
                .find(workspace, AssetKind::Component, reference)
                .await?;
            *reference = AssetRef::new(asset.name, asset.version);
            pipeline.component = match asset.spec {
                Some(asset::Spec::Component(component)) => Some(component),
                _ => None,
            };
        }
        let component = pipeline
            .component
            .as_mut()
            .filter(|component| component.r#type == "pipeline");
        let component = component.ok_or_else(|| {
            Error::invalid("a pipeline deployment needs a `component` of `type: pipeline`")
        })?;
        let mut pins = Vec::new();
        for (_, content) in component.contents_mut() {
            pins.extend(self.manifests.check_folder(content).await?);
        }
        Ok(pins)
    }

    pub async fn invoke(
        &self,
        (workspace, owner): (String, String),
        record: &EndpointRecord,
        mut request: InvokeBatchRequest,
    ) -> Result<Submitted, Error> {
        let endpoint = &record.endpoint;
        let name = if request.deployment.is_empty() {
            endpoint.default_deployment.clone()
        } else {
            request.deployment.clone()
        };
        if name.is_empty() {
            let hint = "name one with `--deployment-name`, or create one with `--set-default`";
            return Err(Error::failed_precondition(format!(
                "{} has no default deployment",
                endpoint.name
            ))
            .with_hint(hint));
        }
        let revision = &record
            .deployments
            .get(&name)
            .ok_or_else(|| unknown_deployment(record, &name))?
            .wanted;

        let mut resolved = Resolved::default();
        let mut job = match &revision.deployment.kind {
            Some(Kind::Pipeline(pipeline)) => {
                let job = self.pipeline_job(&workspace, pipeline, &request).await?;
                Job::requested(job)
            }
            _ => {
                self.resolver
                    .resolve_inputs(
                        &workspace,
                        &mut request.inputs,
                        Origin::Client,
                        &mut resolved,
                    )
                    .await?;
                let job = with_data(revision.job.clone(), &request)?;
                Job::resolved(job)
            }
        };

        let spec = job.spec_mut();
        spec.name = request.job_name;
        spec.display_name = format!("{}/{name}", endpoint.name);
        spec.experiment_name = if request.experiment_name.is_empty() {
            endpoint.name.clone()
        } else {
            request.experiment_name
        };
        spec.properties.extend([
            (ENDPOINT_PROPERTY.into(), endpoint.name.clone()),
            (DEPLOYMENT_PROPERTY.into(), name),
        ]);
        let request = RunRequest {
            idempotency_key: request.idempotency_key,
            ..RunRequest::new(workspace, owner, job)
        };
        self.submissions.submit(request, None).await
    }

    /// A pipeline's steps depend on its input values, so each request is read anew, as a job file
    /// that names the component.
    async fn pipeline_job(
        &self,
        workspace: &str,
        pipeline: &PipelineSettings,
        request: &InvokeBatchRequest,
    ) -> Result<JobSpec, Error> {
        let file = job_file(pipeline, request);
        let component = pipeline.component.clone().unwrap_or_default();
        let read = move || {
            let draft = Draft::from_reader("the request", file.to_string().as_bytes())?;
            let mut document = draft.validate(runyard_spec::Kind::Job, Paths::Refused)?;
            match document.incomplete.take() {
                Some(incomplete) => incomplete.supply(component),
                None => Ok(document),
            }
        };
        let document = tokio::task::spawn_blocking(read).await?;
        let document = self
            .assets
            .with_components(workspace, document)
            .await?
            .map_err(refused_file)?;
        if let Some(unsupported) = document.unsupported.into_iter().next() {
            return Err(refused_file(unsupported));
        }
        let Definition::Job(job) = document.definition else {
            return Err(Error::invalid("the component is no pipeline"));
        };

        let mut job = *job;
        if let Some(Type::Pipeline(pipeline)) = &mut job.r#type {
            for (name, input) in &request.inputs {
                if input.data().is_some() {
                    pipeline.inputs.insert(name.clone(), input.clone());
                }
            }
        }
        Ok(job)
    }
}

/// A job file that runs the pipeline's component with the request's values. Its data inputs are
/// placeholders.
fn job_file(pipeline: &PipelineSettings, request: &InvokeBatchRequest) -> Value {
    let value_of = |input: &Input| match &input.value {
        Some(input::Value::Literal(text)) => json!(text),
        _ => json!({"path": "azureml:data:1"}),
    };
    let component = pipeline
        .asset
        .clone()
        .unwrap_or(AssetRef::new("deployed", "1"));
    let settings: Value = serde_json::from_str(&pipeline.settings).unwrap_or(json!({}));
    let inputs: Value = request
        .inputs
        .iter()
        .map(|(name, input)| (name, value_of(input)))
        .collect();
    let outputs: Value = request
        .output_paths
        .iter()
        .map(|(name, path)| (name, json!({"path": path})))
        .collect();
    json!({
        "type": "pipeline",
        "component": format!("azureml:{component}"),
        "settings": settings,
        "inputs": inputs,
        "outputs": outputs,
    })
}

fn with_data(mut job: JobSpec, request: &InvokeBatchRequest) -> Result<JobSpec, Error> {
    let given: Vec<_> = request.inputs.values().map(Input::data).collect();
    let (Some(Type::Parallel(parallel)), [Some(data)]) = (&mut job.r#type, &given[..]) else {
        let hint = "give `--input` a folder, a file, a URI or `azureml:NAME:VERSION`";
        return Err(
            Error::invalid("a model deployment takes one input, which is data").with_hint(hint),
        );
    };

    let task = parallel.task.get_or_insert_default();
    let mut data = DataInput::clone(data);
    if data.r#type() != DataType::UriFile {
        // A batch deployment's `run()` always gets files.
        data.set_type(DataType::UriFolder);
    }
    task.inputs.insert(DATA.into(), data.into());
    task.environment_variables
        .extend(request.environment_variables.clone());
    for (name, path) in &request.output_paths {
        let unknown = || {
            Error::invalid(format!(
                "a model deployment has no output {name}, only {SCORE}"
            ))
        };
        task.outputs
            .get_mut(name)
            .ok_or_else(unknown)?
            .path
            .clone_from(path);
    }

    if let Some(file_name) = &request.output_file_name {
        check::output_file_name(file_name).map_err(Error::invalid)?;
        parallel.append_row_to = rows_path(file_name);
    }
    parallel.instance_count = request.instance_count.unwrap_or(parallel.instance_count);
    parallel.mini_batch_size = request.mini_batch_size.unwrap_or(parallel.mini_batch_size);
    Ok(job)
}
