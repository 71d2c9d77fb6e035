//! Checks on endpoints, deployments, instances and a job's services.

use std::collections::BTreeMap;

use runyard_control::trigger::Times;
use runyard_proto::{deployment::Kind, *};

use super::{Checked, compute, environment, require};
use crate::{docker_args, names};

const MAX_REPLICAS: u32 = 1000;
const MAX_REQUEST_MILLISECONDS: u32 = 3_600_000;
const MAX_SERVICES: usize = 16;

pub fn endpoint(endpoint: &Endpoint) -> Checked {
    names::endpoint(&endpoint.name)?;
    let total: u64 = endpoint.traffic.values().copied().map(u64::from).sum();
    require(
        total == 0 || total == 100,
        &format!("the shares of traffic add up to {total}; make that 100, or 0"),
    )?;
    let mirrored: Vec<_> = endpoint
        .mirror_traffic
        .iter()
        .filter(|(_, share)| **share > 0)
        .collect();
    match mirrored[..] {
        [] => Ok(()),
        [(name, ..=50)] => require(
            endpoint.traffic.get(name).is_none_or(|share| *share == 0),
            &format!("{name} cannot have both traffic and mirrored traffic; set one to 0"),
        ),
        _ => Err("at most 50% of the traffic can be mirrored, and to one deployment".into()),
    }
}

/// Whether the model, the script and the environment go together can be checked only once they are resolved.
pub fn deployment(deployment: &Deployment) -> Checked {
    names::endpoint(&deployment.name)?;
    names::endpoint(&deployment.endpoint)?;
    if let Some(JobEnvironment {
        spec: Some(spec), ..
    }) = &deployment.environment
    {
        environment(spec)?;
    }
    let script = deployment.scoring_script.trim_start_matches("./");
    require(
        script.is_empty() || blob::is_contained_path(script),
        "`scoring_script` is a path inside `code`",
    )?;
    let folder = deployment.model_folder.as_str();
    require(
        matches!(folder, "" | ".") || blob::is_contained_path(folder),
        "`model_folder` is a folder's name",
    )?;
    match deployment
        .kind
        .as_ref()
        .ok_or("the deployment is neither online nor batch")?
    {
        Kind::Online(settings) => online(settings),
        Kind::Batch(settings) => output_file_name(&settings.output_file_name),
        Kind::Pipeline(_) => Ok(()),
    }
}

fn online(settings: &OnlineSettings) -> Checked {
    let min = settings.min_instances;
    let max = settings.max_instances;
    require(
        min <= max,
        &format!("min_instances is {min}, but max_instances is {max}"),
    )?;
    require(
        (1..=MAX_REPLICAS).contains(&max),
        &format!("a deployment has from 1 to {MAX_REPLICAS} instances"),
    )?;
    require(
        (1..=100).contains(&settings.target_utilization_percent),
        "a target utilization is from 1 to 100",
    )?;
    require(
        (1..=MAX_REQUEST_MILLISECONDS).contains(&settings.request_timeout_milliseconds)
            && settings.max_queue_wait_milliseconds <= MAX_REQUEST_MILLISECONDS,
        &format!(
            "`request_timeout_ms` is from 1 to {MAX_REQUEST_MILLISECONDS}, and `max_queue_wait_ms` no more"
        ),
    )?;
    require(
        settings.max_concurrent_requests > 0,
        "`max_concurrent_requests_per_instance` is at least 1",
    )?;
    probe(settings.liveness_probe)?;
    probe(settings.readiness_probe)?;
    let path = &settings.model_mount_path;
    require(
        !docker_args::is_within("/runyard", path),
        "`model_mount_path` cannot be in /runyard",
    )?;
    if path.is_empty() {
        Ok(())
    } else {
        docker_args::check_path(path)
    }
}

fn probe(probe: Option<Probe>) -> Checked {
    let is_valid = probe.is_some_and(|probe| {
        [
            probe.period_seconds,
            probe.timeout_seconds,
            probe.success_threshold,
            probe.failure_threshold,
        ]
        .iter()
        .all(|value| (1..=86_400).contains(value))
    });
    require(
        is_valid,
        "a probe's `period`, `timeout` and thresholds are from 1 to 86400",
    )
}

/// The name becomes part of a shell command.
pub fn output_file_name(name: &str) -> Checked {
    let is_plain = blob::is_contained_path(name) && !name.contains(['"', '$', '`', '\\', '\n']);
    require(
        name.is_empty() || is_plain,
        "`output_file_name` is a relative path, with no quote, `$` or backslash",
    )
}

pub(super) fn routes(config: &InferenceConfig) -> Checked {
    let is_valid = |route: &Route| {
        let is_path = route.path.starts_with('/')
            && route.path.chars().all(|c| c.is_ascii_graphic() && c != '#');
        is_path && (1..=65_535).contains(&route.port)
    };
    require(
        [&config.liveness, &config.readiness, &config.scoring]
            .iter()
            .all(|route| route.as_ref().is_some_and(is_valid)),
        "each route of `inference_config` needs a port, and a path with no space in it",
    )
}

pub(super) fn services(services: &BTreeMap<String, Service>) -> Checked {
    require(
        services.len() <= MAX_SERVICES,
        &format!("a job has at most {MAX_SERVICES} services"),
    )?;
    for (name, service) in services {
        names::service(name)?;
        require(
            service.port <= 65_535 && !service.log_dir.contains('\0'),
            &format!("the service {name} is not valid"),
        )?;
    }
    Ok(())
}

pub fn instance(instance: &Instance) -> Checked {
    let spec = instance
        .compute
        .as_ref()
        .ok_or("the instance has no `compute`")?;
    compute(spec)?;
    if let Some(JobEnvironment {
        spec: Some(spec), ..
    }) = &instance.environment
    {
        environment(spec)?;
    }
    for schedule in &instance.schedules {
        let trigger = schedule.trigger.clone().unwrap_or_default();
        Times::new(&trigger, 0).map_err(|(_, why)| why)?;
    }
    Ok(())
}
