//! `runyard run`: from a folder of files to results, in one command.

use std::path::{Path, PathBuf};

use clap::Args;
use console::style;
use runyard_proto::{
    ComputeSpec, Datastore, DatastoreType, Deployment, Endpoint, FileType, FollowRunRequest,
    GetDatastoreRequest, PutDatastoreRequest, PutWorkspaceRequest, Run, RunStatus,
    SubmitRunRequest,
};
use runyard_spec::{Definition, Document};
use runyard_text as text;
use serde_json::Value;
use tonic::Code;

use super::{
    Exit,
    compute::{attach::attach_missing, get_compute, instance, put_compute},
    endpoint::rollout,
    job::results,
};
use crate::{
    connect::Context,
    follow::{self, Display, LogTarget},
    load::{self, Overrides},
    output::{json, table},
    project, terminal,
};

const MAX_FILES_LISTED: usize = 30;

#[derive(Args)]
pub struct Arguments {
    /// YAML files of any kind, or folders with such files at their top
    #[arg(required_unless_present = "set", value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Resolve the environments afresh, as in `job create`
    #[arg(long)]
    rebuild: bool,
    #[command(flatten)]
    overrides: Overrides,
}

/// What is left to do once the documents' computes, assets and the like exist.
#[derive(Default)]
struct Pending {
    jobs: Vec<SubmitRunRequest>,
    endpoints: Vec<Endpoint>,
    deployments: Vec<Deployment>,
}

pub async fn run(context: &Context, arguments: Arguments) -> Exit {
    let Arguments {
        mut paths,
        rebuild,
        mut overrides,
    } = arguments;
    // `--set` takes several values, and so also the paths that follow it.
    let is_path = |value: &mut String| !value.contains('=') && Path::new(value).exists();
    paths.extend(overrides.set.extract_if(.., is_path).map(PathBuf::from));

    let documents = project::load(&paths, &overrides)?;
    let pending = apply(context, documents, rebuild).await?;
    let submitted = submit_all(context, pending.jobs).await?;

    let log_target = if context.output.is_for_a_person() {
        LogTarget::Stdout
    } else {
        LogTarget::Stderr
    };
    let display = Display::with_stages(log_target, submitted.len());
    let ended = follow_all(context, &submitted, &display).await?;
    print_results(context, &ended).await?;

    // Deployments come last, since they may serve what the jobs have trained.
    if ended.iter().all(|run| run.status() == RunStatus::Completed) {
        rollout::set_up(context, pending.endpoints, pending.deployments).await?;
    }
    Ok(follow::exit_code(&ended))
}

async fn apply(
    context: &Context,
    documents: Vec<Document>,
    rebuild: bool,
) -> anyhow::Result<Pending> {
    let mut pending = Pending::default();
    for document in documents {
        let document = load::complete(context, document).await?;
        match document.definition {
            Definition::Schedule(schedule) => {
                let schedule = super::schedule::put(context, *schedule).await?;
                terminal::step("Scheduled", schedule.name);
            }
            Definition::Compute(spec) => get_or_create_compute(context, *spec).await?,
            Definition::Instance(new) => instance::get_or_create(context, *new).await?,
            Definition::Endpoint(endpoint) => pending.endpoints.push(*endpoint),
            Definition::Deployment(deployment) => pending.deployments.push(*deployment),
            Definition::Asset(asset) => {
                let reply = load::create_asset(context, *asset).await?;
                let asset = reply.asset.unwrap_or_default();
                terminal::step(
                    if reply.created { "Registered" } else { "Found" },
                    format!("{} {}:{}", asset.kind().name(), asset.name, asset.version),
                );
            }
            Definition::Workspace(workspace) => {
                terminal::step(
                    "Created",
                    format!("workspace {}; `-w` selects it", workspace.name),
                );
                let request = PutWorkspaceRequest {
                    workspace: Some(workspace),
                };
                let mut workspaces = context.connect().await?.workspaces();
                workspaces.put_workspace(request).await?;
            }
            Definition::Datastore(datastore) => get_or_create_datastore(context, datastore).await?,
            Definition::CheckedOnly { .. } => unreachable!("it was refused as unsupported"),
            Definition::Job(job) => {
                let request = load::prepare(context, *job, &document.warnings).await?;
                pending.jobs.push(SubmitRunRequest { rebuild, ..request });
            }
        }
    }
    Ok(pending)
}

/// If any job would be refused, none is submitted.
async fn submit_all(
    context: &Context,
    requests: Vec<SubmitRunRequest>,
) -> anyhow::Result<Vec<Run>> {
    // The first needs no dry run, since nothing is submitted before it.
    for request in requests.iter().skip(1) {
        let dry_run = SubmitRunRequest {
            validate_only: true,
            ..request.clone()
        };
        context.connect().await?.runs().submit_run(dry_run).await?;
    }

    let mut submitted = Vec::new();
    for request in requests {
        let run = load::submit(context, request).await?;
        let title = title(&json::run(&run));
        terminal::step("Submitted", format!("{title} to {}", run.compute));
        submitted.push(run);
    }
    Ok(submitted)
}

