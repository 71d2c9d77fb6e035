//! `runyard top`.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    time::Duration,
};

use clap::Args;
use console::{Term, style};
use runyard_proto::{
    ComputeOverview, GetOverviewRequest, GpuState, Node, Overview, QueuedRun, UserShare, text,
};
use serde_json::{Value, json};

use super::{DONE, Exit};
use crate::{
    connect::Context,
    output::{json, table},
};

const REFRESH: Duration = Duration::from_secs(1);
/// A table needs its heading, a row, and a line that says what is left out.
const MIN_LINES: usize = 3;

#[derive(Args)]
pub struct Arguments {
    /// Only this compute
    #[arg(
        short,
        long,
        short_alias = 'c',
        alias = "compute",
        value_name = "COMPUTE"
    )]
    name: Option<String>,
    /// Print everything once, and exit
    #[arg(long)]
    once: bool,
}

pub async fn run(context: &Context, Arguments { name, once }: Arguments) -> Exit {
    let request = GetOverviewRequest {
        compute: name.unwrap_or_default(),
    };
    let read = async || {
        anyhow::Ok(
            context
                .connect()
                .await?
                .computes()
                .get_overview(request.clone())
                .await?
                .into_inner(),
        )
    };
    let mut overview = read().await?;
    if once || !(context.output.is_for_a_person() && io::stdout().is_terminal()) {
        let whole = |_: &Value| {
            [summary(&overview)]
                .into_iter()
                .chain(tables(&overview))
                .collect::<Vec<_>>()
                .join("\n\n")
        };
        return context.output.print(as_json(&overview), whole).and(DONE);
    }
    context.is_committed.set(true);
    // What is on the screen scrolls away, and is not overwritten.
    write!(
        io::stdout(),
        "{}",
        "\n".repeat(Term::stdout().size().0.into())
    )?;
    let mut heading = summary(&overview);
    loop {
        draw(&heading, tables(&overview))?;
        tokio::time::sleep(REFRESH).await;
        match read().await {
            Ok(current) => (heading, overview) = (summary(&current), current),
            Err(_) => {
                heading = style("The scheduler does not answer. This is what it last said.")
                    .red()
                    .to_string();
                context.look_again().await;
            }
        }
    }
}

fn as_json(overview: &Overview) -> Value {
    let compute = |it: &ComputeOverview| {
        json!({
            "name": it.name,
            "nodes": it.nodes.iter().map(json::node).collect::<Value>(),
            "queued_runs": it.queued_runs,
            "queue": it.queue.iter().map(queued).collect::<Value>(),
        })
    };
    let user = |it: &UserShare| json!({"name": it.name, "held": it.held, "recent": it.recent});
    json!({
        "computes": overview.computes.iter().map(compute).collect::<Value>(),
        "users": overview.users.iter().map(user).collect::<Value>(),
    })
}

fn queued(run: &QueuedRun) -> Value {
    let settings = json::queue_settings(run.queue_settings.unwrap_or_default());
    json!({"name": run.name, "owner": run.owner, "queue_settings": settings, "request": run.request, "reason": run.reason})
}

fn nodes(overview: &Overview) -> impl Iterator<Item = (&ComputeOverview, &Node)> {
    overview
        .computes
        .iter()
        .flat_map(|compute| compute.nodes.iter().map(move |node| (compute, node)))
}

/// Each GPU once, with a node that has its machine, and its number there.
fn gpus(overview: &Overview) -> Vec<(&Node, usize, &GpuState)> {
    let mut seen = BTreeMap::new();
    for (_, node) in nodes(overview).filter(|(_, node)| node.capacity.is_some_and(|it| it.gpus > 0))
    {
        for (number, gpu) in node.gpu_states.iter().enumerate() {
            let known = seen
                .entry((node.machine.as_ref().map(|it| &it.id), &gpu.uuid))
                .or_insert((node, number, gpu));
            known.0 = if node.host.is_empty() && !known.0.host.is_empty() {
                node
            } else {
                known.0
            };
        }
    }
    let mut all: Vec<_> = seen.into_values().collect();
    all.sort_by_key(|(node, number, _)| (&node.name, *number));
    all
}

fn summary(overview: &Overview) -> String {
    let (gpus, queued) = (
        gpus(overview),
        overview
            .computes
            .iter()
            .map(|it| it.queued_runs)
            .sum::<u64>(),
    );
    let (busy, count) = (
        nodes(overview)
            .filter(|(_, node)| !node.runs.is_empty())
            .count(),
        nodes(overview).count(),
    );
    let held = gpus.iter().filter(|(.., gpu)| !gpu.runs.is_empty()).count();
    let (nodes, gpus) = (
        text::counted(count, "node"),
        text::counted(gpus.len(), "GPU"),
    );
    format!(
        "{busy} of {nodes} busy, {held} of {gpus} given out, {} queued",
        text::counted(queued, "run")
    )
}

