//! A compute instance as JSON.

use runyard_proto::{Instance, Mount, PowerSchedule};
use runyard_spec::view::summary;
use serde_json::{Value, json};

use super::{
    json::{enum_name, merged, optional, time},
    schedule::trigger,
};

/// As in its file, without its environment and its scripts.
pub fn settings(instance: &Instance) -> Value {
    let compute = instance.compute.clone().unwrap_or_default();
    let schedule = |schedule: &PowerSchedule| {
        json!({
            "action": if schedule.stops { "stop" } else { "start" },
            "state": if schedule.disabled { "disabled" } else { "enabled" },
            "trigger": schedule.trigger.clone().map(trigger),
        })
    };
    json!({
        "name": compute.name,
        "type": compute.type_name(),
        "user": compute.assigned_user,
        "size": compute.size,
        "provider": compute.provider,
        "description": optional(&compute.description),
        "tags": compute.tags,
        "idle_time_before_shutdown": (instance.idle_seconds > 0).then(|| format!("PT{}S", instance.idle_seconds)),
        "schedules": {"compute_start_stop": instance.schedules.iter().map(schedule).collect::<Value>()},
        "environment_variables": compute.environment_variables,
        "mounts": compute.mounts.iter().map(Mount::to_string).collect::<Value>(),
        "caches": compute.caches,
        "run_as_submitter": compute.run_as_submitter,
        "allow_host_environment": compute.allow_host_environment,
        "allow_metadata_service": compute.allow_metadata_service,
        "allow_node_network": compute.allow_node_network,
        "allow_root_on_datastores": compute.allow_root_on_datastores,
    })
}

pub fn json(instance: &Instance) -> Value {
    let first = json!({
        "name": instance.compute.as_ref().map(|compute| &compute.name),
        "state": enum_name(instance.state().as_str_name()),
        "reason": optional(&instance.reason),
        "run": optional(&instance.run),
        "workspace": instance.workspace,
        "environment": instance.environment.as_ref().map(summary::Environment::new),
        "created_at": time(instance.created_at),
    });
    merged(first, settings(instance))
}
