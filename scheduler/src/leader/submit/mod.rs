//! From a client's job to a queued run.

pub(crate) mod demand;
mod isolation;
pub(crate) mod permissions;
pub(crate) mod spark;

use runyard_planner::{ChildOf, Input, Planner, RunId};
use runyard_proto::{job_spec::Type, refusal::refuse, *};
use runyard_spec::{check, macros};
use tonic::{Code, Status};

use self::demand::Demand;
use super::{
    Leader,
    parent_runs::INHERITED,
    references::resolve::Resolved,
    runs::{
        naming::generate_name,
        places::{require_own_paths, require_separate_places},
    },
    workspaces::add_folders,
};
use crate::{
    auth::{self, principal_named},
    credentials::Opener,
    error::{OrUnavailable, invalid, name_taken, with_hint},
    now,
    planner_task::{Accepted, Submission},
    store::NewRun,
};

const MAX_JOB_BYTES: usize = 1 << 20;
const MAX_IDEMPOTENCY_KEY_BYTES: usize = 200;
/// Of the properties that the scheduler sets.
pub(crate) const OWN_PREFIX: &str = "runyard.";
/// Marks a run that was refused before its job was resolved, so that nothing in that job can be trusted.
pub(crate) const UNRESOLVED_PROPERTY: &str = "runyard.unresolved";
pub(crate) const SCHEDULED_FOR_PROPERTY: &str = "runyard.scheduled_for";
/// Marks a job whose macros have been replaced by one run's values.
const MACROS_FILLED_PROPERTY: &str = "runyard.macros_filled";
const RERUN_PROPERTY: &str = "runyard.rerun_of";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    Client,
    /// The scheduler has made the job, or has resolved it before, so it is trusted and what it refers to is fixed.
    Scheduler,
}

pub(crate) struct Submitted {
    pub id: RunId,
    /// Its audit entry has then been stored with it.
    pub is_new: bool,
    /// Of a new command, which has nothing else in the store yet.
    pub view: Option<Run>,
}

struct Prepared {
    run: NewRun,
    input: Input,
    /// They keep its blobs from being collected until it is stored.
    _held: (Resolved, Vec<Resolved>),
}

impl Leader {
    /// Makes every check of [`Self::submit`], and submits nothing.
    pub(crate) async fn validate(
        &self,
        owner: String,
        request: SubmitRunRequest,
        origin: Origin,
    ) -> Result<(), Status> {
        let Prepared { run, input, .. } = self
            .prepare(
                owner,
                SubmitRunRequest {
                    rebuild: false,
                    ..request
                },
                origin,
            )
            .await?;
        if let Input::Submit {
            compute,
            request,
            needs,
            terms,
            ..
        } = input
        {
            self.check_demand(Demand {
                compute,
                request,
                needs,
                terms,
            })
            .await?;
        }
        let taken = self
            .store
            .find_run(&run.workspace, &run.name)
            .await
            .or_unavailable()?;
        taken.map_or(Ok(()), |_| Err(name_taken(&run.name)))
    }

    async fn prepare(
        &self,
        owner: String,
        request: SubmitRunRequest,
        origin: Origin,
    ) -> Result<Prepared, Status> {
        if prost::Message::encoded_len(&request) > MAX_JOB_BYTES {
            let message = format!(
                "the job is larger than {}",
                text::bytes(MAX_JOB_BYTES as u64)
            );
            return Err(refuse(
                Code::InvalidArgument,
                message,
                "pass large values as data",
            ));
        }
        if request.idempotency_key.len() > MAX_IDEMPOTENCY_KEY_BYTES
            || request.idempotency_key.contains(char::is_control)
        {
            return Err(invalid(format!(
                "`idempotency_key` has at most {MAX_IDEMPOTENCY_KEY_BYTES} bytes, and no control characters"
            )));
        }
        self.reserve.require_room()?;
        let workspace = self.workspace(&request.workspace).await?;
        let mut job = request
            .job
            .ok_or_else(|| invalid("the request has no job"))?;
        forget_places(&mut job);
        for part in job
            .parts_mut()
            .into_iter()
            .filter(|_| origin == Origin::Client)
        {
            if let JobPart::Command { command, .. } = part {
                command.keeper = None;
                command.publishes = false;
                command.only_observes = false;
            }
        }
        // A schedule's owner may have lost the role since.
        principal_named(self, &owner)
            .acting_for(&workspace, job.command())
            .require(Role::Member, &workspace)?;
        check::job(&job).map_err(invalid)?;
        let mut run = NewRun {
            warnings: request.warnings,
            ..new_run(workspace, owner, job, request.idempotency_key)
        };
        fill_macros(&mut run);
        let (mut resolved, parts) = self.resolve_job(&mut run, origin).await?;
        self.check_credentials(&mut run, origin).await?;
        self.check_outputs_of_parents(&run).await?;
        if request.rebuild {
            for spec in run.job.environments_mut().collect::<Vec<_>>() {
                (spec.generation, spec.pinned_image) =
                    (self.generation(&run.workspace, spec).await? + 1, None);
            }
        }
        let input = self.plan(&mut run, &mut resolved, None).await?;
        Ok(Prepared {
            run,
            input,
            _held: (resolved, parts),
        })
    }

