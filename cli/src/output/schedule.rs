//! A schedule as JSON.

use runyard_proto::{Schedule, Trigger, trigger::Kind};
use runyard_spec::names::WEEK_DAYS;
use serde_json::{Value, json};

use super::json::{optional, time};

fn week_day_names(days: &[i32]) -> Value {
    days.iter()
        .filter_map(|day| WEEK_DAYS.get(*day as usize - 1).copied())
        .collect()
}

pub fn trigger(written: Trigger) -> Value {
    let mut trigger = match written.kind {
        Some(Kind::Cron(expression)) => json!({"type": "cron", "expression": expression}),
        Some(Kind::Recurrence(rule)) => json!({
            "type": "recurrence",
            "frequency": rule.frequency().as_str_name().trim_start_matches("FREQUENCY_").to_lowercase(),
            "interval": rule.interval.max(1),
            "schedule": {
                "hours": rule.hours,
                "minutes": rule.minutes,
                "week_days": week_day_names(&rule.week_days),
                "month_days": rule.month_days,
            },
        }),
        None => json!({}),
    };
    trigger["start_time"] = optional(&written.start_time);
    trigger["end_time"] = optional(&written.end_time);
    let time_zone = if written.time_zone.is_empty() {
        "UTC"
    } else {
        &written.time_zone
    };
    trigger["time_zone"] = time_zone.into();
    trigger
}

pub fn json(schedule: &Schedule) -> Value {
    json!({
        "name": schedule.name,
        "id": format!("azureml:{}", schedule.name),
        "display_name": optional(&schedule.display_name),
        "description": optional(&schedule.description),
        "provisioning_state": "Succeeded",
        "owner": schedule.owner,
        "is_enabled": !schedule.disabled,
        "trigger": trigger(schedule.trigger.clone().unwrap_or_default()),
        "next_at": time(schedule.next_at),
        "last_run": optional(&schedule.last_run),
        "created_at": time(schedule.created_at),
        "tags": schedule.tags,
    })
}
