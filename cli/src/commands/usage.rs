//! `runyard usage`.

use clap::{Args, ValueEnum};
use runyard_proto::{GetUsageRequest, Usage, UsageGrouping, UsageRow};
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
    context
        .output
        .print(rows.iter().map(show).collect(), |_| {
            table::rows(&rows.iter().map(in_hours).collect(), &columns)
        })
        .and(DONE)
}

fn show(
    UsageRow {
        name,
        workspace,
        used,
        idle,
    }: &UsageRow,
) -> Value {
    let (used, to_millis) = (used.unwrap_or_default(), |seconds: f64| {
        (seconds * 1000.0).round() / 1000.0
    });
    json!({
        "name": optional(name),
        "workspace": optional(workspace),
        "node_seconds": to_millis(used.node_seconds),
        "gpu_seconds": to_millis(used.gpu_seconds),
        "cost": used.cost,
        "idle_node_seconds": idle.map(|it| to_millis(it.node_seconds)),
        "idle_gpu_seconds": idle.map(|it| to_millis(it.gpu_seconds)),
        "idle_cost": idle.and_then(|it| it.cost),
    })
}

fn in_hours(row: &UsageRow) -> Value {
    let mut shown = json!({"name": if row.name.is_empty() { "(all others)" } else { &row.name }, "workspace": optional(&row.workspace)});
    for (
        prefix,
        Usage {
            node_seconds,
            gpu_seconds,
            cost,
        },
    ) in [("", row.used), ("idle_", row.idle)]
        .into_iter()
        .filter_map(|(prefix, it)| Some((prefix, it?)))
    {
        for (key, amount) in [
            ("node_hours", Some(node_seconds / 3600.0)),
            ("gpu_hours", Some(gpu_seconds / 3600.0)),
            ("cost", cost),
        ] {
            shown[format!("{prefix}{key}")] = amount.map(|amount| format!("{amount:.2}")).into();
        }
    }
    shown
}
