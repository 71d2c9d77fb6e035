//! Making a batch endpoint's runs, and listing them.

use std::path::PathBuf;

use clap::Args;
use runyard_proto::{
    DEPLOYMENT_PROPERTY, ENDPOINT_PROPERTY, InvokeBatchRequest, ListRunsRequest, Run,
};
use runyard_spec::{Definition, Kind};
use serde_json::{Value, json};

use crate::{
    commands::{DONE, Exit, endpoint, job},
    connect::Context,
    error::bad_input,
    load::{self, Overrides, Tags},
    output,
};

const MAX_LISTED: usize = 50;

#[derive(Args)]
pub struct Arguments {
    /// The endpoint's name
    #[arg(short, long)]
    name: String,
    /// [default: the endpoint's]
    #[arg(short, long, alias = "deployment")]
    deployment_name: Option<String>,
    /// A local folder or file, a URI, or azureml:NAME:VERSION
    #[arg(long)]
    input: Option<String>,
    /// uri_folder or uri_file
    #[arg(long, requires = "input")]
    input_type: Option<String>,
    /// YAML with `inputs` and `outputs`, as a job has them
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Where the output `score` goes: a path in a datastore, or a bucket's URL
    #[arg(long)]
    output_path: Option<String>,
    #[arg(long)]
    output_file_name: Option<String>,
    #[arg(short = 'c', long, value_name = "COUNT")]
    instance_count: Option<u32>,
    #[arg(short, long, value_name = "FILES")]
    mini_batch_size: Option<u64>,
    #[arg(long)]
    job_name: Option<String>,
    /// [default: the endpoint's name]
    #[arg(long)]
    experiment_name: Option<String>,
    /// Follow it, as `job stream` does
    #[arg(short, long)]
    stream: bool,
    #[command(flatten)]
    overrides: Overrides,
}

pub async fn run(context: &Context, mut arguments: Arguments) -> Exit {
    // Azure's own examples give it so.
    let file_name = arguments
        .overrides
        .set
        .extract_if(.., |it| it.starts_with("output_file_name="))
        .last();
    let file_name = file_name.and_then(|assignment| Some(assignment.split_once('=')?.1.to_owned()));
    let is_local = |input: &String| !input.starts_with("azureml:") && !input.contains(":/");
    let input = match arguments.input.clone() {
        Some(path) if is_local(&path) => load::path_flag(Some(&path.into()))?,
        other => other,
    };
    // They are read as those of a job that does nothing.
    let flags = [
        ("", "command", Some("true".into())),
        ("", "environment", Some("host".into())),
        ("--input", "inputs.data.path", input),
        ("--input-type", "inputs.data.type", arguments.input_type),
        ("--output-path", "outputs.score.path", arguments.output_path),
    ];
    let mut document = arguments.overrides.read(
        &Value::Null,
        arguments.file.as_deref(),
        &flags,
        &Tags::default(),
        Kind::Job,
    )?;
    document
        .warnings
        .retain(|warning| !warning.message.contains("the command"));
    // The deployment says which inputs and outputs there are.
    document
        .unsupported
        .retain(|error| !error.message.starts_with("the job has no "));
    load::accept(&document)?;
    let Definition::Job(mut job) = document.definition else {
        unreachable!("it was validated as a job")
    };
    endpoint::get(context, &arguments.name, true).await?;
    load::upload(&context.connect().await?, job.contents_mut()).await?;
    let no_ports = || {
        bad_input(
            "the file is not one of inputs and outputs",
            "remove its `type`",
        )
    };
    let command = job.command().ok_or_else(no_ports)?.clone();
    let request = InvokeBatchRequest {
        workspace: context.workspace.clone(),
        name: arguments.name,
        deployment: arguments.deployment_name.unwrap_or_default(),
        inputs: command.inputs,
        output_paths: command
            .outputs
            .into_iter()
            .map(|(name, it)| (name, it.path))
            .filter(|it| !it.1.is_empty())
            .collect(),
        job_name: arguments.job_name.unwrap_or(job.name),
        experiment_name: arguments.experiment_name.unwrap_or(job.experiment_name),
        instance_count: arguments.instance_count,
        mini_batch_size: arguments.mini_batch_size,
        output_file_name: arguments.output_file_name.or(file_name),
        environment_variables: command.environment_variables,
        idempotency_key: load::idempotency_key(),
    };
    context.is_committed.set(true);
    let invoke = async |connection: runyard_client::Connection| {
        Ok(connection.endpoints().invoke_batch(request.clone()).await?)
    };
    let run = context.retry(|| 0, invoke).await?.into_inner();
    if arguments.stream {
        crate::terminal::step("Submitted", format!("{} to {}", run.name, run.compute));
        return job::stream(context, run.name.clone(), Some(run)).await;
    }
    job::print_run(context, &run).and(DONE)
}

pub async fn list_jobs(context: &Context, of: &str, deployment: Option<&str>) -> Exit {
    let created_at = endpoint::get(context, of, true).await?.created_at;
    let has = |run: &Run, key, name| {
        run.job
            .as_ref()
            .and_then(|job| job.properties.get(key))
            .is_some_and(|it| it == name)
    };
    let is_meant = |run: &&Run| {
        has(run, ENDPOINT_PROPERTY, of)
            && deployment.is_none_or(|it| has(run, DEPLOYMENT_PROPERTY, it))
    };
    let (mut found, mut page_token) = (Vec::new(), String::new());
    loop {
        let request = ListRunsRequest {
            workspace: context.workspace.clone(),
            page_size: 500,
            page_token,
            ..<_>::default()
        };
        let page = context
            .connect()
            .await?
            .runs()
            .list_runs(request)
            .await?
            .into_inner();
        found.extend(page.runs.iter().filter(is_meant).map(output::json::run));
        page_token = page.next_page_token;
        if page_token.is_empty()
            || found.len() >= MAX_LISTED
            || page
                .runs
                .last()
                .is_some_and(|it| it.created_at < created_at)
        {
            break;
        }
    }
    found.truncate(MAX_LISTED);
    let columns = ["name", "status", "display_name", "created_at"];
    context
        .output
        .print(json!(found), |all| output::table::rows(all, &columns))
        .and(DONE)
}
