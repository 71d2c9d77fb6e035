//! The jobs that batch deployments make.

use runyard_proto::{deployment::Kind, job_spec::Type, refusal::refuse, *};
use runyard_spec::{Definition, Diagnostic, Draft, Paths, check};
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::unknown_deployment;
use crate::{
    blobs::Pin,
    error::{OrUnavailable, invalid},
    leader::{
        Leader,
        references::resolve::Resolved,
        submit::{Origin, Submitted},
    },
    store::EndpointRecord,
};

/// Azure's names.
const DATA: &str = "job_data_path";
const SCORE: &str = "score";

/// It lacks only its data.
pub(super) fn parallel_job(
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
    let script = Some(deployment.scoring_script.clone()).filter(|script| !script.is_empty());
    ParallelJob {
        task: Some(task),
        entry_script: script.unwrap_or("runyard:score_mlflow_batch.py".into()),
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

fn refused_file(error: Diagnostic) -> Status {
    refuse(
        Code::InvalidArgument,
        &error.message,
        error.hint.as_deref().unwrap_or_default(),
    )
}

impl Leader {
    pub(super) async fn resolve_component(
        &self,
        workspace: &str,
        pipeline: &mut PipelineSettings,
    ) -> Result<Vec<Pin>, Status> {
        if let Some(reference) = &mut pipeline.asset {
            let asset = self
                .asset(workspace, AssetKind::Component, reference)
                .await?;
            *reference = AssetRef::new(asset.name, asset.version);
            pipeline.component = if let Some(asset::Spec::Component(it)) = asset.spec {
                Some(it)
            } else {
                None
            };
        }
        let component = pipeline
            .component
            .as_mut()
            .filter(|component| component.r#type == "pipeline");
        let component = component.ok_or_else(|| {
            invalid("a pipeline deployment needs a `component` of `type: pipeline`")
        })?;
        let mut pins = Vec::new();
        for (_, content) in component.contents_mut() {
            pins.extend(self.check_folder(content).await?);
        }
        Ok(pins)
    }

    pub(crate) async fn invoke(
        &self,
        (workspace, owner): (String, String),
        record: &EndpointRecord,
        mut request: InvokeBatchRequest,
    ) -> Result<Submitted, Status> {
        let endpoint = &record.endpoint;
        let name = Some(&request.deployment)
            .filter(|it| !it.is_empty())
            .unwrap_or(&endpoint.default_deployment)
            .clone();
        if name.is_empty() {
            let hint = "name one with `--deployment-name`, or create one with `--set-default`";
            return Err(refuse(
                Code::FailedPrecondition,
                format!("{} has no default deployment", endpoint.name),
                hint,
            ));
        }
        let revision = &record
            .deployments
            .get(&name)
            .ok_or_else(|| unknown_deployment(record, &name))?
            .wanted;
        let mut resolved = Resolved::default();
        let (mut job, origin) = match &revision.deployment.kind {
            Some(Kind::Pipeline(it)) => (
                self.pipeline_job(&workspace, it, &request).await?,
                Origin::Client,
            ),
            _ => {
                self.resolve_inputs(
                    &workspace,
                    &mut request.inputs,
                    Origin::Client,
                    &mut resolved,
                )
                .await?;
                (
                    with_data(revision.job.clone(), &request)?,
                    Origin::Scheduler,
                )
            }
        };
        (job.name, job.display_name) = (request.job_name, format!("{}/{name}", endpoint.name));
        job.experiment_name = Some(request.experiment_name)
            .filter(|it| !it.is_empty())
            .unwrap_or(endpoint.name.clone());
        job.properties.extend([
            (ENDPOINT_PROPERTY.into(), endpoint.name.clone()),
            (DEPLOYMENT_PROPERTY.into(), name),
        ]);
        let idempotency_key = request.idempotency_key;
        let request = SubmitRunRequest {
            workspace,
            job: Some(job),
            idempotency_key,
            ..SubmitRunRequest::default()
        };
        self.submit(owner, request, origin, None).await
    }

    /// Its steps depend on its values, so it is read anew for each, as the file of a job that names its component.
    async fn pipeline_job(
        &self,
        workspace: &str,
        pipeline: &PipelineSettings,
        request: &InvokeBatchRequest,
    ) -> Result<JobSpec, Status> {
        let input = |input: &Input| match &input.value {
            Some(input::Value::Literal(text)) => json!(text),
            _ => json!({"path": "azureml:data:1"}),
        };
        let file = json!({
            "type": "pipeline",
            "component": format!("azureml:{}", pipeline.asset.clone().unwrap_or(AssetRef::new("deployed", "1"))),
            "settings": serde_json::from_str::<Value>(&pipeline.settings).unwrap_or(json!({})),
            "inputs": request.inputs.iter().map(|(name, it)| (name, input(it))).collect::<Value>(),
            "outputs": request.output_paths.iter().map(|(name, path)| (name, json!({"path": path}))).collect::<Value>(),
        });
        let component = pipeline.component.clone().unwrap_or_default();
        let read = move || {
            let draft = Draft::from_reader("the request", file.to_string().as_bytes())?;
            let mut document = draft.validate(runyard_spec::Kind::Job, Paths::Refused)?;
            document
                .incomplete
                .take()
                .map_or(Ok(document), |incomplete| incomplete.supply(component))
        };
        let document = tokio::task::spawn_blocking(read).await.or_unavailable()?;
        let document = self
            .with_components(workspace, document)
            .await?
            .map_err(refused_file)?;
        let mut job = match (document.definition, document.unsupported.into_iter().next()) {
            (Definition::Job(job), None) => *job,
            (_, refusal) => {
                return Err(refusal.map_or(invalid("the component is no pipeline"), refused_file));
            }
        };
        if let Some(Type::Pipeline(pipeline)) = &mut job.r#type {
            pipeline.inputs.extend(
                request
                    .inputs
                    .clone()
                    .into_iter()
                    .filter(|(_, input)| input.data().is_some()),
            );
        }
        Ok(job)
    }
}

fn with_data(mut job: JobSpec, request: &InvokeBatchRequest) -> Result<JobSpec, Status> {
    let given: Vec<_> = request.inputs.values().map(Input::data).collect();
    let (Some(Type::Parallel(parallel)), [Some(data)]) = (&mut job.r#type, &given[..]) else {
        let hint = "give `--input` a folder, a file, a URI or `azureml:NAME:VERSION`";
        return Err(refuse(
            Code::InvalidArgument,
            "a model deployment takes one input, which is data",
            hint,
        ));
    };
    let (task, mut data) = (
        parallel.task.get_or_insert_default(),
        DataInput::clone(data),
    );
    if data.r#type() != DataType::UriFile {
        // A batch deployment's `run()` always gets files.
        data.set_type(DataType::UriFolder);
    }
    task.inputs.insert(DATA.into(), data.into());
    task.environment_variables
        .extend(request.environment_variables.clone());
    for (name, path) in &request.output_paths {
        let unknown = || {
            invalid(format!(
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
        check::output_file_name(file_name).map_err(invalid)?;
        parallel.append_row_to = rows_path(file_name);
    }
    parallel.instance_count = request.instance_count.unwrap_or(parallel.instance_count);
    parallel.mini_batch_size = request.mini_batch_size.unwrap_or(parallel.mini_batch_size);
    Ok(job)
}