    pub(crate) async fn submit(
        &self,
        owner: String,
        request: SubmitRunRequest,
        origin: Origin,
        audit_entry: Option<AuditEntry>,
    ) -> Result<Submitted, Status> {
        let rebuild = request.rebuild;
        let Prepared { run, input, _held } = self.prepare(owner, request, origin).await?;
        let audit_entry = audit_entry.map(|entry| {
            auth::concluded(
                AuditEntry {
                    target: run.name.clone(),
                    ..entry
                },
                Code::Ok,
            )
        });
        let read = |planner: &Planner, Accepted { id, is_new }| {
            let command = planner.run(id).filter(|run| is_new && !run.is_controlled());
            (
                id,
                is_new,
                command.map(|run| (run.clone(), planner.explain(now(), run))),
            )
        };
        let submission = Submission {
            run: run.clone(),
            input: Some(input),
            audit_entry,
        };
        let (id, is_new, command) = self.planner.submit_and_read(submission, read).await?;
        if rebuild {
            let mut stored = self.store.run(id).await.or_unavailable()?;
            for spec in stored.job.environments_mut().collect::<Vec<_>>() {
                self.adopt_generation(&stored.workspace, spec).await?;
            }
        }
        let view = command.map(|(state, reason)| self.view(&run.with_state(state), reason));
        Ok(Submitted { id, is_new, view })
    }

    /// Returns what a command needs. For any other job, that is empty, and beside it is what holds its parts' blobs.
    async fn resolve_job(
        &self,
        run: &mut NewRun,
        origin: Origin,
    ) -> Result<(Resolved, Vec<Resolved>), Status> {
        let (workspace, is_command, mut all) =
            (&run.workspace, run.job.command().is_some(), Vec::new());
        for part in run.job.parts_mut() {
            all.push(match part {
                JobPart::PipelineInputs(inputs) => {
                    let mut resolved = Resolved::default();
                    self.resolve_inputs(workspace, inputs, origin, &mut resolved)
                        .await
                        .map(|()| resolved)?
                }
                JobPart::Command { command, .. } if is_command => {
                    return Ok((self.resolve(workspace, command, origin).await?, all));
                }
                // A step that cannot run is refused now, and not days into its pipeline.
                JobPart::Command {
                    step,
                    compute,
                    command,
                } => {
                    let check = async {
                        let mut resolved = self.resolve(workspace, command, origin).await?;
                        self.place_outputs(
                            (workspace, &run.name),
                            command.clone().outputs.iter_mut(),
                            &mut resolved,
                        )
                        .await?;
                        self.check_demand(
                            self.demand_of((workspace, &run.owner), compute, command, &resolved)
                                .await?,
                        )
                        .await?;
                        Ok(resolved)
                    };
                    check.await.map_err(|status| of_step(&step, status))?
                }
            });
        }
        Ok((Resolved::default(), all))
    }

    /// What concerns the whole job, where [`Self::demand_of`] sees one command.
    async fn check_credentials(&self, run: &mut NewRun, origin: Origin) -> Result<(), Status> {
        Opener::new(&self.home, &run.workspace, &run.owner).open_job(&mut run.job.clone())?;
        let components = std::mem::take(&mut run.job.unpinned_components).into_iter();
        let unpinned: Vec<_> = components
            .map(|component| (AssetKind::Component, component))
            .collect();
        for part in run.job.parts_mut() {
            if let (JobPart::Command { command, .. }, Origin::Client) = (part, origin) {
                self.require_trusted_authors((&run.workspace, &run.owner), command, &unpinned)
                    .await?;
            }
        }
        Ok(())
    }

