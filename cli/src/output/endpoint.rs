//! Endpoints and deployments as JSON. Their `settings` are also files that describe them.

use runyard_proto::{deployment::Kind, *};
use runyard_spec::view::summary;
use serde_json::{Value, json};

use super::json::{enum_name, merged, optional, time};

pub fn settings(endpoint: &Endpoint) -> Value {
    let Endpoint {
        name,
        description,
        tags,
        traffic,
        mirror_traffic,
        compute,
        default_deployment,
        ..
    } = endpoint;
    let common = json!({
        "name": name,
        "description": optional(description),
        "tags": tags,
        "auth_mode": endpoint.auth_mode().name(),
    });
    let specific = if endpoint.is_batch {
        json!({"defaults": {"deployment_name": optional(default_deployment)}})
    } else {
        json!({"traffic": traffic, "mirror_traffic": mirror_traffic, "compute": optional(compute)})
    };
    merged(common, specific)
}

pub fn json(endpoint: &Endpoint, server: &str) -> Value {
    let rest = json!({
        "id": format!("azureml:{}", endpoint.name),
        "provisioning_state": "Succeeded",
        "scoring_uri": (!endpoint.is_batch).then(|| format!("{server}{}", endpoint.scoring_path)),
        "deployments": endpoint.deployments.iter().map(|deployment| deployment.name.as_str()).collect::<Value>(),
        "owner": endpoint.owner,
        "created_at": time(endpoint.created_at),
    });
    merged(settings(endpoint), rest)
}

/// All of a deployment's settings but its model, code, environment and component.
pub fn deployment_settings(deployment: &Deployment) -> Value {
    let common = json!({
        "name": deployment.name,
        "endpoint_name": deployment.endpoint,
        "description": optional(&deployment.description),
        "tags": deployment.tags,
    });
    let of_model = json!({
        "compute": optional(&deployment.compute),
        "environment_variables": deployment.environment_variables,
    });
    let resources = deployment.resources.clone().unwrap_or_default();
    match &deployment.kind {
        Some(Kind::Online(settings)) => {
            merged(merged(common, of_model), online(settings, &resources))
        }
        Some(Kind::Batch(settings)) => {
            merged(merged(common, of_model), batch(settings, &resources))
        }
        Some(Kind::Pipeline(pipeline)) => {
            let settings = serde_json::from_str::<Value>(&pipeline.settings).ok();
            merged(common, json!({"type": "pipeline", "settings": settings}))
        }
        None => common,
    }
}

fn resource_limits(resources: &JobResources) -> Value {
    let gpus = if resources.gpu_thousandths > 0 {
        f64::from(resources.gpu_thousandths) / 1000.0
    } else {
        resources.gpus.into()
    };
    json!({
        "cpu": (resources.cpus > 0.0).then_some(resources.cpus),
        "memory": (resources.memory > 0).then_some(resources.memory),
        "gpu": (gpus > 0.0).then_some(gpus),
    })
}

fn online(settings: &OnlineSettings, resources: &JobResources) -> Value {
    let probe = |probe: Probe| {
        json!({
            "initial_delay": probe.initial_delay_seconds,
            "period": probe.period_seconds,
            "timeout": probe.timeout_seconds,
            "success_threshold": probe.success_threshold,
            "failure_threshold": probe.failure_threshold,
        })
    };
    let scale_settings = if settings.min_instances == settings.max_instances {
        json!({"type": "default"})
    } else {
        json!({
            "type": "target_utilization",
            "min_instances": settings.min_instances,
            "max_instances": settings.max_instances,
            "polling_interval": settings.polling_seconds,
            "target_utilization_percentage": settings.target_utilization_percent,
            "scale_down_delay": settings.scale_down_seconds,
        })
    };
    json!({
        "instance_type": optional(&resources.instance_type),
        "instance_count": settings.min_instances,
        "scale_settings": scale_settings,
        "resources": {"limits": resource_limits(resources)},
        "request_settings": {
            "request_timeout_ms": settings.request_timeout_milliseconds,
            "max_concurrent_requests_per_instance": settings.max_concurrent_requests,
            "max_queue_wait_ms": settings.max_queue_wait_milliseconds,
        },
        "liveness_probe": settings.liveness_probe.map(probe),
        "readiness_probe": settings.readiness_probe.map(probe),
        "model_mount_path": optional(&settings.model_mount_path),
    })
}

fn batch(settings: &BatchSettings, resources: &JobResources) -> Value {
    let nodes = json!({
        "instance_count": settings.instance_count.max(1),
        "instance_type": optional(&resources.instance_type),
    });
    json!({
        "type": "model",
        "resources": merged(nodes, resource_limits(resources)),
        "settings": {
            "mini_batch_size": settings.mini_batch_size,
            "max_concurrency_per_instance": settings.processes,
            "retry_settings": {"max_retries": settings.max_retries, "timeout": settings.timeout_seconds},
            "error_threshold": i64::try_from(settings.error_threshold.unwrap_or(0)).unwrap_or(-1),
            "logging_level": optional(&settings.logging_level),
            "output_action": if settings.output_file_name.is_empty() { "summary_only" } else { "append_row" },
            "output_file_name": optional(&settings.output_file_name),
        },
    })
}

pub fn deployment(deployment: &Deployment) -> Value {
    let model = |model: &DataInput| match &model.asset {
        Some(asset) => json!(format!("azureml:{asset}")),
        None => json!(summary::DataInput::new(model)),
    };
    let replica = |replica: &Replica| {
        let state = enum_name(replica.state().as_str_name());
        json!({
            "name": replica.name,
            "state": state,
            "reason": optional(&replica.reason),
            "outdated": replica.is_outdated,
        })
    };
    let counts = |span: RequestSpan| {
        let latency = json!({
            "p50": span.p50_milliseconds,
            "p95": span.p95_milliseconds,
            "p99": span.p99_milliseconds,
        });
        json!({
            "count": span.count,
            "rejected": span.rejected,
            "failed": span.failed,
            "latency_ms": latency,
        })
    };
    let component = match &deployment.kind {
        Some(Kind::Pipeline(pipeline)) => pipeline.asset.as_ref(),
        _ => None,
    };
    let first = json!({
        "name": deployment.name,
        "provisioning_state": enum_name(deployment.state().as_str_name()),
        "reason": optional(&deployment.reason),
        "replicas": deployment.online().map(|_| deployment.replicas.iter().map(replica).collect::<Value>()),
        "requests_last_hour": deployment.requests.as_ref().and_then(|requests| requests.total).map(counts),
        "model": deployment.model.as_ref().map(model),
        "component": component.map(|asset| format!("azureml:{asset}")),
        "code_configuration": (!deployment.scoring_script.is_empty()).then(|| json!({
            "scoring_script": deployment.scoring_script,
        })),
        "environment": deployment.environment.as_ref().map(summary::Environment::new),
        "owner": deployment.owner,
        "created_at": time(deployment.created_at),
    });
    merged(first, deployment_settings(deployment))
}