fn tables(overview: &Overview) -> Vec<String> {
    let of_node = |(compute, node): (&ComputeOverview, &Node)| {
        let used = node
            .usage
            .as_ref()
            .zip(node.machine.as_ref())
            .filter(|_| node.host.is_empty());
        json!({
            "node": node.name,
            "compute": compute.name,
            "state": node.state().name(),
            "cpus": used.map(|(used, all)| format!("{:.1} of {}", used.cpus, all.cpus)),
            "memory": used.map(|(used, all)| format!("{} of {}", text::bytes(used.memory), text::bytes(all.memory))),
            "runs": if node.runs.is_empty() { node.reason.clone() } else { text::some_of(&node.runs) },
        })
    };
    let of_gpu = |(node, number, state): (&Node, usize, &GpuState)| {
        let gpu = node
            .machine
            .iter()
            .flat_map(|it| &it.gpus)
            .find(|it| it.uuid == state.uuid);
        let usage = node
            .usage
            .iter()
            .flat_map(|it| &it.gpus)
            .find(|it| it.uuid == state.uuid);
        json!({
            "gpu": format!("{}:{number}", if node.host.is_empty() { &node.name } else { &node.host }),
            "model": gpu.map(|it| &it.model),
            "use": usage.map(|it| format!("{}%", it.utilization_percent)),
            "memory": usage.zip(gpu).map(|(used, all)| format!("{} of {}", text::bytes(used.memory), text::bytes(all.memory))),
            "power": usage.and_then(|it| it.power_watts).map(|watts| format!("{watts:.0} W")),
            "heat": usage.and_then(|it| it.temperature_celsius).map(|degrees| format!("{degrees} °C")),
            "runs": if state.withheld.is_empty() { text::some_of(&state.runs) } else { format!("withheld: it {}", state.withheld) },
        })
    };
    let of_run = |compute: &ComputeOverview, run: &QueuedRun| {
        let settings = run.queue_settings.unwrap_or_default();
        let priority = format!(
            "{}{}",
            settings.priority().name(),
            if settings.spot { ", spot" } else { "" }
        );
        json!({"queued": run.name, "compute": compute.name, "owner": run.owner, "priority": priority, "asks_for": run.request})
    };
    let of_user = |it: &UserShare| json!({"user": it.name, "holds": format!("{:.1}", it.held), "recent_mean": format!("{:.1}", it.recent)});
    let queue = overview
        .computes
        .iter()
        .flat_map(|compute| compute.queue.iter().map(move |run| of_run(compute, run)));
    let tables: [(Value, &[&str]); 4] = [
        (
            nodes(overview).map(of_node).collect(),
            &["node", "compute", "state", "cpus", "memory", "runs"],
        ),
        (
            gpus(overview).into_iter().map(of_gpu).collect(),
            &["gpu", "model", "use", "memory", "power", "heat", "runs"],
        ),
        (
            queue.collect(),
            &["queued", "compute", "owner", "priority", "asks_for"],
        ),
        (
            overview.users.iter().map(of_user).collect(),
            &["user", "holds", "recent_mean"],
        ),
    ];
    tables
        .iter()
        .filter(|(rows, _)| !rows[0].is_null())
        .map(|(rows, columns)| table::rows(rows, columns))
        .collect()
}

/// The longest tables are cut until all fit the screen.
fn draw(heading: &str, tables: Vec<String>) -> io::Result<()> {
    let (height, width) = Term::stdout().size();
    let needed = |most: usize| {
        1 + tables
            .iter()
            .map(|table| 1 + table.lines().count().min(most))
            .sum::<usize>()
    };
    let most = (MIN_LINES..height.into())
        .rev()
        .find(|most| needed(*most) < height.into())
        .unwrap_or(MIN_LINES);
    let mut lines = vec![heading.to_owned()];
    for table in &tables {
        let count = table.lines().count();
        let shown = if count > most { most - 1 } else { count };
        lines.extend(
            [""].into_iter()
                .chain(table.lines().take(shown))
                .map(String::from),
        );
        lines.extend(
            (count > shown)
                .then(|| format!("… and {} more lines; `--once` prints all", count - shown)),
        );
    }
    let lines = lines.iter().take(usize::from(height).saturating_sub(1));
    let screen: String = lines
        .map(|line| {
            format!(
                "{}\x1b[K\n",
                console::truncate_str(line, usize::from(width).saturating_sub(1), "…")
            )
        })
        .collect();
    write!(io::stdout(), "\x1b[H{screen}\x1b[J").and_then(|()| io::stdout().flush())
}
