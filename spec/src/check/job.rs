//! Checks on jobs of every type.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::{distribution::Kind, early_termination::Policy, job_spec::Type, *};

use super::{Checked, MIN_CPUS, MIN_MEMORY, environment, reference, require};
use crate::{command, diagnostic::suggest, grammar::find_circle, names};

const MAX_TRIALS: u32 = 1000;
const MAX_PARAMETERS: usize = 1000;
const MAX_WORKERS: u32 = 1000;
const MAX_PROCESSES: u32 = 16_000;
const MAX_PROCESSES_ON_A_NODE: u32 = 256;
const MAX_RETRIES: u32 = 100;

pub fn job(job: &JobSpec) -> Checked {
    if !job.name.is_empty() {
        names::run(&job.name)?;
    }
    let is_bound = job
        .inputs()
        .values()
        .any(|input| input.data().is_some_and(|data| data.binding.is_some()));
    require(!is_bound, "only a step's input can be bound")?;
    job_or_step(job)
}

fn job_or_step(job: &JobSpec) -> Checked {
    job.inputs()
        .keys()
        .chain(job.outputs().keys())
        .try_for_each(|name| names::pipeline_port(name))?;
    for (name, input) in job.inputs() {
        let has_source = |data: &DataInput| {
            data.binding.is_some() != (data.asset.is_some() || data.content.is_some())
        };
        require(
            input.value.is_some() && input.data().is_none_or(has_source),
            &format!("the input `{name}` has no value"),
        )?;
    }
    job.outputs()
        .values()
        .flat_map(|output| &output.asset)
        .try_for_each(reference)?;
    match job.r#type.as_ref().ok_or("the job has no `command`")? {
        Type::Command(it) => command(it),
        Type::Sweep(it) => sweep(it),
        Type::Parallel(it) => parallel(it),
        Type::Automl(it) => {
            search(it.objective.as_ref(), it.limits)?;
            command(&CommandJob {
                command: "true".into(),
                ..it.task.clone().unwrap_or_default()
            })
        }
        Type::Pipeline(pipeline) => {
            graph(pipeline).map_err(|fault| {
                format!(
                    "the step {}: {} ({})",
                    fault.step, fault.message, fault.hint
                )
            })?;
            pipeline.steps.iter().try_for_each(|step| {
                let job = step.job.as_ref().ok_or("it has no job".into());
                names::step(&step.name)
                    .and(job.and_then(job_or_step))
                    .map_err(|why| format!("the step {}: {why}", step.name))
            })
        }
    }
}

fn command(command: &CommandJob) -> Checked {
    crate::spark::check(command)?;
    let supplied = command.spark.as_ref().map(|_| JobEnvironment::default());
    let chosen = command
        .environment
        .as_ref()
        .or(supplied.as_ref())
        .ok_or("the job has no `environment`")?;
    match (chosen.host, &chosen.asset, &chosen.spec) {
        (false, None, None) if supplied.is_some() => {}
        (true, None, None) | (false, Some(_), _) => {}
        (false, None, Some(spec)) => environment(spec)?,
        _ => {
            return Err(
                "the job's `environment` needs exactly one of `host`, `asset` and `spec`".into(),
            );
        }
    }
    command
        .environment_variables
        .keys()
        .chain(command.search_space.keys())
        .try_for_each(|name| names::variable(name))?;
    command.resources.iter().try_for_each(resources)?;
    super::serving::services(&command.services)?;
    layout(command)?;
    require(
        command.retries <= MAX_RETRIES,
        &format!("`retries` may be at most {MAX_RETRIES}"),
    )?;
    command::render(command)
        .map(drop)
        .map_err(|error| error.to_string())
}

pub(crate) fn layout(command: &CommandJob) -> Checked {
    let (nodes, processes) = (command.layout().nodes, command.layout().processes());
    require(
        nodes <= MAX_NODES,
        &format!("`instance_count` may be at most {MAX_NODES}"),
    )?;
    require(
        processes <= MAX_PROCESSES.min(nodes * MAX_PROCESSES_ON_A_NODE),
        &format!(
            "a job has at most {MAX_PROCESSES_ON_A_NODE} processes on a node, and {MAX_PROCESSES} in all"
        ),
    )?;
    require(
        processes >= nodes,
        &format!(
            "`instance_count` is {nodes}, so some nodes would have no process; raise `worker_count`, or lower that"
        ),
    )
}

