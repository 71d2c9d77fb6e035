//! `runyard job list`.

use clap::{Args, ValueEnum};
use runyard_proto::{ListRunsRequest, RunType};

use crate::{connect::Context, output::json};

#[derive(Args)]
pub struct Arguments {
    /// [default: jobs of every type]
    #[arg(long = "type", value_enum)]
    run_type: Option<ListedType>,
    #[arg(short = 'r', long, default_value_t = 50)]
    max_results: u32,
    #[arg(
        long,
        num_args = 0..=1,
        default_value = "false",
        default_missing_value = "true",
        value_name = "BOOLEAN",
        hide_default_value = true,
        value_parser = clap::builder::BoolishValueParser::new()
    )]
    all_results: bool,
    /// This run's trials or steps, and the runs that its script has nested in it
    #[arg(short, long, value_name = "NAME")]
    parent_job_name: Option<String>,
    #[arg(long)]
    include_archived: bool,
    #[arg(long)]
    archived_only: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ListedType {
    Command,
    Sweep,
    Pipeline,
    Automl,
    Parallel,
    Spark,
    Build,
    /// A deployment's replica, or an instance's own run
    Service,
    /// Made by an MLflow client
    Mlflow,
}

pub async fn run(context: &Context, arguments: &Arguments) -> anyhow::Result<()> {
    let run_type = match arguments.run_type {
        None => RunType::Unspecified,
        Some(ListedType::Command) => RunType::Command,
        Some(ListedType::Sweep) => RunType::Sweep,
        Some(ListedType::Pipeline) => RunType::Pipeline,
        Some(ListedType::Automl) => RunType::Automl,
        Some(ListedType::Parallel) => RunType::Parallel,
        Some(ListedType::Spark) => RunType::Spark,
        Some(ListedType::Service) => RunType::Service,
        Some(ListedType::Build) => RunType::Build,
        Some(ListedType::Mlflow) => RunType::Mlflow,
    };
    let wanted = if arguments.all_results {
        u32::MAX
    } else {
        arguments.max_results
    };
    let mut list = context.output.list(&[
        "name",
        "type",
        "status",
        "display_name",
        "compute",
        "created_at",
    ]);
    let mut count = 0;
    let mut page_token = String::new();
    while count < wanted {
        let request = ListRunsRequest {
            workspace: context.workspace.clone(),
            r#type: run_type.into(),
            page_size: wanted - count,
            page_token,
            parent: arguments.parent_job_name.clone().unwrap_or_default(),
            include_archived: arguments.include_archived || arguments.archived_only,
        };
        let mut page = context
            .connect()
            .await?
            .runs()
            .list_runs(request)
            .await?
            .into_inner();
        page.runs
            .retain(|run| run.archived || !arguments.archived_only);
        for run in &page.runs {
            list.push(json::run(run))?;
        }
        count += page.runs.len() as u32;
        page_token = page.next_page_token;
        if page_token.is_empty() {
            break;
        }
    }
    list.finish()
}
