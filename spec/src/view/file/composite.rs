//! Pipelines, parallel steps and AutoML.

use runyard_proto as proto;
use serde::Serialize;

use super::{
    MAX_SAFE_INTEGER, Mapping,
    command::Program,
    inputs_outputs::{Inputs, Ports, expression},
    is_unset, sparse, to_json,
};
use crate::view::shared::{NO_COMMAND, non_empty, non_zero};

#[derive(Serialize)]
struct Pipeline<'a> {
    settings: PipelineSettings,
    #[serde(flatten)]
    ports: Ports<'a>,
}

#[derive(Serialize)]
struct PipelineSettings {
    force_rerun: Option<bool>,
    continue_on_step_failure: Option<bool>,
}

pub(super) fn pipeline(job: &proto::PipelineJob) -> Mapping {
    let mut file = sparse(Pipeline {
        settings: PipelineSettings {
            force_rerun: job.force_rerun.then_some(true),
            continue_on_step_failure: job.stop_on_step_failure.then_some(false),
        },
        ports: Ports::new(&job.inputs, &job.outputs),
    });
    let steps: Mapping = job
        .steps
        .iter()
        .filter_map(|step| Some((step.name.clone(), to_json(step.job.as_ref()?))))
        .collect();
    if !steps.is_empty() {
        file.insert("jobs".into(), steps.into());
    }
    file
}

#[derive(Serialize)]
pub(super) struct Parallel<'a> {
    #[serde(flatten)]
    ports: Ports<'a>,
    input_data: String,
    mini_batch_size: Option<u64>,
    partition_keys: &'a [String],
    resources: ParallelResources,
    max_concurrency_per_instance: Option<u32>,
    error_threshold: Option<i64>,
    mini_batch_error_threshold: Option<i64>,
    retry_settings: RetrySettings,
    task: Task<'a>,
}

#[derive(Serialize)]
struct ParallelResources {
    instance_count: Option<u32>,
}

#[derive(Serialize)]
struct RetrySettings {
    max_retries: u32,
    timeout: Option<u64>,
}

#[derive(Serialize)]
struct Task<'a> {
    #[serde(flatten)]
    program: Program<'a>,
    entry_script: Option<&'a str>,
    program_arguments: Option<&'a str>,
    append_row_to: Option<&'a str>,
}

impl<'a> Parallel<'a> {
    pub fn new(job: &'a proto::ParallelJob) -> Self {
        let task = job.task.as_ref().unwrap_or(&NO_COMMAND);
        Self {
            ports: Ports::new(&task.inputs, &task.outputs),
            input_data: expression(&format!("inputs.{}", job.input)),
            mini_batch_size: non_zero(job.mini_batch_size),
            partition_keys: &job.partition_keys,
            resources: ParallelResources {
                instance_count: non_zero(job.instance_count),
            },
            max_concurrency_per_instance: non_zero(job.processes),
            error_threshold: job.error_threshold.map(threshold),
            mini_batch_error_threshold: job.mini_batch_error_threshold.map(threshold),
            retry_settings: RetrySettings {
                max_retries: job.max_retries,
                timeout: non_zero(job.timeout_seconds),
            },
            task: Task {
                program: Program::new(task),
                entry_script: non_empty(&job.entry_script),
                program_arguments: non_empty(&job.program_arguments),
                append_row_to: non_empty(&job.append_row_to),
            },
        }
    }
}

/// "Any number of failures" is -1 in a file, and the largest number in the protocol.
fn threshold(max_failures: u64) -> i64 {
    if max_failures > MAX_SAFE_INTEGER {
        -1
    } else {
        max_failures as i64
    }
}

#[derive(Serialize)]
struct AutoMl<'a> {
    primary_metric: Option<&'a str>,
    #[serde(flatten)]
    data: Inputs<'a>,
    limits: AutoMlLimits,
}

#[derive(Serialize)]
struct AutoMlLimits {
    max_trials: Option<u32>,
    max_concurrent_trials: Option<u32>,
    timeout_minutes: Option<f64>,
    exit_score: Option<f64>,
}

pub(super) fn automl(job: &proto::AutoMlJob) -> Mapping {
    // These keys were kept as they were written, so nothing inside them is left out.
    let mut file: Mapping = serde_json::from_str(&job.settings).unwrap_or_default();
    file.retain(|_, value| !(is_unset(value) || *value == "" || *value == false || *value == 0.0));

    let task = job.task.as_ref().unwrap_or(&NO_COMMAND);
    let objective = job.objective.as_ref();
    let limits = job.limits.unwrap_or_default();
    file.extend(sparse(AutoMl {
        primary_metric: objective.map(|objective| objective.primary_metric.as_str()),
        data: Ports::new(&task.inputs, &task.outputs).inputs,
        limits: AutoMlLimits {
            max_trials: non_zero(limits.max_total),
            max_concurrent_trials: non_zero(limits.max_concurrent),
            timeout_minutes: non_zero(limits.timeout_seconds as f64 / 60.0),
            exit_score: job.exit_score,
        },
    }));
    file
}
