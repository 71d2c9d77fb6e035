//! `runyard job`.

pub(super) mod download;
pub(super) mod explain;
pub(super) mod job_list;
pub(super) mod results;
pub(super) mod watch;

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use runyard_proto::{
    ArchiveRunRequest, CancelRunRequest, DeleteRunRequest, FileType, FollowRunRequest,
    GetRunRequest, PreemptRunRequest, RerunRunRequest, Run, SubmitRunRequest,
};
use runyard_spec::{Definition, Kind};
use serde_json::Value;

use super::{DONE, Exit, app_proxy, ui};
use crate::{
    connect::Context,
    follow::{self, Display, LogTarget},
    load::{self, Overrides, Tags},
    output::{board, json, table},
    terminal,
};

const MAX_CHILDREN_SHOWN: usize = 50;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Submit a job, and print its run
    Create(Create),
    /// Check a job's file, and that the scheduler would take it. Nothing is submitted
    Validate {
        #[arg(short, long)]
        file: PathBuf,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Run a job again, with the code, data, asset versions, image and packages that it had
    Rerun(Rerun),
    /// Print a run, with what it used, and why it waits or how it ended
    Show(Shown),
    /// List runs, newest first
    List(job_list::Arguments),
    /// Follow a run's log, and exit by its status
    Stream(Named),
    /// Print a line of JSON whenever a run changes, until it ends: with its compute, its log's end and thinned metrics
    Watch(Named),
    /// Wait for a run to end, print it, and exit by its status
    Wait(Named),
    /// End a run and its children: TERM, a grace period, KILL
    Cancel(Named),
    /// Print why a run waits, node by node, and what would change that
    Explain(Named),
    /// Rehearse losing its node: TERM, a grace period, and a new attempt that starts with its outputs
    Preempt(Named),
    /// Open a shell beside a running command, or run one command there. It is also a ProxyCommand for ssh
    ConnectSsh {
        #[command(flatten)]
        node: app_proxy::NamedNode,
        #[command(flatten)]
        visit: crate::shell::Arguments,
    },
    /// Print links to a running job's `services`. Each signs in one browser, within ten minutes
    ShowServices(app_proxy::NamedNode),
    /// Hide a run from lists
    Archive(Named),
    /// Undo archiving
    Restore(Named),
    /// Delete a run that has ended, with its logs, metrics, files and children
    Delete {
        #[command(flatten)]
        run: Named,
        /// Accepted as in `az ml`. There is no prompt
        #[arg(short, long)]
        yes: bool,
    },
    /// Print the command's own output, byte for byte
    Logs(results::Logs),
    /// Print what a run has logged, or what it has used
    Metrics {
        #[command(flatten)]
        attempt: results::NamedAttempt,
        /// The node's samples of its CPU, memory, disk and GPU use
        #[arg(long)]
        system: bool,
    },
    /// List a run's files
    Files(results::NamedAttempt),
    /// Download a run's files
    Download(download::Arguments),
}

#[derive(Args)]
pub struct Named {
    /// The run's name
    #[arg(short, long)]
    pub name: String,
}

#[derive(Args)]
pub struct Shown {
    #[command(flatten)]
    run: Named,
    #[command(flatten)]
    web: Web,
}

#[derive(Args)]
struct Web {
    /// Open the run's page too
    #[arg(short = 'e', long)]
    web: bool,
}

#[derive(Args)]
pub struct Create {
    #[arg(short, long)]
    file: PathBuf,
    /// The run's name [default: the file's, or a generated one]
    #[arg(short, long)]
    name: Option<String>,
    #[command(flatten)]
    submit_flags: SubmitFlags,
    #[command(flatten)]
    overrides: Overrides,
    /// Accepted as in `az ml`. The file is checked all the same
    #[arg(long, hide = true)]
    skip_validation: bool,
}

#[derive(Args)]
struct SubmitFlags {
    /// Follow it, as `job stream` does
    #[arg(short, long)]
    stream: bool,
    /// Resolve its environment afresh: the newest packages and images that fit. Later runs get those too
    #[arg(long)]
    rebuild: bool,
    #[command(flatten)]
    web: Web,
}

#[derive(Args)]
pub struct Rerun {
    /// The earlier run's name
    #[arg(short, long)]
    name: String,
    /// [default: a generated one]
    #[arg(long, value_name = "NAME")]
    new_name: Option<String>,
    /// [default: the same]
    #[arg(short, long)]
    compute: Option<String>,
    #[command(flatten)]
    submit_flags: SubmitFlags,
}

