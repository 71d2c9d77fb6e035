//! The JSON that commands print. Programs rely on these fields, so they are only ever added to.

use runyard_proto::*;
use serde_json::{Map, Value, json};

fn time(unix_millis: i64) -> Value {
    jiff::Timestamp::from_millisecond(unix_millis)
        .ok()
        .filter(|_| unix_millis > 0)
        .map(|time| format!("{time:.3}"))
        .into()
}

fn optional(text: &str) -> Value {
    (!text.is_empty()).then_some(text).into()
}

/// `2`, not `2.0`.
fn cpus(count: f64) -> Value {
    if count.fract() == 0.0 { json!(count as u64) } else { json!(count) }
}

pub fn run(run: &Run) -> Value {
    let job = run.job.clone().unwrap_or_default();
    let command = job.command().cloned().unwrap_or_default();
    let mut tags = job.tags;
    tags.extend(run.logged_tags.clone());
    let resources = command.resources.unwrap_or_default();
    json!({
        "name": run.name,
        "display_name": job.display_name,
        "type": run.r#type().name(),
        "status": run.status().name(),
        "reason": run.reason,
        "exit_code": run.exit_code,
        "compute": run.compute,
        "experiment_name": optional(&job.experiment_name),
        "description": optional(&job.description),
        "workspace": run.workspace,
        "owner": run.owner,
        "parent_job_name": null,
        "reused": false,
        "created_at": time(run.created_at),
        "ended_at": time(run.ended_at),
        "command": optional(&command.command),
        "environment": command.environment.as_ref().map(job_environment),
        "inputs": command.inputs.iter().map(|(name, value)| (name.clone(), input(value))).collect::<Map<_, _>>(),
        "outputs": command.outputs.iter().map(|(name, output)| (name.clone(), json!({"type": output.r#type().name()}))).collect::<Map<_, _>>(),
        "resources": {
            "cpu": (resources.cpus > 0.0).then(|| cpus(resources.cpus)),
            "memory": (resources.memory > 0).then_some(resources.memory),
            "gpu": (resources.gpus > 0).then_some(resources.gpus),
        },
        "parameters": run.parameters,
        "tags": tags,
        "properties": job.properties,
        "warnings": run.warnings,
        "attempts": run.attempts.iter().map(attempt).collect::<Value>(),
    })
}

fn attempt(attempt: &Attempt) -> Value {
    json!({
        "number": attempt.number,
        "nodes": attempt.nodes,
        "status": attempt.status().name(),
        "exit_code": attempt.exit_code,
        "reason": attempt.reason,
        "build": optional(&attempt.build),
        "assigned_at": time(attempt.assigned_at),
        "started_at": time(attempt.started_at),
        "ended_at": time(attempt.ended_at),
    })
}

fn input(input: &Input) -> Value {
    match &input.value {
        Some(input::Value::Literal(text)) => json!(text),
        Some(input::Value::Data(data)) => {
            json!({"type": data.r#type().name(), "asset": data.asset.as_ref().map(AssetRef::to_string)})
        }
        None => Value::Null,
    }
}

fn job_environment(environment: &JobEnvironment) -> Value {
    match (&environment.asset, &environment.spec) {
        (Some(asset), _) => json!(asset.to_string()),
        (None, Some(spec)) => environment_spec(spec),
        (None, None) => json!("host"),
    }
}

fn environment_spec(spec: &EnvironmentSpec) -> Value {
    let conda_file = |conda: &CondaSpec| {
        let shown = |lines: &[String]| lines.iter().map(|line| json!(text::without_secrets(line))).collect::<Vec<_>>();
        let mut dependencies = shown(&conda.dependencies);
        dependencies.extend((!conda.pip.is_empty()).then(|| json!({"pip": shown(&conda.pip)})));
        json!({"channels": shown(&conda.channels), "dependencies": dependencies})
    };
    json!({
        "image": optional(&spec.image),
        "conda_file": spec.conda.as_ref().map(conda_file),
        "build": spec.build.as_ref().map(|build| json!({"dockerfile_path": build.dockerfile()})),
    })
}

pub fn asset(asset: &Asset) -> Value {
    let details = match &asset.spec {
        Some(asset::Spec::Environment(spec)) => environment_spec(spec),
        Some(asset::Spec::Data(data)) => {
            json!({"type": data.r#type().name(), "content_hash": data.content.as_ref().map(Content::manifest)})
        }
        None => json!({}),
    };
    let common = json!({
        "name": asset.name,
        "version": asset.version,
        "description": optional(&asset.description),
        "tags": asset.tags,
        "created_at": time(asset.created_at),
        "archived": asset.archived,
    });
    [common, details]
        .iter()
        .filter_map(Value::as_object)
        .flatten()
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

pub fn compute(compute: &Compute) -> Value {
    let (spec, capacity) = (compute.spec.clone().unwrap_or_default(), compute.node_capacity.unwrap_or_default());
    let count = |state: NodeState| compute.node_counts.get(&state.name()).copied().unwrap_or(0);
    json!({
        "name": spec.name,
        "type": "amlcompute",
        "provisioning_state": "Succeeded",
        "size": spec.size,
        "min_instances": spec.min_instances,
        "max_instances": spec.max_instances,
        "idle_time_before_scale_down": spec.idle_seconds_before_scale_down,
        "tier": if spec.low_priority { "low_priority" } else { "dedicated" },
        "provider": spec.provider,
        "allow_host_environment": spec.allow_host_environment,
        "description": optional(&spec.description),
        "tags": spec.tags,
        "node_size": {"cpus": cpus(capacity.cpus), "memory": capacity.memory, "gpus": capacity.gpus},
        "node_count": compute.node_counts.values().sum::<u32>(),
        "node_counts": NodeState::ALL.into_iter().map(|state| (state.name(), json!(count(state)))).collect::<Map<_, _>>(),
        "resizing": count(NodeState::Starting) + count(NodeState::Releasing) > 0,
        "queued_runs": compute.queued_runs,
        "provider_error": optional(&compute.provider_error),
    })
}

pub fn node(node: &Node) -> Value {
    let (capacity, machine) = (node.capacity.unwrap_or_default(), node.machine.as_ref());
    let gpu = |gpu: &Gpu| json!({"uuid": gpu.uuid, "model": gpu.model, "memory": gpu.memory});
    let gpu_usage = |gpu: &GpuUsage| json!({"uuid": gpu.uuid, "utilization_percent": gpu.utilization_percent, "memory": gpu.memory});
    json!({
        "name": node.name,
        "state": node.state().name(),
        "reason": node.reason,
        "cpus": cpus(capacity.cpus),
        "memory": capacity.memory,
        "gpus": capacity.gpus,
        "disk": machine.map(|machine| machine.disk),
        "runs": node.runs,
        "runtime": machine.map(|machine| &machine.runtime),
        "warnings": machine.map_or(&[][..], |machine| &machine.warnings),
        "machine": machine.map(|machine| json!({
            "id": machine.id,
            "cpus": cpus(machine.cpus),
            "memory": machine.memory,
            "gpus": machine.gpus.iter().map(gpu).collect::<Value>(),
        })),
        "usage": node.usage.as_ref().map(|usage| json!({
            "cpus": usage.cpus,
            "memory": usage.memory,
            "disk_free": usage.disk_free,
            "gpus": usage.gpus.iter().map(gpu_usage).collect::<Value>(),
        })),
    })
}

pub fn point(point: &MetricPoint) -> Value {
    let value = text::non_finite(point.value).map_or_else(|| json!(point.value), Value::from);
    json!({"step": point.step, "value": value, "timestamp": point.timestamp})
}

pub fn file(file: &RunFile) -> Value {
    let path =
        if file.output.is_empty() { file.path.clone() } else { format!("named-outputs/{}/{}", file.output, file.path) };
    json!({"path": path, "size": file.size})
}
