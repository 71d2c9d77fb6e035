//! A pipeline's steps: binding their data, and reusing earlier ones.

use runyard_control::reuse::{Fingerprint, obstacle};
use runyard_planner::RunId;
use runyard_proto::{job_spec::Type, *};
use tonic::Status;

use super::{REUSE, controller::Controller};
use crate::{
    blobs::Pin,
    error::{OrUnavailable, invalid},
    leader::Leader,
    store::{Note, PastStep, StoredRun},
};

const REGISTRY_NOUNS: [&str; 2] = ["/registered-models/", "/model-versions/"];

impl Controller {
    fn step(&self, key: &str) -> Option<&Step> {
        self.parent.job.steps().iter().find(|step| step.name == key)
    }

    pub(super) async fn step_job(&self, key: &str, pins: &mut Vec<Pin>) -> Result<JobSpec, Status> {
        let mut job = self.step(key).and_then(|step| step.job.clone()).unwrap_or_default();
        for input in job.data_inputs_mut().collect::<Vec<_>>() {
            let Some(Binding { step, port }) = input.binding.take() else { continue };
            let source = match self.member(&step) {
                Some(member) => self.leader.output_as_input(&member.run, &port, pins).await?,
                None => self
                    .parent
                    .job
                    .inputs()
                    .get(&port)
                    .and_then(Input::data)
                    .cloned()
                    .ok_or_else(|| invalid(format!("{port} is not bound")))?,
            };
            // Whether it is a file is a fact, whatever the step declares.
            let is_declared = ![input.r#type(), source.r#type()].contains(&DataType::UriFile)
                && input.r#type() != DataType::Unspecified;
            *input = DataInput {
                r#type: if is_declared { input.r#type } else { source.r#type },
                direct: input.direct || source.direct,
                ..source
            };
        }
        if job.display_name.is_empty() {
            job.display_name = key.into();
        }
        Ok(job)
    }

    /// Returns the run that can stand for the step, and notes in its job why or why not.
    pub(super) async fn consider_reuse(&self, key: &str, job: &mut JobSpec) -> Result<Option<RunId>, Status> {
        let Some(step) = self.step(key) else { return Ok(None) };
        let (reuses, reason) = match self.find_original(step, job).await? {
            Ok(original) => (
                Some(original.run),
                format!("Reused {}, which had the same code, environment, inputs and settings.", original.name),
            ),
            Err(why) => (None, format!("Not reused: {why}.")),
        };
        job.properties.insert(REUSE.into(), reason);
        Ok(reuses)
    }

    async fn find_original(&self, step: &Step, job: &JobSpec) -> Result<Result<PastStep, String>, Status> {
        if let Some(why) = self.bar(step, job) {
            return Ok(Err(why));
        }
        let (store, workspace, fingerprint) = (&self.leader.store, &self.parent.workspace, fingerprint(step, job));
        if let Some(same) = store.past_step(workspace, &fingerprint.key()).await.or_unavailable()? {
            return Ok(match (store.kept_run(same.run).await.or_unavailable()?, &same.flaw) {
                (_, Some(flaw)) => Err(format!("{} was the same, but {flaw}", same.name)),
                (None, _) => Err(format!("{} was the same, but it has been deleted with its outputs", same.name)),
                (Some(_), None) => Ok(same),
            });
        }
        Ok(Err(match store.past_step(workspace, &self.name_hash(&step.name)).await.or_unavailable()? {
            None => "no step like it has run before".into(),
            Some(last) => match (fingerprint.differences(&last.fingerprint), last.flaw) {
                (changed, _) if !changed.is_empty() => format!("{changed} changed since {}", last.name),
                (_, Some(flaw)) => format!("{} was the same, but {flaw}", last.name),
                (_, None) => format!("{} was the same, but ended {}", last.name, last.status.name()),
            },
        }))
    }

    /// What rules out reuse, whatever has run before.
    fn bar(&self, step: &Step, job: &JobSpec) -> Option<String> {
        match &self.parent.job.r#type {
            Some(Type::Pipeline(pipeline)) if pipeline.force_rerun => Some("the pipeline has `force_rerun`".into()),
            _ if step.nondeterministic => Some("its component has `is_deterministic: false`".into()),
            _ => obstacle(job),
        }
    }

    fn name_hash(&self, step: &str) -> String {
        blob::hash(format!("{}\0{step}", self.parent.job.experiment_name).as_bytes())
    }

    /// Keeps a step that has ended for those that come later.
    pub(super) async fn note_end(&self, key: &str, run: &StoredRun) -> Result<(), Status> {
        let Some(step) = self.step(key) else { return Ok(()) };
        let store = &self.leader.store;
        let used_registry = store.note(run.last_attempt(), Note::UsedRegistry, "").await.or_unavailable()?.is_some();
        let bar = self.bar(step, &run.job);
        let past = PastStep {
            run: run.state.id,
            name: run.state.name.to_string(),
            status: run.state.status(),
            fingerprint: fingerprint(step, &run.job),
            flaw: used_registry
                .then(|| "it used the model registry".into())
                .or(bar.as_ref().map(|why| format!("then {why}"))),
        };
        let has_run = !run.state.is_reused();
        let by_content =
            (past.status == RunStatus::Completed && has_run && bar.is_none()).then(|| past.fingerprint.key());
        for hash in by_content.into_iter().chain([self.name_hash(key)]) {
            store.put_past_step(&run.workspace, &hash, &past).await.or_unavailable()?;
        }
        Ok(())
    }
}

/// A seed that the scheduler chose is no difference.
fn fingerprint(step: &Step, job: &JobSpec) -> Fingerprint {
    let mut job = job.clone();
    if let (Some(Type::Sweep(run)), Some(Type::Sweep(written))) =
        (&mut job.r#type, step.job.as_ref().and_then(|job| job.r#type.as_ref()))
    {
        run.sampling = written.sampling;
    }
    Fingerprint::of(&job)
}

impl Leader {
    /// What a step reads from the registry is in none of its inputs, and what it writes there in none of its outputs.
    pub(crate) async fn note_registry_use(
        &self,
        run: &StoredRun,
        attempt: AttemptId,
        path: &str,
    ) -> Result<(), Status> {
        let route = path.split('?').next().unwrap_or_default();
        let mut next = Some(attempt)
            .filter(|_| run.state.child_of.is_some() && REGISTRY_NOUNS.iter().any(|noun| route.contains(noun)));
        while let Some(id) = next {
            self.store.put_notes(id, vec![(Note::UsedRegistry, String::new(), Vec::new())]).await.or_unavailable()?;
            next = lock(&self.families.parents).get(&RunId(id.run)).map(|parent| AttemptId::new(parent.0, 1));
        }
        Ok(())
    }
}
