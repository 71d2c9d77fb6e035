//! Making a batch endpoint's runs, and listing them.

use std::path::PathBuf;

use clap::Args;
use runyard_proto::{
    DEPLOYMENT_PROPERTY, ENDPOINT_PROPERTY, InvokeBatchRequest, JobSpec, ListRunsRequest, Run,
};
use runyard_spec::{Definition, DiagnosticKind, Kind};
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

/// Removes `--set output_file_name=NAME`, which is how Azure's own examples give the name.
fn take_output_file_name(overrides: &mut Overrides) -> Option<String> {
    let assignment = overrides
        .set
        .extract_if(.., |assignment| assignment.starts_with("output_file_name="))
        .last()?;
    let (_, name) = assignment.split_once('=')?;
    Some(name.to_owned())
}

/// Reads the inputs and outputs as those of a job that does nothing.
fn read_job(arguments: &Arguments) -> anyhow::Result<JobSpec> {
    let is_local = |input: &String| !input.starts_with("azureml:") && !input.contains(":/");
    let input = match arguments.input.clone() {
        Some(path) if is_local(&path) => load::path_flag(Some(&path.into()))?,
        other => other,
    };
    let flags = [
        ("", "command", Some("true".into())),
        ("", "environment", Some("host".into())),
        ("--input", "inputs.data.path", input),
        (
            "--input-type",
            "inputs.data.type",
            arguments.input_type.clone(),
        ),
        (
            "--output-path",
            "outputs.score.path",
            arguments.output_path.clone(),
        ),
    ];
    let mut document = arguments.overrides.read(
        &Value::Null,
        arguments.file.as_deref(),
        &flags,
        &Tags::default(),
        Kind::Job,
    )?;

    // The deployment says which inputs and outputs there are.
    document
        .unsupported
        .retain(|error| error.kind != DiagnosticKind::UnknownPort);
    load::accept(&document)?;
    let Definition::Job(job) = document.definition else {
        unreachable!("it was validated as a job")
    };
    Ok(*job)
}

pub async fn run(context: &Context, mut arguments: Arguments) -> Exit {
    let file_name = take_output_file_name(&mut arguments.overrides);
    let mut job = read_job(&arguments)?;
    endpoint::get(context, &arguments.name, true).await?;
    load::upload(&context.connect().await?, job.contents_mut()).await?;

    let Some(command) = job.command().cloned() else {
        return Err(bad_input(
            "the file is not one of inputs and outputs",
            "remove its `type`",
        ));
    };
    let request = InvokeBatchRequest {
        workspace: context.workspace.clone(),
        name: arguments.name,
        deployment: arguments.deployment_name.unwrap_or_default(),
        inputs: command.inputs,
        output_paths: command
            .outputs
            .into_iter()
            .filter(|(_, output)| !output.path.is_empty())
            .map(|(name, output)| (name, output.path))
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

pub async fn list_jobs(context: &Context, endpoint_name: &str, deployment: Option<&str>) -> Exit {
    let created_at = endpoint::get(context, endpoint_name, true)
        .await?
        .created_at;
    let has_property = |run: &Run, key, name| {
        run.job
            .as_ref()
            .and_then(|job| job.properties.get(key))
            .is_some_and(|value| value == name)
    };
    let is_wanted = |run: &&Run| {
        has_property(run, ENDPOINT_PROPERTY, endpoint_name)
            && deployment.is_none_or(|name| has_property(run, DEPLOYMENT_PROPERTY, name))
    };
    let mut found = Vec::new();
    let mut page_token = String::new();
    loop {
        let request = ListRunsRequest {
            workspace: context.workspace.clone(),
            page_size: 500,
            page_token,
            ..Default::default()
        };
        let page = context
            .connect()
            .await?
            .runs()
            .list_runs(request)
            .await?
            .into_inner();
        found.extend(page.runs.iter().filter(is_wanted).map(output::json::run));
        page_token = page.next_page_token;
        let is_before_endpoint = page
            .runs
            .last()
            .is_some_and(|run| run.created_at < created_at);
        if page_token.is_empty() || found.len() >= MAX_LISTED || is_before_endpoint {
            break;
        }
    }

    found.truncate(MAX_LISTED);
    let columns = ["name", "status", "display_name", "created_at"];
    context.output.print_rows(json!(found), &columns)?;
    DONE
}
