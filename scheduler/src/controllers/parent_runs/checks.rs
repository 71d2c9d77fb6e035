//! Observing the current state of what a step depends on outside its job: its secrets, its compute,
//! its image and its outside data.
//!
//! Every attempt of a step records these as observations. Only a node can see the last two, so
//! before such a step is reused a hidden run looks at them. That run takes no share of its node,
//! and is deleted once it has been read.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use runyard_control::reuse::Observations;
use runyard_planner::{ChildOf, RunId};
use runyard_proto::{job_spec::Type, *};
use runyard_store::StoredRun;

use super::controller::Controller;
use crate::{
    error::Error,
    services::{references::Origin, submit::new_run},
};

/// The observations, or why they cannot be had.
pub(super) type CheckResult = Result<Observations, String>;

/// A controller's checks, each by its key.
#[derive(Default)]
pub(super) struct Checks {
    results: BTreeMap<String, CheckResult>,
    pub live: BTreeSet<RunId>,
    /// For each step, the key of the check that the step has asked for.
    awaited: BTreeMap<String, String>,
}

impl Checks {
    pub fn is_pending_for(&self, step: &str) -> bool {
        self.awaited
            .get(step)
            .is_some_and(|key| !self.results.contains_key(key))
    }
}

impl Controller {
    /// `None` while a check is running on a node. `job` is the step's, resolved.
    pub(super) async fn observe_now(
        &mut self,
        step: &str,
        job: &JobSpec,
    ) -> Result<Option<CheckResult>, Error> {
        if let Some(key) = self.checks.awaited.get(step) {
            return Ok(self.checks.results.get(key).cloned());
        }
        let deps = &self.deps;
        let parent = &self.parent;
        let command = job.template().cloned().unwrap_or_default();
        let compute = deps
            .computes
            .compute_for(&parent.owner, &job.compute, &command)
            .await?;
        let check = check_of(&command);
        let has_outside_data =
            !check.inputs.is_empty() || !compute.mounts.is_empty() || has_mounts(&check);
        let has_image = check
            .environment
            .as_ref()
            .is_some_and(|environment| environment.spec.is_some());

        // A pool's jobs also get what the compute of their machine gives.
        if !has_outside_data && !has_image && !deps.config.is_pool(&compute.provider) {
            let names = runyard_spec::command::secrets_of(&command);
            let owner = deps.users.principal(&parent.owner);
            let secrets = deps
                .secrets
                .values(&parent.workspace, &owner, names)
                .await?;
            let setting = deps
                .permissions
                .setting_on(&parent.owner, [compute.clone()])?;
            let observations = deps.provenance.observe(&compute, &setting, &secrets)?;
            return Ok(Some(Ok(observations)));
        }

        let job = JobSpec {
            compute: compute.name,
            r#type: Some(Type::Command(check)),
            ..JobSpec::default()
        };
        // Steps share a check, until a step that has really run may have changed what the check
        // observes.
        let have_run = self
            .child_runs
            .iter()
            .filter(|child| child.run.state.end.is_some() && !child.run.state.is_reused())
            .count();
        let key = format!("check-{:.12}-{have_run}", blob::hash(&job.encode_to_vec()));
        if !self.checks.results.contains_key(&key) {
            match self.submit_check(&key, job).await {
                Ok(id) => self.read_child(id).await?,
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => {
                    self.checks
                        .results
                        .insert(key.clone(), Err(error.message_and_hint()));
                }
            }
        }
        self.checks.awaited.insert(step.into(), key.clone());
        Ok(self.checks.results.get(&key).cloned())
    }

    async fn submit_check(&self, key: &str, mut job: JobSpec) -> Result<RunId, Error> {
        let parent = &self.parent;
        job.name = format!("{:.200}_{key}", parent.state.name.as_str());
        job.experiment_name.clone_from(&parent.job.experiment_name);

        let idempotency_key = format!("{}\t\t{key}", parent.state.id.0);
        let mut run = new_run(
            parent.workspace.clone(),
            parent.owner.clone(),
            job,
            idempotency_key,
        );
        run.notes.is_observed = true;

        let Some(command) = run.job.command_mut() else {
            return Err(Error::internal("a check is a command"));
        };
        let mut resolved = self
            .deps
            .resolver
            .resolve(&parent.workspace, command, Origin::Scheduler)
            .await?;
        let child_of = ChildOf {
            parent: parent.state.id,
            key: key.into(),
        };
        let input = self
            .deps
            .submissions
            .plan(&mut run, &mut resolved, Some(child_of))
            .await?;
        self.deps.planner.submit(run, Some(input)).await
    }

    pub(super) async fn read_check(&mut self, key: String, run: &StoredRun) -> Result<(), Error> {
        let Some(end) = &run.state.end else {
            self.checks.live.insert(run.state.id);
            return Ok(());
        };
        if !self.checks.results.contains_key(&key) {
            let found = match end.status {
                RunStatus::Completed => Ok(self.deps.provenance.observations_of(run).await?),
                _ => Err(end.reason.trim_end_matches('.').into()),
            };
            self.checks.results.insert(key, found);
        }
        self.checks.live.remove(&run.state.id);
        Ok(self.deps.store.delete_run(run.state.id).await?)
    }
}

/// A job with the parts of the command that an attempt observes, and nothing else.
fn check_of(command: &CommandJob) -> CommandJob {
    let is_outside = |input: &Input| {
        input
            .data()
            .and_then(|data| data.content.as_ref()?.external())
            .is_some()
    };
    let secrets = runyard_spec::command::secrets_of(command)
        .into_iter()
        .enumerate();
    let variables = secrets.map(|(number, name)| {
        (
            format!("SECRET_{number}"),
            format!("${{{{secrets.{name}}}}}"),
        )
    });
    let docker = command
        .resources
        .as_ref()
        .and_then(|resources| resources.docker.clone());
    CommandJob {
        command: "true".into(),
        only_observes: true,
        environment: command.environment.clone(),
        inputs: command
            .inputs
            .clone()
            .into_iter()
            .filter(|(_, input)| is_outside(input))
            .collect(),
        environment_variables: variables.collect(),
        resources: Some(JobResources {
            docker,
            ..JobResources::default()
        }),
        queue_settings: command.queue_settings.map(|settings| QueueSettings {
            spot: false,
            ..settings
        }),
        ..CommandJob::default()
    }
}

fn has_mounts(command: &CommandJob) -> bool {
    command
        .resources
        .iter()
        .flat_map(|resources| &resources.docker)
        .any(|docker| !docker.mounts.is_empty())
}
