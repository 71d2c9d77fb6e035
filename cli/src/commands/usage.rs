//! `runyard usage`.

use clap::{Args, ValueEnum};
use runyard_proto::{GetUsageRequest, UsageGrouping, UsageRow};
use serde_json::{Value, json};

use super::{DONE, Exit};
use crate::{
    connect::Context,
    error::bad_input,
    input,
    output::{json::optional, table},
};

#[derive(Args)]
pub struct Arguments {
    /// Idle time belongs to no run, and so shows only by compute
    #[arg(long, default_value = "compute")]
    by: By,
    /// As in 2026-03-01, 2026-03-01T08:00Z or 7d
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = input::moment)]
    since: i64,
    /// [default: now]
    #[arg(long, value_name = "TIME", value_parser = input::moment)]
    until: Option<i64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum By {
    Compute = UsageGrouping::Compute as isize,
    User = UsageGrouping::User as isize,
    Experiment = UsageGrouping::Experiment as isize,
    Run = UsageGrouping::Run as isize,
}

pub async fn run(context: &Context, Arguments { by, since, until }: Arguments) -> Exit {
    if until.is_some_and(|until| until <= since) {
        return Err(bad_input(
            "`--until` is not after `--since`",
            "`--since` is 30 days ago unless you give it",
        ));
    }
    let request = GetUsageRequest {
        by: by as i32,
        since,
        until: until.unwrap_or(0),
    };
    let rows = context
        .connect()
        .await?
        .computes()
        .get_usage(request)
        .await?
        .into_inner()
        .rows;
    let columns = [
        "name",
        "workspace",
        "node_hours",
        "gpu_hours",
        "cost",
        "idle_node_hours",
        "idle_gpu_hours",
        "idle_cost",
    ];
    let shown = rows.iter().map(show).collect();
    let as_table = |_: &Value| table::rows(&rows.iter().map(in_hours).collect(), &columns);
    context.output.print(shown, as_table).and(DONE)
}

fn show(row: &UsageRow) -> Value {
    let UsageRow {
        name,
        workspace,
        used,
        idle,
    } = row;
    let used = used.unwrap_or_default();
    let to_millis = |seconds: f64| (seconds * 1000.0).round() / 1000.0;
    json!({
        "name": optional(name),
        "workspace": optional(workspace),
        "node_seconds": to_millis(used.node_seconds),
        "gpu_seconds": to_millis(used.gpu_seconds),
        "cost": used.cost,
        "idle_node_seconds": idle.map(|idle| to_millis(idle.node_seconds)),
        "idle_gpu_seconds": idle.map(|idle| to_millis(idle.gpu_seconds)),
        "idle_cost": idle.and_then(|idle| idle.cost),
    })
}

fn in_hours(row: &UsageRow) -> Value {
    let name = if row.name.is_empty() {
        "(all others)"
    } else {
        &row.name
    };
    let mut shown = json!({"name": name, "workspace": optional(&row.workspace)});
    for (prefix, usage) in [("", row.used), ("idle_", row.idle)] {
        let Some(usage) = usage else {
            continue;
        };
        let amounts = [
            ("node_hours", Some(usage.node_seconds / 3600.0)),
            ("gpu_hours", Some(usage.gpu_seconds / 3600.0)),
            ("cost", usage.cost),
        ];
        for (key, amount) in amounts {
            shown[format!("{prefix}{key}")] = amount.map(|amount| format!("{amount:.2}")).into();
        }
    }
    shown
}
