//! Making a child.

use runyard_control::{
    Child, automl, parallel,
    sampling::{self, Observation, Outcome},
};
use runyard_mlflow::{PARENT_TAG, ROOT_TAG};
use runyard_planner::{ChildOf, Input};
use runyard_proto::{job_spec::Type, *};
use runyard_store::{NewRun, Tree, blobs::Pin};

use super::{
    controller::{ChildRun, Controller},
    steps::Reuse,
};
use crate::{
    clock::now,
    error::{Error, ErrorKind},
    providers::kubernetes,
    services::{
        references::{Origin, resolve::Resolved},
        runs::properties::OWN_PREFIX,
        submit::{controlled, new_run},
    },
};

/// Leaves room for a suffix within a run's 255.
const MAX_NAME_LENGTH: usize = 240;

struct ChildJob {
    job: JobSpec,
    /// Where a trial lies in the search space, as JSON.
    point: Option<String>,
}

impl Controller {
    /// A child that is refused is stored as a failed run, which says why. Returns false if the
    /// child waits for a check.
    pub(super) async fn start(&mut self, key: &str) -> Result<bool, Error> {
        if self.checks.is_pending_for(key) {
            return Ok(false);
        }
        let name = self.free_name(key).await?;
        let mut run = self.new_child(key, &name, JobSpec::default());
        let mut pins = Vec::new();
        let child_of = Some(ChildOf {
            parent: self.parent.state.id,
            key: key.into(),
        });

        let submit = async {
            let ChildJob { job, point } = self.job_of(key, &mut pins).await?;
            run = self.new_child(key, &name, job);
            run.notes.point = point;
            let Some((input, _resolved)) = self.plan(key, &mut run, child_of.clone()).await? else {
                return Ok(None);
            };
            self.deps
                .planner
                .submit(run.clone(), Some(input))
                .await
                .map(Some)
        };
        let submitted = match submit.await {
            Err(error) if !error.is_transient() && error.kind() != ErrorKind::AlreadyExists => {
                let input = controlled(&run, child_of, None, Some(&error));
                self.deps.planner.submit(run, Some(input)).await.map(Some)
            }
            submitted => submitted,
        };

        match submitted {
            // The parent is being cancelled, as the next round will see.
            Err(error) if error.kind() == ErrorKind::Aborted => Ok(true),
            Err(error) => Err(error),
            Ok(Some(id)) => {
                self.read_child(id).await?;
                Ok(true)
            }
            Ok(None) => Ok(false),
        }
    }

    async fn plan(
        &mut self,
        key: &str,
        run: &mut NewRun,
        child_of: Option<ChildOf>,
    ) -> Result<Option<(Input, Resolved)>, Error> {
        let mut resolved = match run.job.command_mut() {
            Some(command) => {
                self.deps
                    .resolver
                    .resolve(&run.workspace, command, Origin::Scheduler)
                    .await?
            }
            None => Resolved::default(),
        };
        let input = self
            .deps
            .submissions
            .plan(run, &mut resolved, child_of.clone())
            .await?;
        Ok(match self.consider_reuse(key, run).await? {
            None => None,
            Some(Reuse::No) => Some((input, resolved)),
            Some(Reuse::Of(original)) => {
                Some((controlled(run, child_of, Some(original), None), resolved))
            }
        })
    }

    async fn free_name(&self, key: &str) -> Result<String, Error> {
        let name = format!("{}_{key}", self.parent.state.name);
        if name.len() <= MAX_NAME_LENGTH {
            let taken = self
                .deps
                .store
                .find_run(&self.parent.workspace, &name)
                .await?;
            if taken.is_none() {
                return Ok(name);
            }
        }
        Ok(format!(
            "{name:.MAX_NAME_LENGTH$}_{:08x}",
            rand::random::<u32>()
        ))
    }

    fn new_child(&self, key: &str, name: &str, mut job: JobSpec) -> NewRun {
        let parent = &self.parent;
        let parent_name = parent.state.name.to_string();
        job.name = name.into();
        job.experiment_name = parent.job.experiment_name.clone();

        let own_properties = std::mem::take(&mut job.properties);
        job.properties.insert(ROOT_TAG.into(), parent_name.clone());
        for (key, value) in &parent.job.properties {
            if !key.starts_with(OWN_PREFIX) {
                job.properties.insert(key.clone(), value.clone());
            }
        }
        job.properties.extend(own_properties);
        job.properties
            .insert(PARENT_TAG.into(), parent_name.clone());

        // No client's key can hold a tab.
        let key = format!("{}\t{key}", parent.state.id.0);
        let mut run = new_run(parent.workspace.clone(), parent.owner.clone(), job, key);
        run.parent = parent_name;
        run.notes.is_observed = parent.notes.is_observed;
        run
    }

    async fn job_of(&mut self, key: &str, pins: &mut Vec<Pin>) -> Result<ChildJob, Error> {
        let mut point = None;
        let mut command = match self.parent.job.r#type.clone() {
            Some(Type::Pipeline(_)) => {
                let job = self.step_job(key, pins).await?;
                return Ok(ChildJob { job, point });
            }
            Some(Type::Sweep(sweep)) => {
                let (sampled, command) = self.trial(sweep, key).await?;
                point = Some(serde_json::to_string(&sampled)?);
                command
            }
            Some(Type::Parallel(parallel)) => self.parallel_child(&parallel, key, pins).await?,
            Some(Type::Automl(automl)) => self.automl_child(&automl, key, pins).await?,
            Some(Type::Command(_)) | None => {
                return Err(Error::invalid("a command makes no children"));
            }
        };

