//! `runyard run`: from a folder of files to results, in one command.

use std::path::{Path, PathBuf};

use clap::Args;
use console::style;
use runyard_proto::{
    ComputeSpec, Datastore, DatastoreType, FileType, FollowRunRequest, GetComputeRequest,
    GetDatastoreRequest, PutComputeRequest, PutDatastoreRequest, PutWorkspaceRequest, Run,
    RunStatus, SubmitRunRequest, text,
};
use runyard_spec::Definition;
use serde_json::Value;
use tonic::Code;

use super::{Exit, compute::instance, endpoint::rollout, job::results};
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

pub async fn run(
    context: &Context,
    Arguments {
        mut paths,
        rebuild,
        mut overrides,
    }: Arguments,
) -> Exit {
    // `--set` takes several values, and so also the paths that follow it.
    paths.extend(
        overrides
            .set
            .extract_if(.., |value| {
                !value.contains('=') && Path::new(value).exists()
            })
            .map(PathBuf::from),
    );
    let (mut requests, mut endpoints, mut deployments) = (Vec::new(), Vec::new(), Vec::new());
    for document in project::load(&paths, &overrides)? {
        let document = load::complete(context, document).await?;
        match document.definition {
            Definition::Schedule(schedule) => terminal::step(
                "Scheduled",
                super::schedule::put(context, *schedule).await?.name,
            ),
            Definition::Compute(spec) => get_or_create_compute(context, *spec).await?,
            Definition::Instance(new) => instance::get_or_create(context, *new).await?,
            Definition::Endpoint(endpoint) => endpoints.push(*endpoint),
            Definition::Deployment(deployment) => deployments.push(*deployment),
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
                context
                    .connect()
                    .await?
                    .workspaces()
                    .put_workspace(PutWorkspaceRequest {
                        workspace: Some(workspace),
                    })
                    .await?;
            }
            Definition::Datastore(datastore) => get_or_create_datastore(context, datastore).await?,
            Definition::CheckedOnly { .. } => unreachable!("it was refused as unsupported"),
            Definition::Job(job) => {
                requests.push(SubmitRunRequest {
                    rebuild,
                    ..load::prepare(context, *job, &document.warnings).await?
                });
            }
        }
    }
    // If one would be refused, none is submitted. The first needs no trial, since nothing comes before it.
    for request in requests.iter().skip(1) {
        context
            .connect()
            .await?
            .runs()
            .submit_run(SubmitRunRequest {
                validate_only: true,
                ..request.clone()
            })
            .await?;
    }
    let mut submitted = Vec::new();
    for request in requests {
        let run = load::submit(context, request).await?;
        terminal::step(
            "Submitted",
            format!("{} to {}", title(&json::run(&run)), run.compute),
        );
        submitted.push(run);
    }
    let display = Display::with_stages(
        if context.output.is_for_a_person() {
            LogTarget::Stdout
        } else {
            LogTarget::Stderr
        },
        submitted.len(),
    );
    submitted.iter().for_each(|run| display.show_run(run));
    let request = |run: &Run| FollowRunRequest {
        name: run.name.clone(),
        ..FollowRunRequest::default()
    };
    let ended = futures::future::try_join_all(
        submitted
            .iter()
            .map(|run| follow::follow(context, request(run), &display)),
    )
    .await?;

    let mut all = Vec::new();
    for run in &ended {
        let mut shown = json::run(run);
        shown["metrics"] = context
            .retry(
                || 0,
                async |_| results::metrics(context, &run.name, 0, false).await,
            )
            .await?;
        let files = context
            .retry(|| 0, async |_| results::files(context, &run.name, 0).await)
            .await?;
        shown["files"] = files
            .iter()
            .filter(|file| file.r#type() != FileType::Folder)
            .map(json::file)
            .collect();
        all.push(shown);
    }
    context.output.print(all.into(), |all| {
        all.as_array()
            .into_iter()
            .flatten()
            .map(summarize)
            .collect::<Vec<_>>()
            .join("\n")
    })?;
    // They come last, since they may serve what the jobs have trained.
    if ended.iter().all(|run| run.status() == RunStatus::Completed) {
        rollout::set_up(context, endpoints, deployments).await?;
    }
    Ok(follow::exit_code(&ended))
}

/// Others may be using a compute that exists, so a job's folder does not change it.
async fn get_or_create_compute(context: &Context, spec: ComputeSpec) -> anyhow::Result<()> {
    let mut computes = context.connect().await?.computes();
    let (word, compute) = match computes
        .get_compute(GetComputeRequest {
            name: spec.name.clone(),
        })
        .await
    {
        Err(status) if status.code() == Code::NotFound => (
            "Created",
            computes
                .put_compute(PutComputeRequest {
                    compute: Some(spec.clone()),
                })
                .await?,
        ),
        found => ("Found", found?),
    };
    let actual = compute.into_inner().spec.unwrap_or_default();
    let described = match actual.is_attached() {
        true => format!("attached compute {}", actual.name),
        false => format!(
            "cluster {}, of {} to {}",
            actual.name,
            actual.min_instances,
            text::counted(actual.max_instances, "node")
        ),
    };
    terminal::step(word, described);
    super::compute::attach::attach_missing(&context.connect().await?, spec.hosts.clone(), &actual)
        .await?;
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
    let (mut workspaces, workspace, name) = (
        context.connect().await?.workspaces(),
        context.workspace.clone(),
        datastore.name.clone(),
    );
    let found = match workspaces
        .get_datastore(GetDatastoreRequest {
            workspace: workspace.clone(),
            name: name.clone(),
        })
        .await
    {
        Err(status) if status.code() == Code::NotFound => None,
        found => Some(found?.into_inner()).filter(|found| found.r#type() != DatastoreType::BuiltIn),
    };
    terminal::step(
        if found.is_some() { "Found" } else { "Created" },
        format!("datastore {name}"),
    );
    match found {
        None => drop(
            workspaces
                .put_datastore(PutDatastoreRequest {
                    workspace,
                    datastore: Some(datastore),
                })
                .await?,
        ),
        Some(found) if found.location == datastore.location => {}
        Some(_) => terminal::warn(format!(
            "{name} differs from its file, and stays as it is; `runyard datastore create -f FILE` changes it"
        )),
    }
    Ok(())
}

/// The run's name, and what its file calls it.
fn title(run: &Value) -> String {
    let [name, display_name] =
        ["name", "display_name"].map(|key| run[key].as_str().unwrap_or_default());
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
        sections
            .extend((more > 0).then(|| format!("… and {more} more: runyard job files -n {name}")));
        sections.extend(
            (files.len() > 1).then(|| format!("To get them: runyard job download --all -n {name}")),
        );
    }
    sections.join("\n\n")
}