    /// What only a pipeline or a sweep can get wrong.
    async fn check_outputs_of_parents(&self, run: &NewRun) -> Result<(), Status> {
        let mut unvisited = vec![&run.job];
        while let Some(job) = unvisited.pop() {
            unvisited.extend(job.steps().iter().flat_map(|step| &step.job));
            if job.run_type() == RunType::Pipeline {
                for (name, output) in job.outputs() {
                    self.require_free_version(&run.workspace, name, output)
                        .await?;
                }
            } else if job.run_type() == RunType::Sweep {
                let mut outputs = job.outputs().clone();
                self.place_outputs(
                    (&run.workspace, &run.name),
                    outputs.iter_mut(),
                    &mut Resolved::default(),
                )
                .await?;
                require_own_paths(outputs.iter())?;
            }
        }
        Ok(())
    }

    /// Places the outputs of a run whose job is resolved, and says what the planner must know of it.
    pub(crate) async fn plan(
        &self,
        run: &mut NewRun,
        resolved: &mut Resolved,
        child_of: Option<ChildOf>,
    ) -> Result<Input, Status> {
        // A pipeline's outputs lie where its steps put them.
        if run.job.run_type() != RunType::Pipeline {
            self.place_outputs((&run.workspace, &run.name), run.job.outputs_mut(), resolved)
                .await?;
            require_separate_places(&run.job)?;
        }
        self.arrange_spark(run, resolved).await?;
        run.warnings.append(&mut resolved.warnings);
        let name = run.name.as_str().into();
        if let Some(Type::Sweep(sweep)) = &mut run.job.r#type {
            sweep
                .sampling
                .get_or_insert_default()
                .seed
                .get_or_insert_with(|| rand::random::<u32>().into());
        }
        let Some(command) = run.job.command() else {
            return Ok(controlled(run, child_of, None, None));
        };
        let Demand {
            compute,
            request,
            needs,
            terms,
        } = self
            .demand_of(
                (&run.workspace, &run.owner),
                &run.job.compute,
                command,
                resolved,
            )
            .await?;
        run.warnings.extend(self.missing_gpus(&compute));
        add_folders(self, needs.folders.clone());
        let builds_on_node =
            !command.publishes && !command.only_observes && !self.is_kubernetes(&compute);
        Ok(Input::Submit {
            timeout_seconds: Some(command.timeout_seconds).filter(|seconds| *seconds > 0),
            needs,
            terms,
            uses: resolved.uses(&run.name, &run.job),
            environment: run
                .job
                .environment()
                .filter(|it| it.needs_build() && builds_on_node)
                .map(|it| it.build_key(&run.workspace).into()),
            name,
            compute,
            request,
            child_of,
        })
    }

    pub(crate) async fn rerun(
        &self,
        owner: String,
        request: RerunRunRequest,
        audit_entry: Option<AuditEntry>,
    ) -> Result<Submitted, Status> {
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

    pub(crate) async fn job_to_repeat(
        &self,
        workspace: &str,
        name: &str,
    ) -> Result<JobSpec, Status> {
        let mut stored = self.stored_run(workspace, name).await?;
        let first = self.view_run(&mut stored).await?;
        if matches!(
            first.r#type(),
            RunType::Build | RunType::Check | RunType::Mlflow
        ) {
            let message = format!(
                "{name} is of the type {}, and has no command to run again",
                first.r#type().name()
            );
            return Err(refuse(
                Code::FailedPrecondition,
                message,
                "see `runyard job list`",
            ));
        }
        if first.r#type() == RunType::Service {
            let message =
                format!("{name} belongs to a deployment or an instance, which starts its own runs");
            return Err(refuse(
                Code::FailedPrecondition,
                message,
                "see `runyard job list`",
            ));
        }
        if stored.job.properties.contains_key(UNRESOLVED_PROPERTY) {
            let message =
                format!("{name} was refused when its schedule fired, so there is no run to repeat");
            return Err(refuse(
                Code::FailedPrecondition,
                message,
                "use `runyard schedule trigger`",
            ));
        }
        let mut job = stored.job;
        let is_of_that_run = |key: &str| key.starts_with(OWN_PREFIX) || INHERITED.contains(&key);
        job.properties
            .retain(|key, _| !is_of_that_run(key) || key == MACROS_FILLED_PROPERTY);
        job.properties.insert(RERUN_PROPERTY.into(), name.into());
        if let (Some(spec), Some(used)) = (
            job.command_mut()
                .and_then(|command| command.environment.as_mut()?.spec.as_mut()),
            first.used,
        ) && (!spec.image.is_empty() || spec.build.is_some())
        {
            spec.pinned_image = if spec.conda.is_some() {
                used.base
            } else {
                used.image
            };
        }
        Ok(job)
    }

    pub(crate) async fn job_to_schedule(
        &self,
        workspace: &str,
        name: &str,
    ) -> Result<JobSpec, Status> {
        let job = self.job_to_repeat(workspace, name).await?;
        if job.properties.contains_key(MACROS_FILLED_PROPERTY) {
            let message = format!(
                "{name} has its own name or trigger time filled in, so every run would get those"
            );
            return Err(refuse(
                Code::FailedPrecondition,
                message,
                "name its job file under `create_job`",
            ));
        }
        Ok(job)
    }
}

