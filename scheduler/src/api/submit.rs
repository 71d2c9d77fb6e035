//! From a client's job to a queued run.

use rand::seq::IndexedRandom;
use runyard_planner::{ComputeName, Input, Request, RunId};
use runyard_proto::{refusal::refuse, *};
use runyard_spec::check;
use tonic::{Code, Status};

use super::{Api, computes::millis};
use crate::{
    error::{OrUnavailable, invalid, name_taken, refused},
    store::NewRun,
};

const MAX_JOB_BYTES: usize = 1 << 20;

impl Api {
    /// `None` if it was only to be validated.
    pub(super) async fn submit(&self, owner: String, request: SubmitRunRequest) -> Result<Option<RunId>, Status> {
        if prost::Message::encoded_len(&request) > MAX_JOB_BYTES {
            let message = format!("the job is larger than {}", text::bytes(MAX_JOB_BYTES as u64));
            return Err(refuse(Code::InvalidArgument, message, "pass large values as data"));
        }
        let workspace = self.workspace(&request.workspace).await?;
        let mut job = request.job.ok_or_else(|| invalid("the request has no job"))?;
        check::job(&job).map_err(invalid)?;
        let compute = self.compute_for(&job).await?;
        let name = Some(std::mem::take(&mut job.name)).filter(|name| !name.is_empty()).unwrap_or_else(generate_name);
        if job.experiment_name.is_empty() {
            job.experiment_name = "Default".into();
        }
        let command = job.command_mut().ok_or_else(|| invalid("the job has no command"))?;
        self.resolve(&workspace, command).await?;
        let on_host = command.environment.as_ref().is_some_and(|environment| environment.host);
        if on_host && !(self.personal || compute.allow_host_environment) {
            let hint = "use `compute: local`, or a compute with `allow_host_environment: true`";
            return Err(refuse(
                Code::PermissionDenied,
                format!("{} does not allow `environment: host`", compute.name),
                hint,
            ));
        }
        let (compute, share) = (ComputeName::from(compute.name), share(&command.resources.clone().unwrap_or_default()));
        if request.validate_only {
            if self.store.find_run(&workspace, &name).await.or_unavailable()?.is_some() {
                return Err(name_taken(&name));
            }
            return self
                .engine
                .read(move |planner| planner.check_submit(compute, share))
                .await?
                .map(|()| None)
                .map_err(refused);
        }
        let input = Input::Submit {
            name: name.as_str().into(),
            compute,
            request: share,
            timeout_seconds: Some(command.timeout_seconds).filter(|seconds| *seconds > 0),
            environment: job.environment().filter(|spec| spec.needs_build()).map(|spec| spec.recipe_key().into()),
        };
        let idempotency_key = Some(request.idempotency_key).filter(|key| !key.is_empty());
        self.engine
            .submit(NewRun { workspace, owner, name, job, idempotency_key, warnings: request.warnings }, input)
            .await
            .map(Some)
    }

    /// Pins each asset to a version, so that the run means the same whenever it starts.
    async fn resolve(&self, workspace: &str, job: &mut CommandJob) -> Result<(), Status> {
        if let Some(code) = &job.code {
            self.check_content(code).await?;
        }
        match &mut job.environment {
            Some(JobEnvironment { asset: Some(reference), spec, .. }) => {
                let asset = self.asset(workspace, AssetKind::Environment, reference).await?;
                reference.version = asset.version;
                if let Some(asset::Spec::Environment(environment)) = asset.spec {
                    *spec = Some(environment);
                }
            }
            Some(JobEnvironment { spec: Some(spec), .. }) => self.check_environment(spec).await?,
            _ => {}
        }
        for input in job.inputs.values_mut() {
            let Some(input::Value::Data(input)) = &mut input.value else { continue };
            if let Some(reference) = &mut input.asset {
                let asset = self.asset(workspace, AssetKind::Data, reference).await?;
                reference.version = asset.version;
                let Some(asset::Spec::Data(data)) = asset.spec else { continue };
                input.content = data.content;
                if input.r#type() == DataType::Unspecified || input.r#type == data.r#type {
                    input.r#type = data.r#type;
                    continue;
                }
            }
            self.check_data(input.r#type(), &input.content.clone().unwrap_or_default()).await?;
        }
        Ok(())
    }
}

fn share(resources: &JobResources) -> Request {
    match (resources.cpus > 0.0, resources.memory, resources.gpus) {
        (false, 0, 0) => Request::WholeNode,
        (has_cpus, memory, gpus) => {
            Request::Share { cpu_millis: has_cpus.then(|| millis(resources.cpus)), memory, gpus }
        }
    }
}

/// In the form that Azure uses. The suffix has no vowels, so that it spells nothing.
fn generate_name() -> String {
    const ADJECTIVES: &str =
        "amber bold brisk calm clever eager gentle keen lucid mellow nimble patient quiet steady sunny tidy";
    const NOUNS: &str =
        "anchor basil cedar comet delta ember fjord harbor kite lantern maple otter pebble quartz river willow";
    let mut random = rand::rng();
    let mut word =
        |words: &'static str| words.split(' ').collect::<Vec<_>>().choose(&mut random).copied().unwrap_or_default();
    let prefix = format!("{}_{}_", word(ADJECTIVES), word(NOUNS));
    let suffix =
        (0..10).filter_map(|_| b"bcdfghjklmnpqrstvwxyz0123456789".choose(&mut random).map(|byte| char::from(*byte)));
    prefix.chars().chain(suffix).collect()
}
