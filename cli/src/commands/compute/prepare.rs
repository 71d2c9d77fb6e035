//! `runyard compute prepare` and `is-prepared`.

use std::path::PathBuf;

use clap::Args;
use runyard_proto::{
    CommandJob, FollowRunRequest, JobEnvironment, JobResources, JobSpec, SubmitRunRequest, job_spec,
};
use runyard_spec::{Definition, Kind, check::MIN_CPUS};

use crate::{
    commands::{DONE, Exit, job::print_run},
    connect::Context,
    error::bad_input,
    follow::{self, Display, LogTarget},
    load::{self, Overrides, Tags},
};

#[derive(Args)]
pub struct Arguments {
    /// The compute [default: the job's]
    #[arg(short, long)]
    name: Option<String>,
    /// A job's file
    #[arg(short, long)]
    file: PathBuf,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(Args)]
pub struct Prepare {
    #[command(flatten)]
    arguments: Arguments,
    /// Print the run once it is submitted, and do not follow it
    #[arg(long)]
    detach: bool,
}

/// A job that does nothing in the same environment, on as little of a node as can be had.
async fn request(context: &Context, arguments: Arguments) -> anyhow::Result<SubmitRunRequest> {
    let Arguments {
        name,
        file,
        overrides,
    } = arguments;
    let document = overrides.load(
        Some(&file),
        &[("--name", "compute", name)],
        &Tags::default(),
        Kind::Job,
    )?;
    let Definition::Job(job) = load::complete(context, document).await?.definition else {
        unreachable!("it was validated as a job")
    };
    let Some(template) = job.template() else {
        return Err(bad_input(
            "a pipeline's steps have environments of their own",
            "give a command job for each",
        ));
    };
    let command = CommandJob {
        command: "true".into(),
        environment: environment_of(template)?,
        resources: Some(minimal_resources(template, &job.compute)),
        ..CommandJob::default()
    };
    let job = JobSpec {
        display_name: format!(
            "prepare {}",
            file.file_name().unwrap_or_default().to_string_lossy()
        ),
        compute: job.compute,
        experiment_name: "prepare_image".into(),
        r#type: Some(job_spec::Type::Command(command)),
        ..JobSpec::default()
    };
    load::prepare(context, job, &[]).await
}

fn environment_of(job: &CommandJob) -> anyhow::Result<Option<JobEnvironment>> {
    let mut environment = job.environment.clone();
    if let Some(spark) = &job.spark {
        let environment = environment.get_or_insert_default();
        let added = match environment.asset {
            Some(_) => Err(
                "Spark is added to a registered environment only when a job is submitted".into(),
            ),
            None => runyard_spec::spark::add_runtime(environment, &spark.runtime_version),
        };
        added.map_err(|why| bad_input(why, "run the job once instead"))?;
    }
    Ok(environment)
}

fn minimal_resources(job: &CommandJob, compute: &str) -> JobResources {
    let JobResources {
        instance_type,
        gpus,
        ..
    } = job.resources.clone().unwrap_or_default();
    // Asking for GPUs chooses another serverless compute, which the run must reach without holding a GPU.
    let instance_type = match compute {
        "" | "serverless" if instance_type.is_empty() && gpus > 0 => {
            runyard_spec::sizes::MACHINE.into()
        }
        "" | "serverless" => instance_type,
        _ => String::new(),
    };
    JobResources {
        cpus: MIN_CPUS * 10.0,
        instance_type,
        ..JobResources::default()
    }
}

pub async fn prepare(context: &Context, Prepare { arguments, detach }: Prepare) -> Exit {
    let run = load::submit(context, request(context, arguments).await?).await?;
    if detach {
        return print_run(context, &run).and(DONE);
    }
    let display = Display::with_stages(LogTarget::Stderr, 1);
    display.show_run(&run);
    let request = FollowRunRequest {
        name: run.name,
        ..FollowRunRequest::default()
    };
    let run = follow::follow(context, request, &display).await?;
    print_run(context, &run)?;
    Ok(follow::exit_code(&[run]))
}

pub async fn is_prepared(context: &Context, arguments: Arguments) -> Exit {
    let request = request(context, arguments).await?;
    let prepared = context
        .connect()
        .await?
        .runs()
        .is_prepared(request)
        .await?
        .into_inner()
        .prepared;
    context
        .output
        .print(prepared.into(), ToString::to_string)
        .and(DONE)
}