        for output in command.outputs.values_mut() {
            // The parent registers the output that counts.
            output.asset = None;
            output.pipeline_output = String::new();
            if command.search_space.is_empty() {
                output.path =
                    runyard_spec::uri::with_run_name(&output.path, self.parent.state.name.as_str());
            }
        }
        let job = JobSpec {
            compute: self.parent.job.compute.clone(),
            r#type: Some(Type::Command(command)),
            ..JobSpec::default()
        };
        Ok(ChildJob { job, point })
    }

    async fn parallel_child(
        &self,
        job: &ParallelJob,
        key: &str,
        pins: &mut Vec<Pin>,
    ) -> Result<CommandJob, Error> {
        let workspace = &self.parent.workspace;
        let results = if key == parallel::COLLECT {
            let files = self.batch_results().await?;
            Some(self.deps.manifests.folder(workspace, files, pins).await?)
        } else {
            None
        };
        let programs = self.deps.manifests.programs(workspace, pins).await?;
        Ok(parallel::child(
            job,
            programs,
            results,
            self.has_gpus().await,
        ))
    }

    async fn automl_child(
        &mut self,
        job: &AutoMlJob,
        key: &str,
        pins: &mut Vec<Pin>,
    ) -> Result<CommandJob, Error> {
        let programs = self
            .deps
            .manifests
            .programs(&self.parent.workspace, pins)
            .await?;
        let mut inputs = automl::ChildInputs {
            programs: programs.content.unwrap_or_default(),
            ..automl::ChildInputs::default()
        };
        if let Some(prepare) = self.child_run(automl::PREPARE) {
            inputs.prepared = self
                .deps
                .result_copier
                .output_as_input(&prepare.run, "prepared", pins)
                .await?;
            let output = if key == automl::FINISH {
                "result"
            } else {
                "summary"
            };
            let files = self.outputs_of_trials(output).await?;
            inputs.trials = self
                .deps
                .manifests
                .folder(&self.parent.workspace, files, pins)
                .await?;
        }
        Ok(automl::child(job, key, self.parent_state(), inputs))
    }

    /// Where each of a sweep's trials lies in the search space, and how it has done.
    fn trial_observations(&self) -> Vec<Observation> {
        let observe = |(child, child_run): (&Child, &ChildRun)| {
            let point = serde_json::from_str(child_run.run.notes.point.as_ref()?).ok()?;
            let result = match (child.status, child.score()) {
                (RunStatus::Completed | RunStatus::Canceled, Some(score)) => Outcome::Score(score),
                (status, _) if status.is_final() => Outcome::Failed,
                _ => Outcome::Pending,
            };
            Some(Observation { point, result })
        };
        self.children
            .iter()
            .zip(&self.child_runs)
            .filter_map(observe)
            .collect()
    }

    async fn trial(&self, sweep: SweepJob, key: &str) -> Result<(Vec<f64>, CommandJob), Error> {
        let is_bayesian = sweep
            .sampling
            .is_some_and(|sampling| sampling.algorithm() == SamplingAlgorithm::Bayesian);
        let observations = if is_bayesian {
            self.trial_observations()
        } else {
            Vec::new()
        };
        let number = key.parse().unwrap_or_default();
        let propose = move || {
            let (point, search_space) = sampling::propose(&sweep, number, &observations);
            let command = CommandJob {
                search_space,
                ..sweep.trial.unwrap_or_default()
            };
            (point, command)
        };
        tokio::task::spawn_blocking(propose)
            .await
            .map_err(|error| Error::internal(error.to_string()))
    }

    /// The files of each completed trial's `output`, in a folder named by the trial's number.
    async fn outputs_of_trials(&mut self, output: &'static str) -> Result<Vec<File>, Error> {
        let mut all = Vec::new();
        for (child, child_run) in self.children.iter().zip(&self.child_runs) {
            let id = child_run.run.state.id;
            if child.status != RunStatus::Completed || child.key == automl::PREPARE {
                continue;
            }
            if !self.output_files.contains_key(&(id, output)) {
                let tree = Tree::Run {
                    id: child_run.run.last_attempt(),
                    output,
                };
                let files = self.deps.store.files_at(tree, "").await?;
                self.output_files.insert((id, output), files);
            }
            all.extend(self.output_files[&(id, output)].iter().map(|file| File {
                path: blob::join(&child.key, &file.path),
                ..file.clone()
            }));
        }
        Ok(all)
    }

    /// Whether a worker gets any GPU. The machines of an attached compute are taken to be alike.
    async fn has_gpus(&self) -> bool {
        let task = self.parent.job.template().cloned().unwrap_or_default();
        let resources = task.resources.clone().unwrap_or_default();
        let JobResources {
            cpus, memory, gpus, ..
        } = resources;
        let Ok(compute) = self
            .deps
            .computes
            .compute_for(&self.parent.owner, &self.parent.job.compute, &task)
            .await
        else {
            return gpus > 0;
        };
        if let Some(settings) = &compute.kubernetes {
            let chosen = kubernetes::instance_type(&self.deps.config, settings, &resources);
            return chosen.is_ok_and(|chosen| runyard_spec::kubernetes::share_of(&chosen).gpus > 0);
        }
        if cpus > 0.0 || memory > 0 || gpus > 0 {
            return gpus > 0;
        }

        let view = self
            .deps
            .planner
            .read(move |planner| planner.view_compute(now(), &compute.name.into()))
            .await;
        let Ok(Some(view)) = view else {
            return false;
        };
        if view.compute.policy.is_attached() {
            view.nodes.iter().any(|node| node.node.capacity.gpus > 0)
        } else {
            view.compute.policy.node_capacity.gpus > 0
        }
    }
}
