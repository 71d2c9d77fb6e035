//! `runyard run`: from a folder of files to results, in one command.

use std::path::{Path, PathBuf};

use clap::Args;
use console::style;
use runyard_proto::{ComputeSpec, FollowRunRequest, GetComputeRequest, PutComputeRequest, Run, SubmitRunRequest, text};
use runyard_spec::Definition;
use serde_json::Value;
use tonic::Code;

use super::{Exit, results};
use crate::{
    connect::Context,
    documents::{self, Overrides},
    follow::{self, Display, LogTarget},
    output::{json, table},
    project, terminal,
};

const MOST_FILES_LISTED: usize = 30;

#[derive(Args)]
pub struct Arguments {
    /// YAML files of any kind, or folders with such files at their top
    #[arg(required_unless_present = "set", value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

pub async fn run(context: &Context, Arguments { mut paths, mut overrides }: Arguments) -> Exit {
    // `--set` takes several values, and so also the paths that follow it.
    paths.extend(
        overrides.set.extract_if(.., |value| !value.contains('=') && Path::new(value).exists()).map(PathBuf::from),
    );
    let mut requests = Vec::new();
    for document in project::load(&paths, &overrides)? {
        match document.definition {
            Definition::Compute(spec) => get_or_create_compute(context, spec).await?,
            Definition::Asset(asset) => {
                let reply = documents::create_asset(context, *asset).await?;
                let asset = reply.asset.unwrap_or_default();
                terminal::step(
                    if reply.created { "Registered" } else { "Found" },
                    format!("{} {}:{}", asset.kind().name(), asset.name, asset.version),
                );
            }
            Definition::Job(job) => requests.push(documents::prepare(context, *job, &document.warnings).await?),
        }
    }
    // If one would be refused, none is submitted. The first needs no trial, since nothing comes before it.
    for request in requests.iter().skip(1) {
        context.connect().await?.runs().submit_run(SubmitRunRequest { validate_only: true, ..request.clone() }).await?;
    }
    let mut submitted = Vec::new();
    for request in requests {
        let run = documents::submit(context, request).await?;
        terminal::step("Submitted", format!("{} to {}", title(&json::run(&run)), run.compute));
        submitted.push(run);
    }
    let display = Display::with_stages(
        if context.output.is_for_a_person() { LogTarget::Stdout } else { LogTarget::Stderr },
        submitted.len(),
    );
    submitted.iter().for_each(|run| display.show_run(run));
    let request = |run: &Run| FollowRunRequest { name: run.name.clone(), ..FollowRunRequest::default() };
    let ended =
        futures::future::try_join_all(submitted.iter().map(|run| follow::follow(context, request(run), &display)))
            .await?;

    let mut all = Vec::new();
    for run in &ended {
        let mut shown = json::run(run);
        shown["metrics"] = results::metrics(context, &run.name, 0, false).await?;
        shown["files"] = results::files(context, &run.name, 0).await?.iter().map(json::file).collect();
        all.push(shown);
    }
    context
        .output
        .print(all.into(), |all| all.as_array().into_iter().flatten().map(summarize).collect::<Vec<_>>().join("\n"))?;
    Ok(follow::exit_code(&ended))
}

/// Others may be using a compute that exists, so a job's folder does not change it.
async fn get_or_create_compute(context: &Context, spec: ComputeSpec) -> anyhow::Result<()> {
    let mut computes = context.connect().await?.computes();
    let (word, compute) = match computes.get_compute(GetComputeRequest { name: spec.name.clone() }).await {
        Err(status) if status.code() == Code::NotFound => {
            ("Created", computes.put_compute(PutComputeRequest { compute: Some(spec.clone()) }).await?)
        }
        found => ("Found", found?),
    };
    let actual = compute.into_inner().spec.unwrap_or_default();
    terminal::step(
        word,
        format!(
            "cluster {}, of {} to {}",
            actual.name,
            actual.min_instances,
            text::counted(actual.max_instances, "node")
        ),
    );
    let policy = |spec: &ComputeSpec| {
        (spec.size.to_lowercase(), spec.min_instances, spec.max_instances, spec.idle_seconds_before_scale_down)
    };
    if policy(&actual) != policy(&spec) {
        terminal::warn(format!(
            "{} differs from its file, and stays as it is; `runyard compute update -f FILE` changes it",
            spec.name
        ));
    }
    Ok(())
}

/// The run's name, and what its file calls it.
fn title(run: &Value) -> String {
    let [name, display_name] = ["name", "display_name"].map(|key| run[key].as_str().unwrap_or_default());
    if name == display_name { name.into() } else { format!("{name} ({})", text::printable(display_name)) }
}

fn summarize(run: &Value) -> String {
    let name = run["name"].as_str().unwrap_or_default();
    let mut sections = vec![format!("\n{} {}", style(title(run)).bold(), run["status"].as_str().unwrap_or_default())];
    if run["metrics"].as_object().is_some_and(|metrics| !metrics.is_empty()) {
        sections.push(table::metrics(&run["metrics"]));
    }
    let files = run["files"].as_array().map_or(&[][..], Vec::as_slice);
    if !files.is_empty() {
        sections.push(table::files(&files.iter().take(MOST_FILES_LISTED).cloned().collect()));
        let more = files.len().saturating_sub(MOST_FILES_LISTED);
        sections.extend((more > 0).then(|| format!("… and {more} more: runyard job files -n {name}")));
        sections.extend((files.len() > 1).then(|| format!("To get them: runyard job download --all -n {name}")));
    }
    sections.join("\n\n")
}
