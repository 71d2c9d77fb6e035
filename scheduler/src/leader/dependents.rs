//! What live runs, schedules and deployments still need, and so cannot be deleted.

use runyard_planner::RunId;
use runyard_proto::{content::Location, deployment::Kind, refusal::refuse, *};
use runyard_spec::{
    command::secrets_of,
    uri::{self, Uri},
};
use serde_json::Value;
use tonic::{Code, Status};

use super::{Leader, references::locate::lies_in};
use crate::{
    error::OrUnavailable,
    store::{MlflowEntity, Store},
};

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

impl Leader {
    pub(crate) async fn require_unneeded(&self, needed: Needed<'_>) -> Result<(), Status> {
        let mut dependents = Vec::new();
        // A child needs nothing that its parent's job does not name.
        let tops = |planner: &runyard_planner::Planner| -> Vec<_> {
            planner
                .live_runs()
                .filter(|run| run.child_of.is_none())
                .map(|run| run.id)
                .collect()
        };
        for id in self.planner.read(tops).await? {
            let run = self.store.run(id).await.or_unavailable()?;
            if run.job.keeper().is_none() && needed.is_in_job(&run.workspace, &run.job) {
                dependents.push(format!("the run {}", run.state.name));
            }
        }
        for (workspace, schedule) in self.store.schedules(None, None).await.or_unavailable()? {
            let job = self
                .with_assets(&workspace, schedule.job.unwrap_or_default())
                .await;
            dependents.extend(
                needed
                    .is_in_job(&workspace, &job)
                    .then(|| format!("the schedule {}", schedule.name)),
            );
        }
        for (workspace, record) in self.store.endpoints().await.or_unavailable()? {
            for (name, deployment) in record
                .deployments
                .iter()
                .filter(|(_, deployment)| !deployment.is_deleting)
            {
                let is_needed =
                    deployment
                        .fallback
                        .iter()
                        .chain([&deployment.wanted])
                        .any(|revision| match &revision.deployment.kind {
                            Some(Kind::Pipeline(pipeline)) => {
                                needed.is_in_pipeline(&workspace, pipeline)
                            }
                            _ => needed.is_in_job(&workspace, &revision.job),
                        });
                dependents.extend(
                    is_needed.then(|| format!("the deployment {}/{name}", record.endpoint.name)),
                );
            }
        }
        refuse_if_any(needed.name(), dependents)
    }

    /// A live run has what it reads already. A schedule looks it up each time.
    pub(crate) async fn require_unread(&self, name: &str, family: &[RunId]) -> Result<(), Status> {
        let read = runs_that_schedules_read(&self.store)
            .await
            .or_unavailable()?;
        let readers = read.into_iter().filter(|(_, run)| family.contains(run));
        refuse_if_any(
            name,
            readers
                .map(|(schedule, _)| format!("the schedule {schedule}"))
                .collect(),
        )
    }

    /// With what its registered data and environments stand for now.
    async fn with_assets(&self, workspace: &str, mut job: JobSpec) -> JobSpec {
        for part in job.parts_mut() {
            let inputs = match part {
                JobPart::PipelineInputs(inputs) => inputs,
                JobPart::Command { command, .. } => {
                    if let Some(environment) =
                        command.environment.as_mut().filter(|it| it.asset.is_some())
                    {
                        let _ = self.resolve_environment(workspace, environment).await;
                    }
                    &mut command.inputs
                }
            };
            for input in inputs.values_mut().filter_map(Input::data_mut) {
                if let Some(reference) = &input.asset
                    && let Ok(asset) = self.asset(workspace, AssetKind::Data, reference).await
                {
                    input.content = asset.data().and_then(|data| data.content.clone());
                }
            }
        }
        job
    }
}

/// Each with the name of a schedule that reads it.
pub(crate) async fn runs_that_schedules_read(
    store: &Store,
) -> anyhow::Result<Vec<(String, RunId)>> {
    let mut read = Vec::new();
    for (workspace, schedule) in store.schedules(None, None).await? {
        let inputs = schedule
            .job
            .iter()
            .flat_map(with_steps)
            .flat_map(|job| job.inputs().values());
        for written in inputs
            .filter_map(|input| uri_of(input.data()?.content.as_ref()?))
            .collect::<Vec<_>>()
        {
            let name = match uri::parse(written) {
                Ok(Uri::Run { name, .. }) => Some(name),
                Ok(Uri::Datastore { path, .. }) => path
                    .strip_prefix("azureml/")
                    .and_then(|it| it.split('/').next())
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
            read.extend(
                store
                    .find_run(&workspace, &name)
                    .await?
                    .map(|run| (schedule.name.clone(), run.state.id)),
            );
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

    fn is_of(self, other: &str) -> bool {
        match self {
            Self::Compute(_) => true,
            Self::Datastore { workspace, .. } | Self::Secret { workspace, .. } => {
                workspace == other
            }
        }
    }

    fn is_in_job(self, workspace: &str, job: &JobSpec) -> bool {
        let is_in = |job: &JobSpec| match self {
            Self::Compute(name) => job.compute == name && job.template().is_some(),
            Self::Secret { name, .. } => job.template().is_some_and(|command| {
                let of_build = command
                    .environment
                    .iter()
                    .flat_map(|it| &it.spec)
                    .flat_map(|spec| spec.secrets.clone());
                of_build
                    .chain(secrets_of(command))
                    .any(|secret| secret == name)
            }),
            Self::Datastore { datastore, .. } => {
                let mut contents = job
                    .inputs()
                    .values()
                    .filter_map(|input| input.data()?.content.as_ref());
                let is_placed_in = |place: &External| {
                    place.datastore == datastore.name || lies_in(&place.url, datastore)
                };
                contents.any(|it| {
                    it.external().is_some_and(is_placed_in)
                        || uri_of(it).is_some_and(|it| names(it, datastore))
                }) || job
                    .outputs()
                    .values()
                    .any(|output| names(&output.path, datastore))
            }
        };
        self.is_of(workspace) && with_steps(job).into_iter().any(is_in)
    }

    /// Its steps are not known before it is given its inputs, so its file is searched.
    fn is_in_pipeline(self, workspace: &str, pipeline: &PipelineSettings) -> bool {
        let texts = pipeline
            .component
            .iter()
            .map(|component| &component.definition)
            .chain([&pipeline.settings]);
        let mut documents = texts.filter_map(|text| serde_json::from_str(text).ok());
        self.is_of(workspace) && documents.any(|document| self.is_in_document("", &document))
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
                (key == "default_datastore" && is_named_by(text)) || names(text, datastore)
            }
            (Value::String(text), Self::Secret { name, .. }) => text
                .replace(' ', "")
                .contains(&format!("${{{{secrets.{name}}}}}")),
            _ => false,
        }
    }
}

fn names(uri: &str, datastore: &Datastore) -> bool {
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

fn refuse_if_any(name: &str, mut dependents: Vec<String>) -> Result<(), Status> {
    dependents.dedup();
    if dependents.is_empty() {
        return Ok(());
    }
    let message = format!("{name} is needed by {}", text::some_of(dependents.iter()));
    Err(refuse(
        Code::FailedPrecondition,
        message,
        "first wait for those, or cancel, change or delete them",
    ))
}
