//! A pipeline's steps: binding their data, and reusing earlier ones.

use runyard_control::reuse::{Fingerprint, Observations, blind_spot, obstacle};
use runyard_planner::{RunId, Stop};
use runyard_proto::{job_spec::Type, *};
use runyard_store::{AttemptMetadata, Labels, NewRun, PastStep, StoredRun, blobs::Pin};

use super::controller::{ChildRun, Controller};
use crate::error::Error;

pub(super) enum Reuse {
    Of(RunId),
    No,
}

impl Controller {
    fn step(&self, key: &str) -> Option<&Step> {
        self.parent.job.steps().iter().find(|step| step.name == key)
    }

    pub(super) async fn step_job(&self, key: &str, pins: &mut Vec<Pin>) -> Result<JobSpec, Error> {
        let mut job = self
            .step(key)
            .and_then(|step| step.job.clone())
            .unwrap_or_default();
        for input in job.data_inputs_mut().collect::<Vec<_>>() {
            let Some(Binding { step, port }) = input.binding.take() else {
                continue;
            };
            let source = match self.child_run(&step) {
                Some(child_run) => {
                    self.deps
                        .result_copier
                        .output_as_input(&child_run.run, &port, pins)
                        .await?
                }
                None => self
                    .parent
                    .job
                    .inputs()
                    .get(&port)
                    .and_then(Input::data)
                    .cloned()
                    .ok_or_else(|| Error::invalid(format!("{port} is not bound")))?,
            };
            // Whether it is a file is a fact, whatever the step declares.
            let is_declared = ![input.r#type(), source.r#type()].contains(&DataType::UriFile)
                && input.r#type() != DataType::Unspecified;
            *input = DataInput {
                r#type: if is_declared {
                    input.r#type
                } else {
                    source.r#type
                },
                direct: input.direct || source.direct,
                ..source
            };
        }
        if job.display_name.is_empty() {
            job.display_name = key.into();
        }
        Ok(job)
    }

    /// Notes in the step's run why it is or is not reused. `None` while a check is running on a
    /// node.
    pub(super) async fn consider_reuse(
        &mut self,
        key: &str,
        run: &mut NewRun,
    ) -> Result<Option<Reuse>, Error> {
        let Some(step) = self.step(key) else {
            return Ok(Some(Reuse::No));
        };
        let job = &run.job;
        let found = match self.reuse_blocker(step, job) {
            Some(why) => Err(why),
            None => {
                let fingerprint = fingerprint(step, job);
                run.notes.is_observed = true;
                let Some(found) = self.find_original(key, job, fingerprint).await? else {
                    return Ok(None);
                };
                found
            }
        };

        let (reuse, reason) = match found {
            Ok(original) => (
                Reuse::Of(original.run),
                format!(
                    "Reused {}, which had the same code, environment, inputs and settings.",
                    original.name
                ),
            ),
            Err(why) => (Reuse::No, format!("Not reused: {why}.")),
        };
        run.notes.reuse_reason = Some(reason);
        Ok(Some(reuse))
    }

    /// A node is asked only if a step with the same job has completed.
    async fn find_original(
        &mut self,
        key: &str,
        job: &JobSpec,
        job_fingerprint: Fingerprint,
    ) -> Result<Option<Result<PastStep, String>>, Error> {
        let Some(last) = self.past_step(&job_fingerprint.key()).await? else {
            let why = self.why_no_match(key, &job_fingerprint).await?;
            return Ok(Some(Err(why)));
        };

        let observations = match self.observe_now(key, job).await? {
            None => return Ok(None),
            Some(Err(why)) => {
                return Ok(Some(Err(format!(
                    "its image and data could not be looked at ({why})"
                ))));
            }
            Some(Ok(observations)) => observations,
        };
        if let Some(why) = blind_spot(&observations) {
            return Ok(Some(Err(why)));
        }

        let full_fingerprint = job_fingerprint.with(&observations);
        let Some(same) = self.past_step(&full_fingerprint.key()).await? else {
            let changed = full_fingerprint.differences(&last.fingerprint.with(&last.observations));
            return Ok(Some(Err(format!("{changed} changed since {}", last.name))));
        };
        let original = self.deps.store.kept_run(same.run).await?;
        let found = if let Some(flaw) = &same.flaw {
            Err(format!("{} was the same, but {flaw}", same.name))
        } else if original.is_none() {
            Err(format!(
                "{} was the same, but it has been deleted with its outputs",
                same.name
            ))
        } else {
            Ok(same)
        };
        Ok(Some(found))
    }

    async fn why_no_match(
        &self,
        key: &str,
        job_fingerprint: &Fingerprint,
    ) -> Result<String, Error> {
        let Some(last) = self.past_step(&self.name_hash(key)).await? else {
            return Ok("no step like it has run before".into());
        };
        let changed = job_fingerprint.differences(&last.fingerprint);
        if !changed.is_empty() {
            return Ok(format!("{changed} changed since {}", last.name));
        }
        Ok(match last.flaw {
            Some(flaw) => format!("{} was the same, but {flaw}", last.name),
            None => format!(
                "{} was the same, but ended {}",
                last.name,
                last.status.name()
            ),
        })
    }