async fn follow_all(
    context: &Context,
    runs: &[Run],
    display: &Display,
) -> anyhow::Result<Vec<Run>> {
    for run in runs {
        display.show_run(run);
    }
    let followers = runs.iter().map(|run| {
        let request = FollowRunRequest {
            name: run.name.clone(),
            ..FollowRunRequest::default()
        };
        follow::follow(context, request, display)
    });
    futures::future::try_join_all(followers).await
}

async fn print_results(context: &Context, runs: &[Run]) -> anyhow::Result<()> {
    let mut all = Vec::new();
    for run in runs {
        let read_metrics = async |_| results::metrics(context, &run.name, 0, false).await;
        let read_files = async |_| results::files(context, &run.name, 0).await;
        let mut shown = json::run(run);
        shown["metrics"] = context.retry(|| 0, read_metrics).await?;
        let files = context.retry(|| 0, read_files).await?;
        shown["files"] = files
            .iter()
            .filter(|file| file.r#type() != FileType::Folder)
            .map(json::file)
            .collect();
        all.push(shown);
    }
    context.output.print(all.into(), |all| {
        let summaries: Vec<_> = all
            .as_array()
            .into_iter()
            .flatten()
            .map(summarize)
            .collect();
        summaries.join("\n")
    })
}

/// Others may be using a compute that exists, so a job's folder does not change it.
async fn get_or_create_compute(context: &Context, spec: ComputeSpec) -> anyhow::Result<()> {
    let connection = context.connect().await?;
    let (verb, compute) = match get_compute(&connection, &spec.name).await {
        Err(status) if status.code() == Code::NotFound => {
            ("Created", put_compute(&connection, spec.clone()).await?)
        }
        found => ("Found", found?),
    };
    let actual = compute.spec.unwrap_or_default();
    let described = if actual.is_attached() {
        format!("attached compute {}", actual.name)
    } else {
        format!(
            "cluster {}, of {} to {}",
            actual.name,
            actual.min_instances,
            text::counted(actual.max_instances, "node")
        )
    };
    terminal::step(verb, described);
    attach_missing(&connection, spec.hosts.clone(), &actual).await?;

    let policy = |spec: &ComputeSpec| {
        (
            spec.size.to_lowercase(),
            spec.min_instances,
            spec.max_instances,
            spec.idle_seconds_before_scale_down,
        )
    };
    if policy(&actual) != policy(&spec) {
        terminal::warn(format!(
            "{} differs from its file, and stays as it is; `runyard compute update -f FILE` changes it",
            spec.name
        ));
    }
    Ok(())
}

/// A file in a repository usually has no credentials, and must not take away those that are stored.
async fn get_or_create_datastore(context: &Context, datastore: Datastore) -> anyhow::Result<()> {
    let mut workspaces = context.connect().await?.workspaces();
    let workspace = context.workspace.clone();
    let name = datastore.name.clone();
    let request = GetDatastoreRequest {
        workspace: workspace.clone(),
        name: name.clone(),
    };
    let found = match workspaces.get_datastore(request).await {
        Err(status) if status.code() == Code::NotFound => None,
        found => Some(found?.into_inner()).filter(|found| found.r#type() != DatastoreType::BuiltIn),
    };
    terminal::step(
        if found.is_some() { "Found" } else { "Created" },
        format!("datastore {name}"),
    );
    match found {
        None => {
            let request = PutDatastoreRequest {
                workspace,
                datastore: Some(datastore),
            };
            workspaces.put_datastore(request).await?;
        }
        Some(found) if found.location == datastore.location => {}
        Some(_) => terminal::warn(format!(
            "{name} differs from its file, and stays as it is; `runyard datastore create -f FILE` changes it"
        )),
    }
    Ok(())
}

/// The run's name, and what its file calls it.
fn title(run: &Value) -> String {
    let name = run["name"].as_str().unwrap_or_default();
    let display_name = run["display_name"].as_str().unwrap_or_default();
    if name == display_name {
        name.into()
    } else {
        format!("{name} ({})", text::printable(display_name))
    }
}

fn summarize(run: &Value) -> String {
    let name = run["name"].as_str().unwrap_or_default();
    let mut sections = vec![format!(
        "\n{} {}",
        style(title(run)).bold(),
        run["status"].as_str().unwrap_or_default()
    )];
    if run["metrics"]
        .as_object()
        .is_some_and(|metrics| !metrics.is_empty())
    {
        sections.push(table::metrics(&run["metrics"]));
    }
    let files = run["files"].as_array().map_or(&[][..], Vec::as_slice);
    if !files.is_empty() {
        sections.push(table::files(
            &files.iter().take(MAX_FILES_LISTED).cloned().collect(),
        ));
        let more = files.len().saturating_sub(MAX_FILES_LISTED);
        if more > 0 {
            sections.push(format!("… and {more} more: runyard job files -n {name}"));
        }
        if files.len() > 1 {
            sections.push(format!("To get them: runyard job download --all -n {name}"));
        }
    }
    sections.join("\n\n")
}
