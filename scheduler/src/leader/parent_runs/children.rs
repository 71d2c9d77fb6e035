//! Making a child.

use runyard_control::{
    automl, parallel,
    sampling::{self, Observation, Outcome},
};
use runyard_mlflow::{PARENT_TAG, ROOT_TAG};
use runyard_planner::{ChildOf, Input};
use runyard_proto::{job_spec::Type, *};
use tonic::{Code, Status};

use super::{OBSERVES, POINT, controller::Controller, steps::Reuse};
use crate::{
    blobs::Pin,
    error::{OrUnavailable, invalid, is_retryable},
    leader::{
        references::resolve::Resolved,
        submit::{OWN_PREFIX, Origin, controlled, new_run},
    },
    store::{NewRun, Tree},
};

/// It leaves room for a suffix within a run's 255.
const MAX_NAME_LENGTH: usize = 240;

impl Controller {
    /// One that is refused is kept as a failed run, which says why. Returns false if it waits for a check.
    pub(super) async fn start(&mut self, key: &str) -> Result<bool, Status> {
        if self.checks.is_pending_for(key) {
            return Ok(false);
        }
        let name = self.free_name(key).await?;
        let (mut run, mut pins) = (self.new_child(key, &name, JobSpec::default()), Vec::new());
        let child_of = Some(ChildOf {
            parent: self.parent.state.id,
            key: key.into(),
        });
        let submit = async {
            let job = self.job_of(key, &mut pins).await?;
            run = self.new_child(key, &name, job);
            let Some((input, _resolved)) = self.plan(key, &mut run, child_of.clone()).await? else {
                return Ok(None);
            };
            self.leader
                .planner
                .submit(run.clone(), Some(input))
                .await
                .map(Some)
        };
        let submitted = match submit.await {
            Err(status) if !is_retryable(&status) && status.code() != Code::AlreadyExists => {
                let input = controlled(&run, child_of, None, Some(&status));
                self.leader.planner.submit(run, Some(input)).await.map(Some)
            }
            submitted => submitted,
        };
        match submitted {
            // It is being cancelled, as the next round will see.
            Err(status) if status.code() == Code::Aborted => Ok(true),
            Err(status) => Err(status),
            Ok(Some(id)) => self.read_child(id).await.map(|()| true),
            Ok(None) => Ok(false),
        }
    }

    async fn plan(
        &mut self,
        key: &str,
        run: &mut NewRun,
        child_of: Option<ChildOf>,
    ) -> Result<Option<(Input, Resolved)>, Status> {
        let mut resolved = match run.job.command_mut() {
            Some(command) => {
                self.leader
                    .resolve(&run.workspace, command, Origin::Scheduler)
                    .await?
            }
            None => Resolved::default(),
        };
        let input = self
            .leader
            .plan(run, &mut resolved, child_of.clone())
            .await?;
        Ok(match self.consider_reuse(key, &mut run.job).await? {
            None => None,
            Some(Reuse::No) => Some((input, resolved)),
            Some(Reuse::Of(original)) => {
                Some((controlled(run, child_of, Some(original), None), resolved))
            }
        })
    }

    async fn free_name(&self, key: &str) -> Result<String, Status> {
        let name = format!("{}_{key}", self.parent.state.name);
        let is_free = name.len() <= MAX_NAME_LENGTH
            && self
                .leader
                .store
                .find_run(&self.parent.workspace, &name)
                .await
                .or_unavailable()?
                .is_none();
        Ok(if is_free {
            name
        } else {
            format!("{name:.MAX_NAME_LENGTH$}_{:08x}", rand::random::<u32>())
        })
    }

    fn new_child(&self, key: &str, name: &str, mut job: JobSpec) -> NewRun {
        let (parent, parent_name) = (&self.parent, self.parent.state.name.to_string());
        (job.name, job.experiment_name) = (name.into(), parent.job.experiment_name.clone());
        let is_inherited = |key: &str| key == OBSERVES || !key.starts_with(OWN_PREFIX);
        let inherited = parent
            .job
            .properties
            .clone()
            .into_iter()
            .filter(|(key, _)| is_inherited(key));
        job.properties = [(ROOT_TAG.into(), parent_name.clone())]
            .into_iter()
            .chain(inherited)
            .chain(job.properties)
            .collect();
        job.properties
            .insert(PARENT_TAG.into(), parent_name.clone());
        // No client's key can hold a tab.
        let key = format!("{}\t{key}", parent.state.id.0);
        NewRun {
            parent: parent_name,
            ..new_run(parent.workspace.clone(), parent.owner.clone(), job, key)
        }
    }