pub async fn run(context: &Context, command: Command) -> Exit {
    match command {
        Command::Create(arguments) => return create(context, arguments).await,
        Command::Rerun(arguments) => return rerun(context, arguments).await,
        Command::Stream(Named { name }) => return stream(context, name, None).await,
        Command::Wait(Named { name }) => return wait(context, name).await,
        Command::ConnectSsh { node, visit } => {
            return crate::shell::run(context, node.place(context), visit).await;
        }
        Command::Validate { file, overrides } => validate(context, &file, &overrides).await?,
        Command::Show(Shown { run, web }) => show(context, run.name, web).await?,
        Command::List(arguments) => job_list::run(context, &arguments).await?,
        Command::Watch(Named { name }) => watch::run(context, name).await?,
        Command::Cancel(Named { name }) => cancel(context, name).await?,
        Command::Explain(Named { name }) => explain::run(context, name).await?,
        Command::Preempt(Named { name }) => preempt(context, name).await?,
        Command::ShowServices(node) => app_proxy::show_services(context, node).await?,
        Command::Archive(Named { name }) => archive(context, name, false).await?,
        Command::Restore(Named { name }) => archive(context, name, true).await?,
        Command::Delete { run, .. } => delete(context, run.name).await?,
        Command::Logs(arguments) => results::logs(context, arguments).await?,
        Command::Metrics { attempt, system } => {
            let metrics =
                results::metrics(context, &attempt.name, attempt.number(), system).await?;
            context.output.print(metrics, table::metrics)?;
        }
        Command::Files(attempt) => list_files(context, &attempt).await?,
        Command::Download(arguments) => download::run(context, arguments).await?,
    }
    DONE
}

async fn validate(context: &Context, file: &Path, overrides: &Overrides) -> anyhow::Result<()> {
    let mut request = prepare(context, file, None, overrides).await?;
    request.validate_only = true;
    context.connect().await?.runs().submit_run(request).await?;
    let shown = serde_json::json!({"result": "Succeeded"});
    context
        .output
        .print(shown, |_| format!("{} can be submitted.", file.display()))
}

async fn show(context: &Context, name: String, Web { web }: Web) -> anyhow::Result<()> {
    let request = GetRunRequest {
        workspace: context.workspace.clone(),
        name,
    };
    let mut runs = context.connect().await?.runs();
    let run = runs.get_run(request).await?.into_inner();
    if web {
        ui::show_run(context, &run.name).await;
    }
    print_run(context, &run)
}

async fn wait(context: &Context, name: String) -> Exit {
    let request = FollowRunRequest {
        name,
        skip_user_log: true,
        skip_system_log: true,
        skip_build_log: true,
        ..Default::default()
    };
    let run = follow::follow(context, request, &Display::log_alone()).await?;
    print_run(context, &run)?;
    Ok(follow::exit_code(&[run]))
}

async fn cancel(context: &Context, name: String) -> anyhow::Result<()> {
    let request = CancelRunRequest {
        workspace: context.workspace.clone(),
        name,
    };
    let run = context.connect().await?.runs().cancel_run(request).await?;
    print_run(context, run.get_ref())
}

async fn preempt(context: &Context, name: String) -> anyhow::Result<()> {
    let request = PreemptRunRequest {
        workspace: context.workspace.clone(),
        name,
    };
    let run = context.connect().await?.runs().preempt_run(request).await?;
    print_run(context, run.get_ref())
}

async fn archive(context: &Context, name: String, restore: bool) -> anyhow::Result<()> {
    let request = ArchiveRunRequest {
        workspace: context.workspace.clone(),
        name: name.clone(),
        restore,
    };
    context.connect().await?.runs().archive_run(request).await?;
    let verb = if restore { "Restored" } else { "Archived" };
    terminal::step(verb, format!("run {name}"));
    Ok(())
}

async fn delete(context: &Context, name: String) -> anyhow::Result<()> {
    let request = DeleteRunRequest {
        workspace: context.workspace.clone(),
        name: name.clone(),
    };
    context.connect().await?.runs().delete_run(request).await?;
    terminal::step("Deleted", format!("run {name}"));
    Ok(())
}

async fn list_files(context: &Context, attempt: &results::NamedAttempt) -> anyhow::Result<()> {
    let mut list = context.output.list(&["path", "size"]);
    let mut files = results::stream_files(context, &attempt.name, attempt.number()).await?;
    while let Some(file) = files.message().await? {
        if file.r#type() != FileType::Folder {
            list.push(json::file(&file))?;
        }
    }
    list.finish()
}