fn resources(resources: &JobResources) -> Checked {
    require(
        resources.gpu_thousandths == 0 || (resources.gpus == 1 && resources.gpu_thousandths < 1000),
        "a fraction must be of one GPU, and below 1",
    )?;
    let is_share = resources.cpus > 0.0 || resources.memory > 0;
    require(
        resources.gpus > 0
            || !is_share
            || (resources.gpu_model.is_empty() && resources.gpu_memory == 0),
        "`gpu_model` and `gpu_memory` need `gpu` beside `cpu` or `memory`",
    )?;
    require(
        resources.gpu_model.len() <= 100,
        "`gpu_model` has at most 100 characters",
    )?;
    resources
        .docker
        .iter()
        .try_for_each(crate::docker_args::check)?;
    let cpus_hold =
        resources.cpus == 0.0 || (resources.cpus.is_finite() && resources.cpus >= MIN_CPUS);
    require(cpus_hold, &format!("`cpus` must be at least {MIN_CPUS}"))?;
    require(
        resources.memory == 0 || resources.memory >= MIN_MEMORY,
        &format!("`memory` must be at least {MIN_MEMORY} bytes"),
    )
}

fn search(objective: Option<&Objective>, limits: Option<TrialLimits>) -> Checked {
    require(
        objective.is_some_and(|objective| !objective.primary_metric.is_empty()),
        "the job has no `primary_metric`",
    )?;
    require(
        (1..=MAX_TRIALS).contains(&limits.unwrap_or_default().max_total),
        &format!("a search has from 1 to {MAX_TRIALS} trials"),
    )
}

pub(crate) fn sweep(sweep: &SweepJob) -> Checked {
    search(sweep.objective.as_ref(), sweep.limits)?;
    let search_space = runyard_control::sampling::names(sweep);
    require(
        (1..=MAX_PARAMETERS).contains(&search_space.len()),
        &format!("a `search_space` has from 1 to {MAX_PARAMETERS} parameters"),
    )?;
    sweep.search_space.values().try_for_each(distribution)?;
    let is_grid = sweep
        .sampling
        .is_some_and(|sampling| sampling.algorithm() == SamplingAlgorithm::Grid);
    require(
        !is_grid || sweep.search_space.values().all(is_countable),
        "grid sampling can draw only from `choice`; use `sampling_algorithm: random`",
    )?;
    let policy_holds = match sweep.early_termination.and_then(|rule| rule.policy) {
        Some(Policy::SlackAmount(slack) | Policy::SlackFactor(slack)) => slack >= 0.0,
        Some(Policy::TruncationPercentage(percent)) => (1..=99).contains(&percent),
        _ => true,
    };
    require(
        policy_holds,
        "a slack is at least 0, and `truncation_percentage` from 1 to 99",
    )?;
    command(&CommandJob {
        search_space,
        ..sweep.trial.clone().unwrap_or_default()
    })
}

fn is_countable(distribution: &Distribution) -> bool {
    matches!(&distribution.kind, Some(Kind::Choice(choice)) if choice.values.iter().flat_map(|it| it.fields.values()).all(is_countable))
}