    async fn past_step(&self, hash: &str) -> Result<Option<PastStep>, Error> {
        Ok(self
            .deps
            .store
            .past_step(&self.parent.workspace, hash)
            .await?)
    }

    /// What rules out reuse, whatever has run before.
    fn reuse_blocker(&self, step: &Step, job: &JobSpec) -> Option<String> {
        match &self.parent.job.r#type {
            Some(Type::Pipeline(pipeline)) if pipeline.force_rerun => {
                Some("the pipeline has `force_rerun`".into())
            }
            _ if step.nondeterministic => {
                Some("its component has `is_deterministic: false`".into())
            }
            _ => obstacle(job),
        }
    }

    fn name_hash(&self, step: &str) -> String {
        blob::hash(format!("{}\0{step}", self.parent.job.experiment_name).as_bytes())
    }

    /// Records a step that has ended, so that later steps can reuse it.
    pub(super) async fn note_end(&self, key: &str, run: &StoredRun) -> Result<(), Error> {
        let Some(step) = self.step(key) else {
            return Ok(());
        };
        let store = &self.deps.store;
        let labels = store.labels(run.last_attempt()).await?;
        let observations = self.deps.provenance.observations_of(run).await?;
        let reuse_blocker = self.reuse_blocker(step, &run.job);
        let flaw = recorded_flaw(&labels)
            .or_else(|| reuse_blocker.as_ref().map(|why| format!("then {why}")));
        let past = PastStep {
            run: run.state.id,
            name: run.state.name.to_string(),
            status: run.state.status(),
            fingerprint: fingerprint(step, &run.job),
            observations,
            flaw,
        };

        let mut hashes = vec![self.name_hash(key)];
        if past.status == RunStatus::Completed && !run.state.is_reused() && reuse_blocker.is_none()
        {
            hashes.extend([
                past.fingerprint.key(),
                past.fingerprint.with(&past.observations).key(),
            ]);
        }
        Ok(store.put_past_step(&run.workspace, &hashes, &past).await?)
    }

    /// For a parent that is a step, records what its children have observed, and why its result may
    /// be incomplete.
    pub(super) async fn record_dependencies(&self) -> Result<(), Error> {
        if !self.parent.notes.is_observed {
            return Ok(());
        }
        let mut flaw = runyard_control::shortfall(&self.parent.job, self.parent_state());
        let mut all = Observations::new();
        for ChildRun { run, .. } in &self.child_runs {
            if run.state.stop == Some(Stop::Cancel) && run.state.dismissal.is_none() {
                flaw.get_or_insert(format!("{} was cancelled", run.state.name));
            }
            let labels = self.deps.store.labels(run.last_attempt()).await?;
            flaw = flaw.or(memory_kill(&labels).map(Into::into));
            for (what, digest) in self.deps.provenance.observations_of(run).await? {
                let first_seen = all.entry(what.clone()).or_insert(digest.clone());
                if *first_seen != digest {
                    flaw.get_or_insert(format!("{what} changed while it ran"));
                }
            }
        }

        let id = self.parent.last_attempt();
        self.deps.provenance.record_observations(id, all).await?;
        let notes = flaw.map(|flaw| (AttemptMetadata::Flaw, String::new(), flaw.into()));
        self.deps
            .store
            .put_notes(id, notes.into_iter().collect())
            .await?;
        Ok(())
    }
}

/// What the attempt has recorded that makes its result unfit for reuse.
fn recorded_flaw(labels: &Labels) -> Option<String> {
    if let Some((_, flaw)) = labels.notes(AttemptMetadata::Flaw).next() {
        return Some(String::from_utf8_lossy(flaw).into_owned());
    }
    if labels.notes(AttemptMetadata::UsedRegistry).next().is_some() {
        return Some("it used the model registry or searched for runs".into());
    }
    memory_kill(labels).map(Into::into)
}

fn memory_kill(labels: &Labels) -> Option<&'static str> {
    let mut warnings = labels.notes(AttemptMetadata::Warning);
    warnings
        .any(|(about, _)| about == MEMORY_KILL_WARNING)
        .then_some("a process was killed for memory")
}

/// A seed that the scheduler chose is no difference.
fn fingerprint(step: &Step, job: &JobSpec) -> Fingerprint {
    let mut job = job.clone();
    if let Some(Type::Sweep(run)) = &mut job.r#type
        && let Some(step_job) = &step.job
        && let Some(Type::Sweep(written)) = &step_job.r#type
    {
        run.sampling = written.sampling;
    }
    Fingerprint::of(&job)
}