pub fn print_run(context: &Context, run: &Run) -> anyhow::Result<()> {
    context
        .output
        .print(json::run(run), |shown| run_as_text(run, shown.clone()))
}

fn run_as_text(run: &Run, mut shown: Value) -> String {
    if let Some(packages) = shown.pointer_mut("/used/packages")
        && !packages.is_null()
    {
        let count = |manager: &str| packages[manager].as_array().map_or(0, Vec::len);
        let summary = format!(
            "{} conda and {} pip (see -o yaml)",
            count("conda"),
            count("pip")
        );
        *packages = summary.into();
    }
    shown["id"] = Value::Null;
    shown["children"] = Value::Null;
    shown["timeline"] = time_spent(run).into();
    let attempts = shown["attempts"].take();

    let mut text = table::fields(&shown);
    if !run.attempts.is_empty() {
        let columns = [
            "number",
            "status",
            "nodes",
            "started_at",
            "exit_code",
            "build",
        ];
        text += "\n\nattempts\n";
        text += &table::rows(&attempts, &columns);
    }
    let children = board::lines(run, MAX_CHILDREN_SHOWN).join("\n");
    text + format!("\n\n{children}").trim_end()
}

/// As in "queue 2 s, image 1 min, script 3 h".
fn time_spent(run: &Run) -> Option<String> {
    let stages = run.timeline.iter().filter_map(|stage| {
        let end = if stage.ended_at == 0 {
            runyard_proto::unix_millis()
        } else {
            stage.ended_at
        };
        let seconds = u64::try_from((end - stage.began_at) / 1000)
            .ok()
            .filter(|seconds| *seconds > 0)?;
        Some(format!(
            "{} {}",
            json::stage_name(stage),
            runyard_text::seconds(seconds)
        ))
    });
    let text = stages.collect::<Vec<_>>().join(", ");
    (!text.is_empty()).then_some(text)
}

async fn prepare(
    context: &Context,
    file: &Path,
    name: Option<String>,
    overrides: &Overrides,
) -> anyhow::Result<SubmitRunRequest> {
    let document = overrides.load(
        Some(file),
        &[("--name", "name", name)],
        &Tags::default(),
        Kind::Job,
    )?;
    let document = load::complete(context, document).await?;
    let Definition::Job(job) = document.definition else {
        unreachable!("it was validated as a job")
    };
    load::prepare(context, *job, &document.warnings).await
}

async fn create(context: &Context, arguments: Create) -> Exit {
    let mut request = prepare(
        context,
        &arguments.file,
        arguments.name,
        &arguments.overrides,
    )
    .await?;
    request.rebuild = arguments.submit_flags.rebuild;
    let run = load::submit(context, request).await?;
    show_submitted(context, run, &arguments.submit_flags).await
}

async fn rerun(context: &Context, arguments: Rerun) -> Exit {
    let Rerun {
        name,
        new_name,
        compute,
        submit_flags,
    } = arguments;
    let request = RerunRunRequest {
        workspace: context.workspace.clone(),
        name,
        new_name: new_name.unwrap_or_default(),
        idempotency_key: load::idempotency_key(),
        rebuild: submit_flags.rebuild,
        compute: compute
            .unwrap_or_default()
            .trim_start_matches("azureml:")
            .into(),
    };
    context.is_committed.set(true);
    let submit = async |connection: runyard_client::Connection| {
        Ok(connection.runs().rerun_run(request.clone()).await?)
    };
    let run = context.retry(|| 0, submit).await?.into_inner();
    show_submitted(context, run, &submit_flags).await
}

async fn show_submitted(context: &Context, run: Run, submit_flags: &SubmitFlags) -> Exit {
    if submit_flags.web.web {
        ui::show_run(context, &run.name).await;
    }
    if submit_flags.stream {
        terminal::step("Submitted", format!("{} to {}", run.name, run.compute));
        return stream(context, run.name.clone(), Some(run)).await;
    }
    print_run(context, &run).and(DONE)
}

pub async fn stream(context: &Context, name: String, as_submitted: Option<Run>) -> Exit {
    let display = Display::with_stages(LogTarget::Stdout, 1);
    if let Some(run) = &as_submitted {
        display.show_run(run);
    }
    let request = FollowRunRequest {
        name,
        ..FollowRunRequest::default()
    };
    let run = follow::follow(context, request, &display).await?;
    Ok(follow::exit_code(&[run]))
}
