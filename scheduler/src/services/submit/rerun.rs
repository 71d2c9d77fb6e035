//! Submitting an earlier run's job again, at once or on a schedule.

use runyard_proto::{job_spec::Type, *};

use super::{Submissions, Submitted};
use crate::{
    error::Error,
    services::{
        references::Origin,
        runs::properties::{INHERITED, MACROS_FILLED_PROPERTY, OWN_PREFIX, UNRESOLVED_PROPERTY},
    },
};

const RERUN_PROPERTY: &str = "runyard.rerun_of";

impl Submissions {
    pub async fn rerun(
        &self,
        owner: String,
        request: RerunRunRequest,
        audit_entry: Option<AuditEntry>,
    ) -> Result<Submitted, Error> {
        let RerunRunRequest {
            workspace,
            name,
            new_name,
            idempotency_key,
            rebuild,
            compute,
        } = request;
        let mut job = JobSpec {
            name: new_name,
            ..self.job_to_repeat(&workspace, &name).await?
        };
        if !compute.is_empty() {
            move_to(&mut job, &compute);
        }
        let request = SubmitRunRequest {
            workspace,
            job: Some(job),
            idempotency_key,
            rebuild,
            ..SubmitRunRequest::default()
        };
        self.submit(owner, request, Origin::Scheduler, audit_entry)
            .await
    }

    pub async fn job_to_repeat(&self, workspace: &str, name: &str) -> Result<JobSpec, Error> {
        let mut stored = self.run_reader.find(workspace, name).await?;
        let original = self.run_views.view_run(&mut stored).await?;
        if matches!(
            original.r#type(),
            RunType::Build | RunType::Check | RunType::Mlflow
        ) {
            let message = format!(
                "{name} is of the type {}, and has no command to run again",
                original.r#type().name()
            );
            return Err(Error::failed_precondition(message).with_hint("see `runyard job list`"));
        }
        if original.r#type() == RunType::Service {
            let message =
                format!("{name} belongs to a deployment or an instance, which starts its own runs");
            return Err(Error::failed_precondition(message).with_hint("see `runyard job list`"));
        }
        if stored.job.properties.contains_key(UNRESOLVED_PROPERTY) {
            let message =
                format!("{name} was refused when its schedule fired, so there is no run to repeat");
            return Err(
                Error::failed_precondition(message).with_hint("use `runyard schedule trigger`")
            );
        }

        let mut job = stored.job;
        let is_of_that_run = |key: &str| key.starts_with(OWN_PREFIX) || INHERITED.contains(&key);
        job.properties
            .retain(|key, _| !is_of_that_run(key) || key == MACROS_FILLED_PROPERTY);
        job.properties.insert(RERUN_PROPERTY.into(), name.into());

        if let Some(used) = original.used
            && let Some(command) = job.command_mut()
            && let Some(environment) = &mut command.environment
            && let Some(spec) = &mut environment.spec
            && (!spec.image.is_empty() || spec.build.is_some())
        {
            spec.pinned_image = if spec.conda.is_some() {
                used.base
            } else {
                used.image
            };
        }
        Ok(job)
    }

    pub async fn job_to_schedule(&self, workspace: &str, name: &str) -> Result<JobSpec, Error> {
        let job = self.job_to_repeat(workspace, name).await?;
        if job.properties.contains_key(MACROS_FILLED_PROPERTY) {
            let message = format!(
                "{name} has its own name or trigger time filled in, so every run would get those"
            );
            return Err(Error::failed_precondition(message)
                .with_hint("name its job file under `create_job`"));
        }
        Ok(job)
    }
}

/// Steps that name another compute than their pipeline's keep it.
fn move_to(job: &mut JobSpec, compute: &str) {
    let old = std::mem::replace(&mut job.compute, compute.into());
    if let Some(Type::Pipeline(pipeline)) = &mut job.r#type {
        for step in pipeline.steps.iter_mut().flat_map(|step| &mut step.job) {
            if step.compute == old {
                move_to(step, compute);
            }
        }
    }
}