pub(crate) fn distribution(checked: &Distribution) -> Checked {
    const MAX_EXPONENT: f64 = 700.0;
    require(
        checked.q >= 0.0 && checked.q.is_finite(),
        "`q` must be above 0",
    )?;
    match checked.kind.as_ref().ok_or("a distribution has no type")? {
        Kind::Choice(choice) => {
            require(
                !choice.values.is_empty(),
                "a choice needs at least one value",
            )?;
            choice
                .values
                .iter()
                .flat_map(|value| value.fields.values())
                .try_for_each(distribution)
        }
        Kind::RandintUpper(upper) => require(*upper > 0, "`upper` must be above 0"),
        Kind::Uniform(Uniform { min, max }) => {
            require(
                min <= max && (max - min).is_finite(),
                "`min_value` is above `max_value`",
            )?;
            require(
                !checked.log || *max < MAX_EXPONENT,
                "the bounds of a log distribution are exponents: write -6.9 for 0.001",
            )
        }
        Kind::Normal(Normal { mu, sigma }) => require(
            *sigma >= 0.0 && (mu + sigma).is_finite(),
            "`sigma` must be at least 0",
        ),
    }
}

pub(crate) fn parallel(parallel: &ParallelJob) -> Checked {
    let task = parallel.task.clone().unwrap_or_default();
    require(
        task.inputs
            .get(&parallel.input)
            .and_then(Input::data)
            .is_some(),
        "a parallel job's `input` must name a data input",
    )?;
    require(
        !parallel.entry_script.is_empty(),
        "a parallel job needs an `entry_script`",
    )?;
    require(
        parallel.instance_count <= MAX_WORKERS,
        &format!("`instance_count` may be at most {MAX_WORKERS}"),
    )?;
    let has_own_server = task
        .environment_variables
        .contains_key("MLFLOW_TRACKING_URI");
    require(
        !has_own_server,
        "workers get their mini-batches by way of MLFLOW_TRACKING_URI, so set that in init() instead",
    )?;
    command(&CommandJob {
        command: format!(
            "true {} {}",
            parallel.program_arguments, parallel.append_row_to
        ),
        ..task
    })
}

pub(crate) struct GraphFault {
    pub step: String,
    /// May be empty.
    pub input: String,
    pub message: String,
    pub hint: String,
}

/// Every binding leads somewhere, and no steps wait for each other.
pub(crate) fn graph(pipeline: &PipelineJob) -> Result<(), GraphFault> {
    let fault = |step: &str, input: &str, message: String, hint: String| {
        Err(GraphFault {
            step: step.into(),
            input: input.into(),
            message,
            hint,
        })
    };
    let (mut jobs, mut written) = (BTreeMap::new(), BTreeSet::new());
    for (name, job) in pipeline
        .steps
        .iter()
        .filter_map(|step| Some((step.name.as_str(), step.job.as_ref()?)))
    {
        if jobs.insert(name, job).is_some() {
            return fault(
                name,
                "",
                "two steps have this name".into(),
                "rename one".into(),
            );
        }
        let mut bound = job
            .outputs()
            .values()
            .map(|output| &output.pipeline_output)
            .filter(|output| !output.is_empty());
        if let Some(output) =
            bound.find(|output| !written.insert(*output) || !pipeline.outputs.contains_key(*output))
        {
            return fault(
                name,
                "",
                format!("the pipeline's output `{output}` must be declared, and bound only once"),
                "give each its own".into(),
            );
        }
    }
    for (name, job) in &jobs {
        for (input, Binding { step, port }) in job
            .inputs()
            .iter()
            .filter_map(|(name, input)| Some((name, input.data()?.binding.as_ref()?)))
        {
            let (known, missing): (Vec<_>, _) = match jobs.get(step.as_str()) {
                Some(_) if port == "artifacts" => continue,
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
                    return fault(
                        name,
                        input,
                        format!("the pipeline has no step `{step}`"),
                        suggest(step, jobs.keys().copied()),
                    );
                }
            };
            if !known.contains(&port) {
                let hint = if known.is_empty() {
                    "declare it".into()
                } else {
                    suggest(port, known.into_iter().map(String::as_str))
                };
                return fault(name, input, missing, hint);
            }
        }
    }
    let waits = pipeline
        .steps
        .iter()
        .map(|step| (step.name.as_str(), step.needs().collect()))
        .collect();
    find_circle(&waits).map_or(Ok(()), |circle| {
        let hint = "a step cannot use an output that comes from its own".into();
        fault(
            circle[0],
            "",
            format!("these steps wait for each other: {}", circle.join(" → ")),
            hint,
        )
    })
}
