//! `runyard job`.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use runyard_proto::{CancelRunRequest, FollowRunRequest, GetRunRequest, ListRunsRequest, Run, RunType};
use runyard_spec::{Definition, Kind};

use super::{DONE, Exit, download, results};
use crate::{
    connect::Context,
    documents::{self, Overrides},
    follow::{self, Display, LogTarget},
    output::{json, table},
    terminal,
};

#[derive(Subcommand)]
pub enum Command {
    /// Submit a job, and print its run
    Create(Create),
    /// Print a run, with why it waits or how it ended
    Show(Named),
    /// List runs, newest first
    List(List),
    /// Follow a run's log, and exit by its status
    Stream(Named),
    /// Wait for a run to end, print it, and exit by its status
    Wait(Named),
    /// End a run: TERM, a grace period, KILL
    Cancel(Named),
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
pub struct Create {
    #[arg(short, long)]
    file: PathBuf,
    /// The run's name [default: the file's, or a generated one]
    #[arg(short, long)]
    name: Option<String>,
    /// Follow it, as `job stream` does
    #[arg(short, long)]
    stream: bool,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(Args)]
pub struct List {
    #[arg(long = "type", value_enum, default_value = "command")]
    run_type: ListedType,
    #[arg(short = 'r', long, default_value_t = 50)]
    max_results: u32,
    #[arg(long, num_args = 0..=1, default_value = "false", default_missing_value = "true", value_name = "BOOLEAN", hide_default_value = true)]
    all_results: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ListedType {
    Command,
    Build,
}

pub async fn run(context: &Context, command: Command) -> Exit {
    let workspace = context.workspace.clone();
    match command {
        Command::Create(arguments) => return create(context, arguments).await,
        Command::Stream(Named { name }) => return stream(context, name, None).await,
        Command::Show(Named { name }) => {
            print_run(
                context,
                context.connect().await?.runs().get_run(GetRunRequest { workspace, name }).await?.get_ref(),
            )?;
        }
        Command::Cancel(Named { name }) => {
            print_run(
                context,
                context.connect().await?.runs().cancel_run(CancelRunRequest { workspace, name }).await?.get_ref(),
            )?;
        }
        Command::Wait(Named { name }) => {
            let request = FollowRunRequest {
                name,
                skip_user_log: true,
                skip_system_log: true,
                skip_build_log: true,
                ..<_>::default()
            };
            let run = follow::follow(context, request, &Display::log_alone()).await?;
            print_run(context, &run)?;
            return Ok(follow::exit_code(&[run]));
        }
        Command::List(arguments) => list(context, &arguments).await?,
        Command::Logs(arguments) => results::logs(context, arguments).await?,
        Command::Metrics { attempt, system } => {
            context
                .output
                .print(results::metrics(context, &attempt.name, attempt.number(), system).await?, table::metrics)?;
        }
        Command::Files(attempt) => {
            let files = results::files(context, &attempt.name, attempt.number()).await?;
            context.output.print(files.iter().map(json::file).collect(), table::files)?;
        }
        Command::Download(arguments) => download::run(context, arguments).await?,
    }
    DONE
}

fn print_run(context: &Context, run: &Run) -> anyhow::Result<()> {
    context.output.print(json::run(run), |shown| {
        let mut shown = shown.clone();
        let attempts = shown["attempts"].take();
        let attempts = (!run.attempts.is_empty())
            .then(|| table::rows(&attempts, &["number", "status", "nodes", "started_at", "exit_code", "build"]));
        [table::fields(&shown)].into_iter().chain(attempts).collect::<Vec<_>>().join("\n\nattempts\n")
    })
}

async fn create(context: &Context, arguments: Create) -> Exit {
    let document = arguments.overrides.load(Some(&arguments.file), &[("--name", "name", arguments.name)], Kind::Job)?;
    let Definition::Job(job) = document.definition else { unreachable!("it was validated as a job") };
    let run = documents::submit(context, documents::prepare(context, *job, &document.warnings).await?).await?;
    if arguments.stream {
        terminal::step("Submitted", format!("{} to {}", run.name, run.compute));
        return stream(context, run.name.clone(), Some(run)).await;
    }
    print_run(context, &run)?;
    DONE
}

async fn stream(context: &Context, name: String, as_submitted: Option<Run>) -> Exit {
    let display = Display::with_stages(LogTarget::Stdout, 1);
    as_submitted.iter().for_each(|run| display.show_run(run));
    let run = follow::follow(context, FollowRunRequest { name, ..FollowRunRequest::default() }, &display).await?;
    Ok(follow::exit_code(&[run]))
}

async fn list(context: &Context, arguments: &List) -> anyhow::Result<()> {
    let run_type = if arguments.run_type == ListedType::Build { RunType::Build } else { RunType::Command };
    let wanted = if arguments.all_results { u32::MAX } else { arguments.max_results };
    let (mut runs, mut page_token) = (Vec::new(), String::new());
    while let page_size @ 1.. = wanted - runs.len() as u32 {
        let request =
            ListRunsRequest { workspace: context.workspace.clone(), r#type: run_type.into(), page_size, page_token };
        let page = context.connect().await?.runs().list_runs(request).await?.into_inner();
        runs.extend(page.runs.iter().map(json::run));
        page_token = page.next_page_token;
        if page_token.is_empty() {
            break;
        }
    }
    context
        .output
        .print(runs.into(), |runs| table::rows(runs, &["name", "status", "display_name", "compute", "created_at"]))
}
