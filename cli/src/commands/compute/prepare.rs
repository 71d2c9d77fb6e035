//! `runyard compute prepare` and `is-prepared`.

use std::path::PathBuf;

use clap::Args;
use runyard_proto::{
    CommandJob, FollowRunRequest, JobResources, JobSpec, SubmitRunRequest, job_spec,
};
use runyard_spec::{Definition, Kind, check::MIN_CPUS};

use crate::{
    commands::{DONE, Exit, job::print_run},
    connect::Context,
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
async fn request(
    context: &Context,
    Arguments {
        name,
        file,
        overrides,
    }: Arguments,
) -> anyhow::Result<SubmitRunRequest> {
    let document = overrides.load(
        Some(&file),
        &[("--name", "compute", name)],
        &Tags::default(),
        Kind::Job,
    )?;
    let Definition::Job(job) = load::complete(context, document).await?.definition else {
        unreachable!("it was validated as a job")
    };
    let several = || {
        crate::error::bad_input(
            "a pipeline's steps have environments of their own",
            "give a command job for each",
        )
    };
    let CommandJob {
        mut environment,
        resources,
        spark,
        ..
    } = job.template().cloned().ok_or_else(several)?;
    if let Some(spark) = spark {
        let environment = environment.get_or_insert_default();
        let added = match environment.asset {
            Some(_) => Err(
                "Spark is added to a registered environment only when a job is submitted".into(),
            ),
            None => runyard_spec::spark::add_runtime(environment, &spark.runtime_version),
        };
        added.map_err(|why| crate::error::bad_input(why, "run the job once instead"))?;
    }
    let JobResources {
        instance_type,
        gpus,
        ..
    } = resources.unwrap_or_default();
    // Asking for GPUs chooses another serverless compute, which this must reach without holding one.
    let instance_type = match job.compute.as_str() {
        "" | "serverless" if instance_type.is_empty() && gpus > 0 => {
            runyard_spec::sizes::MACHINE.into()
        }
        "" | "serverless" => instance_type,
        _ => String::new(),
    };
    let resources = Some(JobResources {
        cpus: MIN_CPUS * 10.0,
        instance_type,
        ..JobResources::default()
    });
    let command = CommandJob {
        command: "true".into(),
        environment,
        resources,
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

pub async fn prepare(context: &Context, Prepare { arguments, detach }: Prepare) -> Exit {
    let run = load::submit(context, request(context, arguments).await?).await?;
    if detach {
        return print_run(context, &run).and(DONE);
    }
    let display = Display::with_stages(LogTarget::Stderr, 1);
    display.show_run(&run);
    let run = follow::follow(
        context,
        FollowRunRequest {
            name: run.name,
            ..FollowRunRequest::default()
        },
        &display,
    )
    .await?;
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
