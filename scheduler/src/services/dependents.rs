//! What live runs, schedules and deployments still need, and so cannot be deleted.

use std::sync::Arc;

use runyard_planner::RunId;
use runyard_proto::{content::Location, deployment::Kind, *};
use runyard_spec::{
    command::secrets_of,
    uri::{self, Uri},
};
use runyard_store::{DeploymentRecord, MlflowEntity, Store};
use runyard_text as text;
use serde_json::Value;

use super::{
    assets::Assets,
    references::{locate::lies_in, resolve::Resolver},
};
use crate::{cluster::planner_handle::PlannerHandle, error::Error};

#[derive(Clone, Copy)]
pub(crate) enum Needed<'a> {
    Compute(&'a str),
    Datastore {
        workspace: &'a str,
        datastore: &'a Datastore,
    },
    Secret {
        workspace: &'a str,
        name: &'a str,
    },
}

/// Refuses to delete what is still needed.
pub(crate) struct Dependents {
    pub store: Store,
    pub planner: PlannerHandle,
    pub assets: Arc<Assets>,
    pub resolver: Arc<Resolver>,
}

impl Dependents {
    pub async fn require_unneeded(&self, needed: Needed<'_>) -> Result<(), Error> {
        let mut dependents = Vec::new();
        // A child needs nothing that its parent's job does not name.
        let top_level_runs = |planner: &runyard_planner::Planner| -> Vec<_> {
            planner
                .live_runs()
                .filter(|run| run.child_of.is_none())
                .map(|run| run.id)
                .collect()
        };
        for id in self.planner.read(top_level_runs).await? {
            let run = self.store.run(id).await?;
            if run.job.keeper().is_none() && needed.is_in_job(&run.workspace, &run.job) {
                dependents.push(format!("the run {}", run.state.name));
            }
        }

        for (workspace, schedule) in self.store.schedules(None, None).await? {
            let job = self
                .with_assets(&workspace, schedule.job.unwrap_or_default())
                .await;
            if needed.is_in_job(&workspace, &job) {
                dependents.push(format!("the schedule {}", schedule.name));
            }
        }

        for (workspace, record) in self.store.endpoints().await? {
            for (name, deployment) in &record.deployments {
                if !deployment.is_deleting && needed.is_in_deployment(&workspace, deployment) {
                    dependents.push(format!("the deployment {}/{name}", record.endpoint.name));
                }
            }
        }
        refuse_if_any(needed.name(), dependents)
    }

    /// A live run has what it reads already. A schedule looks it up each time.
    pub async fn require_unread(&self, name: &str, family: &[RunId]) -> Result<(), Error> {
        let read = runs_that_schedules_read(&self.store).await?;
        let readers = read
            .into_iter()
            .filter(|(_, run)| family.contains(run))
            .map(|(schedule, _)| format!("the schedule {schedule}"))
            .collect();
        refuse_if_any(name, readers)
    }

    /// The job, with its registered data and environments resolved to their current versions.
    async fn with_assets(&self, workspace: &str, mut job: JobSpec) -> JobSpec {
        for part in job.parts_mut() {
            let inputs = match part {
                JobPart::PipelineInputs(inputs) => inputs,
                JobPart::Command { command, .. } => {
                    if let Some(environment) = &mut command.environment
                        && environment.asset.is_some()
                    {
                        let _ = self
                            .resolver
                            .resolve_environment(workspace, environment)
                            .await;
                    }
                    &mut command.inputs
                }
            };
            for input in inputs.values_mut().filter_map(Input::data_mut) {
                if let Some(reference) = &input.asset
                    && let Ok(asset) = self
                        .assets
                        .find(workspace, AssetKind::Data, reference)
                        .await
                {
                    input.content = asset.data().and_then(|data| data.content.clone());
                }
            }
        }
        job
    }
}

/// The runs whose files schedules read, each with the name of such a schedule.
pub(crate) async fn runs_that_schedules_read(
    store: &Store,
) -> runyard_store::Result<Vec<(String, RunId)>> {
    let mut read = Vec::new();
    for (workspace, schedule) in store.schedules(None, None).await? {
        let inputs = schedule
            .job
            .iter()
            .flat_map(with_steps)
            .flat_map(|job| job.inputs().values());
        let uris: Vec<_> = inputs
            .filter_map(|input| uri_of(input.data()?.content.as_ref()?))
            .collect();
        for written in uris {
            let name = match uri::parse(written) {
                Ok(Uri::Run { name, .. }) => Some(name),
                Ok(Uri::Datastore { path, .. }) => path
                    .strip_prefix("azureml/")
                    .and_then(|rest| rest.split('/').next())
                    .map(Into::into),
                Ok(Uri::LoggedModel(id)) => {
                    let model = store
                        .tracked(&workspace, MlflowEntity::LoggedModel, &id)
                        .await?
                        .unwrap_or_default();
                    model["info"]["source_run_id"].as_str().map(Into::into)
                }
                _ => None,
            };
            let Some(name) = name else { continue };
            if let Some(run) = store.find_run(&workspace, &name).await? {
                read.push((schedule.name.clone(), run.state.id));
            }
        }
    }
    Ok(read)
}

