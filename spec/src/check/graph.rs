//! Checks on the bindings between a pipeline's steps.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::{Binding, JobSpec, PipelineJob};

use crate::{diagnostic::suggest, grammar::find_cycle};

pub(crate) struct GraphFault {
    pub step: String,
    /// Empty if no single input is at fault.
    pub input: String,
    pub message: String,
    pub hint: String,
}

impl GraphFault {
    fn of_step(step: &str, message: String, hint: &str) -> Self {
        Self {
            step: step.into(),
            input: String::new(),
            message,
            hint: hint.into(),
        }
    }
}

type JobsByStep<'a> = BTreeMap<&'a str, &'a JobSpec>;

/// Every binding leads somewhere, and no steps wait for each other.
pub(crate) fn graph(pipeline: &PipelineJob) -> Result<(), GraphFault> {
    let jobs = jobs_by_step(pipeline)?;
    for (step, job) in &jobs {
        for (name, input) in job.inputs() {
            let Some(binding) = input.data().and_then(|data| data.binding.as_ref()) else {
                continue;
            };
            if let Err((message, hint)) = check_binding(pipeline, &jobs, binding) {
                return Err(GraphFault {
                    step: step.to_string(),
                    input: name.clone(),
                    message,
                    hint,
                });
            }
        }
    }

    let dependencies = pipeline
        .steps
        .iter()
        .map(|step| (step.name.as_str(), step.needs().collect()))
        .collect();
    if let Some(cycle) = find_cycle(&dependencies) {
        let message = format!("these steps wait for each other: {}", cycle.join(" → "));
        let hint = "a step cannot use an output that comes from its own";
        return Err(GraphFault::of_step(cycle[0], message, hint));
    }
    Ok(())
}

/// Fails if two steps share a name or one of the pipeline's outputs.
fn jobs_by_step(pipeline: &PipelineJob) -> Result<JobsByStep<'_>, GraphFault> {
    let mut jobs = BTreeMap::new();
    let mut bound_outputs = BTreeSet::new();
    for step in &pipeline.steps {
        let Some(job) = &step.job else {
            continue;
        };
        if jobs.insert(step.name.as_str(), job).is_some() {
            let message = "two steps have this name".into();
            return Err(GraphFault::of_step(&step.name, message, "rename one"));
        }
        for output in job.outputs().values().map(|output| &output.pipeline_output) {
            if output.is_empty() {
                continue;
            }
            let is_first = bound_outputs.insert(output);
            if !is_first || !pipeline.outputs.contains_key(output) {
                let message = format!(
                    "the pipeline's output `{output}` must be declared, and bound only once"
                );
                return Err(GraphFault::of_step(
                    &step.name,
                    message,
                    "give each its own",
                ));
            }
        }
    }
    Ok(jobs)
}

/// The error is a message and its hint.
fn check_binding(
    pipeline: &PipelineJob,
    jobs: &JobsByStep,
    binding: &Binding,
) -> Result<(), (String, String)> {
    let Binding { step, port } = binding;
    let (known, message): (Vec<_>, _) = match jobs.get(step.as_str()) {
        Some(_) if port == "artifacts" => return Ok(()),
        Some(source) => (
            source.outputs().keys().collect(),
            format!("the step `{step}` has no output `{port}`"),
        ),
        None if step.is_empty() => {
            let data = pipeline
                .inputs
                .iter()
                .filter(|(_, input)| input.data().is_some());
            (
                data.map(|(name, _)| name).collect(),
                format!("the pipeline has no data input `{port}`"),
            )
        }
        None => {
            let hint = suggest(step, jobs.keys().copied());
            return Err((format!("the pipeline has no step `{step}`"), hint));
        }
    };
    if known.contains(&port) {
        return Ok(());
    }
    let hint = if known.is_empty() {
        "declare it".into()
    } else {
        suggest(port, known.into_iter().map(String::as_str))
    };
    Err((message, hint))
}