    async fn job_of(&mut self, key: &str, pins: &mut Vec<Pin>) -> Result<JobSpec, Status> {
        let mut job = JobSpec {
            compute: self.parent.job.compute.clone(),
            ..JobSpec::default()
        };
        let workspace = self.parent.workspace.clone();
        let mut command = match self.parent.job.r#type.clone() {
            Some(Type::Pipeline(_)) => return self.step_job(key, pins).await,
            Some(Type::Sweep(sweep)) => {
                let (point, command) = self.trial(sweep, key).await?;
                job.properties.insert(
                    POINT.into(),
                    serde_json::to_string(&point).or_unavailable()?,
                );
                command
            }
            Some(Type::Parallel(it)) => {
                let results = match key {
                    parallel::COLLECT => Some(
                        self.leader
                            .folder(&workspace, self.batch_results().await?, pins)
                            .await?,
                    ),
                    _ => None,
                };
                parallel::child(
                    &it,
                    self.leader.programs(&workspace, pins).await?,
                    results,
                    self.has_gpus().await,
                )
            }
            Some(Type::Automl(it)) => {
                let mut handed = automl::ChildInputs {
                    programs: self
                        .leader
                        .programs(&workspace, pins)
                        .await?
                        .content
                        .unwrap_or_default(),
                    ..<_>::default()
                };
                if let Some(prepare) = self.member(automl::PREPARE) {
                    handed.prepared = self
                        .leader
                        .output_as_input(&prepare.run, "prepared", pins)
                        .await?;
                    let files = self
                        .outputs_of_trials(if key == automl::FINISH {
                            "result"
                        } else {
                            "summary"
                        })
                        .await?;
                    handed.trials = self.leader.folder(&workspace, files, pins).await?;
                }
                automl::child(&it, key, self.situation(), handed)
            }
            Some(Type::Command(_)) | None => return Err(invalid("a command makes no children")),
        };
        for output in command.outputs.values_mut() {
            // The parent registers the one that counts.
            (output.asset, output.pipeline_output) = (None, String::new());
            if command.search_space.is_empty() {
                output.path =
                    runyard_spec::uri::with_run_name(&output.path, self.parent.state.name.as_str());
            }
        }
        Ok(JobSpec {
            r#type: Some(Type::Command(command)),
            ..job
        })
    }

    async fn trial(&self, sweep: SweepJob, key: &str) -> Result<(Vec<f64>, CommandJob), Status> {
        let tried = self
            .children
            .iter()
            .zip(&self.members)
            .filter_map(|(child, member)| {
                let result = match (child.status, child.score()) {
                    (RunStatus::Completed | RunStatus::Canceled, Some(score)) => {
                        Outcome::Score(score)
                    }
                    (status, _) if status.is_final() => Outcome::Failed,
                    _ => Outcome::Pending,
                };
                Some(Observation {
                    point: serde_json::from_str(member.run.job.properties.get(POINT)?).ok()?,
                    result,
                })
            });
        let is_bayesian = sweep
            .sampling
            .is_some_and(|sampling| sampling.algorithm() == SamplingAlgorithm::Bayesian);
        let (tried, number) = (
            if is_bayesian {
                tried.collect()
            } else {
                Vec::new()
            },
            key.parse().unwrap_or_default(),
        );
        let propose = move || {
            let (point, search_space) = sampling::propose(&sweep, number, &tried);
            (
                point,
                CommandJob {
                    search_space,
                    ..sweep.trial.unwrap_or_default()
                },
            )
        };
        tokio::task::spawn_blocking(propose)
            .await
            .map_err(|error| Status::internal(error.to_string()))
    }

    /// Each completed trial's, in a folder that has its number.
    async fn outputs_of_trials(&mut self, output: &'static str) -> Result<Vec<File>, Status> {
        let mut all = Vec::new();
        for (child, member) in self.children.iter().zip(&self.members) {
            let id = member.run.state.id;
            if child.status != RunStatus::Completed || child.key == automl::PREPARE {
                continue;
            }
            if !self.folders.contains_key(&(id, output)) {
                let files = self
                    .leader
                    .store
                    .files_at(
                        Tree::Run {
                            id: member.run.last_attempt(),
                            output,
                        },
                        "",
                    )
                    .await
                    .or_unavailable()?;
                self.folders.insert((id, output), files);
            }
            all.extend(self.folders[&(id, output)].iter().map(|file| File {
                path: blob::join(&child.key, &file.path),
                ..file.clone()
            }));
        }
        Ok(all)
    }

    /// Whether a worker gets any. The machines of an attached compute are taken to be alike.
    async fn has_gpus(&self) -> bool {
        let task = self.parent.job.template().cloned().unwrap_or_default();
        let resources @ JobResources {
            cpus, memory, gpus, ..
        } = task.resources.clone().unwrap_or_default();
        let Ok(compute) = self
            .leader
            .compute_for(&self.parent.owner, &self.parent.job.compute, &task)
            .await
        else {
            return gpus > 0;
        };
        if let Some(settings) = &compute.kubernetes {
            let chosen = crate::provider::kubernetes::instance_type(
                &self.leader.config,
                settings,
                &resources,
            );
            return chosen.is_ok_and(|chosen| runyard_spec::kubernetes::share_of(&chosen).gpus > 0);
        }
        if cpus > 0.0 || memory > 0 || gpus > 0 {
            return gpus > 0;
        }
        let view = self
            .leader
            .planner
            .read(move |planner| planner.view_compute(crate::now(), &compute.name.into()))
            .await;
        view.ok()
            .flatten()
            .is_some_and(|view| match view.compute.policy.is_attached() {
                true => view.nodes.iter().any(|node| node.node.capacity.gpus > 0),
                false => view.compute.policy.node_capacity.gpus > 0,
            })
    }
}
