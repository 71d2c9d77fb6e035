//! Checks on finished messages. The scheduler runs them on whatever a client sends, file or no file.

use runyard_proto::{Asset, ComputeSpec, EnvironmentSpec, JobResources, JobSpec, asset, blob, input};

use crate::{command, names, sizes};

/// The least that Docker will enforce.
pub const MIN_CPUS: f64 = 0.01;
pub const MIN_MEMORY: u64 = 6 << 20;
const MAX_INSTANCES: u32 = 100_000;

type Checked = Result<(), String>;

fn require(holds: bool, otherwise: &str) -> Checked {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

pub fn job(job: &JobSpec) -> Checked {
    if !job.name.is_empty() {
        names::run(&job.name)?;
    }
    let command = job.command().ok_or("the job has no `command`")?;
    let chosen = command.environment.as_ref().ok_or("the job has no `environment`")?;
    match (chosen.host, &chosen.asset, &chosen.spec) {
        (true, None, None) | (false, Some(_), _) => {}
        (false, None, Some(spec)) => environment(spec)?,
        _ => return Err("the job's `environment` needs exactly one of `host`, `asset` and `spec`".into()),
    }
    command.inputs.keys().chain(command.outputs.keys()).try_for_each(|name| names::port(name))?;
    command.environment_variables.keys().try_for_each(|name| names::variable(name))?;
    for (name, input) in &command.inputs {
        let has_value = match &input.value {
            Some(input::Value::Data(data)) => data.asset.is_some() || data.content.is_some(),
            other => other.is_some(),
        };
        require(has_value, &format!("the input `{name}` has no value"))?;
    }
    command.resources.iter().try_for_each(resources)?;
    command::render(command).map(drop).map_err(|error| error.to_string())
}

fn resources(resources: &JobResources) -> Checked {
    let cpus_hold = resources.cpus == 0.0 || (resources.cpus.is_finite() && resources.cpus >= MIN_CPUS);
    require(cpus_hold, &format!("`cpus` must be at least {MIN_CPUS}"))?;
    require(
        resources.memory == 0 || resources.memory >= MIN_MEMORY,
        &format!("`memory` must be at least {MIN_MEMORY} bytes"),
    )
}

pub fn asset(asset: &Asset) -> Checked {
    names::asset(&asset.name)?;
    if !asset.version.is_empty() {
        names::version(&asset.version)?;
    }
    match asset.spec.as_ref().ok_or("the asset is neither an environment nor data")? {
        asset::Spec::Environment(spec) => environment(spec),
        asset::Spec::Data(data) => require(data.content.is_some(), "the data has no content"),
    }
}

fn environment(spec: &EnvironmentSpec) -> Checked {
    let has_other = !spec.image.is_empty() || spec.conda.is_some();
    require(spec.build.is_some() != has_other, "an environment needs either `build`, or `image` or `conda` or both")?;
    if !spec.image.is_empty() {
        names::image(&spec.image)?;
    }
    if let Some(build) = &spec.build {
        let holds = build.context.is_some() && blob::is_contained_path(build.dockerfile());
        require(holds, "a build needs a context, with its Dockerfile inside")?;
    }
    if let Some(conda) = &spec.conda {
        conda.channels.iter().chain(&conda.dependencies).try_for_each(|word| conda_word(word))?;
        conda.variables.keys().try_for_each(|name| names::variable(name))?;
        require(
            conda.local_files.keys().all(|path| blob::is_contained_path(path)),
            "a local file's path leaves the build",
        )?;
        let mut texts = conda.pip.iter().chain(conda.variables.values());
        require(texts.all(|text| !text.contains('\0')), "the conda file holds a NUL character")?;
    }
    Ok(())
}

/// A channel or a package. Each is one argument to micromamba, and must not pass for an option.
pub(crate) fn conda_word(word: &str) -> Checked {
    let holds = !word.is_empty() && !word.starts_with('-') && !word.contains(char::is_control);
    require(holds, &format!("`{}` is not a conda package or channel", word.escape_debug()))
}

pub fn compute(compute: &ComputeSpec) -> Checked {
    names::compute(&compute.name)?;
    require(
        sizes::capacity(&compute.size).is_some(),
        &format!("the size `{}` is unknown: {}", compute.size, sizes::HINT),
    )?;
    require(compute.max_instances <= MAX_INSTANCES, &format!("max_instances may be at most {MAX_INSTANCES}"))?;
    let (min, max) = (compute.min_instances, compute.max_instances);
    require(min <= max, &format!("min_instances is {min}, but max_instances is {max}"))
}