impl Needed<'_> {
    fn name(&self) -> &str {
        match self {
            Self::Compute(name) | Self::Secret { name, .. } => name,
            Self::Datastore { datastore, .. } => &datastore.name,
        }
    }

    fn is_visible_in(self, other: &str) -> bool {
        match self {
            Self::Compute(_) => true,
            Self::Datastore { workspace, .. } | Self::Secret { workspace, .. } => {
                workspace == other
            }
        }
    }

    fn is_in_deployment(self, workspace: &str, deployment: &DeploymentRecord) -> bool {
        let mut revisions = deployment.fallback.iter().chain([&deployment.wanted]);
        revisions.any(|revision| match &revision.deployment.kind {
            Some(Kind::Pipeline(pipeline)) => self.is_in_pipeline(workspace, pipeline),
            _ => self.is_in_job(workspace, &revision.job),
        })
    }

    fn is_in_job(self, workspace: &str, job: &JobSpec) -> bool {
        let is_in = |job: &JobSpec| match self {
            Self::Compute(name) => job.compute == name && job.template().is_some(),
            Self::Secret { name, .. } => job
                .template()
                .is_some_and(|command| uses_secret(command, name)),
            Self::Datastore { datastore, .. } => uses_datastore(job, datastore),
        };
        self.is_visible_in(workspace) && with_steps(job).into_iter().any(is_in)
    }

    /// A pipeline's steps are not known before it is given its inputs, so its file is searched.
    fn is_in_pipeline(self, workspace: &str, pipeline: &PipelineSettings) -> bool {
        let texts = pipeline
            .component
            .iter()
            .map(|component| &component.definition)
            .chain([&pipeline.settings]);
        let mut documents = texts.filter_map(|text| serde_json::from_str(text).ok());
        self.is_visible_in(workspace)
            && documents.any(|document| self.is_in_document("", &document))
    }

    fn is_in_document(self, key: &str, value: &Value) -> bool {
        let is_named_by = |text: &str| text.rsplit([':', '/']).next() == Some(self.name());
        match (value, self) {
            (Value::Object(fields), _) => fields
                .iter()
                .any(|(key, value)| self.is_in_document(key, value)),
            (Value::String(text), Self::Compute(_)) => {
                ["compute", "default_compute"].contains(&key) && is_named_by(text)
            }
            (Value::String(text), Self::Datastore { datastore, .. }) => {
                (key == "default_datastore" && is_named_by(text)) || points_into(text, datastore)
            }
            (Value::String(text), Self::Secret { name, .. }) => text
                .replace(' ', "")
                .contains(&format!("${{{{secrets.{name}}}}}")),
            _ => false,
        }
    }
}

fn uses_secret(command: &CommandJob, name: &str) -> bool {
    let build_secrets = command
        .environment
        .iter()
        .flat_map(|environment| &environment.spec)
        .flat_map(|spec| spec.secrets.clone());
    build_secrets
        .chain(secrets_of(command))
        .any(|secret| secret == name)
}

fn uses_datastore(job: &JobSpec, datastore: &Datastore) -> bool {
    let is_in_datastore = |content: &Content| match &content.location {
        Some(Location::External(place)) => {
            place.datastore == datastore.name || lies_in(&place.url, datastore)
        }
        Some(Location::Uri(uri)) => points_into(uri, datastore),
        _ => false,
    };
    let reads = job
        .inputs()
        .values()
        .filter_map(|input| input.data()?.content.as_ref())
        .any(is_in_datastore);
    reads
        || job
            .outputs()
            .values()
            .any(|output| points_into(&output.path, datastore))
}

fn points_into(uri: &str, datastore: &Datastore) -> bool {
    matches!(uri::parse(uri), Ok(Uri::Datastore { name, .. }) if name == datastore.name)
        || lies_in(uri, datastore)
}

fn uri_of(content: &Content) -> Option<&str> {
    if let Some(Location::Uri(uri)) = &content.location {
        Some(uri)
    } else {
        None
    }
}

/// The job, and its steps at any depth.
fn with_steps(job: &JobSpec) -> Vec<&JobSpec> {
    let steps = job
        .steps()
        .iter()
        .flat_map(|step| &step.job)
        .flat_map(with_steps);
    [job].into_iter().chain(steps).collect()
}

fn refuse_if_any(name: &str, mut dependents: Vec<String>) -> Result<(), Error> {
    dependents.dedup();
    if dependents.is_empty() {
        return Ok(());
    }
    let message = format!("{name} is needed by {}", text::some_of(dependents.iter()));
    Err(Error::failed_precondition(message)
        .with_hint("first wait for those, or cancel, change or delete them"))
}