/// A job that no schedule has fired is triggered by its submission.
fn fill_macros(run: &mut NewRun) {
    let scheduled_for = run
        .job
        .properties
        .get(SCHEDULED_FOR_PROPERTY)
        .and_then(|time| time.parse().ok());
    let trigger_time = format!("{:.0}", scheduled_for.unwrap_or_else(jiff::Timestamp::now));
    if macros::fill(
        &mut run.job,
        &macros::Values {
            name: &run.name,
            trigger_time: &trigger_time,
        },
    ) {
        run.job
            .properties
            .insert(MACROS_FILLED_PROPERTY.into(), "true".into());
    }
}

/// An empty `key` is none.
pub(crate) fn new_run(workspace: String, owner: String, mut job: JobSpec, key: String) -> NewRun {
    let name = Some(std::mem::take(&mut job.name))
        .filter(|name| !name.is_empty())
        .unwrap_or_else(generate_name);
    if job.experiment_name.is_empty() {
        job.experiment_name = runyard_mlflow::DEFAULT_EXPERIMENT.into();
    }
    let idempotency_key = Some(key).filter(|key| !key.is_empty());
    NewRun {
        workspace,
        owner,
        name,
        job,
        idempotency_key,
        warnings: Vec::new(),
        parent: String::new(),
        created_at: unix_millis(),
    }
}

/// A run with no attempts. With a `refusal`, it is the record of one that nobody was there to be refused.
pub(crate) fn controlled(
    run: &NewRun,
    child_of: Option<ChildOf>,
    reuses: Option<RunId>,
    refusal: Option<&Status>,
) -> Input {
    let refused =
        refusal.map(|status| format!("It could not be submitted: {}.", with_hint(status)));
    let compute = if run.job.compute.is_empty() {
        super::computes::serverless::SERVERLESS
    } else {
        &run.job.compute
    };
    Input::SubmitControlled {
        name: run.name.as_str().into(),
        compute: compute.into(),
        child_of,
        reuses,
        refused,
    }
}

fn of_step(step: &str, status: Status) -> Status {
    match step {
        "" => status,
        step => refuse(
            status.code(),
            format!("the step {step}: {}", status.message()),
            refusal::hint(&status).unwrap_or_default(),
        ),
    }
}

/// Where an output lies is the scheduler's to say. A client could otherwise name any folder of a node.
fn forget_places(job: &mut JobSpec) {
    job.outputs_mut()
        .for_each(|(_, output)| (output.external, output.built_in_path) = (None, String::new()));
    if let Some(Type::Pipeline(pipeline)) = &mut job.r#type {
        pipeline
            .steps
            .iter_mut()
            .flat_map(|step| &mut step.job)
            .for_each(forget_places);
    }
}

/// Steps that name another compute than their pipeline's keep it.
fn move_to(job: &mut JobSpec, compute: &str) {
    let old = std::mem::replace(&mut job.compute, compute.into());
    if let Some(Type::Pipeline(pipeline)) = &mut job.r#type {
        let steps = pipeline.steps.iter_mut().flat_map(|step| &mut step.job);
        steps
            .filter(|step| step.compute == old)
            .for_each(|step| move_to(step, compute));
    }
}
